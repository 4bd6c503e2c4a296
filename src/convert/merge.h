/* Merges an adapter into weights as they pass, with the roundings of peft's merge. */
#ifndef TW_CONVERT_MERGE_H
#define TW_CONVERT_MERGE_H

#include "convert/job.h"

typedef struct tw_merge tw_merge;

/* Binds every update of the job's adapters to a weight. Close `*out` after a failure too. */
TW_NODISCARD tw_status tw_merge_open(const tw_job *job, tw_merge **out, tw_error *err);
void tw_merge_close(tw_merge *merge);

/* Updates one chunk of a weight: `count` elements from number `first` on, which are at `data`. */
TW_NODISCARD tw_status tw_merge_apply(tw_merge *merge, const tw_named *weight, uint64_t first,
                                      uint64_t count, char *data, tw_error *err);

/* to[rows][columns] = up[rows][rank] @ down[rank][columns], each sum by fused multiply-adds in
 * order. `panel` has room for TW_PANEL_COLUMNS * rank numbers. */
#define TW_PANEL_COLUMNS 64
void tw_multiply(const float *up, const float *down, size_t rows, size_t rank, size_t columns,
                 float *panel, float *to);

#endif
