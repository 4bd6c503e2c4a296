/* Weights that only some tokens use: the entries of stacks, and which experts are kept. */
#include "base/error.h"
#include "base/util.h"
#include "engine/engine.h"
#include "os/os.h"

#include <stdlib.h>

/* Counts are halved once the average expert has been used this often. */
#define HALF_LIFE 2
/* By how many uses a newcomer must lead. Passes that use every expert then displace none. */
#define LEAD 1.0F
/* The coldest of this many kept experts gives way. */
#define SAMPLE 64

static tw_status list_slices(tw_model *model, uint32_t stack, size_t *next, tw_error *err) {
    tw_entry *whole = &model->entries[stack];
    const tw_need *all = tw_need_at(model, stack);
    whole->first_slice = (uint32_t)*next;
    for (uint32_t number = 0; number < all->slices; number++, ++*next) {
        tw_entry *entry = &model->entries[*next];
        *entry = (tw_entry){
            .name = whole->name, .component = whole->component, .following = TW_NO_WEIGHT};
        TW_TRY(tw_recipe_slice(whole->recipe, number, &entry->recipe, err));
        tw_need *need = &model->needs.of[*next];
        *need = (tw_need){.bytes = entry->recipe->info.bytes,
                          .widened = all->widened / all->slices,
                          .component = all->component,
                          .flags = (all->flags ^ TW_WEIGHT_STACKED) | TW_WEIGHT_EXPERT};
        tw_need_describe(need, entry->recipe);
    }
    return TW_OK;
}

tw_status tw_experts_list(tw_model *model, tw_error *err) {
    size_t next = model->needs.count;
    for (size_t c = 0; c < model->component_count; c++) {
        tw_component *component = &model->components[c];
        component->first_slice = next;
        for (size_t i = component->first; i < component->end; i++) {
            const tw_need *need = tw_need_at(model, i);
            model->experts += tw_max(need->slices, tw_is_routed(need));
            TW_TRY(list_slices(model, (uint32_t)i, &next, err));
        }
        component->end_slice = next;
    }
    return TW_OK;
}

void tw_experts_adopt_plan(tw_model *model) {
    for (size_t i = 0; i < model->needs.count; i++) {
        const tw_need *all = tw_need_at(model, i);
        for (uint32_t number = 0; number < all->slices && tw_is_owned(model, i); number++) {
            tw_need *need = &model->needs.of[model->entries[i].first_slice + number];
            need->home = all->home == TW_HOME_MAPPED && !need->verbatim ? TW_HOME_RAM : all->home;
        }
    }
}

size_t tw_model_expert(const tw_model *model, size_t index, size_t number) {
    bool exists = index < model->needs.count && number < tw_need_at(model, index)->slices;
    return exists ? model->entries[index].first_slice + number : SIZE_MAX;
}

tw_status tw_model_expect(tw_model *model, const size_t *indices, size_t count, tw_error *err) {
    TW_TRY(tw_model_enter(model, indices, count, err));
    uint32_t *expected = tw_os.realloc(model->expected, (count + 1) * sizeof *expected);
    if (expected) {
        model->expected = expected;
        model->expected_first = model->expected_end = 0;
        for (size_t i = 0; i < count; i++) {
            expected[model->expected_end] = (uint32_t)indices[i];
            model->expected_end += tw_is_expert(model, indices[i]);
        }
        tw_ahead_read(model);
    }
    tw_pool_unlock();
    return expected ? TW_OK : TW_FAIL_ALLOC(err);
}

static void fade(tw_model *model) {
    model->uses_since_fading = 0;
    for (size_t i = 0; i < model->needs.total; i++) {
        model->entries[i].uses /= 2;
        model->entries[i].fetches /= 2;
    }
}

void tw_experts_note_use(tw_model *model, uint32_t index) {
    tw_entry *entry = &model->entries[index];
    entry->uses++;
    entry->fetches += model->gpu.device && entry->slot && entry->slot->served ? 0.0F : 1.0F;
    model->totals.expert_uses++;
    if (++model->uses_since_fading >= HALF_LIFE * model->experts) {
        fade(model);
    }
    for (size_t at = model->expected_first; at < model->expected_end; at++) {
        if (model->expected[at] == index) {
            model->expected_first = at + 1;
            break;
        }
    }
}

/* The component must have some that are kept. */
static uint32_t find_cold(tw_component *component) {
    const tw_model *model = component->model;
    size_t listed = component->end - component->first;
    size_t count = listed + component->end_slice - component->first_slice;
    uint32_t cold = TW_NO_WEIGHT;
    for (size_t looked = 0, found = 0; looked < count && found < SAMPLE; looked++) {
        size_t at = component->hand = (component->hand + 1) % count;
        at += at < listed ? component->first : component->first_slice - listed;
        const tw_entry *entry = &model->entries[at];
        if (entry->kept && tw_is_expert(model, at) &&
            (found++ == 0 || entry->fetches < model->entries[cold].fetches)) {
            cold = (uint32_t)at;
        }
    }
    return cold;
}

void tw_experts_admit(tw_model *model, uint32_t index) {
    tw_entry *entry = &model->entries[index];
    tw_component *component = entry->component;
    const tw_need *need = tw_need_at(model, index);
    if (entry->kept || tw_has_other_home(model, index) || !tw_may_keep(model, need) ||
        need->stored > component->expert_room) {
        return;
    }
    while (need->stored > tw_less(component->expert_room, component->experts_kept)) {
        uint32_t cold = find_cold(component);
        if (entry->fetches <= model->entries[cold].fetches + LEAD) {
            return;
        }
        tw_keep_give_up(model, cold);
    }
    entry->kept = true;
    component->experts_kept += need->stored;
}

uint64_t tw_experts_fit(tw_component *component, uint64_t room) {
    tw_model *model = component->model;
    uint64_t all = 0;
    for (size_t i = component->first; i < component->end; i++) {
        const tw_need *need = tw_need_at(model, i);
        bool wanted = tw_is_routed(need) && !tw_has_other_home(model, i);
        all += wanted && tw_may_keep(model, need) ? need->stored : 0;
        model->rereads |= wanted && (all > room || !tw_may_keep(model, need));
    }
    bool unbounded = model->options.host_mode == TW_HOST_MMAP && !model->cannot_map;
    component->expert_room = unbounded ? UINT64_MAX : model->cannot_map ? 0 : room;
    while (component->experts_kept > component->expert_room) {
        tw_keep_give_up(model, find_cold(component));
    }
    return tw_min(tw_max(all, component->experts_kept), room);
}
