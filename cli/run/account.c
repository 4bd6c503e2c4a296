#include "run/account.h"

#include "run/advice.h"
#include "run/files.h"

#include <stdarg.h>
#include <string.h>
#include <sys/wait.h>

#define SIZE(bytes) (tw_size_format(bytes).text)
#define HEADLINE(story, ...) snprintf((story)->headline, sizeof(story)->headline, __VA_ARGS__)

tw_size_text duration_format(double seconds) {
    tw_size_text out;
    unsigned whole = (unsigned)seconds;
    if (whole >= 3600) {
        snprintf(out.text, sizeof out.text, "%u h %02u min", whole / 3600, whole / 60 % 60);
    } else if (whole >= 60) {
        snprintf(out.text, sizeof out.text, "%u min %02u s", whole / 60, whole % 60);
    } else {
        snprintf(out.text, sizeof out.text, "%.*f s", whole < 10 ? 2 : 1, seconds);
    }
    return out;
}

CLI_PRINTF(3) static void add_row(account *story, const char *label, const char *format, ...) {
    if (story->row_count == MAX_ROWS) {
        return;
    }
    size_t above = story->row_count;
    while (above > 0 && !*story->rows[above - 1].label) {
        above--;
    }
    bool continues = above > 0 && strcmp(story->rows[above - 1].label, label) == 0;
    story->rows[story->row_count].label = continues ? "" : label;
    va_list values;
    va_start(values, format);
    vsnprintf(story->rows[story->row_count++].text, sizeof story->rows->text, format, values);
    va_end(values);
}

static void add_limit(account *story, const watch *run, const level *bound, uint64_t ceiling) {
    add_row(story, "limit", "%s, set by %s", SIZE(ceiling), bound->source);
    if (run->oom.count && !bound->made_here && ceiling < run->bounds.machine) {
        add_row(story, "limit", "`free` shows the machine's %s, which this run could never have",
                SIZE(run->bounds.machine));
    }
}

static void add_kinds(account *story, const char *label, const memory *use) {
    add_row(story, label, "%s %s, %s %s, %s %s, %s %s", SIZE(use->bytes[ANONYMOUS]),
            kind_names[ANONYMOUS], SIZE(use->bytes[SHARED]), kind_names[SHARED],
            SIZE(use->bytes[KERNEL]), kind_names[KERNEL], SIZE(use->bytes[CACHE]),
            kind_names[CACHE]);
}

/* Returns how many of the command's processes hold about as much as the largest. */
static size_t add_holders(account *story, const holders *top) {
    size_t alike = 0;
    uint64_t largest = memory_held(&top->at->use);
    for (const process *one = top->at; one < top->at + top->count; one++) {
        uint64_t held = memory_held(&one->use);
        if (held >= largest / 20) {
            add_row(story, "held by", "%s in process %d%s: %s", SIZE(held), one->pid,
                    one->outsider ? ", outside the command" : "", one->command);
        }
        alike += !one->outsider && held >= largest / 2;
    }
    return alike;
}

static const char *how_to_raise(const level *bound) {
    return !bound                               ? "ask the platform for more memory"
           : bound->made_here                   ? "raise --limit"
           : bound->type == LEVEL_MACHINE       ? "use a machine with more RAM"
           : strcasestr(bound->source, "slurm") ? "ask Slurm for more with --mem"
           : bound->type == LEVEL_HIGH
               ? "raise memory.high (systemd's MemoryHigh)"
               : "raise the limit: docker's --memory, the pod's limits.memory, systemd's MemoryMax";
}

static void add_cause(account *story, const advice *given) {
    if (*given->cause) {
        add_row(story, "filled by", "%s", given->cause);
    }
}

static void add_advice(account *story, const advice *given) {
    for (size_t i = 0; i < MAX_REMEDIES && given->remedies[i]; i++) {
        add_row(story, "try", "%s", given->remedies[i]);
    }
}

static void add_remedies(account *story, const oom_kill *oom, size_t large_processes) {
    uint64_t quarter = memory_held(&oom->use) / 4;
    advice anonymous = oom->use.bytes[ANONYMOUS] >= quarter ? advice_for(&oom->top) : (advice){0};
    add_cause(story, &anonymous);
    for (const process *one = oom->top.at; one < oom->top.at + oom->top.count; one++) {
        if (one->outsider && memory_held(&one->use) >= quarter) {
            add_row(story, "try", "end process %d, which shares the limit", one->pid);
        }
    }
    if (oom->use.bytes[SHARED] >= quarter) {
        add_row(story, "try",
                "turn off pinned memory (pin_memory, group offload's use_stream), and keep files "
                "out of /dev/shm and tmpfs");
    }
    if (large_processes > 1) {
        add_row(story, "try", "run fewer ranks or workers: each holds memory of its own");
    }
    add_advice(story, &anonymous);
    add_row(story, "try", "%s", how_to_raise(oom->hit));
}

static void explain_oom(account *story, const watch *run) {
    const oom_kill *oom = &run->oom;
    HEADLINE(story, "out of memory: the kernel killed %s after %s",
             oom->victim.pid == run->command.pid ? "the command"
             : oom->count > 1                    ? "several of the command's processes, the first"
                                                 : "one of the command's processes",
             duration_format(oom->at).text);
    if (oom->victim.pid) {
        add_row(story, "killed", "process %d: %s", oom->victim.pid, oom->victim.command);
    }
    if (oom->hit) {
        add_limit(story, run, oom->hit, oom->ceiling);
    } else {
        add_row(story, "limit",
                "none that is visible was near: a cgroup outside this container may have one, or "
                "the memory was taken faster than it is sampled");
    }
    add_kinds(story, "memory", &oom->use);
    add_remedies(story, oom, add_holders(story, &oom->top));
    if (run->command.ended && oom->victim.pid != run->command.pid) {
        add_row(story, "exit status", "%d", child_exit_status(&run->command));
    }
}

static void explain_other_kill(account *story, const watch *run, const level *focus) {
    HEADLINE(story, "%s after %s, but not by the kernel's OOM killer",
             WIFSIGNALED(run->command.status) ? "killed by SIGKILL"
                                              : "exit status 137, as if killed by SIGKILL,",
             duration_format(run->seconds).text);
    uint64_t headroom = level_headroom(focus, level_lately(focus));
    if (headroom < focus->ceiling / 10) {
        add_row(story, "cause",
                "only %s was left, so suspect a program that kills early: systemd-oomd, earlyoom, "
                "kubelet, Slurm or Ray",
                SIZE(headroom));
    } else {
        add_row(story, "cause",
                "%s was still free, so suspect a person, a time limit or a supervisor",
                SIZE(headroom));
    }
    double elsewhere = run->bounds.kill_anywhere_at;
    if (elsewhere > 0 && run->seconds - elsewhere < 1) {
        add_row(story, "cause",
                "unless it had moved to a cgroup of its own: the kernel did kill a process in "
                "another cgroup just then");
    }
}

static void describe_end(account *story, const watch *run, const level *focus) {
    tw_size_text time = duration_format(run->seconds);
    int status = run->command.status;
    if (!run->command.ended) {
        HEADLINE(story, "still running after %s", time.text);
    } else if (child_exit_status(&run->command) == 128 + SIGKILL) {
        explain_other_kill(story, run, focus);
        story->bad = true;
    } else if (WIFSIGNALED(status)) {
        HEADLINE(story, "ended by signal %d (%s) after %s", WTERMSIG(status),
                 strsignal(WTERMSIG(status)), time.text);
    } else {
        HEADLINE(story, "exit status %d after %s", WEXITSTATUS(status), time.text);
    }
    add_limit(story, run, focus, focus->ceiling);
}

static void add_strains(account *story, const watch *run) {
    const level *strained = NULL;
    for (size_t i = 0; i < run->bounds.count; i++) {
        const level *one = &run->bounds.at[i];
        const strain *state = &run->strains[i];
        if (state->stalled > 0) {
            add_row(story, "stalled", "for %s at the %s limit, set by %s",
                    duration_format(state->stalled).text, SIZE(one->ceiling), one->setter);
        }
        if (state->thrashed) {
            add_row(story, "thrashing", "%s was read again from disk, for lack of memory under %s",
                    SIZE(state->thrashed), one->setter);
        }
        strained = !strained && (state->stalled > 0 || state->thrashed) ? one : strained;
    }
    if (strained && !run->oom.count) {
        add_kinds(story, "memory", &strained->course.peak);
        add_holders(story, &run->top_at_peak);
        advice given = advice_for(&run->top_at_peak);
        add_cause(story, &given);
        add_advice(story, &given);
        add_row(story, "try", "%s", how_to_raise(strained));
    }
    story->bad |= strained != NULL;
}

/* The kernel's figures see a spike between two samples. */
static void add_peak(account *story, const watch *run) {
    uint64_t total =
        run->bounds.at[0].made_here ? level_kernel_peak(run->bounds.at) : run->command.largest_rss;
    add_row(story, "peak memory", "%s, or %s with page cache", SIZE(memory_held(&run->own.peak)),
            SIZE(tw_max(tw_min(total, levels_peak_bound(&run->bounds)), run->own.peak_total)));
}

void account_make(const watch *run, account *out) {
    const level *focus = watch_focus(run);
    out->row_count = 0;
    out->bad = run->oom.count > 0;
    if (run->oom.count) {
        explain_oom(out, run);
    } else {
        describe_end(out, run, focus);
    }
    add_strains(out, run);
    add_peak(out, run);
    if (run->command.ended && run->processes.alive) {
        add_row(out, "left running", "%zu of the command's processes", run->processes.alive);
    }
    /* With room to spare, what the machine's other programs use is only noise. */
    bool roomy = level_headroom(focus, &focus->course.peak) > focus->ceiling / 4;
    bool own = focus->made_here || (focus->type == LEVEL_MACHINE && roomy && !run->oom.count);
    out->course = own ? &run->own : &focus->course;
    out->course_title = own ? "the command's memory" : "all memory under the limit";
    out->ceiling = focus->ceiling;
    uint64_t peak = tw_max(out->course->peak_total, 1);
    out->top = peak < focus->ceiling / 4 ? peak : tw_max(peak, focus->ceiling);
    out->seconds = run->seconds;
}
