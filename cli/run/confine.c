#include "run/confine.h"

#include "run/files.h"
#include "run/scope.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define PREFIX "tensorweir-"
#define ELSEWHERE "set the limit from outside (docker run --memory), and drop --limit"
#define CANNOT_LIMIT(...) CLI_FAIL(CLI_FAILED, "--limit: " __VA_ARGS__)

static int make_child(const char *parent, const char *role, char folder[PATH_MAX]) {
    int cause = ENAMETOOLONG;
    if (snprintf(folder, PATH_MAX, "%s/" PREFIX "%s-XXXXXX", parent, role) < PATH_MAX) {
        /* Readable by all, so that a command which drops its privileges still sees its limit. */
        cause = mkdtemp(folder) && chmod(folder, 0755) == 0 ? 0 : errno;
    }
    if (cause) {
        *folder = '\0';
        return CANNOT_LIMIT("cannot make a cgroup in %s: %s. Run as root with the cgroups mounted "
                            "writable, or " ELSEWHERE,
                            parent, strerror(cause));
    }
    return CLI_DONE;
}

static bool lists_memory(const char *folder, const char *name) {
    tw_counters controllers;
    return file_read(folder, name, &controllers) && strstr(controllers.text, "memory");
}

static bool is_alone_in(const char *folder) {
    char own[24];
    tw_counters members;
    snprintf(own, sizeof own, "%d\n", getpid());
    return file_read(folder, "cgroup.procs", &members) && strcmp(members.text, own) == 0;
}

/* In v2, a cgroup other than the root can limit its children only while it holds no process. */
static int enable_children(confinement *made, const char *systemd_trouble) {
    const char *own = made->parent;
    if (!lists_memory(own, "cgroup.controllers")) {
        return CANNOT_LIMIT("the cgroup %s was not given the memory controller%s. Have it "
                            "delegated, or " ELSEWHERE,
                            own, systemd_trouble);
    }
    int cause = 0;
    if (file_exists(own, "cgroup.type")) {
        if (!is_alone_in(own)) {
            return CANNOT_LIMIT("cgroup v2 allows no limit beneath %s while other processes are "
                                "in it%s. Start tensorweir alone in a cgroup, or " ELSEWHERE,
                                own, systemd_trouble);
        }
        CLI_TRY(make_child(own, "watcher", made->shelter));
        cause = file_write(made->shelter, "cgroup.procs", "0");
    }
    cause = cause ? cause : file_write(own, "cgroup.subtree_control", "+memory");
    return cause ? CANNOT_LIMIT("cannot enable the memory controller in %s: %s%s. Run as root with "
                                "the cgroups mounted writable, or " ELSEWHERE,
                                own, strerror(cause), systemd_trouble)
                 : CLI_DONE;
}

static int prepare_v2(const tw_limits *host, const cli_arguments *arguments, confinement *made) {
    const char *own = made->parent;
    bool fresh_scope = scope_was_entered();
    if (lists_memory(own, "cgroup.subtree_control") && access(own, W_OK) == 0) {
        return CLI_DONE;
    }
    bool ours = strstr(own, "/" PREFIX) && is_alone_in(own);
    char trouble[600] = "";
    if (!fresh_scope && !ours) {
        snprintf(trouble, sizeof trouble, ", and %.580s", scope_enter(host, arguments).text);
    }
    return enable_children(made, trouble);
}

/* Swap is shut off too, or the limit would only make the command slow. */
static int set_limit(int version, const char *folder, uint64_t limit) {
    if (!file_exists(folder, "memory.stat")) {
        return CANNOT_LIMIT("this sandbox does not enforce limits on its cgroups: " ELSEWHERE);
    }
    const char *name = version == 1 ? "memory.limit_in_bytes" : "memory.max";
    int cause = file_write_number(folder, name, limit);
    if (cause) {
        return CANNOT_LIMIT("cannot write %s/%s: %s. Instead, " ELSEWHERE, folder, name,
                            strerror(cause));
    }
    /* A kernel without swap accounting lacks these files. */
    if (version == 1) {
        file_write_number(folder, "memory.memsw.limit_in_bytes", limit);
        file_write(folder, "memory.swappiness", "0");
    } else {
        file_write(folder, "memory.swap.max", "0");
    }
    return CLI_DONE;
}

static int confine(const tw_limits *host, uint64_t limit, const cli_arguments *arguments,
                   confinement *made) {
    if (host->cgroup_version == 0) {
        return CANNOT_LIMIT("no memory cgroup is mounted. Mount /sys/fs/cgroup, or " ELSEWHERE);
    }
    if (host->cgroup_version == 2) {
        CLI_TRY(prepare_v2(host, arguments, made));
    }
    CLI_TRY(make_child(made->parent, "run", made->folder));
    return set_limit(host->cgroup_version, made->folder, limit);
}

int confine_open(const tw_limits *host, uint64_t limit, const cli_arguments *arguments,
                 confinement *out) {
    snprintf(out->parent, sizeof out->parent, "%s", host->cgroup);
    int status = confine(host, limit, arguments, out);
    if (status != CLI_DONE) {
        confine_close(out);
    }
    return status;
}

void confine_close(const confinement *made) {
    if (*made->folder && rmdir(made->folder) != 0) {
        cli_say("the cgroup %s is still in use, and keeps its limit. Remove it with rmdir later",
                made->folder);
    } else if (*made->shelter) {
        file_write(made->parent, "cgroup.subtree_control", "-memory");
        file_write(made->parent, "cgroup.procs", "0");
        rmdir(made->shelter);
    }
}
