#include "run/tree.h"

#include "run/clock.h"
#include "run/files.h"

#include <dirent.h>
#include <fts.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REMEMBER_SECONDS 1.0
/* A full search reads every process on the machine, so it gets this share of the time at most. */
#define SEARCH_SHARE 0.01
#define MAX_NEWEST 128
#define LEAST_LOADER_BYTES ((uint64_t)16 << 20)

static bool read_process_file(pid_t pid, const char *name, tw_counters *out) {
    char folder[32];
    snprintf(folder, sizeof folder, "/proc/%d", pid);
    return file_read(folder, name, out);
}

static void read_command(process *one) {
    tw_counters line;
    if (!read_process_file(one->pid, "cmdline", &line)) {
        return;
    }
    /* A program's folder, as of a virtual environment, would crowd out its arguments. */
    const char *slash = strrchr(line.text, '/');
    const char *start = slash && *line.text == '/' ? slash + 1 : line.text;
    for (size_t i = 0; i + 1 < line.length; i++) {
        if (line.text[i] == '\0' || line.text[i] == '\n') {
            line.text[i] = ' ';
        }
    }
    int room = sizeof one->command - sizeof "...";
    snprintf(one->command, sizeof one->command, "%.*s%s", room, start,
             strlen(start) > (size_t)room ? "..." : "");
}

/* False once the process has no memory, or is about to lose it to SIGKILL. */
static bool read_memory(process *one) {
    tw_counters status;
    read_process_file(one->pid, "status", &status);
    uint64_t pending = strtoull(tw_counter_text(&status, "ShdPnd"), NULL, 16);
    if (!*tw_counter_text(&status, "VmRSS") || pending >> (SIGKILL - 1) & 1) {
        return false;
    }
    uint64_t shared = tw_counter(&status, "RssShmem", 0) << 10;
    uint64_t files = tw_counter(&status, "RssFile", 0) << 10;
    uint64_t anonymous = tw_less(tw_counter(&status, "VmRSS", 0) << 10, shared + files);
    one->use = (memory){{[ANONYMOUS] = anonymous, [SHARED] = shared, [CACHE] = files}};
    return true;
}

static const process *find(const tree *all, pid_t pid) {
    for (size_t i = 0; i < all->count; i++) {
        if (all->at[i].pid == pid) {
            return &all->at[i];
        }
    }
    return NULL;
}

/* The next process in /proc, or 0. */
static pid_t next_pid(DIR *folder) {
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0) {
            return pid;
        }
    }
    return 0;
}

/* Adds the process if its parent is in the tree. Returns its major faults, or 0 for a stranger. */
static uint64_t adopt(tree *all, pid_t pid) {
    enum {
        PARENT = 4,
        MAJOR_FAULTS = 12,
        EXIT_SIGNAL = 38 /* -1 for a thread */
    };
    tw_counters stat;
    read_process_file(pid, "stat", &stat);
    pid_t parent = (pid_t)tw_stat_field(&stat, PARENT);
    if ((parent != getpid() && !find(all, parent)) || tw_stat_field(&stat, EXIT_SIGNAL) > NSIG) {
        return 0;
    }
    process fresh = {.pid = pid};
    if (all->count < MAX_PROCESSES && !find(all, pid) && read_memory(&fresh)) {
        all->at[all->count++] = fresh;
    }
    return tw_stat_field(&stat, MAJOR_FAULTS);
}

/* A child whose number is below its parent's is found by the next search. */
static void search_all(tree *all) {
    DIR *folder = opendir("/proc");
    all->major_faults = 0;
    for (pid_t pid; (pid = next_pid(folder));) {
        all->major_faults += adopt(all, pid);
    }
    if (folder) {
        closedir(folder);
    }
}

/* A process can fill a small limit between two full searches, so each sample tries the numbers
 * that were given out since the last. */
static void search_newest(tree *all) {
    tw_counters load;
    file_read("/proc", "loadavg", &load);
    const char *last = strrchr(load.text, ' ');
    pid_t newest = last ? (pid_t)strtol(last, NULL, 10) : 0;
    pid_t pid = newest - all->newest > MAX_NEWEST ? newest - MAX_NEWEST : all->newest;
    while (pid < newest) {
        adopt(all, ++pid);
    }
    all->newest = newest;
}

/* The command line changes at exec. Reading it can block, so it is read only after growth. */
static void follow(process *one, double seconds) {
    if (!read_memory(one)) {
        one->ended = true;
        one->ended_at = seconds;
    } else if (memory_total(&one->use) > one->named_at + one->named_at / 8) {
        read_command(one);
        if (memory_total(&one->use) >= LEAST_LOADER_BYTES) {
            clues_gather(one->pid, &one->loading);
        }
        one->named_at = memory_total(&one->use);
    }
}

void tree_sample(tree *all, double seconds) {
    if (seconds >= all->next_search) {
        double start = seconds_worked();
        search_all(all);
        all->next_search = seconds + (seconds_worked() - start) / SEARCH_SHARE;
    }
    search_newest(all);
    all->sum = (memory){0};
    all->alive = 0;
    size_t kept = 0;
    for (process *one = all->at; one < all->at + all->count; one++) {
        if (!one->ended) {
            follow(one, seconds);
        }
        for (size_t i = 0; i < KIND_COUNT && !one->ended; i++) {
            all->sum.bytes[i] += one->use.bytes[i];
        }
        all->alive += !one->ended;
        if (!one->ended || seconds - one->ended_at < REMEMBER_SECONDS) {
            all->at[kept++] = *one;
        }
    }
    all->count = kept;
}

static void rank(holders *top, const process *one) {
    size_t place = top->count;
    for (; place > 0 && memory_held(&one->use) > memory_held(&top->at[place - 1].use); place--) {
        if (place < MAX_HOLDERS) {
            top->at[place] = top->at[place - 1];
        }
    }
    if (place < MAX_HOLDERS) {
        top->at[place] = *one;
        top->count = tw_min(top->count + 1, MAX_HOLDERS);
    }
}

static void rank_outsider(const tree *all, pid_t pid, holders *top) {
    process one = {.pid = pid, .outsider = true};
    if (pid != getpid() && !find(all, pid) && read_memory(&one)) {
        rank(top, &one);
    }
}

static void rank_members(const tree *all, const char *cgroup, holders *top) {
    FTS *walk = fts_open((char *[]){(char *)cgroup, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    for (const FTSENT *entry; walk && (entry = fts_read(walk));) {
        tw_counters members;
        if (entry->fts_info != FTS_D || !file_read(entry->fts_path, "cgroup.procs", &members)) {
            continue;
        }
        for (char *at = members.text; strchr(at, '\n'); at++) {
            rank_outsider(all, (pid_t)strtol(at, &at, 10), top);
        }
    }
    if (walk) {
        fts_close(walk);
    }
}

void tree_holders(const tree *all, const char *cgroup, holders *out) {
    out->count = 0;
    for (size_t i = 0; i < all->count; i++) {
        rank(out, &all->at[i]);
    }
    DIR *folder = cgroup && !*cgroup ? opendir("/proc") : NULL;
    if (folder) {
        for (pid_t pid; (pid = next_pid(folder));) {
            rank_outsider(all, pid, out);
        }
        closedir(folder);
    } else if (cgroup && *cgroup) {
        rank_members(all, cgroup, out);
    }
    for (size_t i = 0; i < out->count; i++) {
        if (out->at[i].outsider) {
            read_command(&out->at[i]);
        }
    }
}
