#include "convert/merge.h"

#include "catalog/files.h"
#include "convert/adapter.h"
#include "convert/layers.h"
#include "convert/targets.h"
#include "kernels/cast.h"
#include "os/os.h"
#include "recipe/recipe.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* A down matrix is held whole, in F32. docs/formats.md states these. */
#define MAX_DOWN_ELEMENTS (24 * TW_MIB)
#define MAX_RANK 16384

/* up @ down in F32, or `up` alone where `down` is NULL. */
typedef struct term {
    tw_recipe *up, *down;
    uint64_t rows, rank, columns;
} term;

/* An update, bound to elements `first` up to `end` of a weight. */
typedef struct delta {
    const tw_update *update;
    size_t adapter;
    float scale;
    const tw_named *weight;
    uint64_t first, end, columns;
    term terms[2]; /* a LoHa and a LoKr have both; a lone one is laid out as the weight is */
} delta;

struct tw_merge {
    tw_adapter *adapters;
    size_t adapter_count;
    delta *deltas; /* ordered by weight, then by adapter, by kind and by place */
    size_t count;
    const delta *loaded; /* whose matrices these hold: */
    float *down[2];
    float *whole[2]; /* the terms of a LoKr */
    float panel[MAX_RANK * TW_PANEL_COLUMNS];
    float up[TW_CHUNK_ELEMENTS];
    float change[TW_CHUNK_ELEMENTS];
    float values[TW_CHUNK_ELEMENTS];
};

static uint64_t elements_after(const uint64_t *shape, int rank, int first) {
    uint64_t elements = 1;
    for (int d = first; d < rank; d++) {
        elements *= shape[d];
    }
    return elements;
}

static tw_status make_factor(const tw_tensor *tensor, bool transposed, tw_recipe **out,
                             tw_error *err) {
    if (!tw_cast_supported(tensor->dtype, TW_F32)) {
        return TW_REFUSE(err, tensor->file, "\"%.200s\" is %s. Save the adapter in 16 or 32 bits",
                         tensor->name, tw_dtype_name(tensor->dtype));
    }
    tw_recipe *stored;
    tw_recipe *view = NULL;
    TW_TRY(tw_recipe_stored(tensor, &stored, err));
    const uint64_t *shape = tensor->shape;
    tw_status status = transposed ? tw_recipe_view(stored, 2, (uint64_t[]){shape[1], shape[0]},
                                                   (uint64_t[]){1, shape[1]}, 0, &view, err)
                                  : TW_OK;
    if (status == TW_OK) {
        status = tw_recipe_cast(view ? view : stored, TW_F32, out, err);
    }
    tw_recipe_free(view);
    tw_recipe_free(stored);
    return status;
}

static tw_status refuse_shape(const delta *bound, uint64_t rows, tw_error *err) {
    return TW_REFUSE(err, bound->update->up->file,
                     "\"%.200s\" does not fit \"%.200s\", with its %" PRIu64 " rows of %" PRIu64
                     ". Use an adapter that was made for this model",
                     bound->update->up->name, bound->weight->name, rows, bound->columns);
}

/* False unless the two can be multiplied. */
static bool measure_term(const tw_tensor *up, const tw_tensor *down, term *out) {
    const tw_tensor *last = down ? down : up;
    *out = (term){.rows = up->shape[0],
                  .rank = down ? down->shape[0] : 0,
                  .columns = elements_after(last->shape, last->rank, 1)};
    return up->rank >= 2 && last->rank >= 2 && out->rows && out->columns &&
           (!down || (out->rank > 0 && up->shape[1] == out->rank &&
                      elements_after(up->shape, up->rank, 2) == 1));
}

static tw_status make_term(const tw_tensor *up, const tw_tensor *down, bool transposed,
                           bool is_held_whole, term *out, tw_error *err) {
    if (transposed) {
        *out = (term){.rows = out->columns, .rank = out->rank, .columns = out->rows};
    }
    if (out->rank > MAX_RANK || out->columns > TW_CHUNK_ELEMENTS ||
        tw_max(out->rank, is_held_whole ? out->rows : 0) > MAX_DOWN_ELEMENTS / out->columns) {
        return TW_REFUSE(err, up->file,
                         "\"%.200s\" passes the limit of rank %d, %" PRIu64 " columns or %" PRIu64
                         " elements. Merge it with peft",
                         (down ? down : up)->name, MAX_RANK, TW_CHUNK_ELEMENTS, MAX_DOWN_ELEMENTS);
    }
    TW_TRY(make_factor(transposed ? down : up, transposed, &out->up, err));
    return down ? make_factor(transposed ? up : down, transposed, &out->down, err) : TW_OK;
}

static tw_status bind_product(const tw_job *job, delta *bound, const tw_target *target,
                              tw_error *err) {
    const tw_update *update = bound->update;
    term *only = bound->terms;
    bool pairs = measure_term(update->up, update->down, only);
    bool is_table = update->kind == TW_UPDATE_EMBEDDING;
    bool straight =
        pairs && only->rows == target->rows && only->columns == bound->columns && !is_table;
    bool transposed =
        pairs && tw_recipe_describe(bound->weight->recipe)->rank == 2 && update->up->rank == 2 &&
        update->down->rank == 2 && only->columns == target->rows && only->rows == bound->columns &&
        (is_table || update->fan_in_fan_out || tw_starts_with(update->weight, TW_PEFT_PREFIX));
    if (!straight && !transposed) {
        return refuse_shape(bound, target->rows, err);
    }
    if (straight && transposed) {
        TW_TRY(tw_layer_is_transposed(job, target, update, &transposed, err));
    }
    return make_term(update->up, update->down, transposed, false, only, err);
}

static tw_status bind_halves(delta *bound, uint64_t rows, tw_error *err) {
    const tw_update *update = bound->update;
    term *a = &bound->terms[0];
    term *b = &bound->terms[1];
    bool is_kronecker = update->kind == TW_UPDATE_KRONECKER;
    if (!measure_term(update->up, update->down, a) ||
        !measure_term(update->up2, update->down2, b)) {
        return refuse_shape(bound, rows, err);
    }
    TW_TRY(make_term(update->up, update->down, false, is_kronecker, a, err));
    TW_TRY(make_term(update->up2, update->down2, false, is_kronecker, b, err));
    bool fits = is_kronecker
                    ? a->rows * b->rows == rows && a->columns * b->columns == bound->columns
                    : a->rows == rows && b->rows == rows && a->columns == bound->columns &&
                          b->columns == bound->columns;
    return fits && bound->columns <= TW_CHUNK_ELEMENTS ? TW_OK : refuse_shape(bound, rows, err);
}

static tw_status bind_update(const tw_job *job, const json_t *names, delta *bound, tw_error *err) {
    const tw_tensor *up = bound->update->up;
    tw_target target;
    if (!tw_targets_find(job, names, bound->update->weight, &target)) {
        return TW_REFUSE(err, up->file,
                         "\"%.200s\" matches no one weight of the result, so it would be unused. "
                         "Check that the adapter is for this model; convert the whole pipeline if "
                         "it spans components; or map the weights to its names",
                         up->name);
    }
    const tw_recipe_info *info = tw_recipe_describe(target.weight->recipe);
    if (info->dtype != TW_F32 && info->dtype != TW_F16 && info->dtype != TW_BF16) {
        return TW_REFUSE(err, up->file,
                         "it cannot be merged into \"%.200s\" in %s. Convert to a dtype of 16 or "
                         "32 bits",
                         target.weight->name, tw_dtype_name(info->dtype));
    }
    uint64_t rows = info->rank ? target.rows : 1;
    bound->weight = target.weight;
    bound->columns = elements_after(info->shape, info->rank, 1);
    bound->first = target.first_row * bound->columns;
    bound->end = bound->first + rows * bound->columns;
    TW_TRY(tw_layer_check_ties(&target, bound->update, err));
    if (bound->update->up2) {
        return bind_halves(bound, rows, err);
    }
    if (bound->update->kind >= TW_UPDATE_PRODUCT) {
        target.rows = rows;
        return bind_product(job, bound, &target, err);
    }
    if (elements_after(up->shape, up->rank, 0) != rows * bound->columns ||
        (up->rank > 1 && up->shape[0] != rows)) {
        return refuse_shape(bound, rows, err);
    }
    return make_factor(up, false, &bound->terms->up, err);
}

static int compare_deltas(const void *left, const void *right) {
    const delta *a = left;
    const delta *b = right;
    if (a->weight != b->weight) {
        return (uintptr_t)a->weight < (uintptr_t)b->weight ? -1 : 1;
    }
    if (a->adapter != b->adapter) {
        return a->adapter < b->adapter ? -1 : 1;
    }
    if (a->update->kind != b->update->kind) {
        return a->update->kind < b->update->kind ? -1 : 1;
    }
    return (a->first > b->first) - (a->first < b->first);
}

static tw_status bind_adapter(tw_merge *merge, const tw_job *job, const json_t *names,
                              const char *path, double strength, tw_error *err) {
    if (!isfinite(strength)) {
        return TW_FAIL(err, TW_ERR_ARGUMENT, "an adapter's strength must be a finite number");
    }
    tw_adapter *adapter = &merge->adapters[merge->adapter_count++];
    TW_TRY(tw_adapter_open(path, adapter, err));
    delta *deltas = tw_os.realloc(merge->deltas, (merge->count + adapter->count) * sizeof *deltas);
    if (!deltas) {
        return TW_FAIL_ALLOC(err);
    }
    merge->deltas = deltas;
    for (const tw_update *update = adapter->updates; update < adapter->updates + adapter->count;
         update++) {
        double scale = update->kind == TW_UPDATE_REPLACE ? 1 : update->scale * strength;
        delta *bound = &deltas[merge->count++];
        *bound = (delta){.update = update, .adapter = merge->adapter_count, .scale = (float)scale};
        TW_TRY(bind_update(job, names, bound, err));
    }
    return TW_OK;
}

static tw_status allocate_matrices(tw_merge *merge, size_t half, tw_error *err) {
    uint64_t down = 1;
    uint64_t whole = 1;
    for (const delta *one = merge->deltas; one < merge->deltas + merge->count; one++) {
        const term *part = &one->terms[half];
        down = tw_max(down, part->rank * part->columns);
        whole = tw_max(whole,
                       one->update->kind == TW_UPDATE_KRONECKER ? part->rows * part->columns : 0);
    }
    merge->down[half] = tw_os.calloc(down, sizeof(float));
    merge->whole[half] = tw_os.calloc(whole, sizeof(float));
    return merge->down[half] && merge->whole[half] ? TW_OK : TW_FAIL_ALLOC(err);
}

static tw_status bind_all(tw_merge *merge, const tw_job *job, const json_t *names, tw_error *err) {
    const tw_convert_options *options = &job->options;
    TW_TRY(options->lora ? bind_adapter(merge, job, names, options->lora, 1, err) : TW_OK);
    for (size_t i = 0; i < options->lora_count; i++) {
        double strength = options->lora_strengths ? options->lora_strengths[i] : 1;
        TW_TRY(bind_adapter(merge, job, names, options->loras[i], strength, err));
    }
    qsort(merge->deltas, merge->count, sizeof *merge->deltas, compare_deltas);
    for (const delta *b = merge->deltas + 1; b < merge->deltas + merge->count; b++) {
        const delta *a = b - 1;
        if (a->weight == b->weight && a->adapter == b->adapter &&
            a->update->kind == b->update->kind && b->first < a->end) {
            return TW_REFUSE(err, a->update->up->file,
                             "both \"%.200s\" and \"%.200s\" match \"%.200s\". Convert the whole "
                             "pipeline, so that each finds its own component",
                             a->update->up->name, b->update->up->name, a->weight->name);
        }
    }
    TW_TRY(allocate_matrices(merge, 0, err));
    return allocate_matrices(merge, 1, err);
}

tw_status tw_merge_open(const tw_job *job, tw_merge **out, tw_error *err) {
    tw_merge *merge = *out = tw_os.calloc(1, sizeof *merge);
    if (!merge) {
        return TW_FAIL_ALLOC(err);
    }
    merge->adapters = tw_os.calloc(job->options.lora_count + 1, sizeof *merge->adapters);
    json_t *names = tw_targets_index(job);
    tw_status status =
        merge->adapters && names ? bind_all(merge, job, names, err) : TW_FAIL_ALLOC(err);
    json_decref(names);
    return status;
}

void tw_merge_close(tw_merge *merge) {
    if (!merge) {
        return;
    }
    for (size_t half = 0; half < 2; half++) {
        for (size_t i = 0; i < merge->count; i++) {
            tw_recipe_free(merge->deltas[i].terms[half].up);
            tw_recipe_free(merge->deltas[i].terms[half].down);
        }
        free(merge->down[half]);
        free(merge->whole[half]);
    }
    for (size_t i = 0; i < merge->adapter_count; i++) {
        tw_adapter_close(&merge->adapters[i]);
    }
    free(merge->adapters);
    free(merge->deltas);
    free(merge);
}

/* Writes `count` elements of a term, from its element `first` on. Those of a product are rows. */
static tw_status evaluate(tw_merge *merge, const delta *with, size_t half, uint64_t first,
                          uint64_t count, float *to, tw_error *err) {
    const term *part = &with->terms[half];
    if (!part->down) {
        return tw_recipe_read(part->up, first, count, to, err);
    }
    uint64_t rows = count / part->columns;
    uint64_t step = TW_COUNT(merge->up) / part->rank;
    for (uint64_t row = 0; row < rows; row += step) {
        uint64_t some = tw_min(step, rows - row);
        TW_TRY(tw_recipe_read(part->up, (first / part->columns + row) * part->rank,
                              some * part->rank, merge->up, err));
        tw_multiply(merge->up, merge->down[half], some, part->rank, part->columns, merge->panel,
                    to + row * part->columns);
    }
    return TW_OK;
}

static tw_status load(tw_merge *merge, const delta *with, tw_error *err) {
    for (size_t half = 0; half < 2 && merge->loaded != with; half++) {
        const term *part = &with->terms[half];
        if (part->down) {
            TW_TRY(
                tw_recipe_read(part->down, 0, part->rank * part->columns, merge->down[half], err));
        }
        if (with->update->kind == TW_UPDATE_KRONECKER) {
            TW_TRY(evaluate(merge, with, half, 0, part->rows * part->columns, merge->whole[half],
                            err));
        }
    }
    merge->loaded = with;
    return TW_OK;
}

static void expand_kronecker(tw_merge *merge, const delta *with, uint64_t first, uint64_t count) {
    const term *a = &with->terms[0];
    const term *b = &with->terms[1];
    float *to = merge->change;
    for (uint64_t row = first / with->columns; row < (first + count) / with->columns; row++) {
        const float *outer = merge->whole[0] + row / b->rows * a->columns;
        const float *inner = merge->whole[1] + row % b->rows * b->columns;
        for (uint64_t i = 0; i < a->columns; i++) {
            for (uint64_t j = 0; j < b->columns; j++) {
                *to++ = outer[i] * inner[j];
            }
        }
    }
}

/* Fills `change` with `count` elements of the unscaled update, from its element `first` on. */
static tw_status compute(tw_merge *merge, const delta *with, uint64_t first, uint64_t count,
                         tw_error *err) {
    TW_TRY(load(merge, with, err));
    if (with->update->kind == TW_UPDATE_KRONECKER) {
        expand_kronecker(merge, with, first, count);
        return TW_OK;
    }
    TW_TRY(evaluate(merge, with, 0, first, count, merge->change, err));
    if (with->update->kind == TW_UPDATE_HADAMARD) {
        TW_TRY(evaluate(merge, with, 1, first, count, merge->values, err));
        for (uint64_t i = 0; i < count; i++) {
            merge->change[i] *= merge->values[i];
        }
    }
    return TW_OK;
}

static void add_change(tw_merge *merge, const delta *with, tw_dtype dtype, char *data,
                       size_t count) {
    float *restrict change = merge->change;
    float *restrict values = merge->values;
    const tw_update *update = with->update;
    float scale = with->scale;
    for (size_t i = 0; i < count; i++) {
        change[i] *= scale;
    }
    if (update->kind == TW_UPDATE_EMBEDDING) {
        tw_cast(TW_F32, change, dtype, values, count);
        tw_cast(dtype, values, TW_F32, change, count);
    }
    if (update->kind != TW_UPDATE_REPLACE) {
        tw_cast(dtype, data, TW_F32, values, count);
        for (size_t i = 0; i < count; i++) {
            change[i] += values[i];
        }
    }
    tw_cast(TW_F32, change, dtype, data, count);
}

static const delta *first_delta(const tw_merge *merge, const tw_named *weight) {
    size_t low = 0;
    for (size_t high = merge->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if ((uintptr_t)merge->deltas[middle].weight < (uintptr_t)weight) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return merge->deltas + low;
}

tw_status tw_merge_apply(tw_merge *merge, const tw_named *weight, uint64_t first, uint64_t count,
                         char *data, tw_error *err) {
    tw_dtype dtype = tw_recipe_describe(weight->recipe)->dtype;
    for (const delta *with = first_delta(merge, weight);
         with < merge->deltas + merge->count && with->weight == weight; with++) {
        uint64_t begin = tw_max(first, with->first);
        uint64_t end = tw_min(first + count, with->end);
        if (begin < end) {
            TW_TRY(compute(merge, with, begin - with->first, end - begin, err));
            add_change(merge, with, dtype, data + (begin - first) * tw_item_size(dtype),
                       end - begin);
        }
    }
    return TW_OK;
}
