/* Streams, and the order in which their work runs. The caller holds the simulator's lock. */
#ifndef TW_TESTS_SIM_QUEUE_H
#define TW_TESTS_SIM_QUEUE_H

#include "sim.h"

#define SIM_STREAMS 256

typedef struct CUstream_st sim_stream;

/* The first `count` items of a stream's work. */
typedef struct sim_mark {
    sim_stream *stream;
    uint64_t count;
    uint64_t time; /* at which they end */
} sim_mark;

/* A copy if it has `bytes`, a kernel if it has `kernel`, else a wait for `after`. */
typedef struct sim_work {
    struct sim_work *next;
    char *to;
    const char *from;
    size_t bytes;
    bool poisoned;
    void (*kernel)(void *);
    void *argument;
    sim_mark after;
} sim_work;

struct CUstream_st {
    bool open, callers, capturing;
    uint64_t queued, ended;
    uint64_t time; /* at which all that is queued ends */
    sim_work *first, *last;
};

extern sim_stream sim_streams[SIM_STREAMS];

void sim_queue(sim_stream *stream, sim_work work);
sim_mark sim_mark_now(sim_stream *stream);
bool sim_reached(sim_mark mark);
void sim_run_to(sim_mark mark);

/* True if a copy that has not ended reads from the range, or writes to it. */
bool sim_is_in_flight(const char *at, size_t bytes);

#endif
