/* Guesses which weights come next, and starts to read them. A wrong guess costs only time. */
#include "base/util.h"
#include "engine/engine.h"

#include <string.h>

/* How far ahead to go with weights that the window's size does not bound. */
#define POPULATE_AHEAD (256 * TW_MIB)
#define OWNED_AHEAD (96 * TW_MIB)
/* In weights: how far back to look for the same weight of an earlier block. */
#define ANALOGY_REACH 128

void tw_ahead_link(tw_model *model) {
    uint32_t next_owned = TW_NO_WEIGHT;
    uint32_t next_lent = TW_NO_WEIGHT;
    /* Twice, so that the last weight that is lent leads to the first. */
    for (int round = 0; round < 2; round++, next_owned = TW_NO_WEIGHT) {
        for (uint32_t i = (uint32_t)model->needs.count; i-- > 0;) {
            tw_entry *entry = &model->entries[i];
            bool owned = tw_is_owned(model, i);
            entry->following = owned ? next_owned : next_lent;
            entry->seen[0].after = entry->seen[1].after = TW_NO_WEIGHT;
            if (owned) {
                next_owned = i;
            } else if (tw_is_regular(tw_need_at(model, i))) {
                next_lent = i;
            }
        }
    }
    model->previous = model->current = model->last_owned = TW_NO_WEIGHT;
    model->depth = TW_MOST_AHEAD;
}

static bool differ_in_numbers_only(const char *a, const char *b) {
    for (;; a++, b++) {
        a += strspn(a, "0123456789");
        b += strspn(b, "0123456789");
        if (*a != *b || !*a) {
            return *a == *b;
        }
    }
}

/* For a weight that has not been used. Blocks often use their weights in another order than they
 * define them, so it takes the step that the same weight of an earlier block took. */
static uint32_t predict_by_analogy(const tw_model *model, uint32_t index) {
    const tw_entry *entries = model->entries;
    for (uint32_t back = 1; back <= tw_min(index, ANALOGY_REACH); back++) {
        const tw_entry *earlier = &entries[index - back];
        if (earlier->seen[0].after == TW_NO_WEIGHT ||
            !differ_in_numbers_only(earlier->name, entries[index].name)) {
            continue;
        }
        size_t next = (size_t)earlier->seen[0].after + back;
        if (next < model->needs.count && !entries[next].delivered && !tw_is_owned(model, next) &&
            tw_is_regular(tw_need_at(model, next))) {
            return (uint32_t)next;
        }
        break;
    }
    return entries[index].following;
}

/* The weight before tells the two uses of a tied weight apart. */
static uint32_t predict(const tw_model *model, uint32_t before, uint32_t index) {
    const tw_entry *entry = &model->entries[index];
    bool older = entry->seen[0].before != before && entry->seen[1].before == before &&
                 entry->seen[1].after != TW_NO_WEIGHT;
    uint32_t after = entry->seen[older].after;
    return after == TW_NO_WEIGHT ? predict_by_analogy(model, index) : after;
}

/* Steps over dormant weights. */
static uint32_t predict_awake(const tw_model *model, uint32_t before, uint32_t index) {
    uint32_t next = predict(model, before, index);
    for (size_t left = model->needs.count; next != TW_NO_WEIGHT && model->entries[next].dormant;
         left--) {
        const tw_entry *entry = &model->entries[next];
        next = entry->seen[0].after == TW_NO_WEIGHT ? entry->following : entry->seen[0].after;
        next = left ? next : TW_NO_WEIGHT;
    }
    return next;
}

void tw_ahead_learn(tw_model *model, uint32_t index) {
    model->clock++;
    const tw_slot *ready = model->entries[index].slot;
    if (ready && !ready->used) {
        model->depth = (unsigned)tw_min(model->depth + 2, TW_MOST_AHEAD);
    }
    if (tw_is_owned(model, index)) {
        model->last_owned = index;
        return;
    }
    model->last_owned = TW_NO_WEIGHT;
    uint32_t last = model->current;
    if (last != TW_NO_WEIGHT) {
        tw_entry *entry = &model->entries[last];
        if (entry->seen[0].before != model->previous) {
            entry->seen[1] = entry->seen[0];
        }
        entry->seen[0].before = model->previous;
        entry->seen[0].after = index;
    }
    model->previous = last;
    model->current = index;
    if (last != TW_NO_WEIGHT && model->entries[last].slot) {
        tw_slot_retire(model->entries[last].slot);
    }
}

/* Sees to it that a weight has a slot, which is expected `steps` uses from now. */
static bool expect(tw_model *model, uint32_t index, unsigned steps) {
    tw_slot *slot = model->entries[index].slot;
    while (!slot) {
        /* A failure here will come again, to a caller that can be told. */
        if (tw_slot_make(model, index, TW_TO_GUESS, false, &slot, NULL) != TW_OK ||
            (!slot && !tw_window_evict(model, true))) {
            return false;
        }
    }
    slot->due = model->clock + steps;
    return true;
}

/* Experts and the other weights each read ahead into half of the window. A slot that had to give
 * way to the other kind would be read twice. */
static bool fits_half(const tw_model *model, uint32_t index, uint64_t *taken) {
    const tw_entry *entry = &model->entries[index];
    const tw_need *need = tw_need_at(model, index);
    bool mapped = entry->kept && need->verbatim && !model->gpu.device;
    *taken += mapped || entry->place ? 0 : need->footprint;
    uint64_t window = model->gpu.device
                          ? tw_less(model->gpu.window_bytes, model->sizing.plan.device_experts)
                          : model->window.limit;
    return *taken <= tw_less(window, model->sizing.least_window) / 2;
}

static void read_expected(tw_model *model) {
    uint64_t taken = 0;
    size_t count = tw_min(model->expected_end - model->expected_first, TW_MOST_AHEAD);
    const uint32_t *indices = count ? model->expected + model->expected_first : NULL;
    /* First, so that none of those that are there gives way to another. */
    for (unsigned steps = 1; steps <= count; steps++) {
        tw_slot *slot = model->entries[indices[steps - 1]].slot;
        if (slot) {
            slot->used = false;
            slot->due = model->clock + steps;
        }
    }
    for (unsigned steps = 1; steps <= count; steps++) {
        uint32_t index = indices[steps - 1];
        if (!fits_half(model, index, &taken) || !expect(model, index, steps)) {
            return;
        }
    }
}

static void read_lent(tw_model *model) {
    uint32_t before = model->previous;
    uint32_t index = model->current;
    uint64_t populating = 0;
    uint64_t taken = 0;
    for (unsigned steps = 1; steps <= model->depth && populating < POPULATE_AHEAD; steps++) {
        uint32_t next = predict_awake(model, before, index);
        if (next == TW_NO_WEIGHT || next == model->current ||
            (model->totals.expert_uses && !fits_half(model, next, &taken)) ||
            !expect(model, next, steps)) {
            return;
        }
        const tw_slot *slot = model->entries[next].slot;
        if (slot->used && !model->streams) {
            return; /* all is mapped, and this has come round to what is already in */
        }
        populating += slot->from_mapping && !slot->used ? slot->need.stored : 0;
        before = index;
        index = next;
    }
}

static void read_owned(tw_model *model) {
    uint32_t index = model->last_owned;
    uint64_t ahead = 0;
    while (model->options.once && tw_window_evict(model, true)) {
    }
    for (unsigned steps = 1; steps <= model->depth; steps++) {
        index = model->entries[index].following;
        if (index == TW_NO_WEIGHT) {
            return;
        }
        if (model->entries[index].delivered || model->entries[index].dormant ||
            tw_is_gathered(model, index) || tw_need_at(model, index)->slices) {
            continue;
        }
        /* One weight of any size may be read ahead, if no more than two such are then alive. */
        uint64_t size = tw_need_at(model, index)->footprint;
        bool first = ahead == 0 && (tw_need_at(model, index)->home != TW_HOME_STREAMED ||
                                    model->loose + size <= 2 * model->sizing.least_window);
        ahead += size;
        if ((ahead > OWNED_AHEAD && !first) || !expect(model, index, steps)) {
            return;
        }
    }
}

void tw_ahead_read(tw_model *model) {
    if (model->closed || !tw_pool.started || model->waiting ||
        (tw_pool.crowded && !model->gpu.device)) {
        return;
    }
    read_expected(model);
    if (model->last_owned != TW_NO_WEIGHT) {
        read_owned(model);
    } else if (model->current != TW_NO_WEIGHT) {
        read_lent(model);
    }
}
