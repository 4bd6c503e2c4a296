#include "workspace.h"

#include "cli.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#define PREFIX ".tensorweir-work-"

enum {
    SECONDS_TO_LOCK = 2 /* a younger folder's maker may be about to */
};

static int remove_one(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

/* Links into a checkpoint are removed, and never followed. */
static void remove_all(const char *path) {
    nftw(path, remove_one, 8, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

static int open_folder(const char *path) {
    return open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

static void remove_abandoned(const char *parent) {
    DIR *folder = opendir(parent);
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        char path[2 * PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", parent, entry->d_name);
        int fd = strncmp(entry->d_name, PREFIX, strlen(PREFIX)) == 0 ? open_folder(path) : -1;
        if (fd < 0) {
            continue;
        }
        struct stat info;
        if (fstat(fd, &info) == 0 && info.st_uid == geteuid() &&
            time(NULL) - info.st_mtime > SECONDS_TO_LOCK && flock(fd, LOCK_EX | LOCK_NB) == 0) {
            remove_all(path);
        }
        close(fd);
    }
    if (folder) {
        closedir(folder);
    }
}

static bool make_in(const char *parent, workspace *out) {
    char real[PATH_MAX];
    if (!realpath(parent, real)) {
        return false;
    }
    remove_abandoned(real);
    snprintf(out->path, sizeof out->path, "%.4000s/" PREFIX "XXXXXX", real);
    if (!mkdtemp(out->path)) {
        *out->path = '\0';
        return false;
    }
    out->fd = open_folder(out->path);
    flock(out->fd, LOCK_EX);
    return true;
}

bool workspace_open(const char *beside, workspace *out) {
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", beside ? beside : "");
    char *parent = dirname(copy);
    while (access(parent, F_OK) != 0 && strlen(parent) > 1) {
        parent = dirname(parent);
    }
    const char *temporary = getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp";
    if ((beside && make_in(parent, out)) || make_in(temporary, out)) {
        return true;
    }
    cli_say("cannot make a folder in %s: %s. Set TMPDIR to a folder that can be written", temporary,
            strerror(errno));
    return false;
}

void workspace_close(workspace *folder) {
    if (*folder->path) {
        remove_all(folder->path);
        close(folder->fd);
        *folder->path = '\0';
    }
}
