/* What the user, the config and the files' metadata say about a model's quantisation. */
#ifndef TW_QUANT_SCHEME_H
#define TW_QUANT_SCHEME_H

#include "catalog/json.h"
#include "catalog/store.h"

#define TW_OTHER_CHECKPOINT                                                                        \
    "Use a checkpoint in a supported layout, or the layout `none` to take the tensors as stored"

/* The library whose conventions and rounding apply. */
typedef enum tw_family {
    TW_FAMILY_UNKNOWN,
    TW_FAMILY_NONE,
    TW_FAMILY_COMFY,
    TW_FAMILY_MODELOPT,
    TW_FAMILY_MODELOPT_SWIZZLED,
    TW_FAMILY_COMPRESSED_TENSORS,
    TW_FAMILY_TRANSFORMERS,
    TW_FAMILY_QUANTO
} tw_family;

typedef struct tw_block_shape {
    uint64_t rows, columns;
} tw_block_shape;

typedef struct tw_scheme {
    tw_family family;
    bool stated;     /* by the user */
    bool configured; /* the config says that the model is quantised */
    bool exported;   /* by ModelOpt, with options that the file does not record */
    size_t block_count;
    tw_block_shape blocks[16]; /* the shapes that a scale may cover */
    json_t *layers;            /* ComfyUI's markers from the metadata, by layer; or NULL */
} tw_scheme;

/* Starts a scheme from the option `layout`, which may be NULL. */
TW_NODISCARD tw_status tw_scheme_open(tw_scheme *scheme, const char *layout, tw_error *err);
void tw_scheme_close(tw_scheme *scheme);

/* Adds what the config beside the file at `path` says, if there is one. */
TW_NODISCARD tw_status tw_scheme_read_config(tw_scheme *scheme, const char *path, tw_error *err);

TW_NODISCARD tw_status tw_scheme_read_metadata(tw_scheme *scheme, const tw_source *source,
                                               tw_error *err);

/* Parses a JSON object of bounded size. `what` names it in messages about the file at `path`. */
TW_NODISCARD tw_status tw_marker_parse(const char *path, const char *what, const char *text,
                                       size_t length, json_t **out, tw_error *err);

#endif
