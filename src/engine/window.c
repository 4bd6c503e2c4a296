/* The window's space: first fit, eviction, and giving pages back. */
#include "base/util.h"
#include "engine/engine.h"
#include "os/os.h"

#include <sys/mman.h>
#include <unistd.h>

/* Uses after the one at which it was expected, before a slot counts as a wrong guess. */
#define GRACE 8

/* The slot itself if it is in the window. Those that are come first in the list. */
static tw_slot *if_in_window(tw_slot *slot) {
    return slot && slot->backing == TW_IN_WINDOW ? slot : NULL;
}

static uint64_t offset_of(const tw_slot *slot) {
    return (uint64_t)(slot->base - slot->model->window.base);
}

bool tw_window_find(const tw_model *model, uint64_t size, uint64_t *offset, tw_slot **next) {
    if (model->window.trimming) {
        return false;
    }
    *offset = 0;
    *next = TAILQ_FIRST(&model->passing);
    while (if_in_window(*next) && offset_of(*next) - *offset < size) {
        *offset = offset_of(*next) + (*next)->need.footprint;
        *next = TAILQ_NEXT(*next, in_model);
    }
    return *offset + size <= (model->gpu.device ? model->gpu.window_bytes : model->window.limit);
}

static void give_back(tw_model *model, char *base, uint64_t begin, uint64_t end) {
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    begin = tw_round_up(begin, page);
    end = tw_round_down(end, page);
    if (begin < end) {
        tw_pool_begin_io(model);
        tw_os.madvise(base + begin, end - begin, MADV_DONTNEED);
        tw_pool_end_io(model);
    }
}

void tw_window_trim(tw_model *model, uint64_t from) {
    tw_window *window = &model->window;
    if (window->base && !model->gpu.device && from < window->clean) {
        window->trim_from = tw_min(window->trim_from, from);
        tw_pool.trims_due = true;
    }
}

static const tw_slot *first_ending_after(const tw_model *model, uint64_t offset) {
    tw_slot *slot = TAILQ_FIRST(&model->passing);
    while (if_in_window(slot) && offset_of(slot) + slot->need.footprint <= offset) {
        slot = TAILQ_NEXT(slot, in_model);
    }
    return if_in_window(slot);
}

/* Slots may go meanwhile, but none comes. */
static void trim(tw_model *model, uint64_t from) {
    tw_window *window = &model->window;
    window->clean = tw_min(window->clean, from);
    uint64_t at = from;
    for (const tw_slot *slot; (slot = first_ending_after(model, at));) {
        uint64_t gap = at;
        at = offset_of(slot) + slot->need.footprint;
        give_back(model, window->base, gap, offset_of(slot));
    }
    give_back(model, window->base, at, model->sizing.window);
    window->touched = tw_min(window->touched, at);
    window->warm = tw_min(window->warm, tw_max(from, window->live));
}

bool tw_window_tidy(tw_model *model) {
    tw_window *window = &model->window;
    if (window->trimming || (window->trim_from == UINT64_MAX && !model->bounces_idle)) {
        return false;
    }
    window->trimming = true;
    uint64_t from = window->trim_from;
    window->trim_from = UINT64_MAX;
    if (from != UINT64_MAX) {
        trim(model, from);
    }
    bool idle = model->bounces_idle && !model->busy_bounces;
    model->bounces_idle = false;
    if (idle) {
        model->busy_bounces = (1U << model->sizing.bounces) - 1;
        model->bounces_warm = false;
        give_back(model, model->bounces, 0, tw_bounce_bytes(model));
        model->busy_bounces = 0;
        pthread_cond_signal(&tw_pool.work);
    }
    window->trimming = false;
    pthread_cond_broadcast(&tw_pool.changed);
    return true;
}

static bool is_kept_expert(const tw_slot *slot) {
    return slot->used && tw_is_expert(slot->model, slot->index);
}

/* Wrong guesses go first, then what has been used, the least used expert first, and then what is
 * due last. */
static uint64_t worth(const tw_slot *slot) {
    if (slot->used) {
        return 1 + (uint64_t)(1024 * slot->model->entries[slot->index].uses);
    }
    return slot->due + GRACE < slot->model->clock ? 0 : UINT64_MAX - slot->due;
}

static tw_slot *find_victim(const tw_model *model) {
    tw_slot *victim = NULL;
    tw_slot *slot;
    TAILQ_FOREACH (slot, &model->passing, in_model) {
        if (slot->attached && !slot->leases && (!victim || worth(slot) < worth(victim))) {
            victim = slot;
        }
    }
    return victim;
}

bool tw_window_has_victim(const tw_model *model) {
    return find_victim(model) != NULL;
}

bool tw_window_evict(tw_model *model, bool only_stale) {
    tw_slot *victim = find_victim(model);
    if (!victim || (only_stale && worth(victim) > 0 && !is_kept_expert(victim))) {
        return false;
    }
    if (!victim->used) {
        model->depth -= (model->depth + 2) / 4;
    }
    tw_slot_detach(victim);
    return true;
}

void tw_window_rest(tw_model *model) {
    unsigned depth = model->depth;
    while (!model->sizing.plan.device_experts && tw_window_evict(model, false)) {
    }
    model->depth = depth;
    tw_window_trim(model, 0);
    model->bounces_idle = model->bounces_warm;
    tw_pool.trims_due |= model->bounces_idle;
}
