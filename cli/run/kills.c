/* Tells whose out-of-memory kill the kernel has counted, and which limit caused it.
 *
 * The kernel's log would name both, but containers cannot read it. Its counter rises just before
 * it sends SIGKILL, so the victim has ended, or is ending, by the sample after the rise is seen. */
#include "run/watch.h"

#include "run/files.h"

/* Whether a level can have caused a kill, as far as the kernel's counters show. */
static bool is_suspect(const level *one) {
    if (one->type == LEVEL_MAX && one->version == 1) {
        return level_kernel_peak(one) >= one->ceiling - one->ceiling / 8;
    }
    return one->type == LEVEL_HIDDEN || one->type == LEVEL_SLURM ||
           (one->type == LEVEL_MACHINE &&
            level_headroom(one, level_lately(one)) < one->ceiling / 4);
}

static const level *find_cause(watch *run) {
    const level *cause = NULL;
    for (size_t i = 0; i < run->bounds.count; i++) {
        const level *one = &run->bounds.at[i];
        if (one->type == LEVEL_MAX && one->totals.breaches > run->strains[i].breaches_seen) {
            run->strains[i].breaches_seen = one->totals.breaches;
            return one;
        }
        if (one->ceiling && is_suspect(one) &&
            (!cause ||
             level_headroom(one, level_lately(one)) < level_headroom(cause, level_lately(cause)))) {
            cause = one;
        }
    }
    return cause;
}

/* The largest of the command's processes that ended when the kill happened, or NULL. */
static const process *find_victim(const watch *run) {
    const process *victim = NULL;
    for (const process *one = run->processes.at; one < run->processes.at + run->processes.count;
         one++) {
        if (one->ended && one->ended_at >= run->kill_not_before &&
            (!victim || memory_held(&one->use) > memory_held(&victim->use))) {
            victim = one;
        }
    }
    return victim;
}

/* In a cgroup that others share, a small process of ours may have ended by chance. */
static bool is_ours(const watch *run, const oom_kill *found) {
    if (run->bounds.at[0].made_here) {
        return true;
    }
    if (run->command.ended && child_exit_status(&run->command) == 128 + SIGKILL) {
        return true;
    }
    const level *bound = found->hit ? found->hit : watch_focus(run);
    uint64_t freed = tw_less(memory_held(&found->use), memory_held(&bound->now));
    return found->victim.pid && memory_held(&found->victim.use) >= freed / 4 &&
           memory_held(&found->victim.use) >= memory_held(&found->top.at[0].use) / 2;
}

static void settle(watch *run) {
    oom_kill found = {.count = 1, .at = run->seconds, .hit = find_cause(run)};
    const level *bound = found.hit ? found.hit : watch_focus(run);
    found.ceiling = bound->ceiling;
    found.use = *level_lately(bound);
    tree_holders(&run->processes, bound->folder, &found.top);
    const process *victim = find_victim(run);
    if (victim) {
        found.victim = *victim;
    }
    if (!is_ours(run, &found)) {
        watch_tell(run, "warning: the kernel killed a process for lack of memory, but not one "
                        "that was seen among the command's");
        return;
    }
    if (!found.hit) {
        found.use = run->own.peak;
    }
    if (run->oom.count++ == 0) {
        run->oom = found;
    }
    /* The command may now hang, waiting for the process that it lost. */
    if (run->command.ended || found.victim.pid == run->command.pid) {
        return;
    }
    if (victim) {
        watch_tell(run, "out of memory: the kernel killed process %d (%s)", victim->pid,
                   victim->command);
    } else {
        watch_tell(run, "out of memory: the kernel killed one of the command's processes");
    }
}

void kills_follow(watch *run, uint64_t kills, double previous_sample) {
    bool due = run->kill_unsettled;
    if (kills > run->kills_seen && !due) {
        run->kill_unsettled = true;
        run->kill_not_before = previous_sample;
    }
    run->kills_seen = kills;
    if (run->kill_unsettled && (due || run->command.ended)) {
        settle(run);
        run->kill_unsettled = false;
    }
}
