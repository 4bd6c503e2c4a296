#include "run/clues.h"

#include "cli.h"
#include "run/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* tensorweir opens a checkpoint with each of these, and the frameworks with neither. */
#define LIBRARY_FLAGS (O_NONBLOCK | O_DIRECT)

enum {
    MAX_DESCRIPTORS = 1024
};

typedef struct search {
    char folder[32]; /* the process's */
    bool has_library;
    clues *found;
} search;

static bool is_checkpoint(const char *path) {
    static const char *const patterns[] = {
        "*.safetensors", "*.sft", "*.gguf", "*model*.bin",
        "*.pt",          "*.pth", "*.ckpt", "*/models--*/blobs/*", /* the hub's cache */
    };
    for (size_t i = 0; i < CLI_COUNT(patterns); i++) {
        if (fnmatch(patterns[i], path, 0) == 0) {
            return true;
        }
    }
    return false;
}

static void add_file(const char *path, file_sum *sum) {
    struct stat info;
    if (stat(path, &info) == 0) {
        uint64_t *word = &sum->inodes[info.st_ino / 64 % CLI_COUNT(sum->inodes)];
        uint64_t bit = (uint64_t)1 << info.st_ino % 64;
        sum->bytes += *word & bit ? 0 : (uint64_t)info.st_size;
        *word |= bit;
    }
}

static void each_entry(search *state, const char *name, int end,
                       void (*visit)(search *state, const char *entry)) {
    char path[64];
    snprintf(path, sizeof path, "%s/%s", state->folder, name);
    FILE *file = fopen(path, "re");
    char *entry = NULL;
    size_t capacity = 0;
    for (ssize_t length; file && (length = getdelim(&entry, &capacity, end, file)) > 0;) {
        entry[length - (entry[length - 1] == end)] = '\0';
        visit(state, entry);
    }
    free(entry);
    if (file) {
        fclose(file);
    }
}

static void see_variable(search *state, const char *entry) {
    clues *found = state->found;
    found->under_auto |= fnmatch("PYTHONPATH=*tensorweir/" AUTO_FOLDER "*", entry, 0) == 0;
    found->keeps_nothing |= strcasecmp(entry, "TENSORWEIR_HOST_MODE=stream") == 0;
    found->keeps_much |= strcasecmp(entry, "TENSORWEIR_HOST_MODE=pinned") == 0 ||
                         fnmatch("TENSORWEIR_HOST_BUDGET=?*", entry, 0) == 0;
}

static void see_mapping(search *state, const char *line) {
    const char *path = strchr(line, '/');
    state->has_library |= path && strstr(path, "/libtensorweir.");
    if (path && is_checkpoint(path)) {
        add_file(path, &state->found->checkpoints);
    }
}

static void see_descriptor(const search *state, const char *number) {
    char link[NAME_MAX + 64];
    char path[PATH_MAX] = "";
    snprintf(link, sizeof link, "%s/fd/%s", state->folder, number);
    if (readlink(link, path, sizeof path - 1) < 0 || !is_checkpoint(path)) {
        return;
    }
    add_file(link, &state->found->checkpoints);
    char name[NAME_MAX + 16];
    tw_counters info;
    snprintf(name, sizeof name, "fdinfo/%s", number);
    if (state->has_library && file_read(state->folder, name, &info) &&
        strtoul(tw_counter_text(&info, "flags"), NULL, 8) & LIBRARY_FLAGS) {
        add_file(link, &state->found->streamed);
    }
}

void clues_gather(pid_t pid, clues *found) {
    search state = {.found = found};
    snprintf(state.folder, sizeof state.folder, "/proc/%d", pid);
    each_entry(&state, "environ", '\0', see_variable);
    each_entry(&state, "maps", '\n', see_mapping);
    char path[64];
    snprintf(path, sizeof path, "%s/fd", state.folder);
    DIR *folder = opendir(path);
    size_t count = 0;
    for (const struct dirent *entry;
         folder && count++ < MAX_DESCRIPTORS && (entry = readdir(folder));) {
        see_descriptor(&state, entry->d_name);
    }
    if (folder) {
        closedir(folder);
    }
}
