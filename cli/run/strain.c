/* Warns of what comes before a kill, or instead of one: little headroom, stalls and thrashing. */
#include "run/watch.h"

#include "run/files.h"

#include <stdio.h>

#define WINDOW_SECONDS 0.5
#define REARM_SECONDS 60.0
#define REARM_SHARE 0.7
#define STALL_SHARE 0.25
#define THRASH_BYTES_A_SECOND 8e6
#define THRASH_BYTES ((uint64_t)1 << 30)

static const double warning_shares[] = {0.8, 0.95};

static void warn_of_headroom(watch *run, const level *one, strain *state) {
    double share = (double)memory_held(&one->now) / (double)one->ceiling;
    size_t due = 0;
    while (due < CLI_COUNT(warning_shares) && share >= warning_shares[due]) {
        due++;
    }
    if (share < REARM_SHARE && run->seconds - state->warned_at > REARM_SECONDS) {
        state->warnings_given = 0;
    }
    if (due <= state->warnings_given) {
        return;
    }
    state->warnings_given = due;
    state->warned_at = run->seconds;
    holders top;
    tree_holders(&run->processes, one->folder, &top);
    char largest[256] = "";
    if (top.count) {
        snprintf(largest, sizeof largest, ". Process %d holds %s (%s)", top.at->pid,
                 tw_size_format(memory_held(&top.at->use)).text, top.at->command);
    }
    watch_tell(run, "warning: memory is running out: %s is left of the %s limit, set by %s%s",
               tw_size_format(level_headroom(one, &one->now)).text,
               tw_size_format(one->ceiling).text, one->setter, largest);
}

/* Going over memory.high is harmless while there is cache to drop. Without the kernel's measure
 * of stalls, holding more than the ceiling is the sign. */
static void follow_stalls(watch *run, const level *one, strain *state, double window) {
    double stalled = (double)tw_less(one->totals.stalled_us, state->before.stalled_us) / 1e6;
    bool over = memory_held(level_lately(one)) > one->ceiling;
    bool breached = one->totals.breaches > state->before.breaches;
    if (!over && !(breached && stalled >= STALL_SHARE * window)) {
        return;
    }
    if (state->stalled == 0) {
        watch_tell(run,
                   "warning: stalling at the %s limit, set by %s. The kernel slows the command "
                   "down there instead of killing it",
                   tw_size_format(one->ceiling).text, one->setter);
    }
    state->stalled += stalled > 0 && stalled < window ? stalled : window;
}

static void follow_thrashing(watch *run, const level *one, strain *state, double window) {
    uint64_t reread = tw_less(one->totals.refaulted, state->before.refaulted);
    bool full = memory_total(level_lately(one)) >= one->ceiling - one->ceiling / 8;
    bool ours = one->type != LEVEL_MACHINE || run->processes.major_faults != run->faults_before;
    if (!full || !ours || (double)reread < THRASH_BYTES_A_SECOND * window) {
        state->refault_run = 0;
        return;
    }
    state->refault_run += reread;
    if (state->thrashed) {
        state->thrashed += reread;
    } else if (state->refault_run >= tw_min(one->ceiling, THRASH_BYTES)) {
        state->thrashed = state->refault_run;
        watch_tell(run,
                   "warning: thrashing: %s a second is read again from disk, since what is in use "
                   "does not fit the %s limit, set by %s",
                   tw_size_format((uint64_t)((double)reread / window)).text,
                   tw_size_format(one->ceiling).text, one->setter);
    }
}

void strain_follow(watch *run) {
    double window = run->seconds - run->window_start;
    bool closes = window >= WINDOW_SECONDS || run->command.ended;
    for (size_t i = 0; i < run->bounds.count; i++) {
        const level *one = &run->bounds.at[i];
        strain *state = &run->strains[i];
        if (one->ceiling && !run->command.ended) {
            warn_of_headroom(run, one, state);
        }
        if (one->ceiling && closes) {
            if (one->type == LEVEL_HIGH) {
                follow_stalls(run, one, state, window);
            }
            follow_thrashing(run, one, state, window);
            state->breaches_seen = tw_max(state->breaches_seen, state->before.breaches);
            state->before = one->totals;
        }
    }
    if (closes) {
        run->window_start = run->seconds;
        run->faults_before = run->processes.major_faults;
    }
}
