/* Every ceiling above the command, and what is charged against each. */
#ifndef CLI_RUN_LEVELS_H
#define CLI_RUN_LEVELS_H

#include "cli.h"
#include "run/history.h"

#include <limits.h>

enum {
    MAX_LEVELS = 32
};

typedef enum level_type {
    LEVEL_MAX,    /* a cgroup's hard limit */
    LEVEL_HIGH,   /* memory.high, which stalls and never kills */
    LEVEL_HIDDEN, /* a hidden parent's: only our own cgroup's use of it is seen */
    LEVEL_SLURM,  /* which may have no cgroup, and may not be enforced */
    LEVEL_MACHINE
} level_type;

/* Running totals of the kernel's. */
typedef struct counters {
    uint64_t refaulted;  /* bytes that were evicted and then needed again */
    uint64_t breaches;   /* v2: times that it ran out of memory, or went over memory.high */
    uint64_t stalled_us; /* v2: time that all its processes waited for memory */
} counters;

typedef struct level {
    level_type type;
    int version;
    bool made_here; /* by --limit */
    char folder[PATH_MAX];
    char source[1024];
    char setter[128]; /* the same, without a cgroup's path */
    uint64_t ceiling; /* 0 while there is none below the machine's RAM; it is then not sampled */
    memory charged;   /* to `folder`, which for Slurm may hold other jobs too */
    memory now;       /* the part of that which counts against the ceiling */
    uint64_t growth;  /* of what is held, since the sample before */
    memory recent[2]; /* the fullest samples of the last two periods */
    counters totals;
    history course;
} level;

typedef struct levels {
    level at[MAX_LEVELS]; /* from the innermost to the machine */
    size_t count;
    uint64_t machine;
    uint64_t period;
    uint64_t kills_anywhere; /* by the OOM killer, on the whole machine */
    double kill_anywhere_at; /* when that last rose, or 0 */
} levels;

/* `made` is the cgroup of --limit, or "". `out` starts zeroed. */
void levels_find(const tw_limits *host, const char *made, levels *out);
void levels_sample(levels *all, double seconds);

/* Out-of-memory kills so far, by any limit, in the command's cgroup; without one, anywhere. */
uint64_t levels_kills(const levels *all);

/* The fullest sample of the last moments: after a kill, the memory is soon free again. */
const memory *level_lately(const level *one);

uint64_t level_headroom(const level *one, const memory *use);

/* The kernel's own peak for a cgroup, with cache, or 0. */
uint64_t level_kernel_peak(const level *one);

/* The most that the command can ever have had, cache included. */
uint64_t levels_peak_bound(const levels *all);

#endif
