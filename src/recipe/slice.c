/* One entry of a recipe's first dimension, such as one expert of a stack. */
#include "base/error.h"
#include "base/util.h"
#include "recipe/recipe.h"

#include <inttypes.h>

static bool crosses(const tw_piece *piece, uint64_t number) {
    return number - piece->box.start[0] < piece->box.size[0];
}

/* Whether a piece is a run of stored bytes that goes to a run of the result, `done` bytes in. */
static bool is_run_at(const tw_piece *piece, const tw_recipe_info *info, uint64_t done) {
    bool plain = piece->stored == info->dtype && !piece->via && !piece->coding;
    uint64_t stride = 1;
    uint64_t covered = 1;
    uint64_t corner = 0;
    for (int d = info->rank - 1; d >= 0; d--) {
        plain &= piece->box.size[d] == 1 || (piece->stride[d] == stride && covered == stride);
        corner += piece->box.start[d] * stride;
        covered *= piece->box.size[d];
        stride *= info->shape[d];
    }
    return plain && corner * tw_item_size(info->dtype) == done;
}

/* An expert's gate and up matrices are often neighbours in the file, and then need no copy. */
static bool is_one_run(const tw_recipe *recipe) {
    const tw_span *spans = recipe->spans;
    uint64_t done = 0;
    for (size_t i = 0; i < recipe->count; done += spans[i++].bytes) {
        if (!is_run_at(&recipe->pieces[i], &recipe->info, done) || spans[i].file != spans->file ||
            spans[i].offset != spans->offset + done) {
            return false;
        }
    }
    return true;
}

static tw_status cut(const tw_recipe *from, uint64_t number, tw_recipe **out, tw_error *err) {
    const tw_recipe_info *info = &from->info;
    if (info->rank == 0 || number >= info->shape[0]) {
        return TW_FAIL(err, TW_ERR_ARGUMENT, "a weight has no slice number %" PRIu64, number);
    }
    tw_box box = {.start = {number}};
    memcpy(box.size, info->shape, sizeof box.size);
    box.size[0] = 1;
    size_t count = 0;
    for (size_t i = 0; i < from->count; i++) {
        count += crosses(&from->pieces[i], number);
    }
    TW_TRY(tw_recipe_new(info->dtype, info->rank, box.size, count, out, err));
    for (size_t i = 0; i < from->count; i++) {
        if (crosses(&from->pieces[i], number)) {
            tw_piece piece = from->pieces[i];
            tw_piece_clip(&piece, info->rank, &box);
            piece.box.start[0] = 0;
            tw_recipe_add(*out, &piece);
        }
    }
    return TW_OK;
}

tw_status tw_recipe_slice(const tw_recipe *from, uint64_t number, tw_recipe **out, tw_error *err) {
    *out = NULL;
    tw_recipe *slice;
    TW_TRY(cut(from->unpacked ? from->unpacked : from, number, &slice, err));
    const tw_recipe_info *info = &slice->info;
    tw_status status = TW_OK;
    if (from->unpacked) {
        status = tw_recipe_pack(slice, out, NULL, err);
    } else if (slice->count > 1 && is_one_run(slice)) {
        status = tw_recipe_at(slice->spans->file, slice->spans->offset, info->dtype, info->rank,
                              info->shape, out, err);
    } else {
        *out = tw_recipe_retain(slice);
    }
    tw_recipe_free(slice);
    return status;
}
