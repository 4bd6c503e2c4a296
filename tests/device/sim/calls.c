/* The driver's entry points, with the checks and the faults of sim.h. */
#include "device/driver.h"
#include "kernels.h"
#include "queue.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator */
#define DECLARE(name, suffix, parameters) SIM_API tw_cu_result cu##name##suffix parameters;
TW_DRIVER_CALLS(DECLARE)

enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    UNKNOWN = 999
};
enum {
    CALLERS_STREAMS = 5,
    GPUS = 2
};

struct CUctx_st {
    int retained;
};

struct CUevent_st {
    sim_mark mark;
    unsigned flags;
};

typedef struct pin {
    struct pin *next;
    char *at;
    size_t bytes;
} pin;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static sim_settings settings;
static sim_counts counts;
static sim_order_counts order;
static struct CUctx_st contexts[GPUS];
static pin *pins;
static _Thread_local int context_depth;
static _Thread_local unsigned capture_mode;

static void require(bool holds, const char *rule) {
    if (!holds) {
        counts.violations++;
        fprintf(stderr, "simulated driver: %s\n", rule);
    }
}

static uint64_t roll(uint64_t sides) {
    settings.seed = settings.seed * 6364136223846793005U + 1442695040888963407U;
    return (settings.seed >> 33) % sides;
}

static void run_some_early(void) {
    for (sim_stream *stream = sim_streams; stream < sim_streams + SIM_STREAMS; stream++) {
        if (stream->first && roll(8) == 0) {
            sim_run_to((sim_mark){stream, stream->ended + 1, 0});
        }
    }
}

/* Takes the lock, and gives the call's injected result. A call that only waits or frees does so
 * even when it fails, as it would when it reports the error of an earlier kernel. */
static tw_cu_result enter(bool needs_context) {
    pthread_mutex_lock(&lock);
    require(!needs_context || context_depth || counts.failures, "no context is current");
    if (settings.seed) {
        run_some_early();
    }
    counts.calls++;
    bool fails = settings.fail_call && (settings.fail_lasts ? counts.calls >= settings.fail_call
                                                            : counts.calls == settings.fail_call);
    counts.failures += fails;
    return fails ? UNKNOWN : TW_CU_SUCCESS;
}

static tw_cu_result leave(tw_cu_result result) {
    pthread_mutex_unlock(&lock);
    return result;
}

#define ENTER_OR_FAIL(needs_context)                                                               \
    if (enter(needs_context) != TW_CU_SUCCESS) {                                                   \
        return leave(UNKNOWN);                                                                     \
    }

static sim_stream *resolve(void *handle) {
    sim_stream *stream = handle ? handle : sim_streams;
    stream->callers = stream < sim_streams + CALLERS_STREAMS;
    require(stream->open || stream->callers, "a stream is used after it was destroyed");
    return stream;
}

tw_cu_result cuInit(unsigned flags) {
    ENTER_OR_FAIL(false)
    return leave(flags ? INVALID_VALUE : TW_CU_SUCCESS);
}

tw_cu_result cuGetErrorString(tw_cu_result result, const char **text) {
    *text = result == INVALID_DEVICE ? "invalid device ordinal" : "simulated failure";
    return TW_CU_SUCCESS;
}

tw_cu_result cuDeviceGet(int *device, int ordinal) {
    ENTER_OR_FAIL(false)
    *device = ordinal;
    return leave(ordinal < 0 || ordinal >= GPUS ? INVALID_DEVICE : TW_CU_SUCCESS);
}

tw_cu_result cuDeviceGetAttribute(int *value, unsigned attribute, int device) {
    (void)device;
    ENTER_OR_FAIL(false)
    if (sim_describes_architecture(attribute, value)) {
        return leave(TW_CU_SUCCESS);
    }
    *value = settings.integrated != 0;
    return leave(attribute == TW_CU_DEVICE_ATTRIBUTE_INTEGRATED ? TW_CU_SUCCESS : INVALID_VALUE);
}

tw_cu_result cuDevicePrimaryCtxRetain(tw_cu_context *context, int device) {
    ENTER_OR_FAIL(false)
    *context = &contexts[device];
    contexts[device].retained++;
    counts.handles++;
    return leave(TW_CU_SUCCESS);
}

tw_cu_result cuDevicePrimaryCtxRelease_v2(int device) {
    tw_cu_result result = enter(false);
    require(contexts[device].retained-- > 0, "a context is released too often");
    require(!context_depth, "a context was left current");
    counts.handles--;
    return leave(result);
}

tw_cu_result cuCtxPushCurrent_v2(tw_cu_context context) {
    ENTER_OR_FAIL(false)
    require(context && context->retained, "a context is used that is not retained");
    context_depth++;
    return leave(TW_CU_SUCCESS);
}

tw_cu_result cuCtxPopCurrent_v2(tw_cu_context *context) {
    tw_cu_result result = enter(false);
    require(context_depth-- > 0, "the caller's context is popped");
    require(!capture_mode, "the caller's capture mode is left changed");
    *context = contexts;
    return leave(result);
}

static bool maps_a_file(const char *at, size_t bytes) {
    FILE *maps = fopen("/proc/self/maps", "re");
    bool found = false;
    for (char line[4400]; maps && !found && fgets(line, sizeof line, maps);) {
        uintptr_t begin, end, inode;
        found = sscanf(line, "%" SCNxPTR "-%" SCNxPTR " %*s %*s %*s %" SCNuPTR, &begin, &end,
                       &inode) == 3 &&
                inode && begin < (uintptr_t)at + bytes && (uintptr_t)at < end;
    }
    if (maps) {
        fclose(maps);
    }
    return found;
}

static pin *pin_over(const char *at, size_t bytes) {
    pin *one = pins;
    while (one && !((uintptr_t)one->at < (uintptr_t)at + bytes &&
                    (uintptr_t)at < (uintptr_t)one->at + one->bytes)) {
        one = one->next;
    }
    return one;
}

tw_cu_result cuMemHostRegister_v2(void *at, size_t bytes, unsigned flags) {
    (void)flags;
    ENTER_OR_FAIL(true)
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    require(bytes && (uintptr_t)at % page == 0 && bytes % page == 0, "part of a page is pinned");
    require(!maps_a_file(at, bytes), "a file mapping is pinned");
    if (pin_over(at, bytes)) {
        require(false, "memory is pinned twice");
        return leave(ALREADY_REGISTERED);
    }
    bool refused = (settings.largest_pin && bytes > settings.largest_pin) ||
                   (settings.total_pin && counts.pinned + bytes > settings.total_pin);
    pin *added = refused ? NULL : malloc(sizeof *added);
    if (!added) {
        return leave(OUT_OF_MEMORY);
    }
    /* Pinning makes every page real, which a memory limit must see. */
    for (size_t offset = 0; offset < bytes; offset += page) {
        __atomic_fetch_or((volatile char *)at + offset, 0, __ATOMIC_RELAXED);
    }
    *added = (pin){pins, at, bytes};
    pins = added;
    counts.pinned += bytes;
    counts.peak_pinned = counts.pinned > counts.peak_pinned ? counts.pinned : counts.peak_pinned;
    return leave(TW_CU_SUCCESS);
}

tw_cu_result cuMemHostUnregister(void *at) {
    tw_cu_result result = enter(true);
    pin **link = &pins;
    while (*link && (*link)->at != at) {
        link = &(*link)->next;
    }
    pin *found = *link;
    require(found, "memory is unpinned that was not pinned");
    if (!found) {
        return leave(NOT_REGISTERED);
    }
    require(!sim_is_in_flight(at, found->bytes), "memory is unpinned during a copy");
    counts.pinned -= found->bytes;
    *link = found->next;
    free(found);
    return leave(result);
}

tw_cu_result cuMemcpyHtoDAsync_v2(tw_cu_address to, const void *source, size_t bytes,
                                  tw_cu_stream stream) {
    ENTER_OR_FAIL(true)
    const char *from = source;
    pin *pinned = pin_over(from, bytes);
    if (pinned && (from < pinned->at || from + bytes > pinned->at + pinned->bytes)) {
        require(false, "a copy's source is pinned only in part");
        return leave(INVALID_VALUE);
    }
    if (sim_queue_trial_copy(resolve(stream), to, source, bytes, pinned != NULL)) {
        return leave(TW_CU_SUCCESS);
    }
    counts.copied += bytes;
    counts.copied_pageable += pinned ? 0 : bytes;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers */
    sim_queue(resolve(stream), (sim_work){.to = (char *)to, .from = from, .bytes = bytes});
    return leave(TW_CU_SUCCESS);
}

tw_cu_result cuStreamCreate(tw_cu_stream *out, unsigned flags) {
    ENTER_OR_FAIL(true)
    require(flags == TW_CU_STREAM_NON_BLOCKING, "a stream takes turns with the default stream");
    for (size_t i = CALLERS_STREAMS; i < SIM_STREAMS; i++) {
        if (!sim_streams[i].open && !sim_streams[i].first) {
            sim_streams[i].open = true;
            *out = &sim_streams[i];
            counts.handles++;
            return leave(TW_CU_SUCCESS);
        }
    }
    return leave(OUT_OF_MEMORY);
}

tw_cu_result cuStreamDestroy_v2(tw_cu_stream stream) {
    tw_cu_result result = enter(true);
    require(!resolve(stream)->first, "a stream is dropped with copies whose end nobody awaits");
    stream->open = false;
    counts.handles--;
    return leave(result);
}

tw_cu_result cuStreamIsCapturing(tw_cu_stream stream, unsigned *status) {
    ENTER_OR_FAIL(true)
    *status = resolve(stream)->capturing;
    return leave(TW_CU_SUCCESS);
}

tw_cu_result cuThreadExchangeStreamCaptureMode(unsigned *mode) {
    unsigned before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return TW_CU_SUCCESS;
}

static void require_no_capture(void) {
    for (size_t i = 0; capture_mode != TW_CU_STREAM_CAPTURE_MODE_RELAXED && i < SIM_STREAMS; i++) {
        require(!sim_streams[i].capturing, "a look at an event spoils the capture of a graph");
    }
}

tw_cu_result cuStreamSynchronize(tw_cu_stream stream) {
    tw_cu_result result = enter(true);
    counts.stream_synchronisations++;
    sim_run_to(sim_mark_now(resolve(stream)));
    return leave(result);
}

tw_cu_result cuStreamWaitEvent(tw_cu_stream handle, tw_cu_event event, unsigned flags) {
    (void)flags;
    ENTER_OR_FAIL(true)
    sim_stream *stream = resolve(handle);
    require(event->mark.stream, "a stream waits for an event that was never recorded");
    order.waits += stream->callers;
    sim_queue(stream, (sim_work){.after = event->mark});
    if (settings.host_computes && stream->callers) {
        sim_run_to(sim_mark_now(stream));
    }
    return leave(TW_CU_SUCCESS);
}

tw_cu_result cuEventCreate(tw_cu_event *out, unsigned flags) {
    ENTER_OR_FAIL(true)
    *out = calloc(1, sizeof **out);
    if (!*out) {
        return leave(OUT_OF_MEMORY);
    }
    (*out)->flags = flags;
    counts.handles++;
    return leave(TW_CU_SUCCESS);
}

tw_cu_result cuEventDestroy_v2(tw_cu_event event) {
    tw_cu_result result = enter(true);
    free(event);
    counts.handles--;
    return leave(result);
}

tw_cu_result cuEventQuery(tw_cu_event event) {
    ENTER_OR_FAIL(true)
    require_no_capture();
    return leave(sim_reached(event->mark) ? TW_CU_SUCCESS : TW_CU_ERROR_NOT_READY);
}

static bool is_timed(tw_cu_event event) {
    return !(event->flags & TW_CU_EVENT_DISABLE_TIMING);
}

tw_cu_result cuEventElapsedTime(float *milliseconds, tw_cu_event start, tw_cu_event end) {
    ENTER_OR_FAIL(true)
    require_no_capture();
    require(is_timed(start) && is_timed(end) && start->mark.stream && end->mark.stream,
            "an event is timed that has no time");
    if (!sim_reached(start->mark) || !sim_reached(end->mark)) {
        return leave(TW_CU_ERROR_NOT_READY);
    }
    *milliseconds = (float)(end->mark.time - start->mark.time) / 1e6F;
    return leave(TW_CU_SUCCESS);
}

tw_cu_result cuEventRecord(tw_cu_event event, tw_cu_stream stream) {
    ENTER_OR_FAIL(true)
    event->mark = sim_mark_now(resolve(stream));
    *(is_timed(event) ? &order.timed_records : &order.records) += event->mark.stream->callers;
    return leave(TW_CU_SUCCESS);
}

tw_cu_result cuEventSynchronize(tw_cu_event event) {
    tw_cu_result result = enter(true);
    require(event->flags & TW_CU_EVENT_BLOCKING_SYNC, "a wait spins on the CPU");
    require_no_capture();
    sim_run_to(event->mark);
    return leave(result);
}

tw_cu_result sim_enter(bool needs_context) {
    return enter(needs_context);
}

tw_cu_result sim_leave(tw_cu_result result, int new_handles) {
    counts.handles += (uint64_t)new_handles;
    return leave(result);
}

void sim_require(bool holds, const char *rule) {
    require(holds, rule);
}

void sim_queue_kernel(void *handle, void (*kernel)(void *), void *argument) {
    sim_stream *stream = resolve(handle);
    sim_queue(stream, (sim_work){.kernel = kernel, .argument = argument});
    if (settings.host_computes && stream->callers) {
        sim_run_to(sim_mark_now(stream));
    }
}

void sim_configure(const sim_settings *given) {
    pthread_mutex_lock(&lock);
    settings = *given;
    order = (sim_order_counts){0};
    counts = (sim_counts){
        .peak_pinned = counts.pinned, .pinned = counts.pinned, .handles = counts.handles};
    pthread_mutex_unlock(&lock);
}

void sim_count(sim_counts *out) {
    pthread_mutex_lock(&lock);
    *out = counts;
    pthread_mutex_unlock(&lock);
}

void sim_count_order(sim_order_counts *out) {
    pthread_mutex_lock(&lock);
    *out = order;
    pthread_mutex_unlock(&lock);
}

void *sim_side_stream(int number) {
    return &sim_streams[1 + number];
}

void sim_set_capturing(void *stream, bool capturing) {
    pthread_mutex_lock(&lock);
    resolve(stream)->capturing = capturing;
    pthread_mutex_unlock(&lock);
}

void sim_launch(void *stream, void (*kernel)(void *), void *argument) {
    pthread_mutex_lock(&lock);
    sim_queue(resolve(stream), (sim_work){.kernel = kernel, .argument = argument});
    pthread_mutex_unlock(&lock);
}

bool sim_is_target(const void *at, size_t bytes) {
    pthread_mutex_lock(&lock);
    bool found = bytes && sim_is_in_flight(at, bytes);
    pthread_mutex_unlock(&lock);
    return found;
}

void sim_finish(void *stream) {
    pthread_mutex_lock(&lock);
    sim_run_to(sim_mark_now(resolve(stream)));
    pthread_mutex_unlock(&lock);
}
