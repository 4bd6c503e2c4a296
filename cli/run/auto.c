#include "run/auto.h"

#include "python.h"
#include "run/clues.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int put_on_path(const char *package) {
    const char *others = getenv("PYTHONPATH");
    char *path;
    if (asprintf(&path, "%s/" AUTO_FOLDER "%s%s", package, others && *others ? ":" : "",
                 others ? others : "") < 0) {
        return CLI_FAIL_ALLOC();
    }
    /* After --limit has started this command anew, or beneath another such run, it is there. */
    size_t length = strlen(package) + strlen("/" AUTO_FOLDER);
    bool failed = !(others && strncmp(others, path, length) == 0) && setenv("PYTHONPATH", path, 1);
    free(path);
    return failed ? CLI_FAIL_ALLOC() : CLI_DONE;
}

/* A file that the kernel would not run under this name, such as train.py or a batch script. */
static bool needs_launcher(const char *name) {
    struct stat info;
    return stat(name, &info) == 0 && S_ISREG(info.st_mode) &&
           (!strchr(name, '/') || access(name, X_OK) != 0);
}

int auto_prepare(char **words, char ***started) {
    const python *found = python_find();
    if (!found) {
        return CLI_FAIL(CLI_FAILED, "--auto needs tensorweir's Python package. " PYTHON_REMEDY);
    }
    *started = words;
    if (needs_launcher(words[0])) {
        static char **longer;
        char *launcher[] = {(char *)found->program, "-m", "tensorweir.auto"};
        size_t count = 0;
        while (words[count]) {
            count++;
        }
        if (!(*started = longer = calloc(CLI_COUNT(launcher) + count + 1, sizeof *longer))) {
            return CLI_FAIL_ALLOC();
        }
        memcpy(longer, launcher, sizeof launcher);
        memcpy(longer + CLI_COUNT(launcher), words, count * sizeof *words);
    }
    return put_on_path(found->package);
}
