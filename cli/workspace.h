/* A folder for files that the command needs only while it runs. */
#ifndef CLI_WORKSPACE_H
#define CLI_WORKSPACE_H

#include <limits.h>
#include <stdbool.h>

typedef struct workspace {
    char path[PATH_MAX]; /* absolute; "" while there is none */
    int fd;              /* holds a lock, which tells a live folder from a killed command's */
} workspace;

/* Makes it hidden and near `beside`, which need not exist, or for NULL in the temporary folder.
 * Removes those that killed commands left there. Says why if it fails. */
bool workspace_open(const char *beside, workspace *out);

void workspace_close(workspace *folder);

#endif
