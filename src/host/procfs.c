#include "host/procfs.h"

#include "base/error.h"
#include "os/os.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool is_hidden(int cause) {
    /* ENODEV and ESRCH: the cgroup or the process went while its file was open. */
    return cause == ENOENT || cause == ENOTDIR || cause == EACCES || cause == EPERM ||
           cause == ENODEV || cause == ESRCH;
}

/* Leaves `*length` bytes, at most `capacity` - 1, and a terminator in `text`. */
static tw_status read_start(const char *folder, const char *name, char *text, size_t capacity,
                            size_t *length, tw_error *err) {
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int fd = tw_os.open(path, O_RDONLY, 0);
    int cause = fd < 0 ? errno : 0;
    size_t used = 0;
    while (fd >= 0 && !cause && used + 1 < capacity) {
        ssize_t got = tw_os.pread(fd, text + used, capacity - 1 - used, (off_t)used);
        if (got == 0) {
            break;
        }
        used += got > 0 ? (size_t)got : 0;
        cause = got < 0 && errno != EINTR ? errno : 0;
    }
    if (fd >= 0) {
        close(fd);
    }
    *length = cause ? 0 : used;
    text[*length] = '\0';
    if (cause && !is_hidden(cause)) {
        return TW_FAIL(err, TW_ERR_SYSTEM,
                       "%s: cannot read it: %s. The memory limit is unknown without it", path,
                       strerror(cause));
    }
    return TW_OK;
}

tw_status tw_counters_read(const char *folder, const char *name, tw_counters *out, tw_error *err) {
    return read_start(folder, name, out->text, sizeof out->text, &out->length, err);
}

const char *tw_counter_text(const tw_counters *counters, const char *key) {
    size_t length = strlen(key);
    for (const char *line = counters->text; line; line = strchr(line, '\n')) {
        line += *line == '\n';
        if (strncmp(line, key, length) == 0) {
            size_t gap = strspn(line + length, ": \t");
            if (gap || length == 0) {
                return line + length + gap;
            }
        }
    }
    return "";
}

uint64_t tw_counter(const tw_counters *counters, const char *key, uint64_t absent) {
    const char *value = tw_counter_text(counters, key);
    return *value >= '0' && *value <= '9' ? strtoull(value, NULL, 10) : absent;
}

uint64_t tw_stat_field(const tw_counters *stat, int index) {
    const char *at = strrchr(stat->text, ')'); /* the name may hold anything */
    for (int field = 2; at && field < index; field++) {
        at = strchr(at + 1, ' ');
    }
    return at ? strtoull(at, NULL, 10) : 0;
}

tw_status tw_procfs_read(const char *folder, const char *name, char **out, tw_error *err) {
    *out = NULL;
    for (size_t capacity = 65536;; capacity *= 4) {
        char *text = tw_os.calloc(capacity, 1);
        size_t length = 0;
        tw_status status =
            text ? read_start(folder, name, text, capacity, &length, err) : TW_FAIL_ALLOC(err);
        if (status == TW_OK && length + 1 < capacity) {
            *out = text;
            return TW_OK;
        }
        free(text);
        TW_TRY(status);
    }
}
