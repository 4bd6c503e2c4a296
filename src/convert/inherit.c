#include "convert/inherit.h"

#include <errno.h>
#include <linux/limits.h>
#include <sys/xattr.h>
#include <unistd.h>

static bool copy_acl(const char *from, int fd, const char *name) {
    char acl[XATTR_SIZE_MAX];
    ssize_t bytes = getxattr(from, name, acl, sizeof acl);
    if (bytes >= 0) {
        return fsetxattr(fd, name, acl, (size_t)bytes, 0) == 0;
    }
    return errno == ENOTSUP ||
           (errno == ENODATA && (fremovexattr(fd, name) == 0 || errno == ENODATA));
}

/* Only root can give a folder away, and some filesystems have no owners or modes. */
static bool is_beyond_us(void) {
    return errno == EPERM || errno == EINVAL || errno == ENOTSUP || errno == ENOSYS;
}

bool tw_inherit_access(const char *from, const struct stat *old, int fd) {
    bool same_group = fchown(fd, (uid_t)-1, old->st_gid) == 0;
    mode_t mode = old->st_mode & (same_group ? ALLPERMS : S_IRWXU | S_IRWXO);
    mode |= same_group ? 0 : (mode & S_IRWXO) << 3;
    return (same_group || is_beyond_us()) && copy_acl(from, fd, "system.posix_acl_access") &&
           copy_acl(from, fd, "system.posix_acl_default") &&
           (fchmod(fd, mode) == 0 || is_beyond_us());
}

bool tw_inherit_owner(const struct stat *old, int fd) {
    return fchown(fd, old->st_uid, (gid_t)-1) == 0 || is_beyond_us();
}
