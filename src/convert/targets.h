/* Finds the weight that an adapter's name stands for. */
#ifndef TW_CONVERT_TARGETS_H
#define TW_CONVERT_TARGETS_H

#include "convert/job.h"

#include <jansson.h>

/* Rows of a weight of the result: all, or those of one part of a join. */
typedef struct tw_target {
    const tw_named *weight;
    uint64_t first_row, rows;
    const tw_component *component;
} tw_target;

/* An index of the job's names, for json_decref, or NULL if an allocation failed. */
json_t *tw_targets_index(const tw_job *job);

/* Tries the stored names and then the mapped ones. False if none fits, or if several do. */
bool tw_targets_find(const tw_job *job, const json_t *index, const char *name, tw_target *target);

#endif
