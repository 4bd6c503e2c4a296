#include "os/file.h"

#include "base/error.h"
#include "base/util.h"
#include "os/bus.h"
#include "os/os.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static bool is_remote(int fd) {
    enum {
        CIFS = 0x534d42,
        FUSE = 0x65735546,
        LUSTRE = 0x0bd00bd0,
        GPFS = 0x47504653,
        CEPH = 0x00c36400
    };
    struct statfs info;
    if (tw_os.fstatfs(fd, &info) != 0) {
        return false;
    }
    uint32_t type = (uint32_t)info.f_type;
    return type == NFS_SUPER_MAGIC || type == V9FS_MAGIC || type == FUSE || type == LUSTRE ||
           type == GPFS || type == CEPH || (type >> 25 == 0x7f && (type & 0xffffff) == CIFS);
}

/* The second descriptor must name the same file, even if the path was replaced in between. */
static int open_direct(const char *path, const struct stat *expected) {
    int fd = tw_os.open(path, O_RDONLY | O_DIRECT, 0);
    struct stat info;
    if (fd >= 0 && (tw_os.fstat(fd, &info) != 0 || info.st_ino != expected->st_ino ||
                    info.st_dev != expected->st_dev)) {
        close(fd);
        return -1;
    }
    return fd;
}

static const char *open_remedy(int cause) {
    switch (cause) {
    case ENOENT:
        return "Check the path, or download the file again";
    case EMFILE:
        return "Raise the limit on open files with `ulimit -n`";
    default:
        return "Check the path and its permissions";
    }
}

static tw_status open_descriptors(tw_file *file, tw_error *err) {
    struct stat info;
    /* O_NONBLOCK keeps a named pipe from hanging the open. Regular files ignore it. */
    file->fd = tw_os.open(file->path, O_RDONLY | O_NONBLOCK, 0);
    if (file->fd < 0 || tw_os.fstat(file->fd, &info) != 0) {
        return TW_FAIL(err, TW_ERR_CHECKPOINT, "%s: cannot open it: %s. %s", file->path,
                       strerror(errno), open_remedy(errno));
    }
    if (!S_ISREG(info.st_mode)) {
        return TW_FAIL(err, TW_ERR_CHECKPOINT, "%s: not a regular file. Name a checkpoint on disk",
                       file->path);
    }
    file->size = (uint64_t)info.st_size;
    file->modified = info.st_mtim;
    file->remote = is_remote(file->fd);
    file->direct_fd = open_direct(file->path, &info);
    file->buffered = file->direct_fd < 0;
    /* The kernel's read-ahead would fill the cache with weights that the plan does not keep. */
    posix_fadvise(file->fd, 0, 0, POSIX_FADV_RANDOM);
    return TW_OK;
}

tw_status tw_file_open(const char *path, tw_file **out, tw_error *err) {
    *out = NULL;
    tw_file *file = tw_os.calloc(1, sizeof *file);
    if (!file) {
        return TW_FAIL_ALLOC(err);
    }
    file->references = 1;
    file->fd = file->direct_fd = -1;
    file->path = tw_strdup(path);
    tw_status status = file->path ? open_descriptors(file, err) : TW_FAIL_ALLOC(err);
    if (status != TW_OK) {
        tw_file_release(file);
        return status;
    }
    *out = file;
    return TW_OK;
}

tw_file *tw_file_retain(tw_file *file) {
    file->references++;
    return file;
}

void tw_file_release(tw_file *file) {
    if (!file || --file->references > 0) {
        return;
    }
    if (file->mapping) {
        tw_bus_unwatch(file->mapping);
        munmap(file->mapping, file->size);
    }
    if (file->direct_fd >= 0) {
        close(file->direct_fd);
    }
    if (file->fd >= 0) {
        close(file->fd);
    }
    free(file->path);
    free(file);
}

static tw_status fail_read(const tw_file *file, uint64_t offset, ssize_t result, tw_error *err) {
    if (result == 0) {
        return TW_FAIL(err, TW_ERR_CHECKPOINT,
                       "%s: the file was cut short while in use: it had %" PRIu64
                       " bytes, and byte %" PRIu64 " is gone. Restore it and load again",
                       file->path, file->size, offset);
    }
    return TW_FAIL(err, TW_ERR_CHECKPOINT,
                   "%s: reading at byte %" PRIu64 " failed: %s. Check the disk or the mount",
                   file->path, offset, strerror(errno));
}

tw_status tw_file_read(tw_file *file, uint64_t offset, size_t bytes, void *to, tw_error *err) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got =
            tw_os.pread(file->fd, (char *)to + done, bytes - done, (off_t)(offset + done));
        if (got > 0) {
            done += (size_t)got;
        } else if (got == 0 || errno != EINTR) {
            return fail_read(file, offset + done, got, err);
        }
    }
    return TW_OK;
}

tw_status tw_file_read_direct(tw_file *file, uint64_t offset, size_t bytes, void *to,
                              tw_error *err) {
    size_t wanted = tw_min(bytes, tw_less(file->size, offset));
    size_t done = 0;
    /* A short read that ends off the boundary leaves the rest to the page cache. */
    while (done < wanted && done % TW_IO_ALIGN == 0 && !file->buffered) {
        ssize_t got =
            tw_os.pread(file->direct_fd, (char *)to + done, bytes - done, (off_t)(offset + done));
        if (got > 0) {
            done += (size_t)got;
        } else if (got < 0 && errno == EINVAL) {
            file->buffered = true;
        } else if (got == 0 || errno != EINTR) {
            return fail_read(file, offset + done, got, err);
        }
    }
    if (done < wanted) {
        TW_TRY(tw_file_read(file, offset + done, wanted - done, (char *)to + done, err));
        posix_fadvise(file->fd, (off_t)offset, (off_t)bytes, POSIX_FADV_DONTNEED);
    }
    return TW_OK;
}

tw_status tw_file_check(const tw_file *file, tw_error *err) {
    if (file->scratch) {
        return TW_OK;
    }
    struct stat info;
    if (tw_os.fstat(file->fd, &info) != 0) {
        return fail_read(file, 0, -1, err);
    }
    if ((uint64_t)info.st_size < file->size) {
        return fail_read(file, (uint64_t)info.st_size, 0, err);
    }
    if ((uint64_t)info.st_size != file->size || info.st_mtim.tv_sec != file->modified.tv_sec ||
        info.st_mtim.tv_nsec != file->modified.tv_nsec) {
        return TW_FAIL(err, TW_ERR_CHECKPOINT,
                       "%s: the file was written to while in use, so its weights may have "
                       "changed. Load again, and replace checkpoints by renaming",
                       file->path);
    }
    return TW_OK;
}
