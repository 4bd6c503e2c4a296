/* Makes and frees slots, and keeps the count of the memory that they hold. */
#include "base/error.h"
#include "base/util.h"
#include "engine/engine.h"
#include "os/mapping.h"
#include "os/os.h"

#include <stdlib.h>

/* A weight in the heap starts where it would in a mapping, modulo this. */
#define HEAP_ALIGN ((uint64_t)64)
#define MOST_EXCERPTS ((size_t)2 * TW_MOST_MAPPINGS)

static bool has_own_memory(const tw_slot *slot) {
    return slot->backing != TW_IN_WINDOW && slot->backing != TW_IN_MAPPING &&
           slot->backing != TW_IN_PLACE;
}

/* A mapping for good, which is no part of the kept set. */
static bool is_plain(const tw_slot *slot) {
    return slot->backing == TW_IN_MAPPING && !slot->from_mapping;
}

/* What a slot with memory of its own counts for, outside the ram home. */
static uint64_t loose_size(const tw_slot *slot) {
    if (!has_own_memory(slot) || tw_is_in_ram(slot)) {
        return 0;
    }
    return slot->backing == TW_IN_HEAP ? slot->need.bytes : slot->need.footprint;
}

/* Loose slots may use the room of the window's free pages, which must then be given back. */
static void make_way_for_loose(tw_model *model) {
    if (model->loose && model->window.touched + model->loose > tw_allowance(model, NULL)) {
        tw_window_trim(model, 0);
    }
}

static tw_status put_in_window(tw_slot *slot, uint64_t offset, tw_slot *next, tw_error *err) {
    tw_model *model = slot->model;
    tw_window *window = &model->window;
    if (!window->base && !model->gpu.device) {
        TW_TRY(tw_memory_map(model->sizing.window, &window->base, err));
    }
    slot->base = window->base + offset;
    /* Invariant 2: the range is nobody else's. */
    assert(!window->trimming);
    assert(!next || next->backing != TW_IN_WINDOW ||
           slot->base + slot->need.footprint <= next->base);
    slot->listed = true;
    if (next) {
        TAILQ_INSERT_BEFORE(next, slot, in_model);
    } else {
        TAILQ_INSERT_TAIL(&model->passing, slot, in_model);
    }
    window->live += slot->need.footprint;
    if (!model->gpu.device) {
        window->touched = tw_max(window->touched, offset + slot->need.footprint);
    }
    return TW_OK;
}

static tw_status put_apart(tw_slot *slot, tw_error *err) {
    tw_model *model = slot->model;
    if (slot->backing == TW_IN_HEAP) {
        slot->base = tw_os.realloc(NULL, slot->need.bytes + 2 * HEAP_ALIGN);
        TW_TRY(slot->base ? TW_OK : TW_FAIL_ALLOC(err));
    } else {
        TW_TRY(tw_memory_map(slot->need.footprint, &slot->base, err));
    }
    if (tw_is_in_ram(slot)) {
        model->ram += slot->need.bytes;
    } else {
        slot->listed = true;
        TAILQ_INSERT_TAIL(&model->passing, slot, in_model);
    }
    model->loose += loose_size(slot);
    return TW_OK;
}

static char *data_of(const tw_slot *slot) {
    if (slot->model->gpu.device) {
        return slot->base;
    }
    if (slot->backing == TW_IN_HEAP) {
        return tw_align(slot->base, HEAP_ALIGN) + slot->need.skew % HEAP_ALIGN;
    }
    if (slot->backing == TW_IN_MAPPING) {
        return slot->excerpt->data;
    }
    return slot->base + slot->need.skew;
}

/* Gives `draft` a mapping of its own, so that a write to it reaches no other weight or model. If
 * that fails, the model maps nothing from then on. */
static bool map_excerpt(tw_slot *draft) {
    tw_span span;
    tw_error cause;
    tw_recipe_span(draft->recipe, 0, &span);
    bool all_mapped =
        draft->model->sizing.plan.stays || draft->model->options.host_mode == TW_HOST_MMAP;
    if (!draft->model->cannot_map && tw_excerpt_map(span.file, span.offset, span.bytes, all_mapped,
                                                    &draft->excerpt, &cause) != TW_OK) {
        tw_keep_stop(draft->model, &cause);
    }
    return draft->excerpt != NULL;
}

/* Decides whether `draft` is a mapping, is made from one, or neither. */
static void choose_source(tw_slot *draft, bool may_map) {
    tw_model *model = draft->model;
    tw_entry *entry = &model->entries[draft->index];
    if (tw_is_owned(model, draft->index)) {
        if (draft->need.home == TW_HOME_MAPPED && !map_excerpt(draft)) {
            draft->need.home = model->needs.of[draft->index].home = TW_HOME_RAM;
            model->ram_pending += entry->was_read ? 0 : draft->need.bytes;
        }
    } else if (may_map && entry->kept) {
        bool as_stored = draft->need.verbatim && !model->gpu.device;
        draft->from_mapping = as_stored ? map_excerpt(draft) : tw_keep_map(model, draft->index);
    }
}

/* Chooses `draft`'s backing. False if there is no room for it. */
static bool choose_backing(tw_slot *draft, tw_purpose purpose, bool insist, uint64_t *offset,
                           tw_slot **next) {
    tw_model *model = draft->model;
    const tw_need *need = &draft->need;
    uint64_t size = need->footprint;
    if (model->gpu.device) {
        tw_send_prepare(draft);
        draft->backing = draft->base ? TW_IN_PLACE : TW_IN_WINDOW;
        return draft->base || tw_window_find(model, size, offset, next);
    }
    if (draft->excerpt) {
        draft->backing = TW_IN_MAPPING;
        return true;
    }
    if (tw_is_owned(model, draft->index) || purpose == TW_TO_TAKE) {
        draft->backing = tw_is_gathered(model, draft->index) ? TW_IN_HEAP : TW_IN_PAGES;
        if (need->home == TW_HOME_RAM) {
            return true;
        }
        size = loose_size(draft);
    } else if (tw_window_find(model, size, offset, next)) {
        draft->backing = TW_IN_WINDOW;
        insist |= *offset + size <= model->window.touched; /* it takes no new page */
    } else if (purpose == TW_TO_OVERFLOW) {
        draft->backing = TW_IN_OVERFLOW;
    } else {
        return false;
    }
    uint64_t total = model->window.live + model->loose + size;
    return total <= tw_allowance(model, NULL) && (insist || !tw_is_crowded(model, total));
}

static void start(tw_slot *slot) {
    tw_model *model = slot->model;
    tw_entry *entry = &model->entries[slot->index];
    /* Invariant 4, and 5: the file's own mapping, whose pages are dropped, is never lent. */
    assert(model->gpu.device || !slot->listed ||
           model->window.live + model->loose <= tw_allowance(model, NULL));
    assert((slot->backing == TW_IN_MAPPING) == (slot->excerpt != NULL));
    tw_recipe_retain(slot->recipe);
    model->gpu.ram_users += slot->uses_ram;
    model->slots++;
    tw_pool.excerpts += slot->excerpt != NULL;
    slot->data = data_of(slot);
    if (slot->attached) {
        entry->slot = slot;
    }
    if (tw_is_expert(model, slot->index)) {
        model->totals.expert_reads += !(slot->from_mapping && entry->cached);
        model->totals.expert_copies += model->gpu.device != NULL;
    }
    if (slot->excerpt || (slot->from_mapping && !entry->cached)) {
        tw_work_queue(slot, TW_POPULATING);
    } else if (slot->backing != TW_IN_HEAP) {
        tw_work_queue(slot, TW_FILLING);
    }
}

static tw_status make(tw_model *model, uint32_t index, tw_purpose purpose, bool insist, char *at,
                      tw_slot **out, tw_error *err) {
    assert(tw_pool_is_held); /* invariant 1 */
    *out = NULL;
    const tw_entry *entry = &model->entries[index];
    tw_slot draft = {.model = model,
                     .index = index,
                     .recipe = entry->recipe,
                     .need = *tw_need_at(model, index),
                     .base = at ? at : entry->place,
                     .stage = TW_FILLING,
                     .attached = purpose != TW_TO_TAKE,
                     .due = model->clock};
    if (draft.attached && tw_is_expert(model, index)) {
        tw_experts_admit(model, index);
    }
    choose_source(&draft, draft.attached || at);
    uint64_t offset = 0;
    tw_slot *next = NULL;
    if (!choose_backing(&draft, purpose, insist, &offset, &next)) {
        return TW_OK;
    }
    if (tw_needs_bounce(&draft) && !model->bounces) {
        TW_TRY(tw_memory_map(tw_bounce_bytes(model), &model->bounces, err));
    }
    tw_slot *slot = tw_os.realloc(NULL, sizeof *slot);
    if (!slot) {
        tw_excerpt_unmap(draft.excerpt);
        return TW_FAIL_ALLOC(err);
    }
    *slot = draft;
    tw_status status = TW_OK;
    if (slot->backing == TW_IN_WINDOW) {
        status = put_in_window(slot, offset, next, err);
    } else if (has_own_memory(slot)) {
        status = put_apart(slot, err);
    }
    if (status != TW_OK) {
        free(slot);
        return status;
    }
    start(slot);
    make_way_for_loose(model);
    if (model->loose > model->loose_peak[0]) {
        model->loose_peak[0] = model->loose;
        if (model->mapped && model->loose > model->loose_peak[1]) {
            tw_keep_choose();
        }
    }
    *out = slot;
    return TW_OK;
}

tw_status tw_slot_make(tw_model *model, uint32_t index, tw_purpose purpose, bool insist,
                       tw_slot **out, tw_error *err) {
    return make(model, index, purpose, insist, NULL, out, err);
}

tw_status tw_slot_make_at(tw_model *model, uint32_t index, char *at, tw_slot **out, tw_error *err) {
    return make(model, index, TW_TO_TAKE, true, at, out, err);
}

static void leave_ram_home(tw_slot *slot) {
    slot->model->gpu.ram_users -= slot->uses_ram;
    slot->uses_ram = false;
}

void tw_slot_mark_filled(tw_slot *slot) {
    assert(slot->status == TW_OK && !slot->running && !slot->queued); /* invariant 3 */
    leave_ram_home(slot);
    tw_model *model = slot->model;
    slot->stage = TW_READY;
    slot->filled = true;
    model->loose_filled += loose_size(slot);
    model->mapped += is_plain(slot) ? slot->need.stored : 0;
    if (slot->backing == TW_IN_WINDOW && !model->gpu.device) {
        uint64_t end = (uint64_t)(slot->base - model->window.base) + slot->need.footprint;
        model->window.warm =
            tw_min(tw_max(model->window.warm, end), model->window.warm + slot->need.footprint);
    }
    tw_entry *entry = &model->entries[slot->index];
    if (tw_is_in_ram(slot) && !entry->was_read) {
        /* A stack and its experts may both be read. */
        model->ram_pending = tw_less(model->ram_pending, slot->need.bytes);
    }
    entry->was_read = true;
    entry->ram_copy_whole |= slot->ram_copy != NULL;
    slot->from_mapping &= slot->backing != TW_IN_PLACE; /* it stays, and needs the pages no more */
}

void tw_slot_unlist(tw_slot *slot) {
    if (slot->listed) {
        TAILQ_REMOVE(&slot->model->passing, slot, in_model);
        slot->listed = false;
    }
}

static void free_slot(tw_slot *slot) {
    tw_model *model = slot->model;
    /* Invariants 1, 2 and 6. */
    assert(tw_pool_is_held && model->slots);
    assert(!slot->attached && !slot->leases && !slot->running && !slot->queued &&
           slot->stage != TW_SPILLING);
    assert(!slot->recipe || slot->recipe->references > 0);
    slot->litter = (tw_litter){.excerpt = slot->excerpt, .recipe = slot->recipe};
    leave_ram_home(slot);
    tw_slot_unlist(slot);
    if (slot->backing == TW_IN_WINDOW) {
        model->window.live -= slot->need.footprint;
        model->window.clean = UINT64_MAX;
        make_way_for_loose(model);
    } else if (slot->backing == TW_IN_HEAP) {
        free(slot->base);
    } else if (has_own_memory(slot)) {
        slot->litter.pages = slot->base;
        slot->litter.bytes = slot->need.footprint;
    }
    tw_pool.excerpts -= slot->excerpt != NULL;
    model->mapped -= is_plain(slot) && slot->filled ? slot->need.stored : 0;
    model->ram -= tw_is_in_ram(slot) ? slot->need.bytes : 0;
    model->loose -= loose_size(slot);
    model->loose_filled -= slot->filled ? loose_size(slot) : 0;
    if (slot->from_mapping && !model->closed) {
        const tw_entry *entry = &model->entries[slot->index];
        slot->litter.drop = !entry->kept || entry->recipe != slot->recipe;
    }
    free(slot->error);
    model->slots--;
    /* Most slots are in the window, and leave nothing slow behind. */
    if (slot->backing == TW_IN_WINDOW && !slot->litter.drop && slot->recipe->references > 1) {
        tw_recipe_free(slot->recipe);
        free(slot);
    } else {
        tw_tidy_later(&slot->litter);
    }
    if (model->waiting || tw_pool.crowded) {
        pthread_cond_broadcast(&tw_pool.changed);
    }
}

void tw_slot_settle(tw_slot *slot) {
    if (slot->attached || slot->leases || slot->stage == TW_SPILLING) {
        return;
    }
    tw_work_cancel(slot);
    if (!slot->running) {
        free_slot(slot);
    }
}

void tw_slot_detach(tw_slot *slot) {
    if (slot->attached) {
        slot->model->entries[slot->index].slot = NULL;
        slot->attached = false;
    }
    tw_slot_settle(slot);
}

void tw_slot_retire(tw_slot *slot) {
    /* Near the kernel's limit on mappings, a kept weight is mapped anew for each use. */
    bool passes = slot->backing == TW_IN_WINDOW || slot->backing == TW_IN_OVERFLOW ||
                  (slot->excerpt && slot->from_mapping && tw_pool.excerpts > MOST_EXCERPTS);
    bool stays =
        slot->model->sizing.plan.device_experts && tw_is_routed(&slot->need) && !slot->need.slices;
    if (passes && !stays && slot->used && !slot->leases && slot->index != slot->model->current) {
        tw_slot_detach(slot);
    } else {
        tw_slot_settle(slot);
    }
}
