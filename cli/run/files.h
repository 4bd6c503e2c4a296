/* The small text files of /proc and /sys. One that cannot be read counts as empty, since
 * processes and cgroups come and go while they are watched. */
#ifndef CLI_RUN_FILES_H
#define CLI_RUN_FILES_H

#include "base/util.h"
#include "host/procfs.h"

/* False if it is empty. */
bool file_read(const char *folder, const char *name, tw_counters *out);

/* The number that is the whole file, or `absent`. */
uint64_t file_number(const char *folder, const char *name, uint64_t absent);

bool file_exists(const char *folder, const char *name);

/* These return 0 or an errno. */
int file_write(const char *folder, const char *name, const char *text);
int file_write_number(const char *folder, const char *name, uint64_t number);

#endif
