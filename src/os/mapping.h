/* Anonymous memory in huge pages, and mappings of checkpoint files. */
#ifndef TW_OS_MAPPING_H
#define TW_OS_MAPPING_H

#include "os/file.h"

#define TW_HUGE_PAGE ((uint64_t)2 << 20)

/* Zeros, starting on a huge page if there are enough to fill one. Free them with munmap. */
TW_NODISCARD tw_status tw_memory_map(uint64_t bytes, char **out, tw_error *err);

/* Sets `file->mapping`, once. It is read-only and never lent, so it always reads as the file. */
TW_NODISCARD tw_status tw_file_map(tw_file *file, tw_error *err);

/* A private, writable mapping of one range of a file. It does not keep the file open. */
typedef struct tw_excerpt {
    char *base, *data; /* its first page, and the range's first byte */
    uint64_t bytes;    /* from `base` */
    char path[];
} tw_excerpt;

/* With `read_on`, the rest of the file is wanted too, so a fault may read ahead into it. */
TW_NODISCARD tw_status tw_excerpt_map(const tw_file *file, uint64_t offset, uint64_t bytes,
                                      bool read_on, tw_excerpt **out, tw_error *err);
void tw_excerpt_unmap(tw_excerpt *excerpt);

/* Brings in a range that is mapped `at`, and little beyond it. With `cold`, most is likely on
 * disk. */
TW_NODISCARD tw_status tw_file_populate(const tw_file *file, char *at, uint64_t offset,
                                        uint64_t bytes, bool cold, tw_error *err);

/* Gives a range's pages back, unless an excerpt or another process maps them. */
void tw_file_drop(tw_file *file, uint64_t offset, uint64_t bytes);

#endif
