/* The backed home: a shared mapping of a scratch file. */
#include "base/error.h"
#include "base/util.h"
#include "os/os.h"
#include "os/scratch.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* The mapping alone keeps the file, so a spill holds no descriptor. */
struct tw_spill {
    char *data;
    char *private_view; /* of the same file, untouched until it takes the place of `data` */
    uint64_t bytes;
};

static char *map(const tw_file *file, int protection, int flags) {
    char *data = tw_os.mmap(NULL, file->size, protection, flags, file->fd, 0);
    return data == MAP_FAILED ? NULL : data;
}

static void unmap(char *data, uint64_t bytes) {
    if (data) {
        munmap(data, bytes);
    }
}

tw_status tw_spill_open(const char *folder, uint64_t bytes, tw_spill **out, tw_error *err) {
    *out = NULL;
    tw_file *file;
    TW_TRY(tw_scratch_open(folder, bytes, &file, err));
    tw_spill *spill = tw_os.calloc(1, sizeof *spill);
    if (!spill) {
        tw_file_release(file);
        return TW_FAIL_ALLOC(err);
    }
    spill->bytes = file->size;
    spill->data = map(file, PROT_READ | PROT_WRITE, MAP_SHARED);
    spill->private_view = spill->data ? map(file, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE) : NULL;
    int cause = errno;
    tw_file_release(file);
    if (!spill->private_view) {
        tw_spill_close(spill);
        return TW_FAIL(err, TW_ERR_BUDGET,
                       "%s: cannot map a spill file of %s there: %s. Set spill_dir to a local disk",
                       folder, tw_size_format(bytes).text, strerror(cause));
    }
    *out = spill;
    return TW_OK;
}

void tw_spill_close(tw_spill *spill) {
    if (spill) {
        unmap(spill->data, spill->bytes);
        unmap(spill->private_view, spill->bytes);
        free(spill);
    }
}

/* Moves the mapping `*from` to the spill's address, in one step for any thread that reads it. */
static tw_status move_in(tw_spill *spill, char **from, tw_error *err) {
    if (mprotect(*from, spill->bytes, PROT_READ | PROT_WRITE) != 0 ||
        mremap(*from, spill->bytes, spill->bytes, MREMAP_MAYMOVE | MREMAP_FIXED, spill->data) ==
            MAP_FAILED) {
        return TW_FAIL(err, TW_ERR_SYSTEM,
                       "cannot map a spill file of %s again: %s. Check vm.max_map_count and "
                       "vm.overcommit_memory",
                       tw_size_format(spill->bytes).text, strerror(errno));
    }
    *from = NULL;
    return TW_OK;
}

tw_status tw_spill_unshare(tw_spill *spill, tw_error *err) {
    return spill->private_view ? move_in(spill, &spill->private_view, err) : TW_OK;
}

tw_status tw_spill_replace(tw_spill *spill, tw_spill *other, tw_error *err) {
    if (other == spill || !other->data || other->bytes != spill->bytes) {
        return TW_FAIL(err, TW_ERR_ARGUMENT, "only another spill file of its size replaces one");
    }
    TW_TRY(move_in(spill, &other->data, err));
    unmap(spill->private_view, spill->bytes);
    spill->private_view = other->private_view;
    other->private_view = NULL;
    return TW_OK;
}

void *tw_spill_data(const tw_spill *spill) {
    return spill->data;
}

tw_status tw_spill_flush(tw_spill *spill, uint64_t offset, uint64_t bytes, tw_error *err) {
    if (offset > spill->bytes || bytes > spill->bytes - offset) {
        return TW_FAIL(err, TW_ERR_ARGUMENT, "a flush reaches past the end of its spill file");
    }
    uint64_t begin = tw_round_down(offset, (uint64_t)sysconf(_SC_PAGESIZE));
    if (msync(spill->data + begin, offset + bytes - begin, MS_SYNC) != 0) {
        return TW_FAIL(err, TW_ERR_BUDGET,
                       "writing %s to a spill file failed: %s. Check the disk under spill_dir",
                       tw_size_format(bytes).text, strerror(errno));
    }
    return TW_OK;
}
