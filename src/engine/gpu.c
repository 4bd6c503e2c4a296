/* A model on a GPU: the memory that its caller gives it, and the order of leases against streams.
 * Its slots and read-ahead are those of any model, with device addresses. */
#include "base/error.h"
#include "base/util.h"
#include "device/device.h"
#include "engine/engine.h"
#include "os/os.h"

#include <stdlib.h>
#include <unistd.h>

tw_status tw_gpu_require(const tw_model *model, tw_error *err) {
    return model->gpu.device ? TW_OK
                             : TW_FAIL(err, TW_ERR_ARGUMENT, "the model was opened without a GPU");
}

/* A failure leaves a context that runs nothing more, so there is nobody to tell. */
static void settle_quietly(tw_device *device, const char *at, uint64_t bytes) {
    tw_status ignored = tw_device_settle(device, at, bytes, NULL);
    (void)ignored;
}

void tw_gpu_stop(tw_model *model) {
    tw_gpu *gpu = &model->gpu;
    if (!gpu->device || gpu->owner != getpid()) {
        return;
    }
    settle_quietly(gpu->device, model->window.base, gpu->window_bytes);
    for (size_t i = 0; i < model->needs.total; i++) {
        if (model->entries[i].place) {
            settle_quietly(gpu->device, model->entries[i].place, tw_need_at(model, i)->bytes);
        }
    }
    tw_device_end_stalls(gpu->device, &gpu->stalls);
    tw_pinned_stop(model);
}

tw_status tw_model_set_window(tw_model *model, void *at, uint64_t bytes, void *stream,
                              tw_error *err) {
    TW_TRY(tw_gpu_require(model, err));
    TW_TRY(tw_device_check_stream(model->gpu.device, stream, err));
    tw_device_guard(model->gpu.device, &(tw_range){at, bytes}, bytes != 0, stream);
    tw_pool_lock();
    bool first = !model->window.base;
    if (first && at) {
        model->window.base = at;
        model->gpu.window_bytes = bytes;
    }
    tw_pool_unlock();
    return first ? TW_OK : TW_FAIL(err, TW_ERR_ARGUMENT, "the model has its window already");
}

/* Sends no more of a slot, unless another caller waits for it. */
static void abandon(tw_slot *slot) {
    if (slot->leases == 1 && (slot->running || slot->queued)) {
        /* Or the end of its last running chunk would pass for the end of the weight. */
        slot->status = TW_ERR_INTERRUPTED;
        tw_work_cancel(slot);
    }
}

/* Detaches a slot that the caller holds, and lets go once no reader can send more of it. */
static void quiet(tw_slot *slot) {
    tw_slot_detach(slot);
    while (slot->running || slot->queued) {
        abandon(slot);
        if (slot->running || slot->queued) {
            tw_pool_wait(&tw_pool.changed, 0.05);
        }
    }
    tw_slot_let_go(slot);
}

tw_status tw_model_place(tw_model *model, size_t index, void *at, void *stream, tw_error *err) {
    TW_TRY(tw_gpu_require(model, err));
    TW_TRY(at ? tw_device_check_stream(model->gpu.device, stream, err) : TW_OK);
    TW_TRY(tw_model_enter(model, &index, 1, err));
    tw_entry *entry = &model->entries[index];
    uint64_t bytes = tw_need_at(model, index)->bytes;
    char *before = entry->place;
    if (at && before) {
        tw_status status = TW_FAIL(err, TW_ERR_ARGUMENT, "%s has a place already", entry->name);
        tw_pool_unlock();
        return status;
    }
    if (at) {
        /* Under the lock, so that no read-ahead sees the place before its guard. */
        tw_device_guard(model->gpu.device, &(tw_range){at, bytes}, bytes != 0, stream);
        entry->uploads++;
        tw_keep_set_dormant(model, (uint32_t)index, false);
    }
    entry->place = at;
    model->gpu.placed += (at ? bytes : 0) - (before ? bytes : 0);
    model->homes_changed = true;
    if (entry->slot && before) {
        tw_slot_hold(entry->slot);
        quiet(entry->slot);
    } else if (entry->slot) {
        tw_slot_detach(entry->slot);
    }
    if (entry->kept && tw_has_other_home(model, index)) {
        tw_keep_give_up(model, (uint32_t)index);
    }
    tw_pool_unlock();
    if (before) {
        settle_quietly(model->gpu.device, before, bytes);
    }
    return TW_OK;
}

static void note_resident(tw_model *model, uint32_t index, unsigned uploads) {
    tw_entry *entry = &model->entries[index];
    model->homes_changed |= entry->uploads < 2 && uploads >= 2;
    entry->uploads = uploads;
    entry->resident = true;
    if (entry->slot && !entry->place) {
        tw_slot_detach(entry->slot);
    }
    tw_keep_set_dormant(model, index, true);
}

static tw_status upload(tw_model *model, const size_t *indices, void *const *to, size_t count,
                        tw_slot **slots, tw_error *err) {
    for (size_t i = 0; i < count; i++) {
        note_resident(model, (uint32_t)indices[i], model->entries[indices[i]].uploads + 1);
    }
    if (model->homes_changed) {
        tw_keep_choose();
    }
    for (size_t i = 0; i < count; i++) {
        const tw_entry *entry = &model->entries[indices[i]];
        if (!tw_need_at(model, indices[i])->bytes) {
            continue;
        }
        TW_TRY(to[i] ? tw_slot_make_at(model, (uint32_t)indices[i], to[i], &slots[i], err)
                     : TW_FAIL(err, TW_ERR_ARGUMENT, "%s has no address to go to", entry->name));
        tw_slot_hold(slots[i]);
    }
    for (size_t i = 0; i < count; i++) {
        TW_TRY(slots[i] ? tw_await(slots[i], err) : TW_OK);
    }
    return TW_OK;
}

static void end_upload(tw_slot **slots, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (slots[i]) {
            abandon(slots[i]);
        }
    }
    for (size_t i = 0; i < count; i++) {
        if (slots[i]) {
            quiet(slots[i]);
        }
    }
}

tw_status tw_model_upload(tw_model *model, const size_t *indices, void *const *to, size_t count,
                          void *stream, tw_error *err) {
    TW_TRY(tw_gpu_require(model, err));
    tw_device *device = model->gpu.device;
    TW_TRY(tw_device_check_stream(device, stream, err));
    /* One guard over all addresses: the next copy waits for it, and the rest follow that one. */
    tw_device_guard(device, &(tw_range){NULL, UINT64_MAX}, count != 0, stream);
    TW_TRY(tw_model_enter(model, indices, count, err));
    tw_slot **slots = tw_os.calloc(count + 1, sizeof(tw_slot *));
    tw_status status = slots ? upload(model, indices, to, count, slots, err) : TW_FAIL_ALLOC(err);
    end_upload(slots, slots ? count : 0);
    free(slots);
    tw_pool_unlock();
    double start = tw_now();
    for (size_t i = 0; i < count; i++) {
        tw_status settled = tw_device_settle(device, to[i], tw_need_at(model, indices[i])->bytes,
                                             status == TW_OK ? err : NULL);
        status = status == TW_OK ? settled : status;
    }
    tw_pool_lock();
    model->totals.stall_seconds += tw_now() - start;
    for (size_t i = 0; i < count && status != TW_OK; i++) {
        model->entries[indices[i]].resident = false;
    }
    tw_pool_unlock();
    return status;
}

static tw_status check_turn(const tw_model *model, const tw_turn *turn, const uint8_t *states,
                            tw_error *err) {
    if ((unsigned)turn->why > TW_TURN_SHORT) {
        return TW_FAIL(err, TW_ERR_ARGUMENT, "%d is not a cause of a turn", (int)turn->why);
    }
    for (size_t i = 0; i < model->needs.count; i++) {
        if (states[i] > TW_STATE_UNMOVABLE) {
            return TW_FAIL(err, TW_ERR_ARGUMENT, "%d, given for %s, is not a state", states[i],
                           model->entries[i].name);
        }
    }
    return TW_OK;
}

tw_status tw_model_turn(tw_model *model, tw_turn *turn, uint8_t *states, tw_error *err) {
    TW_TRY(tw_gpu_require(model, err));
    tw_turn asked = TW_INIT(tw_turn);
    TW_TRY(tw_take_options(&asked, turn, err));
    TW_TRY(check_turn(model, &asked, states, err));
    tw_pool_lock();
    uint64_t none = UINT64_MAX;
    uint64_t *ceiling = &none;
    for (tw_component *each = model->components; each < model->components + model->component_count;
         each++) {
        if ((int64_t)tw_need_at(model, each->first)->component == asked.component) {
            ceiling = &each->ceiling;
        }
    }
    for (uint32_t i = 0; i < model->needs.count; i++) {
        if (states[i] && !model->entries[i].place) {
            note_resident(model, i, (unsigned)tw_max(model->entries[i].uploads, 1));
        } else {
            model->entries[i].resident = false;
        }
    }
    tw_plan_turn(&model->needs, &model->sizing, model->gpu.window_bytes, ceiling, &asked, states);
    for (size_t i = 0; i < model->needs.count; i++) {
        model->entries[i].resident &= states[i] != TW_STATE_STREAMED;
    }
    tw_pool_unlock();
    tw_copy_sized(turn, &asked);
    return TW_OK;
}

tw_status tw_gpu_await(tw_lease *lease, tw_error *err) {
    for (size_t i = 0; i < lease->count; i++) {
        lease->ranges[i] = (tw_range){lease->slots[i]->data, lease->slots[i]->need.bytes};
    }
    tw_gpu *gpu = &lease->model->gpu;
    return tw_device_await(gpu->device, lease->ranges, lease->count, lease->stream, &gpu->stalls,
                           err);
}

void tw_gpu_guard(tw_lease *lease) {
    size_t count = 0;
    for (size_t i = 0; i < lease->count; i++) {
        const tw_slot *slot = lease->slots[i];
        if (slot->need.bytes && (slot->backing == TW_IN_WINDOW || slot->written)) {
            lease->ranges[count++] = lease->ranges[i];
        }
    }
    tw_device_guard(lease->model->gpu.device, lease->ranges, count, lease->stream);
}

tw_status tw_gpu_refuse(const tw_model *model, uint32_t index, tw_error *err) {
    return TW_FAIL(
        err, TW_ERR_BUDGET,
        "%.256s needs %s of the GPU's prefetch buffer, which is %s with %s still held by the "
        "caller. Release some, or raise device_budget",
        model->entries[index].name, tw_size_format(tw_need_at(model, index)->footprint).text,
        tw_size_format(model->gpu.window_bytes).text, tw_size_format(model->window.live).text);
}
