#include "base/util.h"
#include "cli.h"
#include "run/account.h"
#include "run/auto.h"
#include "run/clock.h"
#include "run/confine.h"
#include "run/draft.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define LEAST_LIMIT ((uint64_t)1 << 20)
#define MAX_LINKS 40
#define PAGE_SECONDS 1.0
#define STRAGGLER_SECONDS 0.5
#define STRAGGLER_PAUSE 0.02

typedef struct session {
    char **started; /* the command, or under --auto perhaps a launcher for it */
    confinement cgroup;
    watch run;
    account story;
    char page[PATH_MAX]; /* "" without --report */
    double page_due;
    bool page_failed;
} session;

/* Unlike realpath, this follows a link to a file that has yet to be made. Returns an errno. */
static int follow_links(char path[PATH_MAX]) {
    for (int links = 0; links < MAX_LINKS; links++) {
        char target[PATH_MAX];
        ssize_t length = readlink(path, target, sizeof target);
        if (length < 0) {
            return errno == EINVAL || errno == ENOENT ? 0 : errno;
        }
        char *slash = *target == '/' ? NULL : strrchr(path, '/');
        size_t kept = slash ? (size_t)(slash - path) + 1 : 0;
        if (kept + (size_t)length >= PATH_MAX) {
            return ENAMETOOLONG;
        }
        snprintf(path + kept, PATH_MAX - kept, "%.*s", (int)length, target);
    }
    return ELOOP;
}

/* The page is renamed into place, which must replace neither a link nor a device. */
static int choose_page(const char *path, session *state) {
    struct stat info;
    if (!*path || strlen(path) >= sizeof state->page ||
        (stat(path, &info) == 0 && !S_ISREG(info.st_mode))) {
        return CLI_FAIL(CLI_USAGE, "--report: \"%s\" is not a file's name, such as run.html", path);
    }
    snprintf(state->page, sizeof state->page, "%s", path);
    int cause = follow_links(state->page);
    if (cause) {
        return CLI_FAIL(CLI_FAILED, "--report: cannot write %s: %s", path, strerror(cause));
    }
    draft_sweep(state->page);
    return CLI_DONE;
}

/* Before the command has started, this only tries the writing: an earlier report stays. */
static int write_page(session *state) {
    if (!*state->page) {
        return CLI_DONE;
    }
    bool started = state->run.command.pid != 0;
    account_make(&state->run, &state->story);
    draft file;
    int cause = draft_open(state->page, &file);
    if (!cause) {
        page_print(&state->run, &state->story, file.stream);
        cause = draft_close(&file, started);
    }
    if (cause && !state->page_failed) {
        cli_say("--report: cannot write %s: %s", state->page, strerror(cause));
    }
    state->page_failed = cause != 0;
    state->page_due = started ? state->run.seconds + PAGE_SECONDS : 0;
    state->run.has_news = false;
    return cause ? CLI_FAILED : CLI_DONE;
}

/* Processes that were signalled along with the command need a moment to end. */
static void await_stragglers(watch *run) {
    double deadline = seconds_now() + STRAGGLER_SECONDS;
    bool populated;
    do {
        run->processes.next_search = 0;
        tree_sample(&run->processes, seconds_now() - run->started);
        populated = child_has_descendants();
        child_wait(&run->command, populated ? STRAGGLER_PAUSE : 0);
    } while (populated && seconds_now() < deadline);
}

static int follow(const tw_limits *host, session *state) {
    watch *run = &state->run;
    watch_begin(host, state->cgroup.folder, run);
    CLI_TRY(write_page(state));
    CLI_TRY(child_start(state->started, state->cgroup.folder, &run->command));
    for (double pause = watch_sample(run); !run->command.ended; pause = watch_sample(run)) {
        if (run->has_news || run->seconds >= state->page_due) {
            write_page(state);
        }
        child_wait(&run->command, pause);
    }
    await_stragglers(run);
    write_page(state);
    account_make(run, &state->story);
    terminal_print(&state->story, stderr);
    return child_exit_status(&run->command);
}

static int run(const cli_arguments *arguments) {
    static session state; /* too large for the stack; pages that stay untouched cost nothing */
    state.started = state.run.words = arguments->operands;
    uint64_t limit;
    CLI_TRY(cli_size(arguments, "limit", &limit));
    if (limit && limit < LEAST_LIMIT) {
        return CLI_FAIL(CLI_USAGE, "--limit: nothing runs in %s. Add a unit, as in 512m or 46GB",
                        tw_size_format(limit).text);
    }
    const char *page = cli_value(arguments, "report");
    CLI_TRY(page ? choose_page(page, &state) : CLI_DONE);
    CLI_TRY(cli_value(arguments, "auto") ? auto_prepare(state.run.words, &state.started)
                                         : CLI_DONE);
    tw_limits host = TW_INIT(tw_limits);
    tw_error err;
    CLI_TRY(cli_check(tw_limits_read(NULL, &host, &err), &err));
    CLI_TRY(limit ? confine_open(&host, limit, arguments, &state.cgroup) : CLI_DONE);
    if (limit > host.limit) {
        tw_limits shown = host;
        cli_say("warning: --limit cannot raise the limit of %s, set by %s",
                tw_size_format(shown.limit).text, tw_without_path(shown.source));
    }
    int status = follow(&host, &state);
    confine_close(&state.cgroup);
    child_pass_on_interrupt(&state.run.command);
    return status;
}

const cli_command cli_run = {
    .name = "run",
    .summary = "Run any command, show its peak memory, and explain a kill",
    .details = "Exits as the command did: 137 for a kill. Its own words go to stderr.\n",
    .operands = {"COMMAND"},
    .wraps = true,
    .options = {{"auto", NULL, "stream the weights of the Python programs that it runs"},
                {"limit", "SIZE", "put the command under a real memory limit, without swap"},
                {"report", "FILE.html", "keep a page with the memory curve up to date"}},
    .run = run,
};
