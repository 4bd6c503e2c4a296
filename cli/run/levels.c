#include "run/levels.h"

#include "run/files.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PERIOD_SECONDS 0.5

static const char *ceiling_file(const level *one) {
    return one->type == LEVEL_HIGH ? "memory.high"
           : one->version == 1     ? "memory.limit_in_bytes"
                                   : "memory.max";
}

static level *add(levels *all, level_type type, int version, const char *folder) {
    level *one = &all->at[all->count++];
    one->type = type;
    one->version = version;
    snprintf(one->folder, sizeof one->folder, "%s", folder);
    return one;
}

static void add_cgroups(const tw_limits *host, levels *all) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", host->cgroup);
    /* Two places are kept for the levels that follow. */
    for (char *slash; (slash = strrchr(folder, '/')) && file_exists(folder, "cgroup.procs") &&
                      all->count + 4 <= MAX_LEVELS;
         *slash = '\0') {
        for (level_type type = LEVEL_MAX; type <= LEVEL_HIGH; type++) {
            level *one = add(all, type, host->cgroup_version, folder);
            snprintf(one->source, sizeof one->source, "%s of the %scgroup %.900s",
                     ceiling_file(one), strcmp(folder, host->cgroup) ? "parent " : "", folder);
            all->count -= !file_exists(folder, ceiling_file(one));
        }
    }
}

void levels_find(const tw_limits *host, const char *made, levels *out) {
    out->machine = host->machine;
    if (*made) {
        level *one = add(out, LEVEL_MAX, host->cgroup_version, made);
        one->made_here = true;
        snprintf(one->source, sizeof one->source, "tensorweir run --limit");
    }
    add_cgroups(host, out);
    if (host->limit < host->machine && !*host->limiting_cgroup) {
        bool by_slurm = strncmp(host->source, "Slurm", strlen("Slurm")) == 0;
        level *one =
            add(out, by_slurm ? LEVEL_SLURM : LEVEL_HIDDEN, host->cgroup_version, host->cgroup);
        one->ceiling = host->limit;
        snprintf(one->source, sizeof one->source, "%s", host->source);
    }
    level *one = add(out, LEVEL_MACHINE, 0, "");
    one->ceiling = host->machine;
    snprintf(one->source, sizeof one->source, "the machine's RAM");
    for (one = out->at; one < out->at + out->count; one++) {
        snprintf(one->setter, sizeof one->setter, "%.*s", (int)sizeof one->setter - 1, one->source);
        tw_without_path(one->setter);
    }
}

/* Locked file pages are among `files`, but on neither of the lists that make up the cache. */
static void add_locked(memory *use, uint64_t files, uint64_t locked) {
    use->bytes[SHARED] += tw_min(locked, tw_less(files, use->bytes[SHARED] + use->bytes[CACHE]));
}

/* Kernels before 5.9 have one counter for both kinds. v1 has long had only major faults. */
static uint64_t refaulted(const tw_counters *stat, const char *prefix) {
    static const char *const keys[] = {"workingset_refault", "workingset_refault_file",
                                       "workingset_refault_anon", "pgmajfault"};
    uint64_t pages = 0;
    for (size_t i = 0; i < CLI_COUNT(keys); i++) {
        char key[48];
        snprintf(key, sizeof key, "%s%s", prefix, keys[i]);
        pages = tw_max(pages, tw_counter(stat, key, 0));
    }
    return pages * (uint64_t)getpagesize();
}

static void sample_machine(levels *all, level *one, double seconds) {
    tw_counters file;
    file_read("/proc", "meminfo", &file);
    uint64_t unused = tw_counter(&file, "MemFree", 0) << 10;
    one->now = (memory){{[ANONYMOUS] = tw_counter(&file, "AnonPages", 0) << 10,
                         [SHARED] = tw_counter(&file, "Shmem", 0) << 10,
                         [CACHE] = tw_less(tw_counter(&file, "MemAvailable", 0) << 10, unused)}};
    one->now.bytes[KERNEL] = tw_less(one->ceiling, unused + memory_total(&one->now));
    file_read("/proc", "vmstat", &file);
    one->totals.refaulted = refaulted(&file, "");
    uint64_t kills = tw_counter(&file, "oom_kill", 0);
    all->kill_anywhere_at = kills > all->kills_anywhere ? seconds : all->kill_anywhere_at;
    all->kills_anywhere = kills;
}

/* The kinds are not checked against the total usage, which lags behind them as a process ends. */
static void sample_v1(level *one) {
    tw_counters stat;
    file_read(one->folder, "memory.stat", &stat);
    one->now = (memory){{
        [ANONYMOUS] = stat.length ? tw_counter(&stat, "total_rss", 0)
                                  : file_number(one->folder, "memory.usage_in_bytes", 0),
        [SHARED] = tw_counter(&stat, "total_shmem", 0),
        [KERNEL] = file_number(one->folder, "memory.kmem.usage_in_bytes", 0),
        [CACHE] =
            tw_counter(&stat, "total_active_file", 0) + tw_counter(&stat, "total_inactive_file", 0),
    }};
    add_locked(&one->now, tw_counter(&stat, "total_cache", 0),
               tw_counter(&stat, "total_unevictable", 0));
    one->totals.refaulted = refaulted(&stat, "total_");
}

static void sample_v2(level *one) {
    tw_counters file;
    file_read(one->folder, "memory.stat", &file);
    /* "kernel" sums these and more from Linux 5.18 on. */
    uint64_t kernel = tw_counter(&file, "kernel_stack", 0) + tw_counter(&file, "pagetables", 0) +
                      tw_counter(&file, "slab", 0);
    one->now = (memory){{
        [ANONYMOUS] = file.length ? tw_counter(&file, "anon", 0)
                                  : file_number(one->folder, "memory.current", 0),
        [SHARED] = tw_counter(&file, "shmem", 0),
        [KERNEL] = tw_max(tw_counter(&file, "kernel", 0), kernel) + tw_counter(&file, "sock", 0),
        [CACHE] = tw_counter(&file, "active_file", 0) + tw_counter(&file, "inactive_file", 0),
    }};
    add_locked(&one->now, tw_counter(&file, "file", 0), tw_counter(&file, "unevictable", 0));
    one->totals.refaulted = refaulted(&file, "");
    if (!file_read(one->folder, "memory.events.local", &file)) {
        file_read(one->folder, "memory.events", &file);
    }
    one->totals.breaches = tw_counter(&file, one->type == LEVEL_HIGH ? "high" : "oom", 0);
    file_read(one->folder, "memory.pressure", &file);
    const char *total = strstr(tw_counter_text(&file, "full"), "total=");
    one->totals.stalled_us = total ? strtoull(total + strlen("total="), NULL, 10) : 0;
}

static bool can_be_passed(const level *one) {
    return one->type == LEVEL_HIGH || one->type == LEVEL_SLURM;
}

/* The kernel's counters are not read at one instant, so their sum can pass a hard ceiling. */
static void trim(level *one) {
    tw_limits job = TW_INIT(tw_limits);
    if (one->type == LEVEL_SLURM && tw_limits_read(NULL, &job, NULL) == TW_OK) {
        memory_trim(&one->now, KERNEL, tw_less(one->ceiling, job.available));
    }
    if (one->type != LEVEL_HIGH) {
        memory_trim(&one->now, CACHE, one->ceiling);
    }
}

void levels_sample(levels *all, double seconds) {
    uint64_t period = (uint64_t)(seconds / PERIOD_SECONDS);
    for (level *one = all->at; one < all->at + all->count; one++) {
        if (one->type <= LEVEL_HIGH) {
            uint64_t ceiling = file_number(one->folder, ceiling_file(one), UINT64_MAX);
            one->ceiling = ceiling < all->machine || one->made_here ? ceiling : 0;
        }
        if (!one->ceiling) {
            continue;
        }
        uint64_t held_before = memory_held(&one->now);
        if (one->version == 1) {
            sample_v1(one);
        } else if (one->version == 2) {
            sample_v2(one);
        } else {
            sample_machine(all, one, seconds);
        }
        memory sampled = one->now;
        trim(one);
        one->charged = can_be_passed(one) ? sampled : one->now;
        one->growth = tw_less(memory_held(&one->now), held_before);
        history_add(&one->course, seconds, &one->now);
        if (period != all->period) {
            one->recent[1] = one->recent[0];
        }
        if (period != all->period || memory_held(&one->now) > memory_held(&one->recent[0])) {
            one->recent[0] = one->now;
        }
    }
    all->period = period;
}

uint64_t levels_kills(const levels *all) {
    const level *own = all->at;
    tw_counters file;
    file_read(own->folder, own->version == 1 ? "memory.oom_control" : "memory.events", &file);
    if (!*tw_counter_text(&file, "oom_kill")) {
        file_read("/proc", "vmstat", &file);
    }
    return tw_counter(&file, "oom_kill", 0);
}

const memory *level_lately(const level *one) {
    return &one->recent[memory_held(&one->recent[1]) > memory_held(&one->recent[0])];
}

uint64_t level_headroom(const level *one, const memory *use) {
    return tw_less(one->ceiling, memory_held(use));
}

uint64_t level_kernel_peak(const level *one) {
    return file_number(one->folder, one->version == 1 ? "memory.max_usage_in_bytes" : "memory.peak",
                       0);
}

uint64_t levels_peak_bound(const levels *all) {
    uint64_t bound = UINT64_MAX;
    for (const level *one = all->at; one < all->at + all->count; one++) {
        uint64_t peak = one->ceiling && one->version ? level_kernel_peak(one) : 0;
        bound = peak ? tw_min(bound, peak) : bound;
        bound = one->ceiling && !can_be_passed(one) ? tw_min(bound, one->ceiling) : bound;
    }
    return bound;
}
