/* The command's processes: all that descend from the watcher. */
#ifndef CLI_RUN_TREE_H
#define CLI_RUN_TREE_H

#include "run/clues.h"
#include "run/history.h"

#include <stdbool.h>
#include <sys/types.h>

enum {
    MAX_PROCESSES = 1024,
    MAX_HOLDERS = 4
};

typedef struct process {
    pid_t pid;
    bool outsider; /* not one of the command's */
    bool ended;    /* or being killed; `use` is then the last that was seen */
    double ended_at;
    memory use;
    uint64_t named_at; /* its size when `command` and `loading` were read */
    clues loading;
    char command[160]; /* not escaped */
} process;

typedef struct tree {
    process at[MAX_PROCESSES]; /* those that ended stay for a moment, to be named after a kill */
    size_t count;
    size_t alive;
    memory sum; /* pages that several processes map count once for each */
    uint64_t major_faults;
    double next_search;
    pid_t newest;
} tree;

void tree_sample(tree *all, double seconds);

/* The processes that hold the most, largest first. */
typedef struct holders {
    process at[MAX_HOLDERS];
    size_t count;
} holders;

/* Ranks the tree's processes, with the others in and beneath `cgroup`. For "", those are all on
 * the machine; for NULL, none. */
void tree_holders(const tree *all, const char *cgroup, holders *out);

#endif
