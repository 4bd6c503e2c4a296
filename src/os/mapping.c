#include "os/mapping.h"

#include "base/error.h"
#include "base/util.h"
#include "os/bus.h"
#include "os/os.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif

static uint64_t page_size(void) {
    return (uint64_t)sysconf(_SC_PAGESIZE);
}

tw_status tw_memory_map(uint64_t bytes, char **out, tw_error *err) {
    bytes = tw_round_up(bytes, page_size());
    uint64_t slack = bytes >= TW_HUGE_PAGE ? TW_HUGE_PAGE : 0;
    char *base =
        tw_os.mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) {
        return TW_FAIL(
            err, TW_ERR_SYSTEM,
            "cannot map %s of memory: %s. Check `ulimit -v`, or set a smaller host budget",
            tw_size_format(bytes).text, strerror(errno));
    }
    *out = slack ? tw_align(base, TW_HUGE_PAGE) : base;
    if (slack) {
        size_t before = (size_t)(*out - base);
        if (before) {
            munmap(base, before);
        }
        munmap(*out + bytes, slack - before);
        tw_os.madvise(*out, bytes, MADV_HUGEPAGE);
    }
    return TW_OK;
}

static tw_status map_range(const tw_file *file, uint64_t offset, uint64_t bytes, int protection,
                           bool read_on, char **out, tw_error *err) {
    *out =
        tw_os.mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_NORESERVE, file->fd, (off_t)offset);
    if (*out == MAP_FAILED) {
        return TW_FAIL(err, TW_ERR_SYSTEM, "%s: cannot map it: %s", file->path, strerror(errno));
    }
    /* Together these make a fault read one huge page, if the kernel can, and nothing ahead. */
    if (!read_on) {
        tw_os.madvise(*out, bytes, MADV_RANDOM);
    }
    tw_os.madvise(*out, bytes, MADV_HUGEPAGE);
    return TW_OK;
}

tw_status tw_file_map(tw_file *file, tw_error *err) {
    if (file->mapping) {
        return TW_OK;
    }
    char *mapping;
    TW_TRY(map_range(file, 0, file->size, PROT_READ, false, &mapping, err));
    char *none = NULL;
    if (atomic_compare_exchange_strong(&file->mapping, &none, mapping)) {
        tw_bus_watch(mapping, file->size, file->path);
    } else {
        munmap(mapping, file->size);
    }
    return TW_OK;
}

tw_status tw_excerpt_map(const tw_file *file, uint64_t offset, uint64_t bytes, bool read_on,
                         tw_excerpt **out, tw_error *err) {
    size_t path_bytes = strlen(file->path) + 1;
    tw_excerpt *excerpt = tw_os.realloc(NULL, sizeof *excerpt + path_bytes);
    if (!excerpt) {
        return TW_FAIL_ALLOC(err);
    }
    uint64_t skew = offset % page_size();
    excerpt->bytes = skew + bytes;
    tw_status status = map_range(file, offset - skew, excerpt->bytes, PROT_READ | PROT_WRITE,
                                 read_on, &excerpt->base, err);
    if (status != TW_OK) {
        free(excerpt);
        return status;
    }
    excerpt->data = excerpt->base + skew;
    memcpy(excerpt->path, file->path, path_bytes);
    tw_bus_watch(excerpt->base, excerpt->bytes, excerpt->path);
    *out = excerpt;
    return TW_OK;
}

void tw_excerpt_unmap(tw_excerpt *excerpt) {
    if (excerpt) {
        tw_bus_unwatch(excerpt->base);
        munmap(excerpt->base, excerpt->bytes);
        free(excerpt);
    }
}

/* The kernel cuts each request to the device's read-ahead size, 128 KiB by default. */
static void request(const tw_file *file, uint64_t begin, uint64_t end) {
    for (uint64_t at = begin; at < end; at += 128 * TW_KIB) {
        posix_fadvise(file->fd, (off_t)at, (off_t)tw_min(end - at, 128 * TW_KIB),
                      POSIX_FADV_WILLNEED);
    }
}

/* For kernels before 5.14, which cannot populate. */
static tw_status touch(const tw_file *file, const char *first, uint64_t bytes, tw_error *err) {
    TW_TRY(tw_file_check(file, err));
    for (uint64_t at = 0, page = page_size(); at < bytes; at += page) {
        (void)*(const volatile char *)(first + at);
    }
    return TW_OK;
}

/* `first` is where the page at `offset` is mapped. */
static tw_status fault_in(const tw_file *file, char *first, uint64_t offset, uint64_t bytes,
                          tw_error *err) {
    while (tw_os.madvise(first, bytes, MADV_POPULATE_READ) != 0) {
        int cause = errno;
        if (cause == EINVAL) {
            return touch(file, first, bytes, err);
        }
        if (cause != EINTR) {
            TW_TRY(tw_file_check(file, err));
            return TW_FAIL(err, TW_ERR_CHECKPOINT,
                           "%s: reading at byte %" PRIu64
                           " failed: %s. Check the disk or the mount",
                           file->path, offset, strerror(cause == EFAULT ? EIO : cause));
        }
    }
    return TW_OK;
}

tw_status tw_file_populate(const tw_file *file, char *at, uint64_t offset, uint64_t bytes,
                           bool cold, tw_error *err) {
    uint64_t begin = tw_round_down(offset, page_size());
    uint64_t end = offset + bytes;
    char *first = at - (offset - begin);
    if (cold) {
        /* A fault near either end would read a neighbour's bytes too, so ask for the ends. */
        uint64_t middle = tw_min(tw_round_up(begin, TW_HUGE_PAGE), end);
        uint64_t tail = tw_max(middle, tw_round_down(end, TW_HUGE_PAGE));
        request(file, begin, middle);
        request(file, tail, end);
        /* In between, one fault reads a huge page. Before Linux 5.18, or with pages of 64 KiB, it
         * reads one page, and nothing says so. So ask for the rest: that is cheap if it is in. */
        for (uint64_t huge = middle; huge < tail; huge += TW_HUGE_PAGE) {
            TW_TRY(fault_in(file, first + (huge - begin), huge, 1, err));
            request(file, huge, huge + TW_HUGE_PAGE);
        }
    }
    return fault_in(file, first, begin, end - begin, err);
}

void tw_file_drop(tw_file *file, uint64_t offset, uint64_t bytes) {
    uint64_t begin = tw_round_up(offset, page_size());
    uint64_t end = tw_round_down(offset + bytes, page_size());
    if (begin >= end) {
        return;
    }
    if (file->mapping) {
        tw_os.madvise(file->mapping + begin, end - begin, MADV_DONTNEED);
    }
    posix_fadvise(file->fd, (off_t)begin, (off_t)(end - begin), POSIX_FADV_DONTNEED);
}
