/* Which weights are resident now: one greedy order, cut where the budget or free memory ends. */
#include "base/util.h"
#include "plan/plan.h"

/* While a choice is made, this bit of a state holds it. */
#define CHOSEN 0x80

/* The order. The first goes in whatever the room. */
typedef enum claim {
    FIXED,
    MARKED,
    PLANNED,
    UNPLANNED, /* of the running component, and resident already */
    IDLE,
    NO_CLAIM
} claim;

typedef struct contest {
    const tw_needs *needs;
    const tw_sizing *sizing;
    const tw_turn *turn;
    uint8_t *states;
    uint64_t given;
} contest;

typedef struct outcome {
    uint64_t resident;
    uint64_t window; /* that it leaves room for */
    bool streams;    /* the running component needs the window */
    bool others_stream;
} outcome;

static bool runs(const tw_turn *turn, const tw_need *need) {
    return turn->component >= 0 && need->component == (unsigned)turn->component;
}

static claim claim_of(const contest *all, size_t index) {
    const tw_need *need = &all->needs->of[index];
    unsigned state = all->states[index] & ~(unsigned)CHOSEN;
    if (!state && all->turn->why != TW_TURN_BEGIN) {
        return NO_CLAIM;
    }
    if (state == TW_STATE_UNMOVABLE || need->for_good) {
        return FIXED;
    }
    if (runs(all->turn, need) && need->home == TW_HOME_DEVICE) {
        return need->flags & TW_WEIGHT_ON_DEVICE ? MARKED : PLANNED;
    }
    return !state ? NO_CLAIM : runs(all->turn, need) ? UNPLANNED : IDLE;
}

/* Chooses among the claims up to `last`, within `most` bytes. */
static outcome fill(const contest *all, claim last, uint64_t most) {
    const tw_needs *needs = all->needs;
    outcome result = {0};
    for (claim which = FIXED; which <= NO_CLAIM; which++) {
        for (size_t i = 0; i < needs->count; i++) {
            uint32_t index = needs->order[i];
            const tw_need *need = &needs->of[index];
            if (claim_of(all, index) != which) {
                continue;
            }
            uint64_t cost = tw_device_cost(need);
            if (which == FIXED || (which <= last && result.resident + cost <= most)) {
                all->states[index] |= CHOSEN;
                result.resident += cost;
                continue;
            }
            all->states[index] &= (uint8_t)~CHOSEN;
            if (need->bytes && !(need->flags & TW_WEIGHT_BY_ROW)) {
                *(runs(all->turn, need) ? &result.streams : &result.others_stream) = true;
            }
        }
    }
    return result;
}

/* Of a window, the part that must still come out of free memory. */
static uint64_t unpaid(const contest *all, uint64_t window) {
    return all->given || all->turn->component < 0 ? 0 : window;
}

/* `spare` is for resident weights and a window that has not been given. A plan that has no window
 * gets one only once the running component needs it. */
static outcome choose(const contest *all, claim last, uint64_t spare, uint64_t ceiling) {
    uint64_t window = all->given ? all->given : all->sizing->plan.device_window;
    for (;; window = all->sizing->late_window) {
        uint64_t most =
            tw_min(tw_less(all->sizing->device_room, window), tw_less(spare, unpaid(all, window)));
        outcome result = fill(all, last, tw_min(most, ceiling));
        result.window = window;
        if (window || !result.streams || !all->sizing->late_window) {
            return result;
        }
    }
}

void tw_plan_turn(const tw_needs *needs, const tw_sizing *sizing, uint64_t given, uint64_t *ceiling,
                  tw_turn *turn, uint8_t *states) {
    contest all = {needs, sizing, turn, states, given};
    uint64_t held[NO_CLAIM + 1] = {0};
    uint64_t before = 0;
    for (size_t i = 0; i < needs->count; i++) {
        uint64_t cost = states[i] ? tw_device_cost(&needs->of[i]) : 0;
        held[claim_of(&all, i)] += cost;
        before += cost;
    }
    uint64_t there = before + tw_min(turn->free, UINT64_MAX / 2);
    uint64_t wanted = turn->wanted ? tw_min(turn->wanted, UINT64_MAX / 2) : sizing->reserve / 2;
    outcome ideal = choose(&all, PLANNED, UINT64_MAX, *ceiling);
    turn->lacks = tw_less(ideal.resident + unpaid(&all, ideal.window) + wanted, there);

    outcome chosen;
    if (turn->why == TW_TURN_SHORT) {
        uint64_t running = before - held[FIXED] - held[IDLE];
        uint64_t left = held[IDLE] ? running : running / 8 * 7;
        chosen = choose(&all, UNPLANNED, UINT64_MAX, held[FIXED] + left);
    } else {
        chosen = choose(&all, IDLE, tw_less(there, wanted), *ceiling);
    }
    if (turn->why != TW_TURN_BEGIN && chosen.resident < before) {
        *ceiling = tw_min(*ceiling, chosen.resident);
    }

    bool movable = false;
    for (size_t i = 0; i < needs->count; i++) {
        bool resident = states[i] & CHOSEN;
        movable |= resident && claim_of(&all, i) != FIXED;
        states[i] = resident ? (uint8_t)tw_max(states[i] ^ CHOSEN, TW_STATE_RESIDENT) : 0;
    }
    uint64_t after = tw_less(there, chosen.resident + unpaid(&all, chosen.window));
    turn->low = movable ? tw_min(after, wanted) / 2 : 0;
    /* Idle components get a window too, if no weight has to make way for it. */
    bool costless =
        tw_max(sizing->plan.device, chosen.resident) + sizing->late_window <= sizing->device_room;
    turn->window =
        !chosen.window && chosen.others_stream && costless ? sizing->late_window : chosen.window;
}
