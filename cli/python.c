#include "python.h"

#include "workspace.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <fts.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* The current folder may be a download, whose files must not be imported. */
#define PROGRAM(text) ("import sys; sys.path[:] = filter(None, sys.path); " text)
#define FIND                                                                                       \
    PROGRAM("import importlib.util as u, json; s = u.find_spec('tensorweir'); "                    \
            "json.dump([sys.executable, s and s.origin], open(3, 'w'))")
#define SERVE PROGRAM("from tensorweir._command import serve; serve(sys.argv[1], 3)")

enum {
    ANSWER_FD = 3,
    PIPELINE_DEPTH = 2
};

static const int endings[] = {SIGINT, SIGTERM, SIGHUP};
static volatile sig_atomic_t helper, caught;
static workspace files;

static void hand_on(int number) {
    caught = number;
    kill(helper, SIGKILL); /* all that it has written is about to be removed */
}

static void become(char *const *words, int answer_fd) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(answer_fd, ANSWER_FD);
    fcntl(ANSWER_FD, F_SETFD, 0);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    execvp(words[0], words);
    _exit(CLI_FAILED);
}

static json_t *await_answer(int fd, int *status) {
    sighandler_t before[CLI_COUNT(endings)];
    for (size_t i = 0; i < CLI_COUNT(endings); i++) {
        if ((before[i] = signal(endings[i], hand_on)) == SIG_IGN) {
            signal(endings[i], SIG_IGN);
        }
    }
    json_t *answer = json_loadfd(fd, JSON_DISABLE_EOF_CHECK, NULL);
    close(fd);
    waitpid(helper, status, 0);
    for (size_t i = 0; i < CLI_COUNT(endings); i++) {
        signal(endings[i], before[i]);
    }
    if (caught) {
        python_clean_up();
        signal(caught, SIG_DFL);
        raise(caught);
    }
    return answer;
}

/* Runs `words` to its end. Returns its answer or NULL, and sets `*status` as waitpid does. */
static json_t *converse(char *const *words, int *status) {
    int ends[2];
    *status = 0;
    if (pipe2(ends, O_CLOEXEC) != 0) {
        return NULL;
    }
    helper = fork();
    if (helper == 0) {
        become(words, ends[1]);
    }
    close(ends[1]);
    if (helper < 0) {
        close(ends[0]);
        return NULL;
    }
    return await_answer(ends[0], status);
}

static bool has_package(const char *program, python *out) {
    int status;
    json_t *answer = converse((char *[]){(char *)program, "-c", FIND, NULL}, &status);
    const char *executable;
    const char *origin;
    bool found = json_unpack(answer, "[ss]", &executable, &origin) == 0 && strchr(origin, '/');
    if (found) {
        snprintf(out->program, sizeof out->program, "%s", executable);
        snprintf(out->package, sizeof out->package, "%.*s", (int)(strrchr(origin, '/') - origin),
                 origin);
    }
    json_decref(answer);
    return found;
}

static bool search(python *out) {
    const char *chosen = getenv("TENSORWEIR_PYTHON");
    if (chosen) {
        return *chosen && has_package(chosen, out);
    }
    char self[PATH_MAX];
    char beside[PATH_MAX];
    snprintf(beside, sizeof beside, "%s/python3",
             realpath("/proc/self/exe", self) ? dirname(self) : "");
    return has_package(beside, out) || has_package("python3", out);
}

const python *python_find(void) {
    static python found;
    return *found.package || search(&found) ? &found : NULL;
}

/* "owner/name". A bare word, or a path through a folder that exists, is more likely a slip. */
static bool is_hub_name(const char *path) {
    char owner[128];
    char name[128];
    char more;
    return sscanf(path, "%127[A-Za-z0-9_-]/%127[A-Za-z0-9._-]%c", owner, name, &more) == 2 &&
           access(owner, F_OK) != 0 && !strstr(name, ".safetensors");
}

static bool holds_torch_files(const char *path) {
    static const char *const patterns[] = {"*.bin", "*.bin.index*.json", "*.pt", "*.pth", "*.ckpt"};
    FTS *walk = fts_open((char *[]){(char *)path, NULL}, FTS_LOGICAL, NULL);
    bool found = false;
    for (FTSENT *entry; walk && !found && (entry = fts_read(walk));) {
        if (entry->fts_level == PIPELINE_DEPTH) {
            fts_set(walk, entry, FTS_SKIP);
        }
        for (size_t i = 0; i < CLI_COUNT(patterns) && entry->fts_info == FTS_F; i++) {
            found |= fnmatch(patterns[i], entry->fts_name, 0) == 0;
        }
    }
    if (walk) {
        fts_close(walk);
    }
    return found;
}

bool python_must_open(const char *path) {
    return is_hub_name(path) || holds_torch_files(path);
}

bool python_may_know(const char *path) {
    static const char *const names[] = {"config", "model_index", "modular_model_index"};
    bool found = false;
    for (size_t i = 0; i < CLI_COUNT(names); i++) {
        char config[PATH_MAX];
        snprintf(config, sizeof config, "%s/%s.json", path, names[i]);
        found |= access(config, F_OK) == 0;
    }
    return found;
}

/* [[name, value], ...] */
static json_t *options_json(const cli_arguments *arguments) {
    json_t *options = json_array();
    for (size_t i = 0; i < arguments->given_count; i++) {
        json_t *pair =
            json_pack("[so]", arguments->given[i].name, cli_json_string(arguments->given[i].value));
        if (json_array_append_new(options, pair) != 0) {
            json_decref(options);
            return NULL;
        }
    }
    return options;
}

#define TROUBLE(status, ...) (snprintf(trouble->text, sizeof trouble->text, __VA_ARGS__), (status))

static int judge(json_t **answer, int ending, const char *program, cli_text *trouble) {
    const char *error;
    int status;
    if (json_unpack(*answer, "{ss si}", "error", &error, "status", &status) == 0) {
        snprintf(trouble->text, sizeof trouble->text, "%s", error);
        json_decref(*answer);
        *answer = NULL;
        return status;
    }
    if (*answer) {
        return CLI_DONE;
    }
    return WIFSIGNALED(ending) && WTERMSIG(ending) == SIGKILL
               ? TROUBLE(CLI_DOES_NOT_FIT,
                         "%.500s was killed, most likely for lack of memory. It needs room for the "
                         "frameworks, and in a merge for the adapter and the largest weight",
                         program)
               : TROUBLE(CLI_FAILED,
                         "%.500s gave no answer. Check that it can import tensorweir, and that "
                         "the package's version is %s",
                         program, tw_version());
}

int python_ask(const cli_arguments *arguments, json_t *request, json_t **answer,
               cli_text *trouble) {
    const python *found = python_find();
    bool whole = json_object_set_new(request, "options", options_json(arguments)) == 0;
    char *text = whole ? json_dumps(request, JSON_ENSURE_ASCII) : NULL;
    json_decref(request);
    *answer = NULL;
    int status;
    if (!found) {
        status = TROUBLE(
            CLI_FAILED,
            "the Python package, which may be able to do this, was not found. " PYTHON_REMEDY);
    } else if (!text) {
        status = TROUBLE(CLI_FAILED, "a path for the Python package is not UTF-8, or an allocation "
                                     "failed. Rename the file, or free some memory");
    } else {
        *answer = converse((char *[]){(char *)found->program, "-c", SERVE, text, NULL}, &status);
        status = judge(answer, status, found->program, trouble);
    }
    free(text);
    return status;
}

int python_prepare(const cli_arguments *arguments, json_t *request, const char *beside,
                   json_t **answer) {
    *answer = NULL;
    if (python_find() && !*files.path && !workspace_open(beside, &files)) {
        json_decref(request);
        return CLI_FAILED;
    }
    json_object_set_new(request, "folder", cli_json_string(files.path));
    cli_text trouble;
    int status = python_ask(arguments, request, answer, &trouble);
    return status == CLI_DONE ? status : CLI_FAIL(status, "%s", trouble.text);
}

void python_clean_up(void) {
    workspace_close(&files);
}
