/* The engine's shared state. README.md has the states and the invariants.
 *
 * One lock, `tw_pool.lock`, guards all of it, and every function here is called with that lock
 * held. Those that let go of it for a while say so. */
#ifndef TW_ENGINE_ENGINE_H
#define TW_ENGINE_ENGINE_H

#include "device/device.h"
#include "host/host.h"
#include "host/peers.h"
#include "os/mapping.h"
#include "plan/plan.h"
#include "recipe/recipe.h"

#include <assert.h>
#include <pthread.h>
#include <sys/queue.h>

#define TW_NO_WEIGHT UINT32_MAX
#define TW_MOST_READERS 8
#define TW_MOST_AHEAD 64

/* What is left to free once the lock is given up. Each field may be unset. */
typedef struct tw_litter {
    char *pages;
    uint64_t bytes;
    tw_excerpt *excerpt;
    tw_recipe *recipe;
    bool drop; /* the recipe's pages */
    struct tw_litter *next;
} tw_litter;

/* ---- Slots ---- */

typedef enum tw_backing {
    TW_IN_WINDOW,
    TW_IN_OVERFLOW, /* pages of its own, because leases leave the window no room */
    TW_IN_PLACE,    /* GPU memory that the caller has given to this weight */
    TW_IN_MAPPING,  /* an excerpt of the file, for this slot alone */
    TW_IN_PAGES,    /* pages of its own, to stay in ram or to be taken */
    TW_IN_HEAP      /* likewise, for a weight too small to be worth a thread or a mapping */
} tw_backing;

typedef enum tw_stage {
    TW_POPULATING, /* stored bytes are coming into the file's mapping */
    TW_FILLING,
    TW_READY,
    TW_SPILLING, /* ready, and being written to a spill file */
    TW_FAILED
} tw_stage;

/* One copy of one weight. Leases hold counted references to it. */
typedef struct tw_slot {
    tw_litter litter; /* first, since a slot is freed as its litter */
    tw_model *model;
    uint32_t index;
    tw_recipe *recipe;
    tw_need need; /* as it was when the slot was made */
    tw_backing backing;
    bool from_mapping;
    char *base, *data;
    tw_excerpt *excerpt;

    tw_stage stage;
    size_t span; /* the stage's next chunk: in which span when populating, and where */
    uint64_t at;
    uint64_t spill_offset;
    tw_status status;
    tw_error *error; /* may be NULL even after a failure */

    unsigned leases;  /* waiting callers too */
    unsigned running; /* chunks */
    bool attached;    /* its weight points to it */
    bool queued, listed;
    bool filled;         /* its pages are in memory */
    bool used;           /* a caller has asked for it */
    bool served;         /* likewise, even if it has since been expected again */
    bool spilled;        /* its bytes are in the spill file, which is not yet its source */
    atomic_bool written; /* by a caller */
    bool orphaned;       /* held, at a fork, by a thread that the child lacks */
    pthread_t holders[4];
    uint64_t due; /* the model's clock at which its use was last expected */
    TAILQ_ENTRY(tw_slot) in_queue, in_model;

    /* On a GPU. */
    const char *source; /* host memory that holds the whole weight */
    bool source_pinned;
    bool uses_ram;  /* as its source, or its `ram_copy` */
    char *ram_copy; /* to fill on the way */
} tw_slot;

TAILQ_HEAD(tw_slots, tw_slot);

struct tw_lease {
    tw_model *model;
    void *stream;
    tw_range *ranges; /* on a GPU, room for one a slot */
    size_t count;
    tw_slot *slots[];
};

/* ---- Models ---- */

typedef struct tw_component {
    tw_model *model;
    size_t first, end;
    uint64_t bytes;   /* of its weights that are not owned, dormant or looked up by row */
    uint64_t ceiling; /* on resident bytes while it runs */
    uint64_t passes, pass_bytes;
    uint64_t pass_began, last_used;     /* on the pool's clock */
    uint64_t expert_room, experts_kept; /* in mappings */
    size_t first_slice, end_slice;      /* the experts of its stacks */
    size_t hand;                        /* where the search for a cold expert goes on */
    tw_file *spill;
    uint64_t spill_used;
    bool reserving; /* `spill` */
    TAILQ_ENTRY(tw_component) by_priority;
} tw_component;

typedef struct tw_entry {
    char *name;
    tw_recipe *recipe;
    tw_component *component;
    tw_slot *slot;
    uint32_t following; /* the next by definition that is read ahead in the same way */
    struct {
        uint32_t before, after;
    } seen[2];      /* its neighbours in its last uses, the latest first */
    uint64_t pass;  /* of its component, in which it was last used */
    bool reused;    /* in more than one pass */
    bool kept;      /* chosen for the mapped home */
    bool cached;    /* kept, and brought in */
    bool spilled;   /* or being spilled */
    bool was_read;  /* at least once */
    bool delivered; /* a caller has asked for it */
    bool dormant;   /* not expected to be acquired, until it next is */

    /* Of an expert. Both counts fade. */
    uint32_t first_slice; /* of a stack */
    float uses;
    float fetches; /* the uses that the GPU could not serve from its window */

    /* On a GPU. */
    bool resident;      /* in the caller's own memory */
    char *place;        /* from tw_model_place */
    unsigned uploads;   /* and placements */
    const char *memory; /* the caller's */
    char *ram_copy;
    bool ram_copy_whole;
} tw_entry;

typedef struct tw_gpu {
    tw_device *device; /* NULL for a model on the host */
    pid_t owner;
    uint64_t window_bytes, placed;
    char *ram;
    uint64_t ram_bytes;
    bool ram_pinned;
    bool ram_leaving;
    unsigned ram_users; /* slots that may still read or write it */
    tw_stalls stalls;   /* under the device's lock */
} tw_gpu;

typedef struct tw_window {
    char *base;         /* NULL until it is needed */
    uint64_t limit;     /* slots lie below this, which falls under pressure */
    uint64_t live;      /* the sum of its slots */
    uint64_t touched;   /* no page above this is in memory */
    uint64_t warm;      /* at least this much is */
    uint64_t clean;     /* no free page above this is */
    uint64_t trim_from; /* UINT64_MAX unless a trim is due */
    bool trimming;      /* so no slot may be put in it */
} tw_window;

typedef enum tw_notice {
    TW_NOTICE_BUFFERED,
    TW_NOTICE_UNMAPPED,
    TW_NOTICE_SPILL,
    TW_NOTICE_NO_SPILL,
    TW_NOTICE_UNMATCHED,
    TW_NOTICES
} tw_notice;

typedef struct tw_waiter {
    pthread_t thread;
    tw_model *model;
    bool group;   /* it wants several slots, and may hold some of them */
    bool yields;  /* to an earlier waiter, and holds none of them meanwhile */
    bool crowded; /* it waits for memory that other models hold */
    LIST_ENTRY(tw_waiter) link;
} tw_waiter;

struct tw_model {
    /* `ranks` is what the plan was made for, and `spill_dir` is NULL once spilling is off. */
    tw_options options;
    char *spill_dir;
    tw_needs needs;
    tw_sizing sizing;
    tw_entry *entries;
    tw_component *components;
    size_t component_count;
    uint64_t fingerprint;
    bool closed, emptied; /* when closing begins, and when it ends */
    bool cannot_map;
    bool stuck;         /* another model has waited in vain for its next release */
    bool homes_changed; /* since the kept set was chosen */

    tw_gpu gpu;
    tw_window window;        /* on a GPU it has only `base` and `live` */
    struct tw_slots passing; /* the window's slots by address, then others that may be evicted */
    unsigned waiting;        /* callers, for room */
    size_t slots;
    unsigned running;
    char *bounces;
    unsigned busy_bounces;       /* a bit each */
    bool bounces_warm;           /* they have pages in memory */
    bool bounces_idle;           /* and those are due to be given back */
    pthread_mutex_t gather_lock; /* for `gather`; taken without the pool's lock */
    tw_reader gather;            /* reads runs of small weights */

    uint64_t floor;    /* host memory that it cannot do without, beside ram */
    uint64_t orphaned; /* the footprints of such slots */
    uint64_t ram_planned, ram, ram_pending;
    uint64_t loose, loose_filled; /* slots with memory of their own, outside the ram home */
    uint64_t loose_peak[2];       /* in this epoch and the last */
    uint64_t mapped;
    uint64_t keep_left; /* while the kept set is chosen */
    bool streams;       /* some weight passes through the window */
    bool rereads;       /* some weight is not kept */

    size_t experts, uses_since_fading;
    uint32_t *expected; /* from tw_model_expect */
    size_t expected_first, expected_end;

    uint64_t clock; /* counts uses */
    uint32_t previous, current;
    uint32_t last_owned; /* if the latest use was of such a weight */
    uint64_t releases;
    unsigned depth; /* of read-ahead, in weights */
    unsigned idle_ticks;

    tw_stats totals;
    tw_error notices[TW_NOTICES];
    unsigned noticed; /* a bit for each kind */
    unsigned notices_made, notices_read;
    LIST_ENTRY(tw_model) link;
};

/* ---- The process ---- */

extern struct tw_pool {
    pthread_mutex_t lock;
    pthread_cond_t work;    /* readers wait for a chunk */
    pthread_cond_t changed; /* callers wait for a slot, for room, or for reads to end */
    pthread_cond_t tick;    /* the monitor waits */
    pthread_t threads[TW_MOST_READERS + 1];
    unsigned started;
    bool stopping, forking, asleep, sampling;
    unsigned running;  /* threads that have let go of the lock for I/O */
    unsigned sweeping; /* those that free litter */
    tw_litter *litter;
    bool trims_due;
    LIST_HEAD(, tw_waiter) waiters; /* for room, the latest first */
    unsigned crowded;               /* of those */
    struct tw_slots queue;
    LIST_HEAD(, tw_model) models;
    TAILQ_HEAD(, tw_component) components; /* those with the best claim to room first */
    uint64_t clock;
    size_t excerpts; /* alive */

    tw_host *host;
    tw_seat seat;
    tw_peers peers;
    uint64_t room;      /* for the weights of all processes, with the buffers that they hold */
    uint64_t lowest[2]; /* of `room`, in this epoch and the last */
    double epoch_began;
    uint64_t window_room; /* for the windows of all this process's models */
    uint64_t keep_room;   /* this process's part, as last applied */
} tw_pool;

static inline const tw_need *tw_need_at(const tw_model *model, size_t index) {
    return &model->needs.of[index];
}

static inline uint64_t tw_bounce_bytes(const tw_model *model) {
    return model->sizing.bounces * model->sizing.bounce_size;
}

/* Whether a weight gets memory or a mapping for good, and does not come and go. */
static inline bool tw_is_owned(const tw_model *model, size_t index) {
    return !model->gpu.device && (model->options.once || model->sizing.plan.stays ||
                                  tw_need_at(model, index)->home == TW_HOME_RAM);
}

static inline bool tw_is_expert(const tw_model *model, size_t index) {
    const tw_need *need = tw_need_at(model, index);
    return tw_is_routed(need) && !need->slices && !tw_is_owned(model, index);
}

/* Whether a weight is of no use in the kept set. One that is resident on a GPU is not, unless it
 * has given way before, and so is likely to again. */
static inline bool tw_has_other_home(const tw_model *model, size_t index) {
    const tw_entry *entry = &model->entries[index];
    return tw_is_owned(model, index) || entry->memory ||
           tw_need_at(model, index)->home == TW_HOME_RAM ||
           ((entry->dormant || entry->place) && entry->uploads < 2);
}

/* Whether a slot counts toward the host's ram home. */
static inline bool tw_is_in_ram(const tw_slot *slot) {
    return slot->need.home == TW_HOME_RAM && !slot->model->gpu.device;
}

static inline bool tw_needs_bounce(const tw_slot *slot) {
    return !slot->need.verbatim && !slot->from_mapping && slot->backing != TW_IN_HEAP;
}

/* pool.c: the lock, threads and forks. */
extern _Thread_local bool tw_pool_is_held;
void tw_pool_lock(void);
/* Tidies first. */
void tw_pool_unlock(void);
/* Called without the lock, before a model is listed and after it is gone. The last to leave stops
 * the threads. */
void tw_pool_join(void);
void tw_pool_leave(void);
/* Marks a model as in use, and starts whatever does not run yet. May let go of the lock. */
TW_NODISCARD tw_status tw_pool_wake(tw_model *model, tw_error *err);
/* Returns at once if it had to tidy. */
void tw_pool_wait(pthread_cond_t *condition, double seconds);
/* Bracket I/O, which closing and forks wait for: the first lets go of the lock, and the second
 * takes it again. `model` may be NULL. */
void tw_pool_begin_io(tw_model *model);
void tw_pool_end_io(tw_model *model);

/* tidy.c: slow ways to free memory, which are put off until the lock can be given up. */
/* Takes over `litter`, which is from malloc. */
void tw_tidy_later(tw_litter *litter);
void tw_tidy_drop_later(tw_recipe *recipe);
/* Does what is due, and lets go of the lock for that. False if nothing was. */
bool tw_tidy(void);

/* monitor.c: the room under the limit. */
void *tw_monitor_run(void *unused);
/* Lets go of the lock. */
TW_NODISCARD tw_status tw_monitor_sample(tw_error *err);
void tw_monitor_end_epoch(void);
/* Marks a model as in use, which gives it a part of the room for windows. */
void tw_monitor_note_use(tw_model *model);
/* Divides that room among the models in use. */
void tw_monitor_share_windows(void);
/* Whether a model that held `bytes` would take memory that other models hold. */
bool tw_is_crowded(const tw_model *model, uint64_t bytes);
/* The most that a model's window and loose slots may hold now. */
uint64_t tw_allowance(const tw_model *model, bool *by_setting);
/* The private memory that a model holds or is about to. */
uint64_t tw_claim(const tw_model *model);

/* keep.c: the kept set. */
void tw_keep_choose(void);
void tw_keep_note_use(tw_model *model, uint32_t index);
void tw_keep_mark_cached(tw_model *model, uint32_t index);
/* Takes a weight out of read-ahead, its component's passes and the kept set, or puts it back. */
void tw_keep_set_dormant(tw_model *model, uint32_t index, bool dormant);
void tw_keep_give_up(tw_model *model, uint32_t index);
/* Maps a kept weight's files. If that fails, the model keeps nothing from then on. */
bool tw_keep_map(tw_model *model, uint32_t index);
void tw_keep_stop(tw_model *model, const tw_error *cause);

bool tw_may_keep(const tw_model *model, const tw_need *need);

/* experts.c: weights that only some tokens use. */
/* Adds the experts of stacks to the entries. Needs no lock. */
TW_NODISCARD tw_status tw_experts_list(tw_model *model, tw_error *err);
/* Gives those the homes of their stacks. */
void tw_experts_adopt_plan(tw_model *model);
void tw_experts_note_use(tw_model *model, uint32_t index);
/* Before an expert gets a slot: keeps it if there is room, or in the place of a colder one. */
void tw_experts_admit(tw_model *model, uint32_t index);
/* Lets a component's experts have at most `room`, and returns how much they could fill. */
uint64_t tw_experts_fit(tw_component *component, uint64_t room);

/* window.c: the window's space. */
/* Finds the lowest gap of `size` bytes, and the slot after it. */
bool tw_window_find(const tw_model *model, uint64_t size, uint64_t *offset, tw_slot **next);
/* Has the free pages above `from` given back, by the next tw_tidy. */
void tw_window_trim(tw_model *model, uint64_t from);
/* Gives back what is due. Lets go of the lock, unless it returns false. */
bool tw_window_tidy(tw_model *model);
/* Evicts the slot whose loss costs least. With `only_stale`, that must be a wrong guess, or an
 * expert that has been used. */
bool tw_window_evict(tw_model *model, bool only_stale);
bool tw_window_has_victim(const tw_model *model);
/* Gives back all buffers that no lease holds. */
void tw_window_rest(tw_model *model);

/* slot.c: making and freeing slots. */
typedef enum tw_purpose {
    TW_TO_GUESS,    /* in the window only */
    TW_TO_LEND,     /* in the window if it can be */
    TW_TO_OVERFLOW, /* outside it if it must be */
    TW_TO_TAKE      /* not attached to its weight */
} tw_purpose;
/* Makes a slot and queues its work. `*out` is NULL, with TW_OK, if there is no room. With `insist`,
 * the model gets its floor whatever other models hold. */
TW_NODISCARD tw_status tw_slot_make(tw_model *model, uint32_t index, tw_purpose purpose,
                                    bool insist, tw_slot **out, tw_error *err);
/* Makes a slot in the caller's GPU memory, not attached to its weight, and queues its work. */
TW_NODISCARD tw_status tw_slot_make_at(tw_model *model, uint32_t index, char *at, tw_slot **out,
                                       tw_error *err);
/* Parts a slot from its weight, and then settles it. */
void tw_slot_detach(tw_slot *slot);
/* Cancels a slot that nothing wants, and frees it once no chunk of it runs. */
void tw_slot_settle(tw_slot *slot);
/* Detaches a slot that has served its turn. */
void tw_slot_retire(tw_slot *slot);
void tw_slot_unlist(tw_slot *slot);
void tw_slot_mark_filled(tw_slot *slot);

/* work.c: chunks. */
void *tw_reader_run(void *unused);
void tw_work_queue(tw_slot *slot, tw_stage stage);
void tw_work_hurry(tw_slot *slot);
void tw_work_cancel(tw_slot *slot);
/* Records the end of one chunk, and moves the slot on if it was the stage's last. */
void tw_work_done(tw_slot *slot, tw_status status, const tw_error *err);

/* gather.c: small weights. */
bool tw_is_gathered(const tw_model *model, size_t index);
/* Fills a slot in the heap on the calling thread. Lets go of the lock. */
void tw_gather(tw_slot *slot);

/* ahead.c: read-ahead. */
void tw_ahead_link(tw_model *model);
void tw_ahead_learn(tw_model *model, uint32_t index);
void tw_ahead_read(tw_model *model);

/* narrow.c: spilling weights in their narrower dtype. */
/* May let go of the lock. */
void tw_narrow_begin(tw_slot *slot);
void tw_narrow_end(tw_slot *slot);
/* Makes the spill file the weight's source, once no caller can have written to the slot unseen. */
void tw_narrow_commit(tw_slot *slot);
/* Ends spilling for good, and abandons the writes that are under way. */
void tw_narrow_stop(tw_model *model);

/* wait.c: every wait that a caller can have. All but the first three may let go of the lock. */
void tw_slot_hold(tw_slot *slot);
void tw_slot_let_go(tw_slot *slot);
/* In the child of a fork: no waiting for, and no room lost to, the threads that are gone. */
void tw_forget_other_threads(void);
/* Holds a slot for each weight that has none in `slots` yet. They may not be ready. */
TW_NODISCARD tw_status tw_reserve(tw_model *model, const size_t *indices, size_t count, bool take,
                                  tw_slot **slots, tw_error *err);
TW_NODISCARD tw_status tw_await(tw_slot *slot, tw_error *err);

/* files.c: needs no lock. */
typedef struct tw_checked {
    size_t count;
    const tw_file *files[512];
} tw_checked;
/* As tw_recipe_check, for the files that are not in `checked` yet. */
TW_NODISCARD tw_status tw_check_once(tw_checked *checked, const tw_recipe *recipe, tw_error *err);

/* gpu.c: models on a GPU. */
TW_NODISCARD tw_status tw_gpu_require(const tw_model *model, tw_error *err);
/* Waits until no copy touches the model's memory. Called without the lock. */
void tw_gpu_stop(tw_model *model);
/* These two order a lease's stream against the copies before it and after it, with no lock. */
TW_NODISCARD tw_status tw_gpu_await(tw_lease *lease, tw_error *err);
void tw_gpu_guard(tw_lease *lease);
tw_status tw_gpu_refuse(const tw_model *model, uint32_t index, tw_error *err);

/* pinned.c: the ram home of a model on a GPU. */
/* Makes and pins it. Takes the lock itself. */
TW_NODISCARD tw_status tw_pinned_start(tw_model *model, tw_error *err);
bool tw_pinned_may_give_way(const tw_model *model);
/* Has it freed if the room has fallen too far. */
void tw_pinned_review(tw_model *model);
/* For readers: frees one that has given way. Lets go of the lock, unless it returns false. */
bool tw_pinned_shed(void);
/* Needs no lock. The copies out of it must have ended. */
void tw_pinned_stop(tw_model *model);

/* send.c: chunks for a GPU. The last two run without the lock. */
void tw_send_prepare(tw_slot *draft);
TW_NODISCARD tw_status tw_send_chunk(const tw_slot *slot, uint64_t first, uint64_t count,
                                     tw_reader *reader, uint64_t *bytes_copied, tw_error *err);
/* Converts the chunk again, since nothing is copied back from a GPU. */
TW_NODISCARD tw_status tw_spill_chunk(const tw_slot *slot, const tw_span *to, uint64_t first,
                                      uint64_t count, uint64_t *bytes_read, tw_error *err);

/* model.c */
/* Where to write a notice, or NULL if the model has had one of that kind. */
tw_error *tw_notice_new(tw_model *model, tw_notice kind);
void tw_notice_buffered(tw_model *model, const tw_recipe *recipe);
/* Gives up the lock, and frees a closed model once its last slot is gone. */
void tw_model_unlock(tw_model *model);
/* Takes the lock, unless it fails. */
TW_NODISCARD tw_status tw_model_enter(tw_model *model, const size_t *indices, size_t count,
                                      tw_error *err);

#endif
