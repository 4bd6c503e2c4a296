/* Nameless files with reserved space: they vanish with the process, however it ends. */
#ifndef TW_OS_SCRATCH_H
#define TW_OS_SCRATCH_H

#include "os/file.h"

#include <sys/vfs.h>

/* Whether files in `folder`, which `disk` describes, take memory that the kernel cannot drop. */
bool tw_folder_is_ram(const char *folder, const struct statfs *disk);

/* Creates `folder` if it is missing. Fails with TW_ERR_BUDGET, naming the folder and the bytes. */
TW_NODISCARD tw_status tw_scratch_open(const char *folder, uint64_t bytes, tw_file **out,
                                       tw_error *err);

/* Writes and leaves nothing in the page cache. `offset`, `bytes` and `from` are multiples of
 * TW_IO_ALIGN. */
TW_NODISCARD tw_status tw_scratch_write(tw_file *file, uint64_t offset, size_t bytes,
                                        const void *from, tw_error *err);

#endif
