/* Writes a weight to a spill file on its second pass, if it is used in a narrower dtype than it is
 * stored in, or is a slice of columns. From then on that file is the weight's source. */
#include "base/error.h"
#include "engine/engine.h"
#include "os/scratch.h"

static void give_up(tw_model *model, const tw_error *cause) {
    tw_error_set(tw_notice_new(model, TW_NOTICE_NO_SPILL),
                 "weights will be converted again on every use: %s",
                 cause ? cause->message : "a write to the spill file failed");
    model->options.spill_dir = NULL;
}

static bool is_to_spill(const tw_model *model, size_t index) {
    return tw_need_at(model, index)->narrows && !tw_is_owned(model, index) &&
           tw_need_at(model, index)->home < TW_HOME_RAM;
}

/* Each component has a file of its own, so one that runs only once reserves nothing. */
static void reserve(tw_component *component) {
    tw_model *model = component->model;
    uint64_t bytes = 0;
    for (size_t i = component->first; i < component->end; i++) {
        bytes += is_to_spill(model, i) ? tw_need_at(model, i)->footprint : 0;
    }
    tw_file *file;
    tw_error cause;
    component->reserving = true;
    tw_pool_begin_io(model);
    tw_status status = tw_scratch_open(model->spill_dir, bytes, &file, &cause);
    tw_pool_end_io(model);
    component->reserving = false;
    component->spill = file;
    if (status != TW_OK) {
        give_up(model, &cause);
    }
}

static bool is_due(const tw_slot *slot) {
    const tw_model *model = slot->model;
    const tw_entry *entry = &model->entries[slot->index];
    return model->options.spill_dir && entry->reused && !entry->spilled && !slot->written &&
           slot->backing != TW_IN_PLACE && is_to_spill(model, slot->index);
}

void tw_narrow_begin(tw_slot *slot) {
    tw_entry *entry = &slot->model->entries[slot->index];
    tw_component *component = entry->component;
    if (is_due(slot) && !component->spill && !component->reserving) {
        reserve(component);
    }
    if (!is_due(slot) || !component->spill) {
        return;
    }
    entry->spilled = true;
    slot->spill_offset = component->spill_used;
    component->spill_used += slot->need.footprint;
    tw_work_queue(slot, TW_SPILLING);
}

static void switch_source(const tw_slot *slot) {
    tw_model *model = slot->model;
    tw_entry *entry = &model->entries[slot->index];
    const tw_recipe_info *info = tw_recipe_describe(slot->recipe);
    tw_recipe *narrow;
    tw_error cause;
    if (tw_recipe_at(entry->component->spill, slot->spill_offset, info->dtype, info->rank,
                     info->shape, &narrow, &cause) != TW_OK) {
        give_up(model, &cause);
        return;
    }
    bool kept = entry->kept;
    tw_keep_give_up(model, slot->index);
    tw_recipe_free(entry->recipe);
    entry->recipe = narrow;
    entry->kept = kept;
    tw_need_describe(&model->needs.of[slot->index], narrow);
}

void tw_narrow_commit(tw_slot *slot) {
    if (slot->spilled && !slot->leases) {
        slot->spilled = false;
        if (!slot->written && slot->model->options.spill_dir) {
            switch_source(slot);
        }
    }
}

void tw_narrow_end(tw_slot *slot) {
    if (slot->status != TW_OK) {
        give_up(slot->model, slot->error);
    }
    slot->spilled = slot->status == TW_OK;
    tw_narrow_commit(slot);
    /* The weight itself is whole either way. */
    slot->stage = TW_READY;
}

void tw_narrow_stop(tw_model *model) {
    model->options.spill_dir = NULL;
    for (tw_slot *slot = TAILQ_FIRST(&model->passing), *next; slot; slot = next) {
        next = TAILQ_NEXT(slot, in_model);
        if (slot->stage == TW_SPILLING) {
            tw_work_cancel(slot);
            slot->stage = slot->running ? TW_SPILLING : TW_READY;
            tw_slot_settle(slot);
        }
    }
}
