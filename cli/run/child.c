#include "run/child.h"

#include "cli.h"
#include "run/clock.h"
#include "run/files.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    CANNOT_EXECUTE = 126,
    NOT_FOUND = 127,
    SIGNALLED = 128
};

/* Runs in the new process. Returns an exit status if it cannot become the command. */
static int become(char **words, const char *cgroup, pid_t watcher) {
    /* SIGKILL is the one signal that the watcher cannot hand on itself. */
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() != watcher) {
        return CLI_FAILED;
    }
    int cause = *cgroup ? file_write(cgroup, "cgroup.procs", "0") : 0;
    if (cause) {
        return CLI_FAIL(CLI_FAILED, "--limit: cannot enter the cgroup %s: %s", cgroup,
                        strerror(cause));
    }
    execvp(words[0], words);
    cause = errno;
    return CLI_FAIL(cause == ENOENT ? NOT_FOUND : CANNOT_EXECUTE, "cannot run %s: %s", words[0],
                    strerror(cause));
}

int child_start(char **words, const char *cgroup, child *out) {
    *out = (child){0};
    sigfillset(&out->watched);
    sigset_t inherited_mask;
    sigprocmask(SIG_BLOCK, &out->watched, &inherited_mask);
    sighandler_t inherited_action = signal(SIGCHLD, SIG_DFL);
    /* Orphans become our children, and so stay in the tree that is watched. */
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    pid_t watcher = getpid();
    int failure[2];
    if (pipe2(failure, O_CLOEXEC) != 0 || (out->pid = fork()) < 0) {
        return CLI_FAIL(CLI_FAILED, "cannot start %s: %s", words[0], strerror(errno));
    }
    int status = CLI_DONE;
    if (out->pid == 0) {
        signal(SIGCHLD, inherited_action);
        sigprocmask(SIG_SETMASK, &inherited_mask, NULL);
        status = become(words, cgroup, watcher);
        _exit(write(failure[1], &status, sizeof status) < 0 ? CLI_FAILED : status);
    }
    /* Where it is allowed, this saves the watcher even from a kill of its whole cgroup. */
    file_write("/proc/self", "oom_score_adj", "-1000");
    close(failure[1]);
    if (read(failure[0], &status, sizeof status) > 0) {
        waitpid(out->pid, NULL, 0);
    }
    close(failure[0]);
    return status;
}

static void reap(child *process) {
    int status;
    struct rusage usage;
    for (pid_t pid; (pid = wait4(-1, &status, WNOHANG | WUNTRACED | WCONTINUED, &usage)) > 0;) {
        process->largest_rss = tw_max(process->largest_rss, (uint64_t)usage.ru_maxrss << 10);
        if (pid == process->pid) {
            process->status = status;
            process->stopped = WIFSTOPPED(status);
            process->ended = WIFEXITED(status) || WIFSIGNALED(status);
        }
    }
}

static bool needs_handing_on(const child *process, const siginfo_t *info) {
    if (info->si_code == SI_KERNEL) {
        /* A terminal signals its whole foreground group, but a hang-up only the session's leader.
         */
        bool hang_up = info->si_signo == SIGHUP || info->si_signo == SIGCONT;
        return (hang_up && getsid(0) == getpid()) || getpgid(process->pid) != getpgrp();
    }
    return info->si_pid != process->pid && info->si_pid != getpid();
}

static void obey(int number) {
    sigset_t one;
    sigemptyset(&one);
    sigaddset(&one, number);
    raise(number);
    sigprocmask(SIG_UNBLOCK, &one, NULL);
    sigprocmask(SIG_BLOCK, &one, NULL);
}

static void handle(child *process, const siginfo_t *info) {
    int number = info->si_signo;
    if (number == SIGCHLD) {
        reap(process);
    } else if (!process->ended && needs_handing_on(process, info)) {
        kill(process->pid, number);
    }
    process->interrupted |= number == SIGINT && info->si_code == SI_KERNEL;
    if (number == SIGTSTP || number == SIGTTIN || number == SIGTTOU) {
        process->stop_signal = number;
    } else if (number == SIGCONT) {
        process->stop_signal = 0;
    }
    /* The shell takes the terminal back when we stop, so the command goes first. */
    if (process->stop_signal && process->stopped) {
        obey(process->stop_signal);
        process->stop_signal = 0;
        process->stopped = false;
    }
}

void child_wait(child *process, double seconds) {
    bool ended_before = process->ended;
    double deadline = seconds_now() + seconds;
    while (seconds > 0 && process->ended == ended_before) {
        struct timespec wait = {(time_t)seconds, (long)(seconds * 1e9) % 1000000000};
        siginfo_t info;
        if (sigtimedwait(&process->watched, &info, &wait) > 0) {
            handle(process, &info);
        }
        seconds = deadline - seconds_now();
    }
}

bool child_has_descendants(void) {
    siginfo_t info;
    return waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

int child_exit_status(const child *process) {
    int status = process->status;
    return WIFSIGNALED(status) ? SIGNALLED + WTERMSIG(status) : WEXITSTATUS(status);
}

void child_pass_on_interrupt(const child *process) {
    if (process->interrupted && WIFSIGNALED(process->status) &&
        WTERMSIG(process->status) == SIGINT) {
        obey(SIGINT);
    }
}
