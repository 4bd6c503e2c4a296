/* Chooses the homes and the window. docs/memory.md says what users see of that. */
#include "plan/plan.h"

#include "base/util.h"
#include "recipe/recipe.h"

/* Enough read-ahead to keep a fast disk busy while small weights are used. */
#define AMPLE_WINDOW (96 * TW_MIB)

typedef struct census {
    uint64_t weights, experts, ram;
    uint64_t plain;      /* mapped for good */
    uint64_t passing;    /* the footprints of all that may pass through the window */
    uint64_t largest[3]; /* of those */
    uint64_t stored;     /* the sum over all that are not in ram */
    bool converts;       /* some weight needs a bounce buffer */
    bool lendable;       /* all that may pass through the window can be lent from a mapping */
} census;

void tw_note_largest(uint64_t largest[3], uint64_t size) {
    for (size_t i = 0; i < 3; i++) {
        uint64_t smaller = tw_min(size, largest[i]);
        largest[i] = tw_max(size, largest[i]);
        size = smaller;
    }
}

static census take_census(const tw_needs *needs, bool once) {
    census all = {.lendable = true};
    for (size_t i = 0; i < needs->count; i++) {
        const tw_need *need = &needs->of[i];
        all.weights += need->bytes;
        all.experts += tw_is_routed(need) ? need->bytes : 0;
        all.converts |= !need->verbatim && need->bytes;
        if (need->home != TW_HOME_STREAMED) {
            *(need->home == TW_HOME_RAM ? &all.ram : &all.plain) += need->bytes;
            continue;
        }
        all.stored += need->stored;
        uint64_t footprint = need->flags & TW_WEIGHT_BY_ROW && !once ? 0 : need->footprint;
        all.passing += footprint;
        all.lendable &= need->verbatim || !footprint;
        tw_note_largest(all.largest, once || !footprint ? footprint : need->unit);
    }
    return all;
}

/* An operator takes a bias or scales together with its weight. */
uint64_t tw_least_window(uint64_t largest, uint64_t sum) {
    uint64_t beside = tw_min(largest / 16, 32 * TW_MIB) + 4 * TW_IO_ALIGN;
    return tw_min(largest + tw_round_up(beside, TW_IO_ALIGN), sum);
}

uint64_t tw_ram_by_choice(uint64_t room, uint64_t weights) {
    return tw_less(room, weights) / 2;
}

/* What one rank holds by our choice. */
typedef struct choice {
    uint64_t share; /* of the budget */
    uint64_t spare; /* that part of it which is above the floor */
    /* For these weights and the window together: half of the room that the caller's own demands
     * leave. Each rule stays within it, so their sum does not outrun a growing limit either. */
    uint64_t half;
    uint64_t held;
    uint64_t two_blocks; /* before any is held */
} choice;

typedef enum kind {
    ANY,
    UNROUTED,
    REMOTE,
    UNMAPPABLE
} kind;

static bool is_of_kind(const tw_need *need, kind which) {
    if (which == UNROUTED) {
        return !tw_is_routed(need);
    }
    return which == ANY || need->remote ||
           (which == UNMAPPABLE && (!need->verbatim || need->bytes <= TW_TINY_WEIGHT));
}

/* Moves weights of at most `largest` bytes to ram, until `most` bytes are held in all. */
static void hold(tw_needs *needs, kind which, uint64_t largest, uint64_t most, choice *made) {
    for (size_t i = 0; i < needs->count; i++) {
        tw_need *need = &needs->of[needs->order[i]];
        if (need->home != TW_HOME_RAM && is_of_kind(need, which) && need->bytes <= largest &&
            made->held + need->bytes <= most) {
            need->home = TW_HOME_RAM;
            made->held += need->bytes;
        }
    }
}

/* A weight far larger than the rest, such as a language model's head, would take its room in the
 * window anyway, so holding it saves its reads for next to nothing. Not so in a pipeline, whose
 * components take turns in the window. */
static void hold_outlier(tw_needs *needs, const census *all, choice *made) {
    uint64_t outlier = all->largest[0];
    uint64_t next = all->largest[1];
    bool streams = all->ram + all->stored > made->share;
    if (!streams || outlier <= 3 * next || outlier > made->share / 2 ||
        made->held + 3 * next > made->spare || made->held + outlier + 2 * next > made->half ||
        tw_component_end(needs, 0) < needs->count) {
        return;
    }
    for (size_t i = 0; i < needs->count; i++) {
        tw_need *need = &needs->of[i];
        if (need->footprint == outlier && need->home != TW_HOME_RAM && tw_is_regular(need)) {
            need->home = TW_HOME_RAM;
            made->held += need->bytes;
            made->spare += outlier - 3 * next; /* the floor had room for it */
        }
    }
}

/* Which weights need ram if the model is to stay: those that cannot have a mapping of their own. */
static kind kind_to_copy(const tw_needs *needs, uint64_t *bytes) {
    size_t mappings = 0;
    uint64_t sums[2] = {0};
    for (size_t i = 0; i < needs->count; i++) {
        const tw_need *need = &needs->of[i];
        bool mappable = !is_of_kind(need, UNMAPPABLE);
        mappings += mappable && need->home != TW_HOME_RAM;
        sums[mappable] += need->home == TW_HOME_RAM ? 0 : need->bytes;
    }
    *bytes = sums[0] + (mappings > TW_MOST_MAPPINGS ? sums[1] : 0);
    return mappings > TW_MOST_MAPPINGS ? ANY : UNMAPPABLE;
}

static void choose_ram(tw_needs *needs, const tw_options *options, const tw_means *means,
                       const census *all, choice *made) {
    bool copies = options->host_mode == TW_HOST_AUTO && !means->shared;
    bool whole = copies && all->weights + (all->converts ? TW_READER_LEAST : 0) <= made->share;
    uint64_t to_copy;
    kind copied = kind_to_copy(needs, &to_copy);
    /* These copies cannot give way, so they start only where the model is half the room. */
    uint64_t ample = tw_ram_by_choice(means->room, 2 * all->weights);
    if (whole && all->weights <= means->room / 2 && to_copy <= ample) {
        hold(needs, copied, UINT64_MAX, ample, made);
        for (size_t i = 0; i < needs->count; i++) {
            needs->of[i].home = needs->of[i].home == TW_HOME_RAM ? TW_HOME_RAM : TW_HOME_MAPPED;
        }
        return;
    }
    uint64_t small = tw_min(tw_min(made->share / 8, all->weights / 32), made->spare / 2);
    for (uint64_t size = TW_SMALL_WEIGHT >> 8; size <= TW_SMALL_WEIGHT; size *= 4) {
        hold(needs, UNROUTED, size, small, made);
    }
    if (!copies) {
        return;
    }
    uint64_t before = made->held;
    hold_outlier(needs, all, made);
    /* Or others would fill its part once it is no longer held, and the window grow as well. */
    ample += made->held - before;
    /* Remote files are not mapped, so a copy is the only way to keep their weights. */
    uint64_t window = tw_min(tw_max(3 * all->largest[0], AMPLE_WINDOW), made->share / 2);
    hold(needs, REMOTE, UINT64_MAX, tw_less(tw_min(made->spare, made->half), window), made);
    if (whole) {
        hold(needs, copied, UINT64_MAX, tw_min(ample, made->spare), made);
    }
}

void tw_size_bounces(tw_sizing *sizing, uint64_t room, uint64_t share, uint64_t weights) {
    uint64_t most =
        tw_min(tw_min(room, share / 16), tw_min(weights / 8, TW_MOST_BOUNCES * TW_READER_MOST));
    sizing->bounces = (unsigned)tw_max(tw_min(most / TW_READER_LEAST, TW_MOST_BOUNCES), 1);
    sizing->bounce_size =
        tw_max(tw_round_down(most / sizing->bounces, TW_IO_ALIGN), TW_READER_LEAST);
}

static void size_window(const tw_options *options, const census *all, const choice *made,
                        tw_sizing *sizing) {
    uint64_t share = made->share;
    uint64_t room = share - all->ram - all->plain;
    sizing->least_window = tw_least_window(all->largest[0], all->passing);
    if (all->converts) {
        tw_size_bounces(sizing, room - sizing->least_window, share, all->weights);
    }
    uint64_t bounce = sizing->bounces * sizing->bounce_size;
    uint64_t wanted = tw_max(all->largest[0] + all->largest[1] + all->largest[2], AMPLE_WINDOW);
    if (!options->once) {
        /* Two blocks, from where they are a sixteenth of the budget, with a ramp up to there. If
         * nothing is kept, a larger window takes nothing away. */
        uint64_t blocks = made->two_blocks;
        uint64_t early = options->host_mode == TW_HOST_STREAM ? 0 : tw_less(16 * blocks, share);
        wanted = tw_max(wanted, tw_less(blocks, early / 8));
    }
    uint64_t allowed =
        tw_less(tw_min(tw_min(share / 2, room), tw_less(made->half, made->held)), bounce);
    wanted = tw_round_down(tw_min(tw_min(wanted, all->passing), allowed), TW_IO_ALIGN);
    sizing->window = tw_max(wanted, sizing->least_window);
    sizing->plan.window = sizing->window + bounce;
}

/* In which round a weight gets what room is left. */
static unsigned round_of(const tw_need *need) {
    return need->flags & TW_WEIGHT_BY_ROW ? 2 : tw_is_routed(need);
}

void tw_choose_mapped(tw_needs *needs, tw_host_mode mode, uint64_t room, bool narrowed,
                      tw_plan *plan) {
    plan->mapped = plan->streamed = plan->read_per_pass = plan->read_per_token = plan->spill = 0;
    for (unsigned round = 0; round < 3; round++) {
        for (size_t i = 0; i < needs->count; i++) {
            tw_need *need = &needs->of[needs->order[i]];
            if (need->home >= TW_HOME_RAM || round_of(need) != round) {
                continue;
            }
            bool spilled = narrowed && need->narrows;
            uint64_t cost = spilled ? need->bytes : need->stored;
            bool may = mode == TW_HOST_AUTO && (spilled || !need->remote);
            bool whole = mode == TW_HOST_MMAP || (may && cost <= room);
            uint64_t kept = whole ? cost : may && need->slices ? room : 0;
            uint64_t read = need->flags & TW_WEIGHT_BY_ROW ? 0 : cost - kept;
            need->home = whole ? TW_HOME_MAPPED : TW_HOME_STREAMED;
            room = tw_less(room, kept);
            plan->mapped += kept;
            plan->streamed += cost - kept;
            plan->read_per_pass += read;
            plan->read_per_token += tw_per_token(need, read);
            plan->spill += spilled ? need->footprint : 0;
        }
    }
}

uint64_t tw_mapped_per_token(const tw_needs *needs) {
    uint64_t bytes = 0;
    for (const tw_need *need = needs->of; need < needs->of + needs->count; need++) {
        bytes += need->home == TW_HOME_MAPPED ? tw_per_token(need, need->stored) : 0;
    }
    return bytes;
}

static void choose_kept(tw_needs *needs, const tw_options *options, const tw_means *means,
                        const census *all, tw_sizing *sizing) {
    tw_plan *plan = &sizing->plan;
    tw_host_mode mode = options->once ? TW_HOST_STREAM : options->host_mode;
    uint64_t room = means->budget - means->ranks * (all->ram + plan->window);
    uint64_t windowless = room + means->ranks * sizing->window;
    if (all->lendable && (all->stored <= windowless || mode == TW_HOST_MMAP)) {
        tw_choose_mapped(needs, mode, windowless, false, plan);
        if (plan->streamed == 0) {
            plan->window -= sizing->window;
            room = windowless;
        }
    }
    tw_choose_mapped(needs, mode, room, false, plan);
    if (mode == TW_HOST_AUTO && plan->read_per_pass && options->spill_dir) {
        tw_choose_mapped(needs, mode, room, true, plan);
    }
    if (options->once || plan->mapped > room) {
        /* A cyclic scan that does not fit defeats the kernel's eviction. */
        plan->read_per_pass = all->stored;
        plan->read_per_token += tw_mapped_per_token(needs);
    }
}

tw_sizing tw_plan_solve(tw_needs *needs, const tw_options *options, tw_means means) {
    /* Ranks share a weight's pages, but each has columns of its own. */
    for (size_t i = 0; i < needs->count && (means.shared || means.ranks > 1); i++) {
        needs->of[i].narrows &= needs->of[i].has_gaps;
    }
    if (tw_is_for_gpu(options)) {
        return tw_plan_solve_gpu(needs, options, means);
    }
    bool pinned = options->host_mode == TW_HOST_PINNED && !options->once;
    for (size_t i = 0; i < needs->count; i++) {
        tw_need *need = &needs->of[i];
        bool held = pinned || need->flags & TW_WEIGHT_IN_RAM || need->bytes == 0;
        need->home = held ? TW_HOME_RAM : TW_HOME_STREAMED;
    }
    census all = take_census(needs, options->once);
    uint64_t floor = all.ram + tw_least_window(all.largest[0], all.passing) +
                     (all.converts ? TW_READER_LEAST : 0);
    tw_sizing sizing = {.plan = {.size = sizeof(tw_plan),
                                 .fits = floor * means.ranks <= means.budget,
                                 .weights = all.weights,
                                 .experts = all.experts,
                                 .budget = means.budget,
                                 .floor = floor * means.ranks}};
    means.budget = tw_max(means.budget, sizing.plan.floor);
    means.shared |= means.ranks > 1;
    uint64_t share = means.budget / means.ranks;
    choice made = {.share = share,
                   .spare = share - floor,
                   .two_blocks = tw_two_blocks(needs),
                   .half = (tw_max(means.room / means.ranks, share) - all.ram) / 2};
    if (!options->once) {
        choose_ram(needs, options, &means, &all, &made);
        all = take_census(needs, false);
    }
    sizing.plan.ram = all.ram;
    sizing.plan.stays = sizing.plan.fits && !options->once && all.ram + all.plain == all.weights;
    size_window(options, &all, &made, &sizing);
    if (sizing.plan.stays) {
        sizing.plan.mapped = all.plain;
    } else {
        choose_kept(needs, options, &means, &all, &sizing);
    }
    return sizing;
}
