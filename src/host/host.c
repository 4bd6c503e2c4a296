/* The levels that bound a process: the machine, its cgroups and Slurm. See docs/command.md. */
#include "host/host.h"

#include "base/error.h"
#include "base/util.h"
#include "host/cgroup.h"
#include "host/procfs.h"
#include "host/slurm.h"
#include "os/os.h"

#include <stdio.h>
#include <stdlib.h>

/* cgroup v1 spells "no limit" as a number near 2^63 that depends on the page size. */
#define NO_LIMIT ((uint64_t)1 << 62)

struct tw_host {
    char root[PATH_MAX];
    tw_cgroup cgroup;
    tw_slurm slurm;
};

typedef struct dialect {
    const char *ceilings[2];
    const char *usage;
    const char *active, *inactive, *dirty, *writeback, *mapped, *shared;
} dialect;

static const dialect dialects[] = {
    [1] = {{"memory.limit_in_bytes"},
           "memory.usage_in_bytes",
           "total_active_file",
           "total_inactive_file",
           "total_dirty",
           "total_writeback",
           "total_mapped_file",
           "total_shmem"},
    [2] = {{"memory.max", "memory.high"},
           "memory.current",
           "active_file",
           "inactive_file",
           "file_dirty",
           "file_writeback",
           "file_mapped",
           "shmem"},
};

typedef struct usage {
    uint64_t held;      /* what the kernel cannot take back */
    uint64_t mapped;    /* clean file pages that some process maps */
    uint64_t inherited; /* v1 only: the least limit of all ancestors, hidden ones too */
} usage;

typedef enum setter {
    BY_MACHINE,
    BY_CGROUP,
    BY_HIDDEN_PARENT,
    BY_SLURM
} setter;

typedef struct survey {
    tw_host_room room;
    uint64_t machine;
    bool saw_limit; /* of any size, even above the machine's RAM */
    setter by;
    const char *file;     /* for BY_CGROUP: the file that holds the limit */
    size_t folder_length; /* for BY_CGROUP: this much of our own folder names the cgroup */
} survey;

static tw_status find_levels(const char *root, tw_host *host, tw_error *err) {
    size_t length = root ? strlen(root) : 0;
    while (length > 0 && root[length - 1] == '/') {
        length--;
    }
    if (length >= sizeof host->root) {
        return TW_FAIL(err, TW_ERR_ARGUMENT, "%.64s...: the path is too long", root);
    }
    snprintf(host->root, length + 1, "%s", root ? root : "");
    TW_TRY(tw_slurm_find(host->root, &host->slurm, err));
    return tw_cgroup_find(host->root, &host->cgroup, err);
}

static tw_status survey_machine(const tw_host *host, survey *found, tw_error *err) {
    tw_counters info;
    TW_TRY(tw_counters_read(host->root, "proc/meminfo", &info, err));
    uint64_t total = tw_counter(&info, "MemTotal", 0) * TW_KIB;
    if (total == 0) {
        return TW_FAIL(err, TW_ERR_SYSTEM,
                       "%s/proc/meminfo: missing, unreadable or without MemTotal. Check that "
                       "/proc is mounted there",
                       host->root);
    }
    uint64_t free_kib = tw_counter(&info, "MemAvailable", tw_counter(&info, "MemFree", 0));
    uint64_t available = tw_min(free_kib * TW_KIB, total);
    uint64_t mapped = tw_less(tw_counter(&info, "Mapped", 0), tw_counter(&info, "Shmem", 0));
    *found = (survey){{total, available, tw_min(mapped * TW_KIB, available)}, .machine = total};
    return TW_OK;
}

static tw_status read_usage(const tw_cgroup *cgroup, usage *out, tw_error *err) {
    const dialect *keys = &dialects[cgroup->version];
    tw_counters file;
    TW_TRY(tw_counters_read(cgroup->folder, keys->usage, &file, err));
    uint64_t used = tw_counter(&file, "", 0);
    TW_TRY(tw_counters_read(cgroup->folder, "memory.stat", &file, err));
    uint64_t cache = tw_counter(&file, keys->active, 0) + tw_counter(&file, keys->inactive, 0);
    uint64_t unwritten = tw_counter(&file, keys->dirty, 0) + tw_counter(&file, keys->writeback, 0);
    uint64_t clean = tw_less(cache, unwritten);
    /* The kernel counts mapped shared memory as mapped files, and not apart. */
    uint64_t mapped =
        tw_less(tw_counter(&file, keys->mapped, 0), tw_counter(&file, keys->shared, 0));
    *out = (usage){tw_less(used, clean), tw_min(mapped, clean),
                   tw_counter(&file, "hierarchical_memory_limit", NO_LIMIT)};
    return TW_OK;
}

/* Adds a level. Returns whether its ceiling is the lowest so far. */
static bool add_level(survey *found, setter by, uint64_t ceiling, const usage *used) {
    if (ceiling >= NO_LIMIT) {
        return false;
    }
    found->saw_limit = true;
    uint64_t available = tw_less(ceiling, used->held);
    if (available < found->room.available) {
        found->room.available = available;
        found->room.mapped = tw_min(used->mapped, available);
    }
    if (ceiling >= found->room.limit) {
        return false;
    }
    found->room.limit = ceiling;
    found->by = by;
    return true;
}

/* `known` is the cgroup's usage, or NULL to read it only if there is a limit. */
static tw_status survey_cgroup(const tw_cgroup *cgroup, const usage *known, survey *found,
                               tw_error *err) {
    const dialect *keys = &dialects[cgroup->version];
    usage used;
    for (size_t i = 0; i < TW_COUNT(keys->ceilings) && keys->ceilings[i]; i++) {
        tw_counters file;
        TW_TRY(tw_counters_read(cgroup->folder, keys->ceilings[i], &file, err));
        uint64_t ceiling = tw_counter(&file, "", NO_LIMIT);
        if (ceiling >= NO_LIMIT) {
            continue;
        }
        if (!known) {
            TW_TRY(read_usage(cgroup, &used, err));
            known = &used;
        }
        if (add_level(found, BY_CGROUP, ceiling, known)) {
            found->file = keys->ceilings[i];
            found->folder_length = strlen(cgroup->folder);
        }
    }
    return TW_OK;
}

/* Without Slurm's cgroup plug-in, all jobs share the daemon's cgroup or the root. One that is the
 * job's own is named for its step, or is a container's; it also counts files in tmpfs. */
static tw_status survey_slurm(const tw_host *host, const usage *own, survey *found, tw_error *err) {
    const tw_cgroup *cgroup = &host->cgroup;
    const char *name = cgroup->folder + cgroup->mount_length;
    bool is_container = cgroup->version == 2 && !*name && own->held <= host->slurm.limit;
    usage job = strstr(name, "/step_") || is_container ? *own : (usage){0};
    uint64_t held;
    TW_TRY(tw_slurm_held(host->root, &host->slurm, &held, err));
    job.held = tw_max(job.held, held);
    add_level(found, BY_SLURM, host->slurm.limit, &job);
    return TW_OK;
}

static tw_status survey_host(const tw_host *host, survey *found, tw_error *err) {
    TW_TRY(survey_machine(host, found, err));
    usage own = {.inherited = NO_LIMIT};
    if (host->cgroup.version) {
        tw_cgroup level = host->cgroup;
        TW_TRY(read_usage(&level, &own, err));
        TW_TRY(survey_cgroup(&level, &own, found, err));
        while (tw_cgroup_ascend(&level)) {
            TW_TRY(survey_cgroup(&level, NULL, found, err));
        }
    }
    add_level(found, BY_HIDDEN_PARENT, own.inherited, &own);
    return host->slurm.limit ? survey_slurm(host, &own, found, err) : TW_OK;
}

static void describe(const tw_host *host, const survey *found, tw_limits *limits) {
    char phrase[sizeof limits->source];
    const char *own = host->cgroup.folder;
    switch (found->by) {
    case BY_MACHINE:
        snprintf(phrase, sizeof phrase, "the machine's RAM (no %slimit is visible)",
                 found->saw_limit ? "lower " : "");
        break;
    case BY_CGROUP:
        snprintf(limits->limiting_cgroup, found->folder_length + 1, "%s", own);
        snprintf(phrase, sizeof phrase, "%s of the %scgroup %.900s", found->file,
                 own[found->folder_length] ? "parent " : "", limits->limiting_cgroup);
        break;
    case BY_HIDDEN_PARENT:
        snprintf(phrase, sizeof phrase, "a hidden parent of the cgroup %.900s", own);
        break;
    case BY_SLURM:
        snprintf(phrase, sizeof phrase, "Slurm (%s)", host->slurm.variable);
        break;
    }
    tw_text_escape(phrase, limits->source, sizeof limits->source);
}

tw_status tw_limits_read(const char *root, tw_limits *limits, tw_error *err) {
    tw_host host;
    survey found;
    TW_TRY(find_levels(root, &host, err));
    TW_TRY(survey_host(&host, &found, err));
    tw_limits result = {.size = sizeof result,
                        .limit = found.room.limit,
                        .available = found.room.available,
                        .machine = found.machine,
                        .cgroup_version = host.cgroup.version};
    snprintf(result.cgroup, sizeof result.cgroup, "%s", host.cgroup.folder);
    describe(&host, &found, &result);
    tw_copy_sized(limits, &result);
    return TW_OK;
}

tw_status tw_host_open(const char *root, tw_host **out, tw_error *err) {
    *out = NULL;
    tw_host *host = tw_os.calloc(1, sizeof *host);
    tw_status status = host ? find_levels(root, host, err) : TW_FAIL_ALLOC(err);
    if (status != TW_OK) {
        free(host);
        return status;
    }
    *out = host;
    return TW_OK;
}

void tw_host_close(tw_host *host) {
    free(host);
}

tw_status tw_host_sample(const tw_host *host, tw_host_room *room, tw_error *err) {
    survey found;
    TW_TRY(survey_host(host, &found, err));
    *room = found.room;
    return TW_OK;
}
