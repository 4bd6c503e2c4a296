/* A stand-in for libcuda.so.1 that is as unhelpful as the driver's contract allows.
 *
 * Device memory is ordinary memory. Work runs only when something waits for it: a copy reads its
 * source, and a kernel its weights, at the last moment. A copy's destination is poisoned from the
 * first moment at which the copy could have begun. With a seed, work also runs early at random.
 * On the clock that timed events read, a copy takes a nanosecond a byte, and all else no time. */
#ifndef TW_TESTS_SIM_H
#define TW_TESTS_SIM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SIM_API __attribute__((visibility("default")))
#define SIM_POISON 0xFF /* a NaN in every float type */

/* tests/support/simulated.py repeats these two structs. */
typedef struct sim_settings {
    uint64_t seed;
    uint64_t largest_pin; /* a larger cuMemHostRegister is refused; 0 for no limit */
    uint64_t total_pin;   /* likewise for the sum */
    uint64_t fail_call;   /* the call that fails, counted from 1 at sim_configure; 0 for none */
    uint64_t fail_lasts;  /* every later call fails too */
    uint64_t integrated;
    uint64_t host_computes; /* the caller computes at once, so its streams' waits block */
} sim_settings;

typedef struct sim_counts {
    uint64_t calls, failures; /* since sim_configure, as are the next five */
    uint64_t peak_pinned;
    uint64_t copied, copied_pageable;
    uint64_t stream_synchronisations;
    uint64_t violations; /* uses that the contract forbids; each is printed */
    uint64_t pinned;     /* the rest are alive now */
    uint64_t handles;    /* contexts, streams and events */
} sim_counts;

/* Calls on the caller's streams, since sim_configure. */
typedef struct sim_order_counts {
    uint64_t waits;
    uint64_t records, timed_records;
} sim_order_counts;

SIM_API void sim_count_order(sim_order_counts *counts);
SIM_API void sim_configure(const sim_settings *settings);
SIM_API void sim_count(sim_counts *counts);

/* One of four non-blocking streams of the caller's. NULL is the legacy default stream. */
SIM_API void *sim_side_stream(int number);
SIM_API void sim_set_capturing(void *stream, bool capturing);

/* Queues a kernel. It must not call the driver. */
SIM_API void sim_launch(void *stream, void (*kernel)(void *), void *argument);

/* True if a copy that has not ended goes to this device memory. */
SIM_API bool sim_is_target(const void *at, size_t bytes);

/* Runs a stream's work, and only what that waits for. */
SIM_API void sim_finish(void *stream);

#endif
