/* cmocka, with the headers that it needs first, and what every C test shares. */
#ifndef TW_TESTS_TESTING_H
#define TW_TESTS_TESTING_H

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "tensorweir.h"

/* Fails with the message in a `tw_error err` that is in scope. */
#define assert_ok(call) check_ok(call, &err, __FILE__, __LINE__)
#define assert_contains(text, part) check_contains(text, part, __FILE__, __LINE__)

void check_ok(tw_status status, const tw_error *err, const char *file, int line);
void check_contains(const char *text, const char *part, const char *file, int line);

/* pthread_create, but it returns only once the thread runs. A starting thread allocates, and GCC
 * 12's AddressSanitizer leaves its allocator locked in a child that is forked just then. */
int start_thread(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                 void *argument);

/* cmocka set-up and tear-down: runs the test in a new, empty working folder on the build's disk,
 * with start_thread in tw_os. Afterwards it removes the folder and restores tw_os. */
int enter_scratch(void **state);
int leave_scratch(void **state);
#define scratch_test(test) cmocka_unit_test_setup_teardown(test, enter_scratch, leave_scratch)

/* Creates the folders above `path` too. */
void write_file(const char *path, const void *data, size_t bytes);

/* A seeded generator. */
uint64_t next_random(uint64_t *state);

#endif
