/* Every wait that a caller can have: for room, and for bytes. */
#include "base/error.h"
#include "base/util.h"
#include "engine/budget.h"
#include "engine/engine.h"
#include "os/os.h"

#include <stdio.h>

#define POLL_SECONDS 0.05
/* How long another thread may keep the room that a caller needs, with no release. */
#define PATIENCE_SECONDS 60.0

/* Waits for some change, or a short while. Lets go of the lock. */
static tw_status wait_a_while(tw_model *model, double *next_poll, tw_error *err) {
    double start = tw_now();
    *next_poll = *next_poll > 0 ? *next_poll : start + POLL_SECONDS;
    tw_pool_wait(&tw_pool.changed, POLL_SECONDS);
    double now = tw_now();
    model->totals.stall_seconds += now - start;
    if (!model->options.interrupted || now < *next_poll) {
        return tw_pool_wake(model, err);
    }
    *next_poll = now + POLL_SECONDS;
    tw_pool_unlock();
    bool interrupted = model->options.interrupted();
    tw_pool_lock();
    /* The callback may have forked, and a child has no readers yet. */
    return interrupted ? TW_FAIL(err, TW_ERR_INTERRUPTED, "the wait for a weight was interrupted")
                       : tw_pool_wake(model, err);
}

/* Whether a slot that nobody wants any more is still being read or written. */
static bool is_draining(const tw_model *model) {
    const tw_slot *slot;
    TAILQ_FOREACH (slot, &model->passing, in_model) {
        if (!slot->attached && !slot->leases) {
            return true;
        }
    }
    return model->window.trimming;
}

void tw_slot_hold(tw_slot *slot) {
    if (slot->leases < TW_COUNT(slot->holders)) {
        slot->holders[slot->leases] = pthread_self();
    }
    slot->leases++;
}

/* A lease may be released by another thread than its holder, so `holders` is only a guide. */
void tw_slot_let_go(tw_slot *slot) {
    assert(tw_pool_is_held && slot->leases);
    size_t last = --slot->leases;
    for (size_t i = 0; i < last && last < TW_COUNT(slot->holders); i++) {
        if (pthread_equal(slot->holders[i], pthread_self())) {
            slot->holders[i] = slot->holders[last];
            break;
        }
    }
    if (slot->orphaned && !slot->leases) {
        slot->orphaned = false;
        slot->model->orphaned -= slot->need.footprint;
    }
    tw_narrow_commit(slot);
    tw_slot_retire(slot);
}

static bool is_held_by(const tw_slot *slot, pthread_t thread) {
    for (size_t i = 0; i < tw_min(slot->leases, TW_COUNT(slot->holders)); i++) {
        if (pthread_equal(thread, slot->holders[i])) {
            return true;
        }
    }
    return false;
}

static bool is_held_by_waiter(const tw_slot *slot) {
    const tw_waiter *waiter;
    LIST_FOREACH (waiter, &tw_pool.waiters, link) {
        if (is_held_by(slot, waiter->thread)) {
            return true;
        }
    }
    return false;
}

static void set_crowded(tw_waiter *waiter, bool crowded) {
    tw_pool.crowded += (unsigned)crowded - waiter->crowded;
    waiter->crowded = crowded;
}

static void stop_waiting(tw_waiter *waiter) {
    set_crowded(waiter, false);
    waiter->model->waiting--;
    LIST_REMOVE(waiter, link);
    if (waiter->model->waiting) {
        pthread_cond_broadcast(&tw_pool.changed);
    }
}

/* The child may still use and release the leases of those threads, so their slots stay. */
void tw_forget_other_threads(void) {
    for (tw_waiter *waiter = LIST_FIRST(&tw_pool.waiters), *next; waiter; waiter = next) {
        next = LIST_NEXT(waiter, link);
        if (!pthread_equal(waiter->thread, pthread_self())) {
            stop_waiting(waiter);
        }
    }
    tw_model *model;
    LIST_FOREACH (model, &tw_pool.models, link) {
        tw_slot *slot;
        TAILQ_FOREACH (slot, &model->passing, in_model) {
            if (slot->leases > is_held_by(slot, pthread_self()) && !slot->orphaned) {
                slot->orphaned = true;
                model->orphaned += slot->need.footprint;
            }
        }
    }
}

/* Whether some slot is held only by threads that are not waiting for room, as the caller is. */
static bool may_be_released(const tw_model *model) {
    const tw_slot *slot;
    TAILQ_FOREACH (slot, &model->passing, in_model) {
        if (slot->leases && !slot->orphaned && !is_held_by_waiter(slot)) {
            return true;
        }
    }
    return false;
}

static tw_status refuse(const tw_model *model, uint32_t index, tw_error *err) {
    if (model->gpu.device) {
        return tw_gpu_refuse(model, index, err);
    }
    bool by_setting;
    uint64_t allowance = tw_allowance(model, &by_setting);
    uint64_t retained = model->window.live + model->loose;
    char what[400];
    size_t used = (size_t)snprintf(what, sizeof what, "%.256s", model->entries[index].name);
    if (retained) {
        snprintf(what + used, sizeof what - used,
                 ", with the %s of weights that the caller still holds,",
                 tw_size_format(retained).text);
    }
    return tw_fail_budget(what, retained + tw_need_at(model, index)->footprint, allowance,
                          by_setting ? model->options.host_budget : 0, err);
}

/* The last resort before a wait or a refusal: take back all that is idle, and look afresh. */
static tw_status scrape(tw_error *err) {
    tw_model *model;
    LIST_FOREACH (model, &tw_pool.models, link) {
        tw_window_rest(model);
    }
    tw_tidy();
    return tw_monitor_sample(err);
}

/* Whether another model's memory is about to come free. With `patient` false, those that keep it
 * are not waited for again until they release something. */
static bool others_may_free(const tw_model *model, bool patient) {
    bool any = false;
    tw_model *other;
    LIST_FOREACH (other, &tw_pool.models, link) {
        if (other != model && !other->gpu.device && !other->stuck &&
            (is_draining(other) || may_be_released(other))) {
            other->stuck = !patient;
            any = patient;
        }
    }
    return any;
}

/* Only the earliest of a model's waiters may hold part of a group while it waits, so that two
 * never stand in each other's way. */
static bool must_yield(const tw_waiter *waiter) {
    for (const tw_waiter *earlier = waiter; (earlier = LIST_NEXT(earlier, link));) {
        if (earlier->model == waiter->model && (earlier->group || waiter->group)) {
            return true;
        }
    }
    return false;
}

static bool awaits_a_yield(const tw_waiter *waiter) {
    for (const tw_waiter *later = LIST_FIRST(&tw_pool.waiters); later != waiter;
         later = LIST_NEXT(later, link)) {
        if (later->model == waiter->model && later->group && !later->yields) {
            return true;
        }
    }
    return false;
}

static tw_status try_for_slot(tw_model *model, uint32_t index, bool take, bool insist,
                              tw_slot **out, tw_error *err) {
    *out = take ? NULL : model->entries[index].slot;
    if (*out) {
        return TW_OK;
    }
    bool too_large = tw_need_at(model, index)->footprint > model->window.limit;
    bool stuck = !tw_window_has_victim(model) && !is_draining(model);
    tw_purpose lend = too_large || stuck ? TW_TO_OVERFLOW : TW_TO_LEND;
    return tw_slot_make(model, index, take ? TW_TO_TAKE : lend, insist, out, err);
}

/* Tries ever costlier ways to get room. Each round starts over, as a wait may change anything.
 * `*out` is NULL, with TW_OK, if the waiter must yield. */
static tw_status make_room(tw_waiter *waiter, uint32_t index, bool take, tw_slot **out,
                           tw_error *err) {
    tw_model *model = waiter->model;
    double next_poll = 0;
    double deadline = 0;
    uint64_t releases = 0;
    for (bool scraped = false;;) {
        tw_tidy(); /* so that memory which counts as free is */
        TW_TRY(try_for_slot(model, index, take, false, out, err));
        if (*out) {
            return TW_OK;
        }
        if (!model->window.trimming && tw_window_evict(model, false)) {
            continue;
        }
        if (must_yield(waiter)) {
            return TW_OK;
        }
        if (!is_draining(model) && !awaits_a_yield(waiter)) {
            uint64_t total =
                model->window.live + model->loose + tw_need_at(model, index)->footprint;
            set_crowded(waiter, !model->gpu.device && tw_is_crowded(model, total));
            if (!scraped) {
                scraped = true;
                TW_TRY(scrape(err));
                continue;
            }
            if (deadline == 0 || releases != model->releases) {
                releases = model->releases;
                deadline = tw_now() + PATIENCE_SECONDS;
            }
            bool patient = tw_now() <= deadline;
            if (!(waiter->crowded && others_may_free(model, patient)) &&
                !(patient && may_be_released(model))) {
                TW_TRY(try_for_slot(model, index, take, true, out, err));
                return *out ? TW_OK : refuse(model, index, err);
            }
        }
        TW_TRY(wait_a_while(model, &next_poll, err));
        scraped = false;
    }
}

static tw_status reserve_missing(tw_waiter *waiter, const size_t *indices, size_t count, bool take,
                                 tw_slot **slots, tw_error *err) {
    for (size_t i = 0; i < count && !waiter->yields; i++) {
        if (!slots[i]) {
            TW_TRY(make_room(waiter, (uint32_t)indices[i], take, &slots[i], err));
            waiter->yields = !slots[i];
            if (slots[i]) {
                tw_slot_hold(slots[i]);
            }
        }
    }
    return TW_OK;
}

/* Frees the part of the window that an unfinished group holds. False if it holds none. */
static bool give_back(tw_slot **slots, size_t count) {
    bool any = false;
    for (size_t i = 0; i < count; i++) {
        if (slots[i] && slots[i]->listed) {
            if (slots[i]->leases == 1) {
                tw_slot_detach(slots[i]);
            }
            tw_slot_let_go(slots[i]);
            slots[i] = NULL;
            any = true;
        }
    }
    return any;
}

static tw_status yield(tw_waiter *waiter, tw_slot **slots, size_t count, tw_error *err) {
    give_back(slots, count);
    pthread_cond_broadcast(&tw_pool.changed);
    double next_poll = 0;
    while (must_yield(waiter)) {
        TW_TRY(wait_a_while(waiter->model, &next_poll, err));
    }
    waiter->yields = false;
    return TW_OK;
}

tw_status tw_reserve(tw_model *model, const size_t *indices, size_t count, bool take,
                     tw_slot **slots, tw_error *err) {
    tw_waiter waiter = {.thread = pthread_self(), .model = model, .group = count > 1};
    LIST_INSERT_HEAD(&tw_pool.waiters, &waiter, link);
    model->waiting++;
    tw_status status = TW_OK;
    for (bool again = true, repacked = false; again;) {
        status = reserve_missing(&waiter, indices, count, take, slots, err);
        if (waiter.yields) {
            status = yield(&waiter, slots, count, err);
            again = status == TW_OK;
        } else {
            /* A group may only be in its own way, by slots scattered over the window. */
            again = status == TW_ERR_BUDGET && !repacked && give_back(slots, count);
            repacked = true;
        }
    }
    stop_waiting(&waiter);
    return status;
}

tw_status tw_await(tw_slot *slot, tw_error *err) {
    double next_poll = 0;
    while (slot->stage < TW_READY) {
        if (slot->backing == TW_IN_HEAP && !slot->running) {
            tw_gather(slot);
        } else {
            TW_TRY(wait_a_while(slot->model, &next_poll, err));
        }
    }
    if (slot->stage != TW_FAILED) {
        return TW_OK;
    }
    tw_slot_detach(slot);
    if (!slot->error) {
        return TW_FAIL(err, slot->status, "reading %s failed, and then an allocation did",
                       slot->model->entries[slot->index].name);
    }
    if (err) {
        *err = *slot->error;
    }
    return slot->status;
}
