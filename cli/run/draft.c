#include "run/draft.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#define MARK ".tensorweir-draft-"
#define ACL "system.posix_acl_access"

static int folder_length(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? (int)(slash - path) + 1 : 0;
}

static bool copy_acl(const char *from, int fd) {
    static char acl[XATTR_SIZE_MAX];
    ssize_t bytes = getxattr(from, ACL, acl, sizeof acl);
    if (bytes >= 0) {
        return fsetxattr(fd, ACL, acl, (size_t)bytes, 0) == 0;
    }
    return errno == ENOTSUP ||
           (errno == ENODATA && (fremovexattr(fd, ACL) == 0 || errno == ENODATA));
}

/* Only root can give a file away, and some filesystems have no owners or modes. */
static bool is_beyond_us(void) {
    return errno == EPERM || errno == EINVAL || errno == ENOTSUP || errno == ENOSYS;
}

/* Where the group cannot be kept, the new one gets only everyone's rights. */
static bool copy_permissions(const char *from, const struct stat *old, int fd) {
    bool same_group = fchown(fd, (uid_t)-1, old->st_gid) == 0;
    mode_t mode = old->st_mode & (same_group ? ALLPERMS : S_IRWXU | S_IRWXO);
    mode |= same_group ? 0 : (mode & S_IRWXO) << 3;
    return (same_group || is_beyond_us()) && copy_acl(from, fd) &&
           (fchmod(fd, mode) == 0 || is_beyond_us()) &&
           (fchown(fd, old->st_uid, (gid_t)-1) == 0 || is_beyond_us());
}

static int end(const draft *file, int cause, bool published) {
    if (!published) {
        unlink(file->path);
    }
    sigprocmask(SIG_SETMASK, &file->signals_before, NULL);
    return cause;
}

int draft_open(const char *target, draft *out) {
    struct stat old;
    bool exists = stat(target, &old) == 0;
    if (!exists && errno != ENOENT) {
        return errno;
    }
    int folder = folder_length(target);
    out->target = target;
    snprintf(out->path, sizeof out->path, "%.*s.%.200s" MARK "%d", folder, target, target + folder,
             getpid());
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &out->signals_before);
    int fd = open(out->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, exists ? 0600 : 0666);
    if (fd >= 0 && (!exists || copy_permissions(target, &old, fd)) &&
        (out->stream = fdopen(fd, "w"))) {
        return 0;
    }
    int cause = errno;
    if (fd >= 0) {
        close(fd);
    }
    return end(out, cause, false);
}

int draft_close(draft *file, bool publish) {
    int cause = ferror(file->stream) ? (errno ? errno : EIO) : 0;
    if (fclose(file->stream) != 0 || (publish && !cause && rename(file->path, file->target) != 0)) {
        cause = errno;
    }
    return end(file, cause, publish && !cause);
}

/* Another host's draft may be taken for a dead one. That costs its writer one update. */
void draft_sweep(const char *target) {
    char path[PATH_MAX + 2];
    snprintf(path, sizeof path, "%.*s.", folder_length(target), target);
    DIR *folder = opendir(path);
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        char *mark = *entry->d_name == '.' ? strstr(entry->d_name, MARK) : NULL;
        pid_t pid = mark ? (pid_t)strtol(mark + strlen(MARK), &mark, 10) : 0;
        if (pid > 0 && !*mark && (pid == getpid() || (kill(pid, 0) != 0 && errno == ESRCH))) {
            unlinkat(dirfd(folder), entry->d_name, 0);
        }
    }
    if (folder) {
        closedir(folder);
    }
}
