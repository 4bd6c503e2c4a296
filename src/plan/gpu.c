/* Plans for a GPU: first its own memory, then the host's for the weights that are left.
 *
 * Components take turns, so each may fill the room for resident weights by itself. */
#include "base/util.h"
#include "device/device.h"
#include "plan/plan.h"
#include "recipe/recipe.h"

/* PyTorch rounds each allocation up to this. */
#define DEVICE_GRAIN 512
#define AMPLE_WINDOW (96 * TW_MIB)

typedef struct census {
    uint64_t weights, experts;
    uint64_t whole;      /* on the GPU, if all were resident */
    uint64_t widened;    /* likewise, if all were widened */
    uint64_t fixed;      /* that must be resident for good */
    uint64_t marked;     /* the most that one component must keep there beside those */
    uint64_t passing;    /* the footprints of all that may pass through the window */
    uint64_t largest[3]; /* of those */
    bool converts, all_marked;
} census;

static uint64_t widened_cost(const tw_need *need) {
    return tw_round_up(tw_used_bytes(need), DEVICE_GRAIN);
}

uint64_t tw_device_cost(const tw_need *need) {
    return need->for_good ? widened_cost(need) : tw_round_up(need->bytes, DEVICE_GRAIN);
}

static bool is_marked(const tw_need *need) {
    return need->flags & TW_WEIGHT_ON_DEVICE && !need->for_good;
}

/* With `evicted`, marked weights count among those that pass through the window. */
static census take_census(const tw_needs *needs, bool evicted) {
    census all = {.all_marked = true};
    for (size_t i = 0; i < needs->count;) {
        uint64_t marked = 0;
        for (size_t end = tw_component_end(needs, i); i < end; i++) {
            const tw_need *need = &needs->of[i];
            all.weights += tw_used_bytes(need);
            all.experts += tw_is_routed(need) ? tw_used_bytes(need) : 0;
            all.whole += tw_device_cost(need);
            all.widened += widened_cost(need);
            all.fixed += need->for_good ? tw_device_cost(need) : 0;
            all.converts |= !need->verbatim && need->bytes;
            all.all_marked &= is_marked(need) || need->for_good;
            marked += is_marked(need) ? tw_device_cost(need) : 0;
            if (!need->for_good && !(need->flags & TW_WEIGHT_BY_ROW) &&
                (evicted || !is_marked(need))) {
                all.passing += need->footprint;
                tw_note_largest(all.largest, need->unit);
            }
        }
        all.marked = tw_max(all.marked, marked);
    }
    return all;
}

/* Small weights stay for good, in an eighth of the budget, and add at most `spare` to the plan.
 * With `counted`, it has them already as they are sent. Returns what they add. */
static uint64_t keep_small(tw_needs *needs, const census *all, uint64_t budget, uint64_t spare,
                           bool counted) {
    uint64_t left = tw_min(budget / 8, all->weights / 32);
    uint64_t added = 0;
    for (uint64_t size = TW_SMALL_WEIGHT >> 8; size <= TW_SMALL_WEIGHT; size *= 4) {
        for (size_t i = 0; i < needs->count; i++) {
            tw_need *need = &needs->of[needs->order[i]];
            uint64_t cost = widened_cost(need);
            uint64_t more = tw_less(cost, counted ? tw_device_cost(need) : 0);
            if (!need->for_good && !tw_is_routed(need) && tw_used_bytes(need) <= size &&
                cost <= left && added + more <= spare) {
                need->for_good = true;
                need->home = TW_HOME_DEVICE;
                left -= cost;
                added += more;
            }
        }
    }
    return added;
}

static uint64_t least_window(const census *all) {
    return tw_least_window(all->largest[0], all->passing);
}

static uint64_t lean_window(const census *all) {
    return all->largest[0] + all->largest[1] + all->largest[2];
}

static uint64_t with_two_blocks(const tw_needs *needs, uint64_t window, uint64_t budget) {
    uint64_t blocks = tw_two_blocks(needs);
    return blocks <= budget / 16 ? tw_max(window, blocks) : window;
}

/* Copies go on during attention, which uses no weight, so the window holds a block or two. */
static uint64_t ample_window(const tw_needs *needs, const census *all, uint64_t budget) {
    uint64_t ahead = tw_min(tw_max(5 * all->largest[2], AMPLE_WINDOW), all->passing / 16);
    return with_two_blocks(needs, lean_window(all) + ahead, budget);
}

static uint64_t fit_window(const census *all, uint64_t wanted, uint64_t most) {
    return tw_max(tw_round_down(tw_min(tw_min(wanted, all->passing), most), TW_IO_ALIGN),
                  least_window(all));
}

/* Fills `room` for each component. Returns the most that one of them takes. */
static uint64_t keep_resident(tw_needs *needs, uint64_t room, bool only_marked) {
    uint64_t peak = 0;
    for (size_t first = 0, end; first < needs->count; first = end) {
        end = tw_component_end(needs, first);
        uint64_t taken = 0;
        for (size_t i = first; i < end; i++) {
            taken += is_marked(&needs->of[i]) ? tw_device_cost(&needs->of[i]) : 0;
        }
        for (size_t i = first; i < end && !only_marked; i++) {
            tw_need *need = &needs->of[needs->order[i]];
            if (need->home != TW_HOME_DEVICE && tw_is_regular(need) &&
                taken + tw_device_cost(need) <= room) {
                need->home = TW_HOME_DEVICE;
                taken += tw_device_cost(need);
            }
        }
        peak = tw_max(peak, taken);
    }
    return peak;
}

/* Once all other weights are resident, the window grows by `spare`, and experts stay in it. */
static void keep_experts(const tw_needs *needs, uint64_t spare, tw_plan *plan) {
    uint64_t footprints = 0;
    for (const tw_need *need = needs->of; need < needs->of + needs->count; need++) {
        if (need->home != TW_HOME_DEVICE && tw_is_regular(need)) {
            return;
        }
        bool passes = need->home != TW_HOME_DEVICE && tw_is_routed(need);
        footprints += passes ? need->unit * tw_max(need->slices, 1) : 0;
    }
    plan->device_experts = tw_round_down(tw_min(spare, footprints), TW_IO_ALIGN);
    plan->device_window += plan->device_experts;
}

static void count_copies(const tw_needs *needs, tw_plan *plan) {
    uint64_t unfilled = plan->device_experts;
    for (const tw_need *need = needs->of; need < needs->of + needs->count; need++) {
        if (need->home != TW_HOME_DEVICE && !(need->flags & TW_WEIGHT_BY_ROW)) {
            uint64_t kept = tw_is_routed(need) ? tw_min(need->bytes, unfilled) : 0;
            unfilled -= kept;
            plan->copy_per_pass += need->bytes - kept;
            plan->copy_per_token += tw_per_token(need, need->bytes - kept);
        }
    }
}

static uint64_t device_floor(const census *all) {
    return tw_min(all->fixed + all->marked + least_window(all), all->whole);
}

static void plan_device(tw_needs *needs, const census *all, bool only_marked, tw_sizing *sizing) {
    tw_plan *plan = &sizing->plan;
    uint64_t budget = sizing->device_room;
    uint64_t least = least_window(all);
    uint64_t bound = all->fixed + all->marked;
    bool whole = plan->stays || (all->whole <= budget &&
                                 (!only_marked || all->all_marked || budget < bound + least));
    for (size_t i = 0; i < needs->count; i++) {
        tw_need *need = &needs->of[i];
        need->for_good |= plan->stays;
        need->home = whole || need->for_good || is_marked(need) ? TW_HOME_DEVICE : TW_HOME_STREAMED;
    }
    if (plan->stays) {
        plan->device = all->widened;
    } else if (whole) {
        plan->device = all->whole + keep_small(needs, all, budget, budget - all->whole, true);
    } else {
        uint64_t small = keep_small(needs, all, budget, budget - bound - least, false);
        uint64_t most = budget - bound - small;
        plan->device_window = only_marked ? fit_window(all, lean_window(all), most)
                                          : fit_window(all, ample_window(needs, all, budget),
                                                       tw_min(most, budget / 2));
        uint64_t fixed = all->fixed + small;
        plan->device =
            fixed + keep_resident(needs, budget - fixed - plan->device_window, only_marked);
        keep_experts(needs, only_marked ? 0 : tw_less(budget, plan->device + plan->device_window),
                     plan);
    }
    census late = take_census(needs, true);
    sizing->least_window = least ? least : least_window(&late);
    uint64_t wanted = lean_window(&late);
    wanted = only_marked ? wanted : with_two_blocks(needs, wanted, budget);
    sizing->late_window = fit_window(&late, wanted, tw_less(budget, late.fixed) / 2);
}

/* A caller that sets a budget or selects weights has thought of activations. */
static bool is_deliberate(const tw_options *options) {
    return options->device_budget || tw_selects_some(options->resident);
}

static void size_budget(const tw_options *options, tw_sizing *sizing) {
    uint64_t unused = options->device_free;
    sizing->reserve = is_deliberate(options) ? tw_min(TW_GIB, unused / 8)
                                             : tw_min(tw_max(unused / 5, TW_GIB), unused / 4);
    sizing->plan.device_budget = tw_min(unused ? unused - sizing->reserve : UINT64_MAX,
                                        options->device_budget ? options->device_budget : unused);
}

/* Weights that stay cannot give way, so by default they leave more than the reserve. */
static bool may_stay(const tw_options *options, const census *all, const tw_sizing *sizing,
                     unsigned ranks) {
    uint64_t most = is_deliberate(options) ? UINT64_MAX : options->device_free / 10 * 7;
    if (options->host_budget && sizing->shares_host) {
        /* The rest is for the ring and the readers' buffers. */
        most = tw_min(most, options->host_budget / ranks / 4 * 3);
    }
    return (!options->only_marked || all->all_marked) &&
           all->widened <= tw_min(most, sizing->device_room);
}

static bool may_be_in_ram(const tw_need *need) {
    return need->home != TW_HOME_DEVICE && !need->in_memory && tw_is_regular(need);
}

/* The least budget that leaves `bytes` beside the ring that goes with it. */
static uint64_t with_ring(uint64_t bytes) {
    uint64_t budget = bytes;
    while (budget < bytes + tw_ring_bytes(budget)) {
        budget = bytes + tw_ring_bytes(budget);
    }
    return budget;
}

tw_sizing tw_plan_solve_gpu(tw_needs *needs, const tw_options *options, tw_means means) {
    for (size_t i = 0; i < needs->count; i++) {
        needs->of[i].for_good = needs->of[i].flags & TW_WEIGHT_IN_RAM || !needs->of[i].bytes;
    }
    census all = take_census(needs, false);
    uint64_t share = means.budget / means.ranks;
    tw_device_info gpu = {.size = sizeof gpu, .ring = tw_ring_bytes(share)};
    if (options->device) {
        tw_device_describe(options->device, &gpu);
    }
    bool pinned = options->host_mode == TW_HOST_PINNED;
    tw_sizing sizing = {.plan = {.size = sizeof(tw_plan),
                                 .weights = all.weights,
                                 .experts = all.experts,
                                 .budget = means.budget,
                                 .device_floor = device_floor(&all)},
                        .shares_host = gpu.shares_host};
    tw_plan *plan = &sizing.plan;
    uint64_t floor = all.converts ? TW_READER_LEAST : 0;
    size_budget(options, &sizing);
    uint64_t budget = plan->device_budget;
    if (gpu.shares_host) {
        /* The GPU's memory is ram, so that is where "pinned" holds its one copy. */
        plan->device_floor = pinned ? all.whole : plan->device_floor;
        budget = tw_min(budget, tw_less(share, gpu.ring + floor));
        floor += plan->device_floor;
    }
    sizing.device_room = tw_max(budget, plan->device_floor);
    plan->stays = may_stay(options, &all, &sizing, means.ranks);
    plan_device(needs, &all, options->only_marked && !(gpu.shares_host && pinned), &sizing);
    sizing.beside = gpu.ring + (gpu.shares_host ? plan->device + plan->device_window : 0);

    uint64_t rest = 0;
    for (size_t i = 0; i < needs->count; i++) {
        const tw_need *need = &needs->of[i];
        rest += may_be_in_ram(need) ? need->bytes : 0;
    }
    count_copies(needs, plan);
    floor += pinned ? rest : 0;
    plan->fits = floor + gpu.ring <= share && plan->device_floor <= plan->device_budget;
    plan->stays &= plan->fits;
    plan->floor = means.ranks * tw_max(with_ring(floor), share < floor + gpu.ring ? share + 1 : 0);

    bool roomy = options->host_mode == TW_HOST_AUTO && !means.shared && means.ranks == 1 &&
                 !gpu.shares_host && rest + floor + gpu.ring <= share;
    uint64_t most = pinned  ? rest
                    : roomy ? tw_ram_by_choice(means.room, rest + floor + gpu.ring)
                            : 0;
    for (size_t i = 0; i < needs->count; i++) {
        tw_need *need = &needs->of[needs->order[i]];
        if (may_be_in_ram(need) && plan->ram + need->bytes <= most) {
            need->home = TW_HOME_RAM;
            plan->ram += need->bytes;
        }
    }
    if (all.converts) {
        tw_size_bounces(&sizing, tw_less(share, plan->ram + sizing.beside), share, all.weights);
    }
    uint64_t bounce = sizing.bounces * sizing.bounce_size;
    plan->window = gpu.ring + bounce;

    tw_host_mode mode = tw_keeping_mode(options, &sizing);
    uint64_t room = tw_less(means.budget, means.ranks * (plan->ram + sizing.beside + bounce));
    tw_choose_mapped(needs, mode, room, false, plan);
    if (options->host_mode == TW_HOST_AUTO && plan->read_per_pass && options->spill_dir) {
        tw_choose_mapped(needs, mode, room, true, plan);
    }
    if (plan->mapped > room) {
        plan->read_per_pass += plan->mapped;
        plan->read_per_token += tw_mapped_per_token(needs);
    }
    return sizing;
}

tw_host_mode tw_keeping_mode(const tw_options *options, const tw_sizing *sizing) {
    if (!tw_is_for_gpu(options) || options->host_mode >= TW_HOST_MMAP) {
        return options->host_mode;
    }
    /* A mapping on a GPU that shares the host's memory would hold a weight twice. Elsewhere even
     * "pinned" maps tables, and resident weights that have given way. */
    return sizing->shares_host ? TW_HOST_STREAM : TW_HOST_AUTO;
}
