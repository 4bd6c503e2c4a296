/* Describes weights to the planner, and orders them for keeping. */
#include "base/error.h"
#include "base/util.h"
#include "os/os.h"
#include "plan/plan.h"
#include "recipe/recipe.h"

#include <stdlib.h>

/* As first released. Callers that were built then stay valid when the struct grows. */
#define FIRST_WEIGHT_SIZE (offsetof(tw_weight, bytes) + sizeof(uint64_t))

#define MOST_SLICES 65536

static uint64_t alignment(const tw_recipe_info *info, unsigned flags) {
    if (flags & TW_WEIGHT_ALIGNED) {
        return 16;
    }
    return flags & TW_WEIGHT_UNALIGNED ? 1 : tw_item_size(info->dtype);
}

/* Whether a third or more of the stored elements that it spans are not its own. Reading around such
 * gaps row by row takes longer than reading through them. */
static bool has_gaps(const tw_recipe *recipe) {
    uint64_t spanned = 0;
    for (const tw_piece *piece = recipe->pieces; piece < recipe->pieces + recipe->count; piece++) {
        spanned += tw_piece_end(piece, recipe->info.rank) - piece->first;
    }
    return spanned / 3 >= recipe->info.bytes / tw_item_size(recipe->info.dtype) / 2;
}

void tw_need_describe(tw_need *need, const tw_recipe *recipe) {
    const tw_recipe_info *info = tw_recipe_describe(recipe);
    need->stored = info->stored_bytes;
    need->remote = false;
    tw_span span = {0};
    for (size_t i = 0; tw_recipe_span(recipe, i, &span); i++) {
        need->remote |= span.file->remote;
    }
    need->verbatim =
        tw_recipe_is_as_stored(recipe) && span.offset % alignment(info, need->flags) == 0;
    need->skew = need->verbatim ? (uint32_t)(span.offset % TW_IO_ALIGN) : 0;
    need->footprint = tw_round_up(need->skew + need->bytes, TW_IO_ALIGN);
    need->unit = need->footprint;
    need->has_gaps = need->bytes > TW_TINY_WEIGHT && has_gaps(recipe) && need->stored > need->bytes;
    bool halves = tw_item_size(info->dtype) == 2 && need->stored == 2 * need->bytes;
    need->narrows = (halves || need->has_gaps) && tw_is_regular(need);
}

static tw_status describe_stack(const tw_weight *weight, tw_need *need, tw_error *err) {
    const tw_recipe *whole = weight->recipe->unpacked ? weight->recipe->unpacked : weight->recipe;
    if (whole->info.rank == 0 || whole->info.shape[0] - 1 >= MOST_SLICES) {
        return TW_FAIL(err, TW_ERR_ARGUMENT,
                       "%s is marked as a stack, so its first dimension must be from 1 to %d",
                       weight->name, MOST_SLICES);
    }
    tw_recipe *first;
    TW_TRY(tw_recipe_slice(weight->recipe, 0, &first, err));
    need->slices = (uint32_t)whole->info.shape[0];
    need->unit = tw_round_up(first->info.bytes, TW_IO_ALIGN) + TW_IO_ALIGN; /* for any skew */
    tw_recipe_free(first);
    return TW_OK;
}

static tw_need need_of(const tw_weight *weight, bool gpu) {
    tw_need need = {.widened = gpu ? weight->widened : 0,
                    .chance = weight->chance > 0 && weight->chance < 1 ? weight->chance : 1,
                    .component = weight->component,
                    .flags = weight->flags};
    if (weight->recipe) {
        need.bytes = tw_recipe_describe(weight->recipe)->bytes;
        tw_need_describe(&need, weight->recipe);
    } else {
        need.bytes = weight->bytes;
        need.unit = need.footprint = tw_round_up(weight->bytes, TW_IO_ALIGN);
        need.flags &= TW_WEIGHT_ON_DEVICE | TW_WEIGHT_IN_RAM;
        need.verbatim = need.in_memory = true;
    }
    return need;
}

tw_weight tw_weight_at(const tw_weight *weights, size_t index) {
    tw_weight weight = TW_INIT(tw_weight);
    tw_copy_sized(&weight, (const char *)weights + index * weights->size);
    weight.name = weight.name ? weight.name : "a weight";
    return weight;
}

size_t tw_component_end(const tw_needs *needs, size_t first) {
    size_t end = first + 1;
    while (end < needs->count && needs->of[end].component == needs->of[first].component) {
        end++;
    }
    return end;
}

/* The fractional part of `index` times the golden ratio, in units of 2^-64. */
static uint64_t golden(size_t index) {
    return index * 0x9e3779b97f4a7c15U;
}

/* Sorts `count` indices by `golden`, in linear time: by the three-distance theorem, each is one of
 * three fixed steps from the one before. */
static void spread(uint32_t *order, const uint32_t *indices, size_t count) {
    size_t lowest = 1;
    size_t highest = 1;
    for (size_t i = 2; i < count; i++) {
        lowest = golden(i) < golden(lowest) ? i : lowest;
        highest = golden(i) > golden(highest) ? i : highest;
    }
    for (size_t i = 0, at = 0; i < count; i++) {
        order[i] = indices[at];
        at = at + lowest < count ? at + lowest : at + (at < highest ? lowest : 0) - highest;
    }
}

/* Small weights are spread apart from large ones, whose even spacing they would otherwise spoil. */
static tw_status make_order(tw_needs *needs, tw_error *err) {
    uint32_t *indices = tw_os.calloc(needs->count + 1, sizeof *indices);
    if (!indices) {
        return TW_FAIL_ALLOC(err);
    }
    uint32_t *next = needs->order;
    for (size_t first = 0, end; first < needs->count; first = end) {
        end = tw_component_end(needs, first);
        for (int large = 0; large <= 1; large++) {
            size_t count = 0;
            for (size_t i = first; i < end; i++) {
                indices[count] = (uint32_t)i;
                count += (needs->of[i].bytes > TW_SMALL_WEIGHT) == large;
            }
            spread(next, indices, count);
            next += count;
        }
    }
    free(indices);
    return TW_OK;
}

tw_status tw_needs_list(const tw_weight *weights, size_t count, const tw_options *options,
                        tw_needs *out, tw_error *err) {
    *out = (tw_needs){.count = count, .total = count};
    if (count >= UINT32_MAX || (count && (!weights || weights->size < FIRST_WEIGHT_SIZE))) {
        return TW_FAIL(err, TW_ERR_ARGUMENT,
                       "the weights must be an array of fewer than 2^32 entries, each set up "
                       "with TW_INIT");
    }
    out->of = tw_os.calloc(count + 1, sizeof *out->of);
    out->order = tw_os.calloc(count + 1, sizeof *out->order);
    if (!out->of || !out->order) {
        return TW_FAIL_ALLOC(err);
    }
    uint64_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        tw_weight weight = tw_weight_at(weights, i);
        if (!weight.recipe && !weight.memory) {
            return TW_FAIL(err, TW_ERR_ARGUMENT, "%s (number %zu) has no recipe", weight.name, i);
        }
        out->of[i] = need_of(&weight, tw_is_for_gpu(options));
        tw_need *need = &out->of[i];
        if (weight.recipe && need->flags & TW_WEIGHT_STACKED) {
            TW_TRY(describe_stack(&weight, need, err));
        }
        out->total += need->slices;
        uint64_t bytes = need->bytes / tw_max(need->slices, 1);
        if (!(weight.flags & TW_WEIGHT_BY_ROW) && bytes > largest) {
            largest = bytes;
            out->largest = weight.name;
        }
    }
    if (out->total >= UINT32_MAX) {
        return TW_FAIL(err, TW_ERR_ARGUMENT, "a model must have fewer than 2^32 experts");
    }
    tw_need *all = tw_os.realloc(out->of, (out->total + 1) * sizeof *all);
    out->of = all ? all : out->of;
    TW_TRY(all ? make_order(out, err) : TW_FAIL_ALLOC(err));
    TW_TRY(tw_blocks_find(weights, out, err));
    return options->resident ? tw_blocks_select(weights, out, options->resident, err) : TW_OK;
}

void tw_needs_free(tw_needs *needs) {
    free(needs->of);
    free(needs->order);
    *needs = (tw_needs){0};
}
