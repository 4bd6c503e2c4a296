#include "os/scratch.h"

#include "base/error.h"
#include "base/util.h"
#include "os/os.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define REMEDY "Free some space, or set spill_dir or TENSORWEIR_SPILL_DIR to a folder on a disk"

static void make_folders(const char *folder) {
    char path[PATH_MAX];
    for (const char *end = folder; *end;) {
        end = strchrnul(end + 1, '/');
        snprintf(path, sizeof path, "%.*s", (int)(end - folder), folder);
        mkdir(path, 0777);
    }
}

static int open_nameless(const char *folder) {
    int fd = tw_os.open(folder, O_TMPFILE | O_RDWR, 0600);
    if (fd < 0 && (errno == EOPNOTSUPP || errno == EISDIR)) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/.tensorweir-XXXXXX", folder);
        fd = mkostemp(path, O_CLOEXEC);
        if (fd >= 0) {
            unlink(path);
        }
    }
    return fd;
}

static bool is_resident(void *page) {
    unsigned char state = 0;
    return mincore(page, 1, &state) == 0 && state & 1;
}

/* Whether the kernel keeps a clean page of the file when it is asked to drop it. */
static bool keeps_pages(int fd) {
    void *page = ftruncate(fd, 1) == 0 ? mmap(NULL, 1, PROT_READ, MAP_SHARED, fd, 0) : MAP_FAILED;
    if (page == MAP_FAILED) {
        return false;
    }
    /* gVisor calls every page resident. Populating, unlike touching, cannot raise SIGBUS. */
    bool kept = !is_resident(page) &&
                mmap(page, 1, PROT_READ, MAP_SHARED | MAP_FIXED | MAP_POPULATE, fd, 0) == page &&
                madvise(page, 1, MADV_DONTNEED) == 0;
    /* The kernel passes over a page that it is busy with. */
    for (int tries = 0; kept && tries < 8; tries++) {
        kept = posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED) == 0 && is_resident(page);
        if (kept) {
            usleep(1000);
        }
    }
    munmap(page, 1);
    return kept;
}

bool tw_folder_is_ram(const char *folder, const struct statfs *disk) {
    uint32_t type = (uint32_t)disk->f_type;
    if (type != OVERLAYFS_SUPER_MAGIC) {
        return type == TMPFS_MAGIC || type == RAMFS_MAGIC;
    }
    /* An overlay hides the type of its upper layer, whose path a container cannot reach. */
    int fd = open_nameless(folder);
    bool in_ram = fd >= 0 && keeps_pages(fd);
    if (fd >= 0) {
        close(fd);
    }
    return in_ram;
}

/* Where the filesystem cannot reserve, its count of free space is all there is to go by. */
static int reserve(int fd, uint64_t bytes, uint64_t free_bytes) {
    if (bytes > free_bytes) {
        return ENOSPC;
    }
    while (tw_os.fallocate(fd, 0, 0, (off_t)bytes) != 0) {
        if (errno == EOPNOTSUPP) {
            return ftruncate(fd, (off_t)bytes) == 0 ? 0 : errno;
        }
        if (errno != EINTR) {
            return errno;
        }
    }
    return 0;
}

static tw_status create(tw_file *file, const char *folder, tw_error *err) {
    make_folders(folder);
    struct statfs disk;
    file->fd = open_nameless(folder);
    if (file->fd < 0 || tw_os.fstatfs(file->fd, &disk) != 0) {
        return TW_FAIL(err, TW_ERR_BUDGET,
                       "%s: cannot create a spill file of %s there: %s. " REMEDY, folder,
                       tw_size_format(file->size).text, strerror(errno));
    }
    if (tw_folder_is_ram(folder, &disk)) {
        return TW_FAIL(err, TW_ERR_BUDGET,
                       "%s: the folder is backed by RAM, so a spill file there would save no "
                       "memory. Set spill_dir or TENSORWEIR_SPILL_DIR to a folder on a disk",
                       folder);
    }
    uint64_t free_bytes = disk.f_bavail * (uint64_t)disk.f_bsize;
    int cause = reserve(file->fd, file->size, disk.f_blocks ? free_bytes : UINT64_MAX);
    if (cause) {
        return TW_FAIL(
            err, TW_ERR_BUDGET,
            "%s: cannot reserve %s (%llu bytes) for a spill file, with %s free: %s. " REMEDY,
            folder, tw_size_format(file->size).text, (unsigned long long)file->size,
            tw_size_format(free_bytes).text, strerror(cause));
    }
    char again[32];
    snprintf(again, sizeof again, "/proc/self/fd/%d", file->fd);
    file->direct_fd = tw_os.open(again, O_RDWR | O_DIRECT, 0);
    file->buffered = file->direct_fd < 0;
    return TW_OK;
}

tw_status tw_scratch_open(const char *folder, uint64_t bytes, tw_file **out, tw_error *err) {
    *out = NULL;
    tw_file *file = tw_os.calloc(1, sizeof *file);
    if (!file) {
        return TW_FAIL_ALLOC(err);
    }
    file->references = 1;
    file->fd = file->direct_fd = -1;
    file->size = tw_round_up(tw_max(bytes, 1), TW_IO_ALIGN);
    file->scratch = true;
    file->path = tw_format("a spill file in %s", folder);
    tw_status status = file->path ? create(file, folder, err) : TW_FAIL_ALLOC(err);
    if (status != TW_OK) {
        tw_file_release(file);
        return status;
    }
    *out = file;
    return TW_OK;
}

static tw_status fail_write(const tw_file *file, tw_error *err) {
    return TW_FAIL(err, TW_ERR_BUDGET, "writing to %s failed: %s. " REMEDY, file->path,
                   strerror(errno));
}

tw_status tw_scratch_write(tw_file *file, uint64_t offset, size_t bytes, const void *from,
                           tw_error *err) {
    bool cached = false;
    for (size_t done = 0; done < bytes;) {
        bool direct = !file->buffered && done % TW_IO_ALIGN == 0;
        ssize_t put = tw_os.pwrite(direct ? file->direct_fd : file->fd, (const char *)from + done,
                                   bytes - done, (off_t)(offset + done));
        cached |= !direct;
        if (put > 0) {
            done += (size_t)put;
        } else if (direct && errno == EINVAL) {
            file->buffered = true;
        } else if (put == 0 || errno != EINTR) {
            return fail_write(file, err);
        }
    }
    if (cached) {
        if (fdatasync(file->fd) != 0) {
            return fail_write(file, err);
        }
        posix_fadvise(file->fd, (off_t)offset, (off_t)bytes, POSIX_FADV_DONTNEED);
    }
    return TW_OK;
}
