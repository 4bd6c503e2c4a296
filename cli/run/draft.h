/* Replaces a file in one step. Until then the file stays as it was, whatever fails. */
#ifndef CLI_RUN_DRAFT_H
#define CLI_RUN_DRAFT_H

#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>

typedef struct draft {
    const char *target;
    char path[PATH_MAX + 64];
    FILE *stream;
    sigset_t signals_before; /* signals wait while the draft exists */
} draft;

/* Starts a hidden file beside `target`, with that file's owner and permissions. These two return
 * 0 or an errno, and leave no draft after a failure. */
int draft_open(const char *target, draft *out);
int draft_close(draft *file, bool publish);

/* Removes the drafts that killed processes left beside `target`, for any file. */
void draft_sweep(const char *target);

#endif
