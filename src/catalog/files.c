#include "catalog/files.h"

#include "catalog/store.h"
#include "os/os.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

bool tw_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool tw_ends_with(const char *text, const char *suffix) {
    return strcmp(text + tw_less(strlen(text), strlen(suffix)), suffix) == 0;
}

const char *tw_path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

char *tw_path_join(const char *folder, const char *name) {
    return tw_format("%s%s%s", folder, tw_ends_with(folder, "/") ? "" : "/", name);
}

char *tw_path_beside(const char *path, const char *name) {
    return tw_format("%.*s%s", (int)(tw_path_name(path) - path), path, name);
}

bool tw_path_stays_inside(const char *name) {
    return *name && *name != '/' && !tw_starts_with(name, "../") && !strstr(name, "/../") &&
           strcmp(tw_path_name(name), "..") != 0;
}

bool tw_path_is_absent(const char *path) {
    struct stat info;
    return lstat(path, &info) != 0 && errno == ENOENT;
}

tw_status tw_open_download(const char *path, tw_file **out, tw_error *err) {
    tw_status status = tw_file_open(path, out, err);
    struct stat info;
    if (status == TW_ERR_CHECKPOINT && tw_os.stat(path, &info) != 0 && errno == ENOENT) {
        char target[PATH_MAX];
        ssize_t length = readlink(path, target, sizeof target);
        if (length > 0) {
            return TW_REFUSE(err, path,
                             "it is a link to %.*s, which is missing. Download it again; when you "
                             "copy or mount a hub cache, include its blobs folder",
                             (int)length, target);
        }
    }
    return status;
}

tw_status tw_head_read(tw_file *file, tw_head *head, tw_error *err) {
    *head = (tw_head){.length = tw_min(file->size, sizeof head->bytes - 1)};
    return tw_file_read(file, 0, head->length, head->bytes, err);
}

static tw_status refuse_pointer(const char *path, const char *text, tw_error *err) {
    static const char key[] = "\nsize ";
    static const char remedy[] = "Run `git lfs pull` in its repository, or download it again";
    const char *size = strstr(text, key);
    if (!size) {
        return TW_REFUSE(err, path, "it is a Git LFS pointer, not the file itself. %s", remedy);
    }
    return TW_REFUSE(
        err, path, "it is a Git LFS pointer, not the file itself, which should have %llu bytes. %s",
        strtoull(size + strlen(key), NULL, 10), remedy);
}

static bool is_text(const tw_head *head) {
    for (size_t i = 0; i < head->length; i++) {
        unsigned char byte = (unsigned char)head->bytes[i];
        if (byte < ' ' && (byte < '\t' || byte > '\r')) {
            return false;
        }
    }
    return true;
}

/* The cause and the remedy for a file that its first bytes identify, or NULL. */
static const char *explain_signature(const tw_head *head) {
    static const char zeros[16];
    const char *bytes = head->bytes;
    if (head->length == 0) {
        return "the file is empty. Check that the disk has room, and download it again";
    }
    if (memcmp(bytes, zeros, sizeof zeros) == 0) {
        return "it starts with zeros, as an unfinished download does. " TW_DOWNLOAD_AGAIN;
    }
    if (tw_starts_with(bytes, "PK\3\4")) {
        return "it is a zip archive, as PyTorch's .bin, .pt and .pth files are. " TW_PYTORCH_REMEDY;
    }
    if (bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5 && head->length > 8 &&
        bytes[8] != '{') {
        return "it is a pickle, as PyTorch's older .bin, .pt and .pth files "
               "are. " TW_PYTORCH_REMEDY;
    }
    if (tw_starts_with(bytes, "\xff\xfe") || tw_starts_with(bytes, "\xfe\xff")) {
        return "it is UTF-16 text. Save an index as UTF-8; download weights again, without a "
               "shell's redirection";
    }
    return NULL;
}

tw_status tw_refuse_foreign(const tw_file *file, const tw_head *head, const char *expected,
                            tw_error *err) {
    const char *explanation = explain_signature(head);
    if (explanation) {
        return TW_REFUSE(err, file->path, "%s", explanation);
    }
    if (!is_text(head)) {
        return TW_REFUSE(err, file->path,
                         "it is not %s, nor in another format that tensorweir reads. Check the "
                         "path, or convert it",
                         expected);
    }
    const char *text = head->bytes + strspn(head->bytes, "\xef\xbb\xbf \t\r\n");
    if (tw_starts_with(text, "version https://git-lfs.github.com/spec/v1")) {
        return refuse_pointer(file->path, text, err);
    }
    if (*text == '<') {
        return TW_REFUSE(err, file->path,
                         "it is an HTML or XML page, not %s: the download saved an error or a "
                         "sign-in page. Check the address and your access, and download it again",
                         expected);
    }
    return TW_REFUSE(err, file->path,
                     "it is not %s, but text that starts \"%.*s\". Check the path, and the address "
                     "that it came from",
                     expected, (int)tw_min(strcspn(text, "\r\n"), 120), text);
}
