/* The launches of kernels/widen.h that turn a recipe's packed bytes into its result. */
#ifndef TW_RECIPE_PACK_H
#define TW_RECIPE_PACK_H

#include "kernels/widen.h"
#include "recipe/recipe.h"

/* What tw_recipe_pack takes of a piece's part. It lays these end to end, piece by piece. */
tw_span tw_packed_span(const tw_piece *piece, int rank, tw_part part);

typedef struct tw_launch {
    struct tw_launch *next;
    uint32_t capacity; /* the kernel's TW_TASKS */
    uint32_t blocks, task_count, global_count;
    float *globals;
    tw_task tasks[];
} tw_launch;

/* A list of one launch, unless the pieces overflow its tasks or globals; NULL for no elements.
 * Fails with TW_ERR_UNSUPPORTED unless the result is F32, F16 or BF16. */
TW_NODISCARD tw_status tw_launches_make(const tw_recipe *recipe, tw_launch **out, tw_error *err);
void tw_launches_free(tw_launch *launches);

/* Runs every thread on the host: slow, and the reference for a GPU. */
void tw_launch_on_host(const tw_launch *launch, const void *packed, void *result);

/* A small launch that takes the same path as `like`, or NULL for lack of memory. Any
 * TW_SAMPLE_BYTES bytes will do for it. */
#define TW_SAMPLE_BYTES ((size_t)68 << 10)
tw_launch *tw_launch_sample(const tw_task *like, unsigned capacity, size_t *elements);

#endif
