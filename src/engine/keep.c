/* The kept set: which weights stay in clean mappings, across all models of the process. */
#include "base/error.h"
#include "base/util.h"
#include "engine/engine.h"
#include "os/mapping.h"

/* A weight that this many passes have skipped, such as an encoder's while tokens are decoded,
 * gives way to the rest of its component. */
#define RECENT_PASSES 4

typedef enum tier {
    RECENT,
    SKIPPED,
    BY_ROW
} tier;

void tw_keep_give_up(tw_model *model, uint32_t index) {
    tw_entry *entry = &model->entries[index];
    /* A slot that uses the mapping drops the pages itself, when it goes. */
    bool in_use = entry->slot && entry->slot->from_mapping;
    if (entry->kept && tw_is_expert(model, index)) {
        entry->component->experts_kept -= tw_need_at(model, index)->stored;
    }
    entry->kept = false;
    if (entry->cached) {
        entry->cached = false;
        model->mapped -= tw_need_at(model, index)->stored;
        if (!in_use) {
            tw_tidy_drop_later(entry->recipe);
        }
    }
    if (in_use && entry->slot->backing == TW_IN_MAPPING) {
        tw_slot_detach(entry->slot);
    }
}

void tw_keep_mark_cached(tw_model *model, uint32_t index) {
    tw_entry *entry = &model->entries[index];
    if (entry->kept && !entry->cached) {
        entry->cached = true;
        model->mapped += tw_need_at(model, index)->stored;
    }
}

static bool cycles(const tw_model *model, uint32_t index) {
    return !tw_is_owned(model, index) && tw_is_regular(tw_need_at(model, index));
}

void tw_keep_set_dormant(tw_model *model, uint32_t index, bool dormant) {
    tw_entry *entry = &model->entries[index];
    if (entry->dormant != dormant) {
        uint64_t bytes = cycles(model, index) ? tw_need_at(model, index)->bytes : 0;
        entry->component->bytes += dormant ? -bytes : bytes;
        entry->dormant = dormant;
        model->homes_changed = true;
    }
    if (dormant && entry->kept && tw_has_other_home(model, index)) {
        tw_keep_give_up(model, index);
    }
}

void tw_keep_stop(tw_model *model, const tw_error *cause) {
    tw_error_set(tw_notice_new(model, TW_NOTICE_UNMAPPED), "%s. Weights will be %s", cause->message,
                 model->sizing.plan.stays ? "copied into ram" : "read again on every use");
    model->cannot_map = true;
    tw_keep_choose();
}

bool tw_keep_map(tw_model *model, uint32_t index) {
    tw_span span;
    tw_error cause;
    for (size_t i = 0; tw_recipe_span(model->entries[index].recipe, i, &span); i++) {
        if (tw_file_map(span.file, &cause) != TW_OK) {
            tw_keep_stop(model, &cause);
            return false;
        }
    }
    return true;
}

bool tw_may_keep(const tw_model *model, const tw_need *need) {
    tw_host_mode mode = tw_keeping_mode(&model->options, &model->sizing);
    return !model->cannot_map && (mode == TW_HOST_MMAP || (mode == TW_HOST_AUTO && !need->remote));
}

static tier tier_of(const tw_entry *entry, const tw_need *need) {
    if (need->flags & TW_WEIGHT_BY_ROW) {
        return BY_ROW;
    }
    bool recent = entry->component->passes - entry->pass <= RECENT_PASSES;
    return recent && !entry->place && !entry->dormant ? RECENT : SKIPPED;
}

static void choose_in(const tw_component *component, tier which, uint64_t *room) {
    tw_model *model = component->model;
    for (size_t i = component->first; i < component->end; i++) {
        uint32_t index = model->needs.order[i];
        const tw_need *need = tw_need_at(model, index);
        tw_entry *entry = &model->entries[index];
        if (tw_has_other_home(model, index) || tw_is_routed(need) ||
            tier_of(entry, need) != which) {
            continue;
        }
        bool fits = need->stored <= tw_min(*room, model->keep_left);
        if (tw_may_keep(model, need) && (fits || model->options.host_mode == TW_HOST_MMAP)) {
            entry->kept = true;
            *room = tw_less(*room, need->stored);
            model->keep_left = tw_less(model->keep_left, need->stored);
        } else {
            model->rereads = true;
            if (entry->kept) {
                tw_keep_give_up(model, index);
            }
        }
    }
}

/* Decides whether the model needs its window, and what its own budget then leaves for keeping. */
static void prepare(tw_model *model) {
    const tw_options *options = &model->options;
    uint64_t fixed =
        options->ranks * (model->ram_planned + model->sizing.beside + tw_bounce_bytes(model)) +
        tw_max(model->loose_peak[0], model->loose_peak[1]);
    uint64_t budget = options->host_budget ? tw_less(options->host_budget, fixed) : UINT64_MAX;
    uint64_t stored = 0;
    model->streams = model->rereads = model->homes_changed = false;
    for (size_t i = 0; i < model->needs.count; i++) {
        const tw_need *need = tw_need_at(model, i);
        if (!tw_is_owned(model, i) && !model->entries[i].dormant) {
            stored += need->stored;
            model->streams |=
                !(need->flags & TW_WEIGHT_BY_ROW) && !(need->verbatim && tw_may_keep(model, need));
        }
    }
    model->streams |=
        options->host_mode != TW_HOST_MMAP && stored > tw_min(budget, tw_pool.keep_room);
    if (!model->streams && model->window.touched) {
        tw_window_trim(model, 0);
    }
    model->keep_left = tw_less(budget, model->streams ? options->ranks * model->sizing.window : 0);
}

void tw_keep_choose(void) {
    assert(tw_pool_is_held);
    uint64_t room = tw_pool.keep_room;
    tw_model *model;
    LIST_FOREACH (model, &tw_pool.models, link) {
        prepare(model);
    }
    tw_monitor_share_windows();
    LIST_FOREACH (model, &tw_pool.models, link) {
        room = tw_less(room, tw_claim(model));
    }
    tw_component *component;
    TAILQ_FOREACH (component, &tw_pool.components, by_priority) {
        choose_in(component, RECENT, &room);
        uint64_t experts = tw_experts_fit(component, tw_min(room, component->model->keep_left));
        room -= experts;
        component->model->keep_left -= experts;
        choose_in(component, SKIPPED, &room);
    }
    TAILQ_FOREACH (component, &tw_pool.components, by_priority) {
        choose_in(component, BY_ROW, &room);
    }
}

/* A component overtakes one that has run only once, or not since its own last pass began. Two
 * that take turns therefore keep their order, and do not evict each other. */
static void begin_pass(tw_component *component) {
    tw_component *other = TAILQ_FIRST(&tw_pool.components);
    while (other != component && other->passes > 1 && other->last_used > component->pass_began) {
        other = TAILQ_NEXT(other, by_priority);
    }
    if (other != component) {
        TAILQ_REMOVE(&tw_pool.components, component, by_priority);
        TAILQ_INSERT_BEFORE(other, component, by_priority);
    }
    component->passes++;
    component->pass_bytes = 0;
    component->pass_began = tw_pool.clock;
    tw_monitor_end_epoch();
    tw_keep_choose();
}

void tw_keep_note_use(tw_model *model, uint32_t index) {
    tw_entry *entry = &model->entries[index];
    tw_component *component = entry->component;
    component->last_used = ++tw_pool.clock;
    /* A tied weight comes twice in one pass, so a repeat alone does not start the next. */
    if (entry->pass == component->passes &&
        (component->passes == 0 || component->pass_bytes > component->bytes / 2)) {
        begin_pass(component);
    }
    entry->reused |= entry->pass && entry->pass != component->passes;
    entry->pass = component->passes;
    component->pass_bytes += tw_need_at(model, index)->bytes;
}
