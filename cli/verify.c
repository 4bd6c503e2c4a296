#include "verify.h"

#include "source.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    SHA1_DIGITS = 40, /* Git's own hash, for a file that is not in LFS */
    SHA256_DIGITS = 64,
    MAX_LINKS = 8,
    CHUNK = 1 << 20,
    CHUNKS_A_PROGRESS_LINE = 64
};

typedef struct hash {
    char digits[SHA256_DIGITS + 1];
} hash;

/* OpenSSL's EVP functions, which use the CPU's instructions for hashes. They are found at run time,
 * so that neither the build nor another command needs OpenSSL. */
static struct {
    void *(*create)(void);
    void (*destroy)(void *digest);
    const void *(*kind_named)(const char *name);
    int (*start)(void *digest, const void *kind);
    int (*update)(void *digest, const void *bytes, size_t count);
    int (*finish)(void *digest, unsigned char *bytes, unsigned *count);
} evp;

static int load_libcrypto(void) {
    static const char *const names[] = {"libcrypto.so.3", "libcrypto.so.4", "libcrypto.so.1.1"};
    for (size_t i = 0; i < CLI_COUNT(names); i++) {
        void *library = dlopen(names[i], RTLD_NOW);
        if (library && (evp.create = dlsym(library, "EVP_MD_CTX_new")) &&
            (evp.destroy = dlsym(library, "EVP_MD_CTX_free")) &&
            (evp.kind_named = dlsym(library, "EVP_get_digestbyname")) &&
            (evp.start = dlsym(library, "EVP_DigestInit")) &&
            (evp.update = dlsym(library, "EVP_DigestUpdate")) &&
            (evp.finish = dlsym(library, "EVP_DigestFinal"))) {
            return CLI_DONE;
        }
    }
    return CLI_FAIL(CLI_FAILED,
                    "--verify needs OpenSSL's libcrypto, which is missing. Install the package "
                    "openssl, or add the folder of libcrypto.so.3 to LD_LIBRARY_PATH");
}

static bool take_hash(const char *text, hash *out) {
    size_t length = strspn(text, "0123456789abcdef");
    snprintf(out->digits, sizeof out->digits, "%.*s", SHA256_DIGITS, text);
    return !text[length] && (length == SHA1_DIGITS || length == SHA256_DIGITS);
}

/* In the hub cache a file is a link to blobs/HASH. That may be a link again, to a name that is
 * another kind of hash, so the first counts. */
static bool find_blob_hash(const char *file, hash *out) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", file);
    for (int links = 0; links < MAX_LINKS; links++) {
        const char *blob = strstr(path, "blobs/");
        for (; blob; blob = strstr(blob + 1, "blobs/")) {
            if (take_hash(blob + strlen("blobs/"), out)) {
                return true;
            }
        }
        char target[PATH_MAX] = "";
        if (readlink(path, target, sizeof target - 1) < 0) {
            break;
        }
        const char *slash = strrchr(path, '/');
        size_t kept = slash && *target != '/' ? (size_t)(slash - path) + 1 : 0;
        snprintf(path + kept, sizeof path - kept, "%s", target);
    }
    return false;
}

/* A download to a local_dir keeps the commit, the hash and a time for each file, a line each. */
static bool find_local_hash(const char *file, hash *out) {
    char copy[PATH_MAX];
    char folder[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", file);
    if (!realpath(dirname(copy), folder)) {
        return false;
    }
    const char *name = strrchr(file, '/') ? strrchr(file, '/') + 1 : file;
    for (int top = (int)strlen(folder); top >= 0; top--) {
        char path[2 * PATH_MAX];
        snprintf(path, sizeof path, "%.*s/.cache/huggingface/download%s/%s.metadata", top, folder,
                 folder + top, name);
        FILE *record = folder[top] == '/' || !folder[top] ? fopen(path, "re") : NULL;
        if (record) {
            char etag[80];
            bool found = fscanf(record, "%*s %79s", etag) == 1 && take_hash(etag, out);
            fclose(record);
            return found;
        }
    }
    return false;
}

/* Returns 0 or an errno. */
static int feed(void *digest, int fd, bool as_git_blob) {
    static char chunk[CHUNK];
    struct stat info;
    if (fstat(fd, &info) != 0) {
        return errno;
    }
    int header = snprintf(chunk, sizeof chunk, "blob %lld", (long long)info.st_size) + 1;
    if (evp.start(digest, evp.kind_named(as_git_blob ? "SHA1" : "SHA256")) != 1 ||
        evp.update(digest, chunk, as_git_blob ? (size_t)header : 0) != 1) {
        return ENOTSUP;
    }
    posix_fadvise(fd, 0, 0, POSIX_FADV_SEQUENTIAL);
    uint64_t done = 0;
    ssize_t got;
    for (size_t chunks = 1; (got = read(fd, chunk, sizeof chunk)) > 0; chunks++) {
        evp.update(digest, chunk, (size_t)got);
        done += (uint64_t)got;
        if (chunks % CHUNKS_A_PROGRESS_LINE == 0 && isatty(STDERR_FILENO)) {
            fprintf(stderr, "%10s of %s\r", tw_size_format(done).text,
                    tw_size_format((uint64_t)info.st_size).text);
        }
    }
    return got < 0 ? errno : 0;
}

static int hash_file(const char *file, bool as_git_blob, hash *out) {
    void *digest = evp.create();
    int fd = open(file, O_RDONLY | O_CLOEXEC);
    int cause = !digest || fd < 0 ? errno : feed(digest, fd, as_git_blob);
    unsigned char bytes[SHA256_DIGITS / 2];
    unsigned length = 0;
    if (!cause) {
        evp.finish(digest, bytes, &length);
    }
    for (size_t i = 0; i < length; i++) {
        snprintf(out->digits + 2 * i, 3, "%02x", bytes[i]);
    }
    if (fd >= 0) {
        close(fd);
    }
    evp.destroy(digest);
    return cause ? CLI_FAIL(CLI_FAILED, "%s: cannot read it: %s", file, strerror(cause)) : CLI_DONE;
}

static int verify_file(const char *file) {
    hash recorded;
    hash found = {""};
    if (!find_blob_hash(file, &recorded) && !find_local_hash(file, &recorded)) {
        cli_say("warning: %s: not verified, since no download recorded a hash for it", file);
        return CLI_DONE;
    }
    bool as_git_blob = strlen(recorded.digits) == SHA1_DIGITS;
    const char *kind = as_git_blob ? "Git hash" : "SHA-256";
    CLI_TRY(hash_file(file, as_git_blob, &found));
    if (strcmp(found.digits, recorded.digits) != 0) {
        return CLI_FAIL(CLI_FAILED,
                        "%s: damaged or changed: its %s is %s, but the download recorded %s. "
                        "Download it again with `hf download --force-download`",
                        file, kind, found.digits, recorded.digits);
    }
    cli_say("%s: verified, %s %s", file, kind, found.digits);
    return CLI_DONE;
}

int cli_verify(const tw_checkpoint *checkpoint) {
    CLI_TRY(load_libcrypto());
    json_t *seen = json_object(); /* as a set */
    int status = CLI_DONE;
    for (size_t i = 0; i < tw_checkpoint_count(checkpoint); i++) {
        const char *file = tw_checkpoint_tensor(checkpoint, i)->file;
        if (json_object_get(seen, file)) {
            continue;
        }
        if (json_object_set_new_nocheck(seen, file, json_true()) != 0) {
            status = CLI_FAIL_ALLOC();
            break;
        }
        status = verify_file(source_file(file)) == CLI_DONE ? status : CLI_FAILED;
    }
    json_decref(seen);
    return status;
}
