/* The reader threads: they cut each slot's stage into chunks, and run those without the lock. */
#include "base/error.h"
#include "base/util.h"
#include "engine/engine.h"
#include "os/mapping.h"
#include "os/os.h"
#include "os/scratch.h"

/* Large enough for a disk's full rate, and small enough to share one weight among the threads. */
#define CHUNK (4 * TW_MIB)

typedef struct chunk {
    tw_slot *slot;
    tw_stage stage;
    char *mapped; /* where `span` is, to populate it */
    bool cold;
    tw_span span;          /* to populate, read or write */
    uint64_t first, count; /* in elements to convert, or else bytes from the slot's base */
    unsigned bounce;       /* a bit, or 0 */
    tw_reader reader;
    uint64_t bytes_read, bytes_copied;
} chunk;

void tw_work_queue(tw_slot *slot, tw_stage stage) {
    assert(tw_pool_is_held && !slot->queued && !slot->running);
    slot->stage = stage;
    slot->span = slot->at = 0;
    slot->queued = true;
    TAILQ_INSERT_TAIL(&tw_pool.queue, slot, in_queue);
    pthread_cond_signal(&tw_pool.work);
}

void tw_work_cancel(tw_slot *slot) {
    if (slot->queued) {
        TAILQ_REMOVE(&tw_pool.queue, slot, in_queue);
        slot->queued = false;
    }
}

void tw_work_hurry(tw_slot *slot) {
    if (slot->queued) {
        TAILQ_REMOVE(&tw_pool.queue, slot, in_queue);
        TAILQ_INSERT_HEAD(&tw_pool.queue, slot, in_queue);
    }
}

/* Each of these cuts the next chunk, and returns whether more is left. */

static bool cut_span(tw_slot *slot, chunk *next) {
    tw_span span;
    tw_recipe_span(slot->recipe, slot->span, &span);
    uint64_t begin = span.offset + slot->at;
    uint64_t end = tw_min(tw_round_down(begin + CHUNK, TW_HUGE_PAGE), span.offset + span.bytes);
    next->span = (tw_span){span.file, begin, end - begin};
    next->mapped = slot->excerpt ? slot->data + slot->at : span.file->mapping + begin;
    next->cold = !slot->model->entries[slot->index].cached;
    slot->at += end - begin;
    if (slot->at == span.bytes) {
        slot->span++;
        slot->at = 0;
    }
    return tw_recipe_span(slot->recipe, slot->span, &span);
}

static bool cut_range(tw_slot *slot, uint64_t total, uint64_t step, chunk *next) {
    next->first = slot->at;
    next->count = tw_min(step, total - slot->at);
    slot->at += next->count;
    return slot->at < total;
}

static bool cut_elements(tw_slot *slot, chunk *next) {
    tw_model *model = slot->model;
    uint64_t stored = CHUNK / 2;
    if (tw_needs_bounce(slot)) {
        unsigned number = (unsigned)__builtin_ctz(~model->busy_bounces);
        next->bounce = 1U << number;
        model->busy_bounces |= next->bounce;
        model->bounces_warm = true;
        next->reader = (tw_reader){.buffer = model->bounces + number * model->sizing.bounce_size,
                                   .capacity = model->sizing.bounce_size};
        /* A whole number of the buffer's loads, so that the last is not a sliver. */
        stored = CHUNK / model->sizing.bounce_size * tw_reader_reach(&next->reader);
    }
    uint64_t total = slot->need.bytes / tw_item_size(tw_recipe_describe(slot->recipe)->dtype);
    uint64_t grain = tw_recipe_grain(slot->recipe);
    double elements = (double)stored * (double)total / (double)slot->need.stored;
    uint64_t step = tw_round_down(tw_min((uint64_t)elements, CHUNK), grain);
    return cut_range(slot, total, tw_max(step, grain), next);
}

static bool cut(tw_slot *slot, chunk *next) {
    *next = (chunk){.slot = slot, .stage = slot->stage};
    if (slot->stage == TW_POPULATING) {
        return cut_span(slot, next);
    }
    if (slot->stage == TW_SPILLING) {
        next->span.file = slot->model->entries[slot->index].component->spill;
        next->span.offset = slot->spill_offset;
    } else if (slot->need.verbatim) {
        tw_recipe_span(slot->recipe, 0, &next->span);
    } else {
        return cut_elements(slot, next);
    }
    return cut_range(slot, slot->need.footprint, CHUNK, next);
}

static tw_slot *first_runnable(void) {
    tw_slot *slot;
    TAILQ_FOREACH (slot, &tw_pool.queue, in_queue) {
        const tw_model *model = slot->model;
        bool all_busy = model->busy_bounces + 1 == 1U << model->sizing.bounces;
        if (slot->stage != TW_FILLING || !tw_needs_bounce(slot) || !all_busy) {
            break;
        }
    }
    return tw_pool.forking ? NULL : slot;
}

static tw_status run_for_gpu(chunk *work, tw_error *err) {
    if (work->stage == TW_SPILLING) {
        return tw_spill_chunk(work->slot, &work->span, work->first, work->count, &work->bytes_read,
                              err);
    }
    TW_TRY(tw_send_chunk(work->slot, work->first, work->count, &work->reader, &work->bytes_copied,
                         err));
    work->bytes_read = work->reader.bytes_read;
    return TW_OK;
}

static tw_status run(chunk *work, tw_error *err) {
    const tw_slot *slot = work->slot;
    const tw_span *span = &work->span;
    assert(!tw_pool_is_held); /* invariant 1 */
    if (slot->model->gpu.device && work->stage != TW_POPULATING) {
        return run_for_gpu(work, err);
    }
    if (work->stage == TW_SPILLING) {
        return tw_scratch_write(span->file, span->offset + work->first, work->count,
                                slot->base + work->first, err);
    }
    if (work->stage == TW_POPULATING) {
        work->bytes_read = work->cold ? span->bytes : 0;
        TW_TRY(
            tw_file_populate(span->file, work->mapped, span->offset, span->bytes, work->cold, err));
        return tw_file_check(span->file, err);
    }
    if (slot->need.verbatim) {
        uint64_t skew = slot->need.skew;
        work->bytes_read =
            tw_min(work->first + work->count, skew + span->bytes) - tw_max(work->first, skew);
        TW_TRY(tw_file_read_direct(span->file, span->offset - skew + work->first, work->count,
                                   slot->base + work->first, err));
    } else {
        if (slot->from_mapping) {
            TW_TRY(tw_recipe_check(slot->recipe, err));
        }
        size_t item = tw_item_size(tw_recipe_describe(slot->recipe)->dtype);
        TW_TRY(tw_recipe_fill(slot->recipe, work->first, work->count,
                              slot->data + work->first * item, &work->reader, err));
        work->bytes_read = work->reader.bytes_read;
    }
    return tw_recipe_check(slot->recipe, err);
}

static void end_stage(tw_slot *slot) {
    if (slot->stage == TW_POPULATING) {
        if (slot->recipe == slot->model->entries[slot->index].recipe) {
            tw_keep_mark_cached(slot->model, slot->index);
        }
        if (slot->backing != TW_IN_MAPPING) {
            tw_work_queue(slot, TW_FILLING);
            /* It was first in line when its last stage ran. */
            tw_work_hurry(slot);
            return;
        }
    }
    if (!slot->from_mapping && !slot->excerpt) {
        tw_notice_buffered(slot->model, slot->recipe);
    }
    tw_slot_mark_filled(slot);
}

static void fail(tw_slot *slot, tw_status status, const tw_error *err) {
    tw_work_cancel(slot);
    slot->status = status;
    slot->error = tw_os.realloc(NULL, sizeof *err);
    if (slot->error) {
        *slot->error = *err;
    }
}

void tw_work_done(tw_slot *slot, tw_status status, const tw_error *err) {
    if (status != TW_OK && slot->status == TW_OK) {
        fail(slot, status, err);
    }
    if (--slot->running || slot->queued) {
        return;
    }
    if (slot->stage == TW_SPILLING) {
        tw_narrow_end(slot);
    } else if (slot->status != TW_OK) {
        slot->stage = TW_FAILED;
    } else if (slot->attached || slot->leases) {
        end_stage(slot);
    }
    if (slot->leases) {
        pthread_cond_broadcast(&tw_pool.changed);
    }
    tw_slot_settle(slot);
}

static void run_next(tw_slot *slot) {
    tw_model *model = slot->model;
    chunk work;
    if (!cut(slot, &work)) {
        tw_work_cancel(slot);
    }
    assert(!tw_pool.forking); /* invariant 7 */
    slot->running++;
    if (first_runnable()) {
        pthread_cond_signal(&tw_pool.work);
    }
    tw_error err;
    tw_pool_begin_io(model);
    tw_status status = run(&work, &err);
    tw_pool_end_io(model);
    model->busy_bounces &= ~work.bounce;
    if (status == TW_OK) {
        model->totals.bytes_read += work.bytes_read;
        model->totals.bytes_copied += work.bytes_copied;
        model->totals.bytes_written += work.stage == TW_SPILLING ? work.count : 0;
    }
    tw_work_done(slot, status, &err);
}

void *tw_reader_run(void *unused) {
    tw_pool_lock();
    while (!tw_pool.stopping) {
        if (tw_tidy() || tw_pinned_shed()) {
            continue;
        }
        tw_slot *slot = first_runnable();
        if (slot) {
            run_next(slot);
        } else {
            pthread_cond_wait(&tw_pool.work, &tw_pool.lock);
        }
    }
    tw_pool_unlock();
    return unused;
}
