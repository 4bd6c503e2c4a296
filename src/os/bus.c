#include "os/bus.h"

#include "base/util.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

/* Above the kernel's default limit on mappings. Those past it go unnamed. */
#define MOST_WATCHED 65536

/* Fixed tables, because a signal handler can take no lock. */
static _Atomic(const char *) bases[MOST_WATCHED];
static struct {
    atomic_uint_least64_t bytes; /* 0 until `path` is set */
    const char *path;
} watched[MOST_WATCHED];
static struct sigaction earlier;

void tw_bus_watch(const char *base, uint64_t bytes, const char *path) {
    for (size_t i = 0; i < MOST_WATCHED; i++) {
        const char *none = NULL;
        if (!bases[i] && atomic_compare_exchange_strong(&bases[i], &none, base)) {
            watched[i].path = path;
            watched[i].bytes = bytes;
            return;
        }
    }
}

void tw_bus_unwatch(const char *base) {
    for (size_t i = 0; i < MOST_WATCHED; i++) {
        if (bases[i] == base) {
            watched[i].bytes = 0;
            bases[i] = NULL;
            return;
        }
    }
}

static void name_file(const char *path) {
    char line[2048] = "tensorweir: ";
    size_t used = strlen(line);
    used += strlen(tw_text_escape(path, line + used, sizeof line / 2));
    static const char cause[] = ": the file was cut short, or its disk failed, while its weights "
                                "were in use. Restore it, and replace checkpoints by renaming\n";
    memcpy(line + used, cause, sizeof cause);
    ssize_t ignored = write(STDERR_FILENO, line, used + sizeof cause - 1);
    (void)ignored;
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
    for (size_t i = 0; info->si_code > 0 && i < MOST_WATCHED; i++) {
        const char *base = bases[i];
        if (base && (uintptr_t)info->si_addr - (uintptr_t)base < watched[i].bytes) {
            name_file(watched[i].path);
        }
    }
    if (earlier.sa_flags & SA_SIGINFO) {
        earlier.sa_sigaction(number, info, context);
    } else if (earlier.sa_handler != SIG_DFL && earlier.sa_handler != SIG_IGN) {
        earlier.sa_handler(number);
    } else {
        sigaction(number, &earlier, NULL);
        raise(number);
    }
}

static void install(void) {
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigaction(SIGBUS, &action, &earlier);
}

void tw_explain_bus_errors(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install);
}
