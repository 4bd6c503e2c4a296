#include "support/testing.h"

#include "os/os.h"

#include <ftw.h>
#include <limits.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char scratch[32];
static tw_os_calls real_os;

void check_ok(tw_status status, const tw_error *err, const char *file, int line) {
    if (status != TW_OK) {
        print_error("status %d: %s\n", status, err->message);
        _fail(file, line);
    }
}

void check_contains(const char *text, const char *part, const char *file, int line) {
    if (!text || !strstr(text, part)) {
        print_error("\"%s\" is not in \"%s\"\n", part, text ? text : "(null)");
        _fail(file, line);
    }
}

typedef struct launch {
    void *(*run)(void *);
    void *argument;
    sem_t running;
} launch;

static void *announce_and_run(void *argument) {
    launch *given = argument;
    void *(*run)(void *) = given->run;
    argument = given->argument;
    sem_post(&given->running);
    return run(argument);
}

int start_thread(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                 void *argument) {
    launch given = {.run = run, .argument = argument};
    sem_init(&given.running, 0, 0);
    int cause = pthread_create(thread, attributes, announce_and_run, &given);
    while (!cause && sem_wait(&given.running) != 0) {
    }
    sem_destroy(&given.running);
    return cause;
}

int enter_scratch(void **state) {
    (void)state;
    real_os = tw_os;
    tw_os.pthread_create = start_thread;
    snprintf(scratch, sizeof scratch, "scratch-XXXXXX");
    return mkdtemp(scratch) ? chdir(scratch) : -1;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

int leave_scratch(void **state) {
    (void)state;
    tw_os = real_os;
    return chdir("..") ? -1 : nftw(scratch, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

void write_file(const char *path, const void *data, size_t bytes) {
    char folder[PATH_MAX];
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - path), path);
        mkdir(folder, 0777);
    }
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, bytes, file), bytes);
    assert_int_equal(fclose(file), 0);
}

uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return *state ^ *state >> 32;
}
