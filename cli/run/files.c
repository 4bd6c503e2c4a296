#include "run/files.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int open_in(const char *folder, const char *name, int flags) {
    char path[PATH_MAX + NAME_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return open(path, flags | O_CLOEXEC);
}

bool file_read(const char *folder, const char *name, tw_counters *out) {
    return tw_counters_read(folder, name, out, NULL) == TW_OK && out->length > 0;
}

uint64_t file_number(const char *folder, const char *name, uint64_t absent) {
    tw_counters file;
    file_read(folder, name, &file);
    return tw_counter(&file, "", absent);
}

bool file_exists(const char *folder, const char *name) {
    int fd = open_in(folder, name, O_PATH);
    return fd >= 0 && close(fd) == 0;
}

int file_write(const char *folder, const char *name, const char *text) {
    int fd = open_in(folder, name, O_WRONLY);
    if (fd < 0) {
        return errno;
    }
    int cause = write(fd, text, strlen(text)) < 0 ? errno : 0;
    close(fd);
    return cause;
}

int file_write_number(const char *folder, const char *name, uint64_t number) {
    char text[24];
    snprintf(text, sizeof text, "%" PRIu64, number);
    return file_write(folder, name, text);
}
