#include "recipe/recipe.h"

#include "base/error.h"
#include "base/util.h"
#include "catalog/catalog.h"
#include "kernels/blocks.h"
#include "kernels/cast.h"
#include "os/os.h"

#include <stdlib.h>

tw_status tw_recipe_new(tw_dtype dtype, int rank, const uint64_t *shape, size_t capacity,
                        tw_recipe **out, tw_error *err) {
    *out = NULL;
    if (rank < 0 || rank > TW_MAX_RANK) {
        return TW_FAIL(err, TW_ERR_UNSUPPORTED, "a weight has %d dimensions; the limit is %d", rank,
                       TW_MAX_RANK);
    }
    tw_recipe_info info = {.dtype = dtype, .rank = rank, .bytes = tw_item_size(dtype)};
    for (int d = 0; d < rank; d++) {
        info.shape[d] = shape[d];
        if (__builtin_mul_overflow(info.bytes, shape[d], &info.bytes) || info.bytes >> 56) {
            return TW_FAIL(err, TW_ERR_ARGUMENT, "a weight's shape is too large to address");
        }
    }
    tw_recipe *recipe = tw_os.calloc(
        1, sizeof *recipe + capacity * (sizeof(tw_piece) + TW_PARTS * sizeof(tw_span)));
    if (!recipe) {
        return TW_FAIL_ALLOC(err);
    }
    recipe->info = info;
    recipe->references = 1;
    recipe->spans = (tw_span *)(recipe->pieces + capacity);
    *out = recipe;
    return TW_OK;
}

uint64_t tw_piece_end(const tw_piece *piece, int rank) {
    uint64_t end = piece->first + 1;
    for (int d = 0; d < rank; d++) {
        end += (piece->box.size[d] - 1) * piece->stride[d];
    }
    return end;
}

static void add_span(tw_recipe *recipe, tw_span span) {
    if (span.file) {
        recipe->spans[recipe->span_count++] = span;
        recipe->info.stored_bytes += span.bytes;
    }
}

void tw_recipe_add(tw_recipe *recipe, const tw_piece *piece) {
    recipe->pieces[recipe->count++] = *piece;
    tw_file_retain(piece->file);
    tw_coding_retain(piece->coding);
    uint64_t end = tw_piece_end(piece, recipe->info.rank);
    if (piece->coding) {
        for (tw_part part = 0; part < TW_PARTS; part++) {
            add_span(recipe, tw_coding_span(piece->coding, part, piece->first, end));
        }
    } else {
        size_t item = tw_item_size(piece->stored);
        add_span(recipe, (tw_span){piece->file, piece->origin + piece->first * item,
                                   (end - piece->first) * item});
    }
    recipe->info.offset = tw_recipe_is_as_stored(recipe) ? recipe->spans[0].offset : 0;
}

tw_recipe *tw_recipe_retain(tw_recipe *recipe) {
    recipe->references++;
    return recipe;
}

void tw_recipe_free(tw_recipe *recipe) {
    if (!recipe || --recipe->references > 0) {
        return;
    }
    for (size_t i = 0; i < recipe->count; i++) {
        tw_file_release(recipe->pieces[i].file);
        tw_coding_release(recipe->pieces[i].coding);
    }
    tw_recipe_free(recipe->unpacked);
    free(recipe);
}

const tw_recipe_info *tw_recipe_describe(const tw_recipe *recipe) {
    return &recipe->info;
}

static tw_status whole_piece(tw_piece piece, int rank, const uint64_t *shape, tw_recipe **out,
                             tw_error *err) {
    TW_TRY(tw_recipe_new(piece.stored, rank, shape, 1, out, err));
    uint64_t stride = 1;
    for (int d = rank - 1; d >= 0; d--) {
        piece.box.size[d] = shape[d];
        piece.stride[d] = stride;
        stride *= shape[d];
    }
    if (stride > 0) {
        tw_recipe_add(*out, &piece);
    }
    return TW_OK;
}

tw_status tw_recipe_at(tw_file *file, uint64_t offset, tw_dtype dtype, int rank,
                       const uint64_t *shape, tw_recipe **out, tw_error *err) {
    return whole_piece((tw_piece){.file = file, .origin = offset, .stored = dtype}, rank, shape,
                       out, err);
}

tw_status tw_recipe_coded(const tw_coding *draft, int rank, const uint64_t *shape, tw_recipe **out,
                          tw_error *err) {
    *out = NULL;
    tw_piece piece = {
        .file = draft->parts[TW_PART_CODES].file, .stored = TW_F32, .coding = tw_coding_new(draft)};
    tw_status status =
        piece.coding ? whole_piece(piece, rank, shape, out, err) : TW_FAIL_ALLOC(err);
    tw_coding_release(piece.coding);
    return status;
}

tw_status tw_recipe_stored(const tw_tensor *tensor, tw_recipe **out, tw_error *err) {
    *out = NULL;
    tw_block_size block = tw_block_size_of(tensor->dtype);
    if (block.elements) {
        tw_coding coding = {.parts = {{tw_tensor_file(tensor), tensor->offset}},
                            .columns = block.elements,
                            .blocks = tensor->dtype};
        return tw_recipe_coded(&coding, tensor->rank, tensor->shape, out, err);
    }
    if (tw_dtype_bits(tensor->dtype) % 8) {
        return TW_FAIL(err, TW_ERR_UNSUPPORTED,
                       "%s: %s has the type %s, whose elements are less than a byte. Use a "
                       "checkpoint of another type",
                       tensor->file, tensor->name, tw_dtype_name(tensor->dtype));
    }
    return tw_recipe_at(tw_tensor_file(tensor), tensor->offset, tensor->dtype, tensor->rank,
                        tensor->shape, out, err);
}

/* Records the rounding that `current` has done, before the piece gets another type. */
static bool remember_rounding(tw_piece *piece, tw_dtype current) {
    tw_dtype before = piece->via ? piece->via : piece->stored;
    bool widened_fp8 = tw_item_size(before) == 1 && (before != TW_F8_E8M0 || current != TW_F16);
    if (before == current || current == TW_F32 || widened_fp8) {
        return true;
    }
    bool first_rounding = !piece->via;
    piece->via = current;
    return first_rounding;
}

tw_status tw_recipe_cast(tw_recipe *from, tw_dtype dtype, tw_recipe **out, tw_error *err) {
    const tw_recipe_info *info = &from->info;
    *out = NULL;
    if (!tw_dtype_name(dtype)) {
        return TW_FAIL(err, TW_ERR_ARGUMENT, "%d is not a dtype", (int)dtype);
    }
    if (dtype == info->dtype) {
        *out = tw_recipe_retain(from);
        return TW_OK;
    }
    if (!tw_cast_supported(info->dtype, dtype)) {
        return TW_FAIL(err, TW_ERR_UNSUPPORTED, "there is no cast from %s to %s",
                       tw_dtype_name(info->dtype), tw_dtype_name(dtype));
    }
    TW_TRY(tw_recipe_new(dtype, info->rank, info->shape, from->count, out, err));
    for (size_t i = 0; i < from->count; i++) {
        tw_piece piece = from->pieces[i];
        if (!remember_rounding(&piece, info->dtype)) {
            tw_recipe_free(*out);
            *out = NULL;
            return TW_FAIL(err, TW_ERR_UNSUPPORTED, "a recipe cannot round its values three times");
        }
        tw_recipe_add(*out, &piece);
    }
    return TW_OK;
}

static bool joins_with(const tw_recipe_info *a, const tw_recipe_info *b, int dimension) {
    bool same = a->dtype == b->dtype && a->rank == b->rank;
    for (int d = 0; same && d < a->rank; d++) {
        same = d == dimension || a->shape[d] == b->shape[d];
    }
    return same;
}

tw_status tw_recipe_join(tw_recipe *const *parts, size_t count, int dimension, tw_recipe **out,
                         tw_error *err) {
    *out = NULL;
    if (count == 0 || dimension < 0 || dimension >= parts[0]->info.rank) {
        return TW_FAIL(err, TW_ERR_ARGUMENT, "the parts have no dimension %d to join on",
                       dimension);
    }
    tw_recipe_info whole = parts[0]->info;
    whole.shape[dimension] = 0;
    size_t pieces = 0;
    for (size_t i = 0; i < count; i++) {
        if (!joins_with(&whole, &parts[i]->info, dimension)) {
            return TW_FAIL(
                err, TW_ERR_ARGUMENT,
                "part %zu differs from part 0 in its dtype, or in a dimension other than %d", i,
                dimension);
        }
        whole.shape[dimension] += parts[i]->info.shape[dimension];
        pieces += parts[i]->count;
    }
    TW_TRY(tw_recipe_new(whole.dtype, whole.rank, whole.shape, pieces, out, err));
    uint64_t shift = 0;
    for (size_t i = 0; i < count; i++) {
        for (size_t p = 0; p < parts[i]->count; p++) {
            tw_piece piece = parts[i]->pieces[p];
            piece.box.start[dimension] += shift;
            tw_recipe_add(*out, &piece);
        }
        shift += parts[i]->info.shape[dimension];
    }
    return TW_OK;
}

bool tw_recipe_span(const tw_recipe *recipe, size_t index, tw_span *span) {
    if (index >= recipe->span_count) {
        return false;
    }
    *span = recipe->spans[index];
    return true;
}

/* The size of the outermost dimension whose entries interleave in the file, with all inside it. */
static uint64_t piece_grain(const tw_piece *piece, const tw_recipe_info *info) {
    uint64_t inner_extent = 0;
    uint64_t elements = 1;
    uint64_t grain = 1;
    for (int d = info->rank - 1; d >= 0; d--) {
        elements *= info->shape[d];
        if (piece->box.size[d] > 1) {
            grain = piece->stride[d] <= inner_extent ? elements : grain;
            inner_extent += (piece->box.size[d] - 1) * piece->stride[d];
        }
    }
    bool shares_scales = grain == 1 && piece->coding && piece->coding->swizzled;
    return shares_scales ? tw_min(TW_SWIZZLE_ROWS * piece->coding->columns, elements) : grain;
}

uint64_t tw_recipe_grain(const tw_recipe *recipe) {
    uint64_t grain = 1;
    for (size_t i = 0; i < recipe->count; i++) {
        grain = tw_max(grain, piece_grain(&recipe->pieces[i], &recipe->info));
    }
    return grain;
}

bool tw_recipe_is_dense(const tw_recipe *recipe) {
    bool dense = recipe->count == 1;
    uint64_t stride = 1;
    for (int d = recipe->info.rank - 1; dense && d >= 0; d--) {
        dense = recipe->info.shape[d] == 1 || recipe->pieces[0].stride[d] == stride;
        stride *= recipe->info.shape[d];
    }
    return dense;
}

bool tw_recipe_is_as_stored(const tw_recipe *recipe) {
    const tw_piece *piece = recipe->pieces;
    return tw_recipe_is_dense(recipe) && piece->stored == recipe->info.dtype && !piece->via &&
           !piece->coding;
}

tw_status tw_recipe_check(const tw_recipe *recipe, tw_error *err) {
    const tw_file *checked = NULL;
    tw_span span;
    for (size_t i = 0; tw_recipe_span(recipe, i, &span); i++) {
        if (span.file != checked) {
            TW_TRY(tw_file_check(span.file, err));
        }
        checked = span.file;
    }
    return TW_OK;
}

bool tw_piece_clip(tw_piece *piece, int rank, const tw_box *box) {
    for (int d = 0; d < rank; d++) {
        uint64_t start = tw_max(piece->box.start[d], box->start[d]);
        uint64_t end =
            tw_min(piece->box.start[d] + piece->box.size[d], box->start[d] + box->size[d]);
        if (start >= end) {
            return false;
        }
        piece->first += (start - piece->box.start[d]) * piece->stride[d];
        piece->box.start[d] = start;
        piece->box.size[d] = end - start;
    }
    return true;
}
