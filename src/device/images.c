/* A file is named by its key, and holds the image and then the hash of both. */
#include "device/images.h"

#include "os/file.h"
#include "os/os.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NAME "%s/%016" PRIx64 ".kernel"
#define MOST_BYTES (16 << 20)

uint64_t tw_hash(uint64_t hash, const void *bytes, size_t count) {
    for (size_t i = 0; i < count; i++) {
        hash = (hash ^ ((const uint8_t *)bytes)[i]) * 0x100000001b3U;
    }
    return hash;
}

static char *read_whole(tw_file *file, uint64_t key) {
    struct stat info;
    uint64_t hash;
    if (tw_os.fstat(file->fd, &info) != 0 || info.st_uid != geteuid() ||
        file->size <= sizeof hash || file->size > MOST_BYTES) {
        return NULL;
    }
    size_t bytes = file->size - sizeof hash;
    char *image = tw_os.calloc(1, file->size);
    if (image && tw_file_read(file, 0, file->size, image, NULL) == TW_OK) {
        memcpy(&hash, image + bytes, sizeof hash);
        if (hash == tw_hash(key, image, bytes)) {
            return image;
        }
    }
    free(image);
    return NULL;
}

char *tw_image_read(const char *folder, uint64_t key) {
    char *path = tw_format(NAME, folder, key), *image = NULL;
    tw_file *file;
    if (path && tw_file_open(path, &file, NULL) == TW_OK) {
        image = read_whole(file, key);
        tw_file_release(file);
    }
    free(path);
    return image;
}

static void make_folders_above(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
}

void tw_image_write(const char *folder, uint64_t key, const char *image, size_t bytes) {
    char *path = tw_format(NAME, folder, key), *draft = tw_format(NAME ".XXXXXX", folder, key);
    if (path && draft) {
        make_folders_above(path);
        int fd = mkostemp(draft, O_CLOEXEC);
        uint64_t hash = tw_hash(key, image, bytes);
        if (fd >= 0) {
            bool whole = tw_os.pwrite(fd, image, bytes, 0) == (ssize_t)bytes &&
                         tw_os.pwrite(fd, &hash, sizeof hash, (off_t)bytes) == sizeof hash;
            if (close(fd) != 0 || !whole || rename(draft, path) != 0) {
                unlink(draft);
            }
        }
    }
    free(path);
    free(draft);
}
