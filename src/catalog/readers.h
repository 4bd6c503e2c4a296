/* The readers that fill a catalog. Each calls only those above it. */
#ifndef TW_CATALOG_READERS_H
#define TW_CATALOG_READERS_H

#include "catalog/files.h"
#include "catalog/store.h"

/* A format is two functions, listed in formats.c. One knows a file by its first bytes; the other
 * adds the tensors of `checkpoint->sources`, and checks that they lie inside the file. */
bool tw_safetensors_matches(const tw_head *head);
TW_NODISCARD tw_status tw_safetensors_read(tw_checkpoint *checkpoint, const tw_head *head,
                                           tw_error *err);
bool tw_gguf_matches(const tw_head *head);
TW_NODISCARD tw_status tw_gguf_read(tw_checkpoint *checkpoint, const tw_head *head, tw_error *err);

/* Adds one file in any format as `checkpoint->sources`, with its entries sorted. */
TW_NODISCARD tw_status tw_read_weights(tw_checkpoint *checkpoint, const char *path,
                                       const char *component, tw_error *err);

/* If `checkpoint->sources` is one part of a split file, adds the others. */
TW_NODISCARD tw_status tw_read_other_parts(tw_checkpoint *checkpoint, tw_error *err);

TW_NODISCARD tw_status tw_read_index(tw_checkpoint *checkpoint, const char *path,
                                     const char *component, tw_error *err);

/* A shard index if the name ends in .json, else weights with all their parts. */
TW_NODISCARD tw_status tw_read_file(tw_checkpoint *checkpoint, const char *path,
                                    const char *component, tw_error *err);

typedef struct tw_model_folder {
    const char *path;
    const char *component;
    const char *variant;   /* or NULL */
    bool variant_optional; /* without the variant, take the plain files */
    /* Results: */
    bool has_weights; /* it is no error to have none */
    bool has_variant;
    bool has_config; /* of a model, and so not of a tokenizer or a processor */
} tw_model_folder;

TW_NODISCARD tw_status tw_read_model(tw_checkpoint *checkpoint, tw_model_folder *folder,
                                     tw_error *err);

/* `path` is a model_index.json or a modular_model_index.json. */
TW_NODISCARD tw_status tw_read_pipeline(tw_checkpoint *checkpoint, const char *path,
                                        const tw_checkpoint_options *options, tw_error *err);

#endif
