/* The small text files of /proc and /sys. */
#ifndef TW_HOST_PROCFS_H
#define TW_HOST_PROCFS_H

#include "tensorweir.h"

/* Room for meminfo or memory.stat several times over. */
typedef struct tw_counters {
    size_t length; /* a command line holds NULs */
    char text[8192];
} tw_counters;

/* Reads `folder`/`name` without allocating. A file that is absent or forbidden reads as empty;
 * any other failure is an error, so that a limit is never overlooked. */
TW_NODISCARD tw_status tw_counters_read(const char *folder, const char *name, tw_counters *out,
                                        tw_error *err);

/* What follows `key` and its separator on the line that starts with it, or "". */
const char *tw_counter_text(const tw_counters *counters, const char *key);

/* The number there, or `absent`. The key "" reads a lone number. */
uint64_t tw_counter(const tw_counters *counters, const char *key, uint64_t absent);

/* Field number `index` of /proc/PID/stat, counted as in proc(5), or 0. It must follow the name. */
uint64_t tw_stat_field(const tw_counters *stat, int index);

/* As tw_counters_read, for a file of any length. The caller frees `*out`. */
TW_NODISCARD tw_status tw_procfs_read(const char *folder, const char *name, char **out,
                                      tw_error *err);

#endif
