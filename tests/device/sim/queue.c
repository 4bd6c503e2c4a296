#include "queue.h"

#include <stdlib.h>
#include <string.h>

sim_stream sim_streams[SIM_STREAMS];

static uint64_t host_time; /* of the latest work that the host has waited for */

static uint64_t later(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static bool overlap(const char *a, size_t a_bytes, const char *b, size_t b_bytes) {
    return (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}

sim_mark sim_mark_now(sim_stream *stream) {
    return (sim_mark){stream, stream->queued, later(stream->time, host_time)};
}

bool sim_reached(sim_mark mark) {
    return !mark.stream || mark.stream->ended >= mark.count;
}

/* Poisons the destination of each copy that nothing but other copies holds up. `landed` has just
 * written its bytes, perhaps over such poison. */
static void poison(const sim_work *landed) {
    for (sim_stream *stream = sim_streams; stream < sim_streams + SIM_STREAMS; stream++) {
        for (sim_work *work = stream->first; work && !work->kernel && sim_reached(work->after);
             work = work->next) {
            bool covered = landed && overlap(work->to, work->bytes, landed->to, landed->bytes);
            if (work->bytes && (!work->poisoned || covered)) {
                memset(work->to, SIM_POISON, work->bytes);
                work->poisoned = true;
            }
        }
    }
}

void sim_queue(sim_stream *stream, sim_work work) {
    sim_work *item = malloc(sizeof *item);
    if (!item) {
        abort();
    }
    *item = work;
    *(stream->first ? &stream->last->next : &stream->first) = item;
    stream->last = item;
    stream->queued++;
    stream->time = later(later(stream->time, host_time), work.after.time) + work.bytes;
    poison(NULL);
}

void sim_run_to(sim_mark mark) {
    host_time = later(host_time, mark.time);
    while (!sim_reached(mark)) {
        sim_work *work = mark.stream->first;
        sim_run_to(work->after);
        if (work->kernel) {
            work->kernel(work->argument);
        } else if (work->bytes) {
            memcpy(work->to, work->from, work->bytes);
        }
        mark.stream->first = work->next;
        mark.stream->ended++;
        poison(work);
        free(work);
    }
}

bool sim_is_in_flight(const char *at, size_t bytes) {
    for (sim_stream *stream = sim_streams; stream < sim_streams + SIM_STREAMS; stream++) {
        for (sim_work *work = stream->first; work; work = work->next) {
            if (work->bytes && (overlap(work->from, work->bytes, at, bytes) ||
                                overlap(work->to, work->bytes, at, bytes))) {
                return true;
            }
        }
    }
    return false;
}
