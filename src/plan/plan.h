/* The planner: from weights and a budget to homes and a window. It does no I/O. */
#ifndef TW_PLAN_PLAN_H
#define TW_PLAN_PLAN_H

#include "tensorweir.h"

#define TW_MOST_BOUNCES 4
#define TW_SMALL_WEIGHT ((uint64_t)1 << 20)
/* Up to this size a weight is worth neither a thread nor a mapping of its own. */
#define TW_TINY_WEIGHT ((uint64_t)32 << 10)
/* The most weights of a model that get mappings for good. A process may have 65530 by default. */
#define TW_MOST_MAPPINGS 16384

/* What the planner knows of one weight, and its answer. */
typedef struct tw_need {
    uint64_t bytes;         /* as it is lent */
    uint64_t widened;       /* by the caller on a GPU, or 0 */
    uint64_t stored;        /* that are read to make it, or mapped to keep it */
    uint64_t footprint;     /* that its slot takes in the window */
    uint64_t unit;          /* the footprint that is planned for: of a stack, one expert's */
    double chance;          /* of an expert */
    uint32_t slices;        /* the experts of a stack */
    uint32_t skew;          /* where it starts in its slot */
    uint32_t next_in_block; /* 0 after the last */
    bool leads_block;
    unsigned component, flags;
    bool verbatim; /* read straight into its slot, or lent from the mapping */
    bool remote;
    bool narrows;   /* much smaller once it is made: in a narrower dtype, or without its gaps */
    bool has_gaps;  /* in the range that it is read from, as a slice of columns has */
    bool in_memory; /* the caller holds it, and it has no recipe */
    bool for_good;  /* resident whichever component runs */
    tw_home home;
} tw_need;

static inline uint64_t tw_used_bytes(const tw_need *need) {
    return need->widened ? need->widened : need->bytes;
}

/* One expert, or a stack of them. */
static inline bool tw_is_routed(const tw_need *need) {
    return need->flags & (TW_WEIGHT_EXPERT | TW_WEIGHT_STACKED);
}

/* Whether every pass uses all of it, and so it takes part in the order that read-ahead learns. */
static inline bool tw_is_regular(const tw_need *need) {
    return !tw_is_routed(need) && !(need->flags & TW_WEIGHT_BY_ROW);
}

/* Of `bytes` that a pass moves for this weight, what a token is expected to move. */
static inline uint64_t tw_per_token(const tw_need *need, uint64_t bytes) {
    return tw_is_routed(need) ? (uint64_t)((double)bytes * need->chance) : bytes;
}

/* The weights of one model. */
typedef struct tw_needs {
    size_t count;
    size_t total; /* with the experts of stacks, which the engine describes after the rest */
    tw_need *of;
    /* Indices in the order in which weights are kept. Each component has the same range here as
     * in `of`, and every prefix of that range is spread evenly over the component. */
    uint32_t *order;
    const char *largest; /* the caller's name for the weight that sets the floor */
    bool unmatched;      /* `resident` asks for weights, and selects none */
} tw_needs;

/* Sets the fields that depend on the recipe, given `flags` and `bytes`, which never change. */
void tw_need_describe(tw_need *need, const tw_recipe *recipe);

/* Entry `index` of a caller's array, whose stride is the caller's `size`. */
tw_weight tw_weight_at(const tw_weight *weights, size_t index);

/* On failure too, the caller frees `out` with tw_needs_free. */
TW_NODISCARD tw_status tw_needs_list(const tw_weight *weights, size_t count,
                                     const tw_options *options, tw_needs *out, tw_error *err);
void tw_needs_free(tw_needs *needs);

/* The index after the last weight of the component that starts at `first`. */
size_t tw_component_end(const tw_needs *needs, size_t first);

/* blocks.c: what names tell. */
TW_NODISCARD tw_status tw_blocks_find(const tw_weight *weights, tw_needs *needs, tw_error *err);
/* Marks the weights that `resident` selects, once blocks are found. */
TW_NODISCARD tw_status tw_blocks_select(const tw_weight *weights, tw_needs *needs,
                                        const char *resident, tw_error *err);
/* Whether `resident` is set, and not to 0. */
bool tw_selects_some(const char *resident);
/* The window that holds two of the largest blocks, less their weights that stay. */
uint64_t tw_two_blocks(const tw_needs *needs);

static inline bool tw_is_for_gpu(const tw_options *options) {
    return options->device_budget || options->device_free;
}

typedef struct tw_means {
    uint64_t budget; /* for all ranks together */
    uint64_t room;   /* that the host has for them, which is at least `budget` */
    unsigned ranks;  /* at least 1 */
    bool shared;     /* other processes use the same weights, so private copies are a waste */
} tw_means;

/* A plan, with what the engine needs beside it. All but `plan.floor` is for one rank. */
typedef struct tw_sizing {
    tw_plan plan;
    uint64_t window;       /* for slots; reserved even if the plan expects to need none */
    uint64_t least_window; /* the largest slot, and a little for the bias beside it */
    uint64_t bounce_size;  /* of each buffer that a reader converts from */
    unsigned bounces;
    uint64_t beside; /* host memory that a GPU takes: its ring, and all if it shares the host's */
    bool shares_host;
    uint64_t device_room; /* for resident weights and the window */
    uint64_t reserve;     /* of GPU memory, for activations */
    uint64_t late_window; /* for a plan that has none, once weights give way */
} tw_sizing;

/* Sets every weight's home. Where nothing fits, the sizing is the one at the floor. */
tw_sizing tw_plan_solve(tw_needs *needs, const tw_options *options, tw_means means);

/* The host mode that decides which weights are kept in mappings. */
tw_host_mode tw_keeping_mode(const tw_options *options, const tw_sizing *sizing);

/* turn.c: tw_model_turn's decision. `given` is the window's size once the model has one, and
 * `ceiling` the most that may be resident while this component runs, which the call may lower. */
void tw_plan_turn(const tw_needs *needs, const tw_sizing *sizing, uint64_t given, uint64_t *ceiling,
                  tw_turn *turn, uint8_t *states);

/* The GPU memory that a weight takes while it is resident. */
uint64_t tw_device_cost(const tw_need *need);

/* ---- Shared by plan.c and gpu.c ---- */

tw_sizing tw_plan_solve_gpu(tw_needs *needs, const tw_options *options, tw_means means);

/* The most that we copy into ram by our own choice, to spare `weights` a conversion or a pass
 * through the ring. It grows half as fast as the room, so a higher limit leaves more free. */
uint64_t tw_ram_by_choice(uint64_t room, uint64_t weights);

/* Keeps the three largest sizes, in descending order. */
void tw_note_largest(uint64_t largest[3], uint64_t size);

/* For footprints of which the largest and the sum are given. */
uint64_t tw_least_window(uint64_t largest, uint64_t sum);

/* Sizes the bounce buffers within `room`, out of one rank's `share`. */
void tw_size_bounces(tw_sizing *sizing, uint64_t room, uint64_t share, uint64_t weights);

/* Maps what fits in `room`, experts and then lookup tables last, and adds up the homes. */
void tw_choose_mapped(tw_needs *needs, tw_host_mode mode, uint64_t room, bool narrowed,
                      tw_plan *plan);

/* What a token reads of the mapped weights, if none of them stays in memory. */
uint64_t tw_mapped_per_token(const tw_needs *needs);

#endif
