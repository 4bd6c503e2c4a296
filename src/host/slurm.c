#include "host/slurm.h"

#include "base/error.h"
#include "base/util.h"
#include "host/procfs.h"

#include <stdio.h>
#include <stdlib.h>

#define MAX_DEPTH 32
#define STAT_FLAGS 9             /* a field of /proc/PID/stat */
#define FORKED_WITHOUT_EXEC 0x40 /* the kernel's PF_FORKNOEXEC */

static uint64_t variable_number(const char *name) {
    const char *text = getenv(name);
    bool numeric = text && strlen(text) <= 9 && text[strspn(text, "0123456789")] == '\0';
    return numeric ? strtoull(text, NULL, 10) : 0;
}

/* Slurm's sizes are in MiB, and zero means the whole node. */
static void find_limit(tw_slurm *job) {
    static const struct {
        const char *size, *count;
    } variables[] = {{"SLURM_MEM_PER_NODE", NULL},
                     {"SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"},
                     {"SLURM_MEM_PER_GPU", "SLURM_GPUS_ON_NODE"}};
    uint64_t least = UINT64_MAX / TW_MIB;
    for (size_t i = 0; i < TW_COUNT(variables); i++) {
        uint64_t count = variables[i].count ? variable_number(variables[i].count) : 1;
        uint64_t mib = variable_number(variables[i].size) * count;
        if (mib > 0 && mib < least) {
            least = mib;
            job->limit = mib * TW_MIB;
            job->variable = variables[i].size;
        }
    }
}

static tw_status read_process(const char *root, int pid, const char *name, tw_counters *out,
                              tw_error *err) {
    char path[64];
    snprintf(path, sizeof path, "proc/%d/task/%d/%s", pid, pid, name);
    return tw_counters_read(root, path, out, err);
}

/* The job's processes descend from its slurmstepd, which `hidepid` hides from them. */
tw_status tw_slurm_find(const char *root, tw_slurm *out, tw_error *err) {
    *out = (tw_slurm){0};
    find_limit(out);
    if (!out->limit) {
        return TW_OK;
    }
    tw_counters status;
    TW_TRY(tw_counters_read(root, "proc/self/status", &status, err));
    int pid = out->self = (int)tw_counter(&status, "Pid", 0);
    for (int depth = 0; depth < MAX_DEPTH && !out->leader; depth++) {
        int parent = (int)tw_counter(&status, "PPid", 0);
        if (parent <= 1) {
            break;
        }
        TW_TRY(read_process(root, parent, "status", &status, err));
        out->leader = !*status.text ? pid : strstr(status.text, "Name:\tslurmstepd\n") ? parent : 0;
        pid = parent;
    }
    return TW_OK;
}

typedef struct tally {
    const char *root;
    int self;
    bool saw_self;
    uint64_t anonymous;
    uint64_t shared; /* the most that one process maps, since ranks map the same */
} tally;

/* A fork, such as a data loader's worker, counts only what it holds beyond its parent. */
static tw_status add_tree(tally *sum, int pid, uint64_t parent_holds, int depth, tw_error *err) {
    tw_counters file;
    TW_TRY(read_process(sum->root, pid, "status", &file, err));
    uint64_t holds = tw_counter(&file, "RssAnon", 0) * TW_KIB;
    sum->shared = tw_max(sum->shared, tw_counter(&file, "RssShmem", 0) * TW_KIB);
    TW_TRY(read_process(sum->root, pid, "stat", &file, err));
    bool is_plain_fork = tw_stat_field(&file, STAT_FLAGS) & FORKED_WITHOUT_EXEC;
    sum->anonymous += tw_less(holds, is_plain_fork ? parent_holds : 0);
    sum->saw_self |= pid == sum->self;
    TW_TRY(read_process(sum->root, pid, "children", &file, err));
    char *at = file.text;
    for (int child; depth < MAX_DEPTH && (child = (int)strtol(at, &at, 10)) > 0 && *at;) {
        TW_TRY(add_tree(sum, child, holds, depth + 1, err));
    }
    return TW_OK;
}

tw_status tw_slurm_held(const char *root, const tw_slurm *job, uint64_t *bytes, tw_error *err) {
    tally sum = {.root = root, .self = job->self};
    TW_TRY(job->leader ? add_tree(&sum, job->leader, 0, 0, err) : TW_OK);
    /* `children` lists neither an orphan nor what another thread has started. */
    TW_TRY(sum.saw_self ? TW_OK : add_tree(&sum, job->self, 0, 0, err));
    *bytes = sum.anonymous + sum.shared;
    return TW_OK;
}
