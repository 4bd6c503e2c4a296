/* Every recipe is kept in one normal form: boxes that tile the result, each filled from a strided
 * view of one stored tensor. Slices, transposes and joins only rewrite the boxes. */
#ifndef TW_RECIPE_RECIPE_H
#define TW_RECIPE_RECIPE_H

#include "os/file.h"
#include "recipe/coding.h"
#include "recipe/reader.h"
#include "tensorweir.h"

typedef struct tw_box {
    uint64_t start[TW_MAX_RANK];
    uint64_t size[TW_MAX_RANK];
} tw_box;

typedef struct tw_piece {
    tw_box box; /* in the result; never empty */
    tw_file *file;
    uint64_t origin;              /* the byte in the file where the stored tensor starts */
    uint64_t first;               /* the stored element that goes to the box's first corner */
    uint64_t stride[TW_MAX_RANK]; /* in stored elements */
    tw_dtype stored;
    tw_dtype via;      /* a narrower type that the values are rounded to on the way, or none */
    tw_coding *coding; /* if set, the stored elements are its values, as F32, and have no origin */
} tw_piece;

struct tw_recipe {
    tw_recipe_info info;
    atomic_int references;
    tw_recipe *unpacked; /* of the result of tw_recipe_pack: what it was made from */
    size_t span_count;
    tw_span *spans;
    size_t count;
    tw_piece pieces[];
};

static inline size_t tw_item_size(tw_dtype dtype) {
    return tw_dtype_bits(dtype) / 8;
}

/* An empty recipe with room for `capacity` pieces. */
TW_NODISCARD tw_status tw_recipe_new(tw_dtype dtype, int rank, const uint64_t *shape,
                                     size_t capacity, tw_recipe **out, tw_error *err);
void tw_recipe_add(tw_recipe *recipe, const tw_piece *piece);
tw_recipe *tw_recipe_retain(tw_recipe *recipe);

/* A dense tensor at `offset` in `file`. */
TW_NODISCARD tw_status tw_recipe_at(tw_file *file, uint64_t offset, tw_dtype dtype, int rank,
                                    const uint64_t *shape, tw_recipe **out, tw_error *err);

/* The values of a quantised tensor, as F32. `draft` is copied. */
TW_NODISCARD tw_status tw_recipe_coded(const tw_coding *draft, int rank, const uint64_t *shape,
                                       tw_recipe **out, tw_error *err);

/* The ranges of files that the recipe reads, scales included. False past the last. */
bool tw_recipe_span(const tw_recipe *recipe, size_t index, tw_span *span);

/* True if the recipe is one piece in row-major order. */
bool tw_recipe_is_dense(const tw_recipe *recipe);

/* True if the bytes of span 0 are the result as they stand. */
bool tw_recipe_is_as_stored(const tw_recipe *recipe);

/* Ranges of the result that are multiples of this many elements read no stored row twice. */
uint64_t tw_recipe_grain(const tw_recipe *recipe);

/* Fails if a file that the recipe reads has changed. */
TW_NODISCARD tw_status tw_recipe_check(const tw_recipe *recipe, tw_error *err);

/* The stored element after the last that a piece reads. */
uint64_t tw_piece_end(const tw_piece *piece, int rank);

/* Narrows a piece to its part inside `box`. False if there is none. */
bool tw_piece_clip(tw_piece *piece, int rank, const tw_box *box);

/* As tw_recipe_read, with the caller's reader, and with no check of the range or the files. */
TW_NODISCARD tw_status tw_recipe_fill(const tw_recipe *recipe, uint64_t first, uint64_t count,
                                      void *to, tw_reader *reader, tw_error *err);

#endif
