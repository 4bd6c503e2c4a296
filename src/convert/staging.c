#include "convert/staging.h"

#include "base/error.h"
#include "base/util.h"
#include "catalog/files.h"
#include "convert/inherit.h"
#include "convert/output.h"
#include "os/os.h"
#include "os/scratch.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#define SUFFIX ".tensorweir-partial"
#define ZFS_MAGIC 0x2fc12fc1

static tw_status refuse_existing(const char *path, tw_error *err) {
    return TW_FAIL(err, TW_ERR_SYSTEM,
                   "%s: it already exists, and convert overwrites nothing. Name a new or empty "
                   "folder",
                   path);
}

static bool is_empty_folder(const char *path) {
    DIR *folder = tw_os.opendir(path);
    size_t entries = 0;
    for (const struct dirent *entry; folder && !entries && (entry = readdir(folder));) {
        entries += strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
    }
    return folder && closedir(folder) == 0 && !entries;
}

static bool is_same(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* A rename replaces an empty folder, but not a mount point, and not under a shell's feet. */
static tw_status check_existing(const char *path, const char *parent, struct stat *info,
                                tw_error *err) {
    struct stat above;
    struct stat current;
    if (!is_empty_folder(path) || stat(path, info) || stat(parent, &above)) {
        return refuse_existing(path, err);
    }
    bool is_current = stat(".", &current) == 0 && is_same(&current, info);
    if (is_current || above.st_dev != info->st_dev) {
        return TW_FAIL(err, TW_ERR_SYSTEM,
                       "%s: it is %s, so the result cannot take its place. Name a new folder "
                       "inside it",
                       path, is_current ? "the current folder" : "a mount point");
    }
    return TW_OK;
}

/* Sets `destination`, with links resolved. `path` is a copy to work in. */
static tw_status resolve(tw_staging *staging, char *path, tw_error *err) {
    for (size_t end = strlen(path); end > 1 && path[end - 1] == '/';) {
        path[--end] = '\0';
    }
    bool absent = tw_path_is_absent(path);
    if (absent) {
        tw_make_parents(path);
    }
    char *parent = absent ? tw_path_beside(path, ".") : tw_path_join(path, "..");
    if (!parent) {
        return TW_FAIL_ALLOC(err);
    }
    tw_status status = absent ? TW_OK : check_existing(path, parent, &staging->replaced, err);
    char *real = status == TW_OK ? realpath(absent ? parent : path, NULL) : NULL;
    if (real) {
        staging->destination = absent ? tw_path_join(real, tw_path_name(path)) : tw_strdup(real);
        status = staging->destination ? TW_OK : TW_FAIL_ALLOC(err);
    } else if (status == TW_OK) {
        status = tw_fail_write(path, err);
    }
    free(real);
    free(parent);
    return status;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static void remove_folder(const char *path) {
    nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

/* Whether `path` still names the folder that `fd` has open. */
static bool is_at(int fd, const char *path, struct stat *opened) {
    struct stat named;
    return fstat(fd, opened) == 0 && lstat(path, &named) == 0 && is_same(opened, &named);
}

/* Removes a hidden folder of this user's that no conversion holds. */
static void remove_abandoned(const char *path) {
    int fd = tw_os.open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW, 0);
    if (fd < 0) {
        return;
    }
    struct stat info;
    if (flock(fd, LOCK_EX | LOCK_NB) == 0 && is_at(fd, path, &info) && info.st_uid == geteuid()) {
        remove_folder(path);
    }
    close(fd);
}

/* On a network filesystem, a folder's lock does not reach the other hosts. */
static bool is_local(int fd) {
    static const uint32_t types[] = {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC,       BTRFS_SUPER_MAGIC,
                                     F2FS_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC,
                                     ZFS_MAGIC};
    struct statfs disk;
    bool known = tw_os.fstatfs(fd, &disk) == 0;
    for (size_t i = 0; known && i < TW_COUNT(types); i++) {
        if ((uint32_t)disk.f_type == types[i]) {
            return true;
        }
    }
    return false;
}

/* Removes what killed conversions to other names left. An empty folder may be a live one's that is
 * not locked yet. */
static void sweep_beside(const char *destination) {
    char *parent = tw_path_beside(destination, ".");
    DIR *folder = parent ? tw_os.opendir(parent) : NULL;
    bool local = folder && is_local(dirfd(folder));
    for (const struct dirent *entry; local && (entry = readdir(folder));) {
        bool is_partial = *entry->d_name == '.' && tw_ends_with(entry->d_name, SUFFIX);
        char *path = is_partial ? tw_path_beside(destination, entry->d_name) : NULL;
        if (path && !is_empty_folder(path)) {
            remove_abandoned(path);
        }
        free(path);
    }
    if (folder) {
        closedir(folder);
    }
    free(parent);
}

static tw_status refuse_taken(const tw_staging *staging, tw_error *err) {
    return TW_FAIL(err, TW_ERR_SYSTEM,
                   "%s: another conversion is writing it. If none is, remove %s",
                   staging->destination, staging->path);
}

/* Makes the hidden folder, which is never more open to others than the one that it replaces. */
static tw_status claim(tw_staging *staging, tw_error *err) {
    bool replaces = staging->replaced.st_mode != 0;
    remove_abandoned(staging->path);
    if (mkdir(staging->path, replaces ? 0700 : 0777) != 0) {
        return errno == EEXIST ? refuse_taken(staging, err)
                               : tw_fail_write(staging->destination, err);
    }
    staging->fd = tw_os.open(staging->path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW, 0);
    /* Some network filesystems cannot lock a folder. There, nobody takes it for abandoned. */
    if (staging->fd >= 0 && flock(staging->fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        return refuse_taken(staging, err);
    }
    struct stat info;
    if (staging->fd < 0 || !is_at(staging->fd, staging->path, &info)) {
        tw_status status = tw_fail_write(staging->path, err);
        rmdir(staging->path);
        return status;
    }
    staging->owned = true;
    return !replaces || tw_inherit_access(staging->destination, &staging->replaced, staging->fd)
               ? TW_OK
               : tw_fail_write(staging->destination, err);
}

static tw_status check_room(const tw_staging *staging, uint64_t bytes, tw_error *err) {
    struct statfs disk;
    if (tw_os.fstatfs(staging->fd, &disk) != 0) {
        return TW_OK;
    }
    uint64_t room = disk.f_blocks ? disk.f_bavail * (uint64_t)disk.f_bsize : UINT64_MAX;
    bool in_ram = tw_folder_is_ram(staging->path, &disk);
    if (in_ram) {
        tw_limits limits = TW_INIT(tw_limits);
        TW_TRY(tw_limits_read(NULL, &limits, err));
        room = tw_min(room, limits.available);
    }
    if (bytes > room) {
        return TW_FAIL(err, TW_ERR_BUDGET,
                       "%s: the result needs %s, but %s has %s free. Free some space, or convert "
                       "to another disk",
                       staging->destination, tw_size_format(bytes).text,
                       in_ram ? "the RAM behind this folder" : "the disk",
                       tw_size_format(room).text);
    }
    return TW_OK;
}

tw_status tw_staging_open(const char *destination, uint64_t bytes, tw_staging *staging,
                          tw_error *err) {
    *staging = (tw_staging){.fd = -1};
    if (!destination || !*destination) {
        return TW_FAIL(err, TW_ERR_ARGUMENT, "the destination is empty: name a new folder");
    }
    char *copy = tw_strdup(destination);
    tw_status status = copy ? resolve(staging, copy, err) : TW_FAIL_ALLOC(err);
    free(copy);
    TW_TRY(status);
    const char *name = tw_path_name(staging->destination);
    staging->path = tw_format("%.*s.%.200s" SUFFIX, (int)(name - staging->destination),
                              staging->destination, name);
    if (!staging->path) {
        return TW_FAIL_ALLOC(err);
    }
    sweep_beside(staging->destination);
    TW_TRY(claim(staging, err));
    return check_room(staging, bytes, err);
}

static int flush_folder(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)walk;
    int fd = kind == FTW_D ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (fd >= 0) {
        fsync(fd);
        close(fd);
    }
    return 0;
}

tw_status tw_staging_publish(tw_staging *staging, tw_error *err) {
    nftw(staging->path, flush_folder, 8, FTW_PHYS);
    struct stat info;
    if (!is_at(staging->fd, staging->path, &info)) {
        return TW_FAIL(err, TW_ERR_SYSTEM,
                       "%s: the folder was removed while the result grew in it. Convert again",
                       staging->path);
    }
    if (rename(staging->path, staging->destination) != 0) {
        return errno == ENOTEMPTY || errno == EEXIST || errno == ENOTDIR
                   ? refuse_existing(staging->destination, err)
                   : tw_fail_write(staging->destination, err);
    }
    staging->owned = false;
    /* Only now, so that root never writes in a folder that another user controls. */
    if (staging->replaced.st_mode && !tw_inherit_owner(&staging->replaced, staging->fd)) {
        return TW_FAIL(err, TW_ERR_SYSTEM,
                       "%s: the result is whole, but the folder's owner could not be restored: %s. "
                       "Set it with chown",
                       staging->destination, strerror(errno));
    }
    return TW_OK;
}

void tw_staging_close(tw_staging *staging) {
    if (staging->owned) {
        remove_folder(staging->path);
    }
    if (staging->path && staging->fd >= 0) {
        close(staging->fd);
    }
    free(staging->path);
    free(staging->destination);
}
