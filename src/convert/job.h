/* One conversion. All of it is planned, and so checked, before the first byte is written. */
#ifndef TW_CONVERT_JOB_H
#define TW_CONVERT_JOB_H

#include "convert/output.h"
#include "convert/staging.h"
#include "mapping/list.h"

/* Weights pass through in chunks of this many elements, cut between rows where a row is shorter. */
#define TW_CHUNK_ELEMENTS ((uint64_t)1 << 21)
#define TW_CHUNK_BYTES (TW_CHUNK_ELEMENTS * sizeof(uint64_t))

typedef struct tw_component {
    const tw_tensor *first; /* gives its name, its first file and that file's metadata */
    char *folder;           /* within the source and the result: empty, or ends in a slash */
    tw_dtype dtype;
    tw_recipes *sources;
    tw_recipes *weights;
} tw_component;

typedef struct tw_job {
    tw_convert_options options;
    tw_checkpoint *checkpoint;
    char *root;           /* the source's folder: likewise */
    bool is_whole_folder; /* and not one file of it */
    tw_component *components;
    size_t count;
    struct tw_merge *merge; /* or NULL */
    tw_staging staging;
    char *chunk; /* TW_CHUNK_BYTES */
    uint64_t done, total;
} tw_job;

void tw_job_notice(const tw_job *job, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Counts `bytes` of weights as done. Fails if the caller ends the conversion. */
TW_NODISCARD tw_status tw_job_advance(tw_job *job, uint64_t bytes, tw_error *err);

/* Writes a component's safetensors files and their index. */
TW_NODISCARD tw_status tw_write_shards(tw_job *job, size_t component, tw_error *err);

/* Copies what lies beside the weights, such as configs and tokenizers. */
TW_NODISCARD tw_status tw_copy_companions(tw_job *job, tw_error *err);

typedef struct tw_config {
    const char *text; /* of a model's config.json */
    tw_dtype dtype;   /* if any, takes the place of the dtypes that it names */
    bool dequantised; /* removes its quantization_config */
} tw_config;

/* A tw_printer for a tw_config. It drops transformers_weights, which names the source's file.
 * All other text stays as it is. */
bool tw_config_print(const void *subject, FILE *to);

#endif
