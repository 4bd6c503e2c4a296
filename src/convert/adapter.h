/* A LoRA file, under peft's, diffusers' or kohya's names, as a list of updates. */
#ifndef TW_CONVERT_ADAPTER_H
#define TW_CONVERT_ADAPTER_H

#include "catalog/store.h"

#define TW_PEFT_PREFIX "base_model.model."

/* In the order in which they apply to one weight. */
typedef enum tw_update_kind {
    TW_UPDATE_REPLACE,   /* W = up: a weight that the adapter holds whole */
    TW_UPDATE_ADD,       /* W += up * scale */
    TW_UPDATE_PRODUCT,   /* W += (up @ down) * scale */
    TW_UPDATE_HADAMARD,  /* LoHa: W += (up @ down) * (up2 @ down2) * scale */
    TW_UPDATE_KRONECKER, /* LoKr: W += kron(up @ down, up2 @ down2) * scale; a down may be NULL */
    TW_UPDATE_EMBEDDING  /* a product that is transposed, and rounded before it is added */
} tw_update_kind;

typedef struct tw_update {
    tw_update_kind kind;
    char *weight; /* its name as the adapter spells it, prefixes included */
    const tw_tensor *up, *down, *up2, *down2;
    double scale;
    bool fan_in_fan_out; /* the config's word, which peft sets by the last layer that it met */
    bool unties;         /* peft holds the weight in a copy of its module */
} tw_update;

typedef struct tw_adapter {
    tw_checkpoint *checkpoint;
    tw_update *updates;
    size_t count;
} tw_adapter;

/* Fails unless every tensor has a use. Close `adapter` after a failure too. */
TW_NODISCARD tw_status tw_adapter_open(const char *path, tw_adapter *adapter, tw_error *err);
void tw_adapter_close(tw_adapter *adapter);

#endif
