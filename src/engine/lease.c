/* Acquire, take, forget and release. One weight is lent as a group of one. */
#include "base/error.h"
#include "base/util.h"
#include "engine/engine.h"
#include "os/os.h"

#include <stdlib.h>

static uint64_t leased_bytes(const tw_model *model) {
    uint64_t bytes = 0;
    const tw_slot *slot;
    TAILQ_FOREACH (slot, &model->passing, in_model) {
        bytes += slot->leases ? slot->need.footprint : 0;
    }
    return bytes;
}

static bool takes_window(const tw_model *model, size_t index) {
    const tw_entry *entry = &model->entries[index];
    if (model->gpu.device) {
        return !entry->place;
    }
    return model->options.once ||
           !(tw_is_owned(model, index) || (entry->kept && tw_need_at(model, index)->verbatim));
}

static bool is_roomy(const tw_model *model, const size_t *indices, size_t count) {
    uint64_t all = 0;
    uint64_t footprints = 0;
    uint64_t widened = 0;
    for (size_t i = 0; i < count; i++) {
        const tw_need *need = tw_need_at(model, indices[i]);
        all += need->bytes;
        footprints += takes_window(model, indices[i]) ? need->footprint : 0;
        widened += need->widened;
    }
    const tw_plan *plan = &model->sizing.plan;
    bool gpu = model->gpu.device;
    uint64_t window = gpu ? model->gpu.window_bytes : model->window.limit;
    uint64_t budget = gpu ? plan->device_budget : plan->budget / model->options.ranks;
    if (footprints + widened > window / 2 || all > tw_max(window / 2, budget / 4)) {
        return false;
    }
    return !footprints || leased_bytes(model) + footprints + model->sizing.least_window <=
                              (gpu ? window : tw_allowance(model, NULL));
}

/* Before any room is made, so that no member is evicted for another. */
static void hold_existing(tw_lease *lease, const size_t *indices, bool take) {
    tw_model *model = lease->model;
    for (size_t i = 0; i < lease->count; i++) {
        tw_slot *slot = model->entries[indices[i]].slot;
        bool usable = slot && (!take || (tw_is_owned(model, indices[i]) && !slot->leases &&
                                         slot->backing != TW_IN_HEAP));
        if (usable) {
            tw_slot_hold(lease->slots[i] = slot);
        }
    }
}

static void learn(tw_model *model, const size_t *indices, size_t count, bool take) {
    bool lent = false;
    for (size_t i = 0; i < count; i++) {
        uint32_t index = (uint32_t)indices[i];
        model->entries[index].resident = false;
        tw_keep_set_dormant(model, index, false);
        model->entries[index].delivered = true;
        if (tw_is_owned(model, index)) {
            tw_ahead_learn(model, index);
        } else if (tw_is_routed(tw_need_at(model, index))) {
            model->clock += i == 0;
            tw_keep_note_use(model, index);
        } else if (!take && index != model->current) {
            lent = true;
            tw_ahead_learn(model, index);
            tw_keep_note_use(model, index);
        }
    }
    if (lent) {
        model->last_owned = TW_NO_WEIGHT;
    }
    if (model->homes_changed) {
        tw_keep_choose();
    }
}

static tw_status fill(tw_lease *lease, const size_t *indices, bool take, tw_error *err) {
    tw_model *model = lease->model;
    hold_existing(lease, indices, take);
    learn(model, indices, lease->count, take);
    TW_TRY(tw_reserve(model, indices, lease->count, take, lease->slots, err));
    for (size_t i = lease->count; i-- > 0;) {
        tw_slot *slot = lease->slots[i];
        if (tw_is_expert(model, indices[i])) {
            tw_experts_note_use(model, (uint32_t)indices[i]);
        }
        slot->used = slot->served = true;
        if (take) {
            tw_slot_detach(slot);
        }
        if (slot->stage < TW_READY) {
            tw_work_hurry(slot);
        }
    }
    tw_ahead_read(model);
    for (size_t i = 0; i < lease->count; i++) {
        TW_TRY(tw_await(lease->slots[i], err));
    }
    for (size_t i = 0; i < lease->count; i++) {
        tw_slot *slot = lease->slots[i];
        assert(slot->stage == TW_READY || slot->stage == TW_SPILLING); /* invariant 3 */
        if (take) {
            tw_slot_unlist(slot);
            /* So that the files can close while the caller keeps the weight. */
            tw_recipe_free(slot->recipe);
            slot->recipe = NULL;
        } else {
            tw_narrow_begin(slot);
        }
    }
    return TW_OK;
}

static void empty(tw_lease *lease) {
    for (size_t i = 0; i < lease->count; i++) {
        tw_slot *slot = lease->slots[i];
        if (slot && slot->stage == TW_FAILED) {
            tw_slot_detach(slot);
        }
        if (slot) {
            tw_slot_let_go(slot);
        }
    }
    lease->model->releases++;
    lease->model->stuck = false;
    if (tw_pool.crowded && !lease->model->gpu.device && !lease->model->closed) {
        tw_window_rest(lease->model); /* or it would only take the same pages again */
    }
    if (lease->model->waiting || tw_pool.crowded) {
        pthread_cond_broadcast(&tw_pool.changed);
    }
}

/* A mapping follows its file, so each use looks again. */
static tw_status check_files(const tw_lease *lease, tw_error *err) {
    tw_checked checked;
    checked.count = 0;
    for (size_t i = 0; i < lease->count; i++) {
        const tw_slot *slot = lease->slots[i];
        TW_TRY(slot->excerpt && slot->recipe ? tw_check_once(&checked, slot->recipe, err) : TW_OK);
    }
    return TW_OK;
}

static tw_lease *new_lease(tw_model *model, size_t count, void *stream) {
    size_t each = sizeof(tw_slot *) + (model->gpu.device ? sizeof(tw_range) : 0);
    tw_lease *lease = tw_os.calloc(1, sizeof *lease + count * each);
    if (lease) {
        *lease = (tw_lease){model, stream, (tw_range *)(lease->slots + count), count};
    }
    return lease;
}

static tw_status lend(tw_model *model, const size_t *indices, size_t count, unsigned flags,
                      bool take, void *stream, tw_lease **out, tw_error *err) {
    *out = NULL;
    TW_TRY(model->gpu.device ? tw_device_check_stream(model->gpu.device, stream, err) : TW_OK);
    TW_TRY(tw_model_enter(model, indices, count, err));
    if (flags & TW_GROUP_IF_ROOMY && !is_roomy(model, indices, count)) {
        tw_pool_unlock();
        return TW_OK;
    }
    tw_lease *lease = new_lease(model, count, stream);
    tw_status status =
        lease ? fill(lease, indices, take || model->options.once, err) : TW_FAIL_ALLOC(err);
    if (lease && status != TW_OK) {
        empty(lease);
    }
    tw_pool_unlock();
    if (status != TW_OK) {
        free(lease);
        return status;
    }
    status = model->gpu.device ? tw_gpu_await(lease, err) : check_files(lease, err);
    if (status != TW_OK) {
        tw_lease_release(lease);
        return status;
    }
    *out = lease;
    return TW_OK;
}

tw_status tw_model_acquire_group(tw_model *model, const size_t *indices, size_t count,
                                 unsigned flags, void *stream, void **addresses, tw_lease **out,
                                 tw_error *err) {
    *out = NULL;
    if (flags & ~(unsigned)TW_GROUP_IF_ROOMY) {
        return TW_FAIL(err, TW_ERR_ARGUMENT, "%u is not a set of TW_GROUP flags", flags);
    }
    TW_TRY(lend(model, indices, count, flags, false, stream, out, err));
    for (size_t i = 0; *out && i < count; i++) {
        addresses[i] = (*out)->slots[i]->data;
    }
    return TW_OK;
}

static tw_status lend_on_host(tw_model *model, size_t index, bool take, tw_lease **out,
                              tw_error *err) {
    *out = NULL;
    return model->gpu.device
               ? TW_FAIL(err, TW_ERR_ARGUMENT, "the model is on a GPU: use tw_model_acquire_on")
               : lend(model, &index, 1, 0, take, NULL, out, err);
}

tw_status tw_model_acquire(tw_model *model, size_t index, tw_lease **out, tw_error *err) {
    return lend_on_host(model, index, false, out, err);
}

tw_status tw_model_take(tw_model *model, size_t index, tw_lease **out, tw_error *err) {
    return lend_on_host(model, index, true, out, err);
}

tw_status tw_model_acquire_on(tw_model *model, size_t index, void *stream, tw_lease **out,
                              tw_error *err) {
    *out = NULL;
    TW_TRY(tw_gpu_require(model, err));
    return lend(model, &index, 1, 0, false, stream, out, err);
}

/* Only slots are lent. The file's own mapping and the pinned ram home never differ from the
 * source, so they need no more than a dormant weight gets. */
void tw_model_forget(tw_model *model, size_t index) {
    if (index >= model->needs.total) {
        return;
    }
    tw_pool_lock();
    tw_entry *entry = &model->entries[index];
    tw_slot *slot;
    TAILQ_FOREACH (slot, &model->passing, in_model) {
        if (slot->index == index) {
            slot->written = true;
        }
    }
    if (entry->slot) {
        entry->slot->written = true;
        tw_slot_detach(entry->slot);
    }
    entry->uploads = 0;
    tw_keep_set_dormant(model, (uint32_t)index, true);
    tw_pool_unlock();
}

void *tw_lease_data(const tw_lease *lease) {
    return lease->count ? lease->slots[0]->data : NULL;
}

void tw_lease_release(tw_lease *lease) {
    /* Only slots keep a closed model alive. */
    if (lease && lease->count) {
        tw_model *model = lease->model;
        if (model->gpu.device) {
            tw_gpu_guard(lease);
        }
        tw_pool_lock();
        size_t slots = model->slots;
        empty(lease);
        if (model->slots < slots && !tw_pool.asleep) {
            tw_ahead_read(model);
        }
        tw_model_unlock(model);
    }
    free(lease);
}
