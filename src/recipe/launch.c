/* Describes a recipe's pieces as the kernel's tasks. */
#include "recipe/pack.h"

#include "base/error.h"
#include "base/util.h"
#include "os/os.h"

#include <math.h>
#include <stdlib.h>

#define MOST_BLOCKS INT32_MAX

_Static_assert(TW_MOST_TASKS * sizeof(tw_task) + TW_MOST_GLOBALS * sizeof(float) + 16 <= 4096,
               "a launch's parameters fit");

static tw_launch *new_launch(unsigned capacity) {
    size_t globals = capacity > 1 ? TW_MOST_GLOBALS : 1;
    tw_launch *launch =
        tw_os.calloc(1, sizeof *launch + capacity * sizeof(tw_task) + globals * sizeof(float));
    if (launch) {
        launch->capacity = capacity;
        launch->globals = (float *)(launch->tasks + capacity);
    }
    return launch;
}

void tw_launches_free(tw_launch *launches) {
    for (tw_launch *next; launches; launches = next) {
        next = launches->next;
        free(launches);
    }
}

static tw_dtype kind_of(const tw_piece *piece) {
    static const tw_dtype bytes[] = {
        [TW_CODE_I8] = TW_I8, [TW_CODE_E4M3] = TW_F8_E4M3, [TW_CODE_E5M2] = TW_F8_E5M2};
    const tw_coding *c = piece->coding;
    return !c                       ? piece->stored
           : c->blocks              ? c->blocks
           : c->code < TW_CODE_E2M1 ? bytes[c->code]
                                    : TW_F4;
}

static void describe_coding(const tw_coding *c, tw_dtype decoded, tw_task *t) {
    t->path.code = (uint8_t)c->code;
    t->path.narrow = c->narrows ? (uint8_t)decoded : 0;
    t->path.rounded = c->rounded == decoded ? 0 : (uint8_t)c->rounded;
    t->path.root = (uint8_t)sqrt((double)c->rotation);
    if (c->parts[TW_PART_SCALES].file) {
        t->path.scale_dtype = (uint8_t)c->scale_dtype;
        t->path.has_zeros = c->parts[TW_PART_ZEROS].file != NULL;
        t->path.swizzled = c->swizzled;
        t->path.divides = c->divides;
        t->columns = c->columns;
        t->matrix_rows = c->matrix_rows;
        t->block_rows = c->block_rows;
        t->block_columns = c->block_columns;
        t->grid_rows = tw_coding_grid_row(c, c->matrix_rows);
        t->grid_columns = tw_coding_grid_columns(c);
    }
}

typedef struct axes {
    unsigned count;
    tw_axis each[TW_MAX_RANK]; /* of elements, the result's innermost first */
} axes;

/* Merges the axes that follow on in both file and result. Also finds the piece's first corner. */
static axes axes_of(const tw_recipe_info *info, const tw_piece *piece, uint64_t *corner) {
    axes all = {0};
    uint64_t to = 1;
    for (int d = info->rank - 1; d >= 0; to *= info->shape[d--]) {
        tw_axis axis = {piece->box.size[d], piece->stride[d], to};
        tw_axis *last = &all.each[tw_less(all.count, 1)];
        *corner += piece->box.start[d] * to;
        if (all.count && axis.from == last->from * last->size && to == last->to * last->size) {
            last->size *= axis.size;
        } else if (axis.size > 1) {
            all.each[all.count++] = axis;
        }
    }
    return all;
}

/* The axis along which every run of stored neighbours is whole and has one scale, or NULL. */
static tw_axis *run_axis(const tw_task *t, axes *all) {
    tw_axis *found = NULL;
    bool whole = t->from % TW_RUN == 0 && t->path.root != 2 && t->columns % TW_RUN == 0 &&
                 (t->block_columns % TW_RUN == 0 || t->block_columns >= t->columns);
    for (tw_axis *axis = all->each; axis < all->each + all->count; axis++) {
        if (!found && axis->from == 1 && axis->size % TW_RUN == 0) {
            found = axis;
        } else {
            whole &= axis->from % TW_RUN == 0;
        }
    }
    return whole ? found : NULL;
}

/* Gives the task a thread for each run `along` one of the axes, or else for each element. */
static void share_out(tw_task *t, axes *all, tw_axis *along) {
    t->path.single = !along;
    t->run_stride = along ? along->to : 0;
    if (along) {
        *along = (tw_axis){along->size / TW_RUN, TW_RUN, along->to * TW_RUN};
    }
    t->threads = 1;
    for (unsigned d = 0; d < all->count; d++) {
        t->threads *= all->each[d].size;
        *(d + 1 < all->count ? &t->axes[t->inner_axes++] : &t->outermost) = all->each[d];
    }
    t->blocks = (uint32_t)tw_min((t->threads - 1) / TW_THREADS + 1, MOST_BLOCKS + 1U);
    t->pieces = 1;
}

/* `*packed` is where the piece's bytes start, and then where the next one's do. */
static void describe_piece(const tw_recipe_info *info, const tw_piece *piece, uint64_t *packed,
                           tw_task *t) {
    const tw_coding *c = piece->coding;
    memset(t, 0, sizeof *t);
    t->path.kind = (uint8_t)kind_of(piece);
    t->path.via = (uint8_t)piece->via;
    t->path.dtype = (uint8_t)info->dtype;
    if (c && !c->blocks) {
        describe_coding(c, piece->via ? piece->via : info->dtype, t);
    }
    t->from = c ? piece->first : 0;
    uint64_t *starts[TW_PARTS] = {&t->codes, &t->scales, &t->zeros};
    for (tw_part part = 0; part < TW_PARTS; part++) {
        tw_span span = tw_packed_span(piece, info->rank, part);
        *starts[part] = *packed - (c && span.file ? span.offset - c->parts[part].offset : 0);
        *packed += span.bytes;
    }
    bool one_scale = t->columns && t->block_columns >= t->columns && t->grid_rows == 1;
    if (one_scale && !t->path.swizzled &&
        tw_piece_end(piece, info->rank) <= t->matrix_rows * t->columns) {
        t->columns = t->block_columns = (uint64_t)1 << 63; /* spares every thread a division */
    }
    axes all = axes_of(info, piece, &t->to);
    share_out(t, &all, run_axis(t, &all));
}

/* Makes `next` one more piece of `t`, if it is alike and lies one step further. Experts do. */
static bool fold(tw_task *t, const tw_task *next) {
    tw_task moved;
    memcpy(&moved, next, sizeof moved);
    moved.packed_step = t->pieces > 1 ? t->packed_step : next->codes - t->codes;
    moved.to_step = t->pieces > 1 ? t->to_step : next->to - t->to;
    uint64_t back = t->pieces * moved.packed_step;
    moved.codes -= back;
    moved.scales -= back;
    moved.zeros -= back;
    moved.to -= t->pieces * moved.to_step;
    moved.first_block = t->first_block;
    moved.first_global = t->first_global;
    moved.pieces = t->pieces;
    tw_task stepped = *t;
    stepped.packed_step = moved.packed_step;
    stepped.to_step = moved.to_step;
    if (moved.packed_step > INT64_MAX || memcmp(&moved, &stepped, sizeof moved) != 0) {
        return false;
    }
    *t = stepped;
    t->pieces++;
    return true;
}

/* False if the launch is full. */
static bool add(tw_launch *launch, const tw_task *task, float global) {
    if (launch->global_count == TW_MOST_GLOBALS || task->blocks > MOST_BLOCKS - launch->blocks) {
        return false;
    }
    if (!launch->task_count || !fold(&launch->tasks[launch->task_count - 1], task)) {
        if (launch->task_count == TW_MOST_TASKS) {
            return false;
        }
        tw_task *added = &launch->tasks[launch->task_count++];
        *added = *task;
        added->first_block = launch->blocks;
        added->first_global = launch->global_count;
    }
    launch->globals[launch->global_count++] = global;
    launch->blocks += task->blocks;
    return true;
}

static tw_status add_pieces(const tw_recipe *recipe, tw_launch **launches, tw_error *err) {
    uint64_t packed = 0;
    for (const tw_piece *piece = recipe->pieces; piece < recipe->pieces + recipe->count; piece++) {
        tw_task task;
        describe_piece(&recipe->info, piece, &packed, &task);
        const tw_coding *c = piece->coding;
        float global = c && !c->blocks ? tw_rounded(task.path.narrow, c->global) : 1;
        if (*launches && add(*launches, &task, global)) {
            continue;
        }
        tw_launch *added = new_launch(recipe->count > 1 ? TW_MOST_TASKS : 1);
        TW_TRY(added ? TW_OK : TW_FAIL_ALLOC(err));
        added->next = *launches;
        *launches = added;
        if (!add(added, &task, global)) {
            return TW_FAIL(err, TW_ERR_UNSUPPORTED, "a weight is too large for a GPU's kernel");
        }
    }
    return TW_OK;
}

tw_status tw_launches_make(const tw_recipe *recipe, tw_launch **out, tw_error *err) {
    *out = NULL;
    tw_dtype dtype = recipe->info.dtype;
    if (dtype != TW_F32 && dtype != TW_F16 && dtype != TW_BF16) {
        return TW_FAIL(err, TW_ERR_UNSUPPORTED, "no kernel makes %s", tw_dtype_name(dtype));
    }
    tw_status status = add_pieces(recipe, out, err);
    if (status != TW_OK) {
        tw_launches_free(*out);
        *out = NULL;
    }
    return status;
}

void tw_launch_on_host(const tw_launch *launch, const void *packed, void *result) {
    for (uint32_t block = 0; block < launch->blocks; block++) {
        for (uint32_t thread = 0; thread < TW_THREADS; thread++) {
            tw_widen_thread(launch->tasks, launch->capacity, launch->globals, packed, result, block,
                            thread);
        }
    }
}

tw_launch *tw_launch_sample(const tw_task *like, unsigned capacity, size_t *elements) {
    unsigned tasks = capacity > 1 ? 2 : 1; /* and pieces of each */
    const uint64_t rows = 2, columns = TW_MAX_ROTATION, block = like->path.root ? columns : 16;
    bool turned = like->run_stride > 1;
    tw_task t = {.path = like->path,
                 .zeros = 1,
                 .scales = 2,
                 .columns = columns,
                 .matrix_rows = rows,
                 .block_rows = 1,
                 .block_columns = block,
                 .grid_rows = rows,
                 .grid_columns = columns / block};
    axes all = {.count = 2};
    all.each[turned] = (tw_axis){columns, 1, turned ? rows : 1};
    all.each[!turned] = (tw_axis){rows, columns, turned ? 1 : columns};
    share_out(&t, &all, like->path.single ? NULL : &all.each[turned]);
    t.pieces = tasks;
    t.packed_step = 3;
    t.to_step = rows * columns;
    tw_launch *sample = new_launch(capacity);
    for (; sample && sample->task_count < tasks; t.codes += 2, t.to += tasks * t.to_step) {
        t.first_block = sample->blocks;
        t.first_global = sample->global_count;
        sample->tasks[sample->task_count++] = t;
        sample->blocks += tasks * t.blocks;
        for (unsigned piece = 0; piece < tasks; piece++, sample->global_count++) {
            sample->globals[sample->global_count] = 0.3F + (float)sample->global_count;
        }
    }
    *elements = t.to;
    return sample;
}
