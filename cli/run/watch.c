#include "run/watch.h"

#include "run/clock.h"
#include "run/files.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Samples come faster as the headroom shrinks, so that even this growth is seen on its way. */
#define FASTEST_BYTES_A_SECOND 16e9
#define SHORTEST_PAUSE 0.005
#define LONGEST_PAUSE 0.1
#define SAMPLING_SHARE 0.03

void watch_tell(watch *run, const char *format, ...) {
    if (run->event_count == MAX_EVENTS) {
        memmove(run->events, run->events + 1, --run->event_count * sizeof *run->events);
    }
    event *latest = &run->events[run->event_count++];
    latest->at = run->seconds;
    va_list values;
    va_start(values, format);
    vsnprintf(latest->text, sizeof latest->text, format, values);
    va_end(values);
    cli_say("%s", latest->text);
    run->has_news = true;
}

void watch_begin(const tw_limits *host, const char *made_cgroup, watch *out) {
    levels_find(host, made_cgroup, &out->bounds);
    levels_sample(&out->bounds, 0);
    for (size_t i = 0; i < out->bounds.count; i++) {
        out->strains[i].before = out->bounds.at[i].totals;
        out->strains[i].breaches_seen = out->bounds.at[i].totals.breaches;
    }
    out->kills_seen = levels_kills(&out->bounds);
    out->started = seconds_now();
}

/* Workers share pages, and a mapped file may be charged to another cgroup, so the processes' sum is
 * cut to what any level above them counts. */
static memory own_memory(const watch *run) {
    memory use = run->processes.sum;
    for (const level *one = run->bounds.at; one < run->bounds.at + run->bounds.count; one++) {
        if (one->made_here) {
            return one->now;
        }
        for (size_t i = 0; i < KIND_COUNT && one->ceiling; i++) {
            use.bytes[i] = tw_min(use.bytes[i], one->charged.bytes[i]);
        }
    }
    return use;
}

/* Sampling keeps to its share of the time, except at the start and while a limit comes closer. */
static double next_pause(const watch *run, double last_pause, double cost) {
    double wanted = LONGEST_PAUSE;
    double urgent = fmin(LONGEST_PAUSE, run->seconds / 50);
    for (const level *one = run->bounds.at; one < run->bounds.at + run->bounds.count; one++) {
        if (one->ceiling) {
            double headroom = (double)level_headroom(one, &one->now);
            wanted = fmin(wanted, headroom / FASTEST_BYTES_A_SECOND);
            urgent = one->growth ? fmin(urgent, last_pause * headroom / (double)one->growth / 8)
                                 : urgent;
        }
    }
    return fmax(SHORTEST_PAUSE, fmin(urgent, fmax(wanted, cost / SAMPLING_SHARE)));
}

double watch_sample(watch *run) {
    double previous = run->seconds;
    run->seconds = seconds_now() - run->started;
    uint64_t kills = levels_kills(&run->bounds);
    tree_sample(&run->processes, run->seconds);
    double start = seconds_worked();
    levels_sample(&run->bounds, run->seconds);
    double cost = seconds_worked() - start;
    memory use = own_memory(run);
    if (memory_held(&use) > memory_held(&run->own.peak)) {
        tree_holders(&run->processes, NULL, &run->top_at_peak);
    }
    history_add(&run->own, run->seconds, &use);
    kills_follow(run, kills, previous);
    strain_follow(run);
    return next_pause(run, run->seconds - previous, cost);
}

const level *watch_focus(const watch *run) {
    if (run->oom.hit) {
        return run->oom.hit;
    }
    const level *tightest = &run->bounds.at[run->bounds.count - 1];
    for (size_t i = run->bounds.count; i-- > 0;) {
        const level *one = &run->bounds.at[i];
        if (one->ceiling && level_headroom(one, &one->course.peak) <=
                                level_headroom(tightest, &tightest->course.peak)) {
            tightest = one;
        }
    }
    return tightest;
}
