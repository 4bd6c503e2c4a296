/* Sends lanes to the GPU, and keeps the three waits of device.h. */
#include "device/state.h"

#include "base/error.h"
#include "base/util.h"
#include "os/os.h"

#include <stdlib.h>
#include <unistd.h>

/* By default, a look at any event fails, and spoils the graph, while any thread captures one. */
static _Thread_local unsigned other_capture_mode;

tw_status tw_device_begin(tw_device *device, tw_error *err) {
    TW_TRY(tw_device_enter(device, err));
    other_capture_mode = TW_CU_STREAM_CAPTURE_MODE_RELAXED;
    device->cu.ThreadExchangeStreamCaptureMode(&other_capture_mode);
    pthread_mutex_lock(&device->lock);
    return TW_OK;
}

tw_status tw_device_end(tw_device *device, tw_status status) {
    pthread_mutex_unlock(&device->lock);
    device->cu.ThreadExchangeStreamCaptureMode(&other_capture_mode);
    tw_device_leave(device);
    return status;
}

static void mark_broken(tw_device *device, const tw_error *cause) {
    device->broken = true;
    device->fault = *cause;
    pthread_cond_broadcast(&device->lane_moved);
}

static tw_status check_whole(const tw_device *device, tw_error *err) {
    if (device->broken && err) {
        *err = device->fault;
    }
    return device->broken ? TW_ERR_DEVICE : TW_OK;
}

/* For work that no event follows: waiting for all of it is the only order left. */
static void drain(tw_device *device, tw_cu_stream stream) {
    tw_error cause;
    if (TW_CU(&device->cu, &cause, StreamSynchronize, stream) != TW_OK) {
        mark_broken(device, &cause);
    }
}

static bool overlaps(const tw_fence *fence, const tw_range *ranges, size_t count) {
    for (const tw_range *a = fence->ranges; a < fence->ranges + fence->count; a++) {
        for (const tw_range *b = ranges; b < ranges + count; b++) {
            if ((uintptr_t)a->at < (uintptr_t)b->at + b->bytes &&
                (uintptr_t)b->at < (uintptr_t)a->at + a->bytes) {
                return true;
            }
        }
    }
    return false;
}

static tw_fence *last_over(tw_fences *fences, const tw_range *ranges, size_t count) {
    tw_fence *fence = TAILQ_LAST(fences, tw_fences);
    while (fence && !overlaps(fence, ranges, count)) {
        fence = TAILQ_PREV(fence, tw_fences, link);
    }
    return fence;
}

static tw_status ensure_spare(tw_device *device, tw_error *err) {
    if (!TAILQ_EMPTY(&device->spares)) {
        return TW_OK;
    }
    tw_fence *fence = tw_os.calloc(1, sizeof *fence);
    if (!fence) {
        return TW_FAIL_ALLOC(err);
    }
    tw_status status = TW_CU(&device->cu, err, EventCreate, &fence->event,
                             TW_CU_EVENT_BLOCKING_SYNC | TW_CU_EVENT_DISABLE_TIMING);
    if (status != TW_OK) {
        free(fence);
        return status;
    }
    TAILQ_INSERT_HEAD(&device->spares, fence, link);
    return TW_OK;
}

/* Appends a fence behind the work that `stream` has now. */
static tw_status record(tw_device *device, tw_fences *fences, const tw_range *ranges, size_t count,
                        char *lane, void *stream, tw_error *err) {
    TW_TRY(ensure_spare(device, err));
    tw_fence *fence = TAILQ_FIRST(&device->spares);
    if (fence->capacity < count) {
        tw_range *grown = tw_os.realloc(fence->ranges, count * sizeof *grown);
        TW_TRY(grown ? TW_OK : TW_FAIL_ALLOC(err));
        fence->ranges = grown;
        fence->capacity = count;
    }
    TW_TRY(TW_CU(&device->cu, err, EventRecord, fence->event, stream));
    TAILQ_REMOVE(&device->spares, fence, link);
    memcpy(fence->ranges, ranges, count * sizeof *ranges);
    fence->count = count;
    fence->lane = lane;
    TAILQ_INSERT_TAIL(fences, fence, link);
    return TW_OK;
}

static void free_lane(tw_device *device, char *lane) {
    if (lane) {
        device->free_lanes[device->free_count++] = lane;
        pthread_cond_broadcast(&device->lane_moved);
    }
}

static void retire(tw_device *device, tw_fences *fences, tw_fence *fence) {
    free_lane(device, fence->lane);
    TAILQ_REMOVE(fences, fence, link);
    TAILQ_INSERT_TAIL(&device->spares, fence, link);
}

/* Retires a fence if its work has ended. */
static tw_status poll_fence(tw_device *device, tw_fences *fences, tw_fence *fence, bool *ended,
                            tw_error *err) {
    tw_cu_result result = device->cu.EventQuery(fence->event);
    *ended = result == TW_CU_SUCCESS;
    if (*ended) {
        retire(device, fences, fence);
    }
    return result == TW_CU_ERROR_NOT_READY
               ? TW_OK
               : tw_driver_check(&device->cu, "cuEventQuery", result, err);
}

/* Retires the fence, or sleeps on it without the lock. Another thread may meanwhile reuse it, so
 * the caller looks at the lists again. */
static tw_status wait_for(tw_device *device, tw_fences *fences, tw_fence *fence, tw_error *err) {
    bool ended;
    TW_TRY(poll_fence(device, fences, fence, &ended, err));
    if (ended) {
        return TW_OK;
    }
    tw_cu_event event = fence->event;
    pthread_mutex_unlock(&device->lock);
    tw_status status = TW_CU(&device->cu, err, EventSynchronize, event);
    pthread_mutex_lock(&device->lock);
    return status;
}

static tw_status retire_ended(tw_device *device, tw_fences *fences, tw_error *err) {
    for (bool ended = true; ended && !TAILQ_EMPTY(fences);) {
        TW_TRY(poll_fence(device, fences, TAILQ_FIRST(fences), &ended, err));
    }
    return TW_OK;
}

static tw_status lend(tw_device *device, char **lane, tw_error *err) {
    while (!device->free_count) {
        TW_TRY(check_whole(device, err));
        if (TAILQ_EMPTY(&device->copies)) {
            pthread_cond_wait(&device->lane_moved, &device->lock);
        } else {
            TW_TRY(wait_for(device, &device->copies, TAILQ_FIRST(&device->copies), err));
        }
    }
    TW_TRY(check_whole(device, err));
    *lane = device->free_lanes[--device->free_count];
    return TW_OK;
}

tw_status tw_device_lend(tw_device *device, char **lane, tw_error *err) {
    TW_TRY(tw_device_begin(device, err));
    return tw_device_end(device, lend(device, lane, err));
}

void tw_device_return(tw_device *device, char *lane) {
    pthread_mutex_lock(&device->lock);
    free_lane(device, lane);
    pthread_mutex_unlock(&device->lock);
}

static tw_status send_copy(tw_device *device, char *lane, char *to, const char *from,
                           uint64_t bytes, tw_error *err) {
    TW_TRY(check_whole(device, err));
    TW_TRY(retire_ended(device, &device->copies, err));
    tw_range target = {to, bytes};
    /* All copies share one stream, so one wait serves every later copy to the guarded range. */
    for (tw_fence *guard; (guard = last_over(&device->guards, &target, 1));) {
        TW_TRY(TW_CU(&device->cu, err, StreamWaitEvent, device->stream, guard->event, 0));
        retire(device, &device->guards, guard);
    }
    tw_status status =
        TW_CU(&device->cu, err, MemcpyHtoDAsync, (uintptr_t)to, from, bytes, device->stream);
    if (status == TW_OK) {
        status = record(device, &device->copies, &target, 1, lane, device->stream, err);
    }
    if (status != TW_OK) {
        drain(device, device->stream);
        return status;
    }
    device->bytes_copied += bytes;
    pthread_cond_broadcast(&device->lane_moved);
    return TW_OK;
}

tw_status tw_device_send(tw_device *device, char *lane, char *to, const char *from, uint64_t bytes,
                         tw_error *err) {
    tw_status status = tw_device_begin(device, err);
    if (status == TW_OK) {
        status = tw_device_end(device, send_copy(device, lane, to, from, bytes, err));
    }
    if (status != TW_OK && lane) {
        tw_device_return(device, lane);
    }
    return status;
}

tw_status tw_device_relay(tw_device *device, char *to, const char *from, uint64_t bytes,
                          tw_error *err) {
    for (uint64_t done = 0; done < bytes; done += device->lane_bytes) {
        uint64_t part = tw_min(bytes - done, device->lane_bytes);
        char *lane;
        TW_TRY(tw_device_lend(device, &lane, err));
        memcpy(lane, from + done, part);
        TW_TRY(tw_device_send(device, lane, to + done, lane, part, err));
    }
    return TW_OK;
}

void tw_device_guard(tw_device *device, const tw_range *ranges, size_t count, void *stream) {
    if (!count || device->owner != getpid()) {
        return;
    }
    tw_error cause;
    if (tw_device_begin(device, &cause) != TW_OK) {
        pthread_mutex_lock(&device->lock);
        mark_broken(device, &cause);
        pthread_mutex_unlock(&device->lock);
        return;
    }
    if (retire_ended(device, &device->guards, NULL) != TW_OK ||
        record(device, &device->guards, ranges, count, NULL, stream, NULL) != TW_OK) {
        drain(device, stream);
    }
    tw_device_end(device, TW_OK);
}

static tw_status await(tw_device *device, const tw_range *ranges, size_t count, void *stream,
                       tw_stalls *stalls, tw_error *err) {
    TW_TRY(check_whole(device, err));
    TW_TRY(retire_ended(device, &device->copies, err));
    tw_fence *copy = last_over(&device->copies, ranges, count);
    return copy ? tw_wait_timed(device, stream, copy->event, stalls, err) : TW_OK;
}

tw_status tw_device_await(tw_device *device, const tw_range *ranges, size_t count, void *stream,
                          tw_stalls *stalls, tw_error *err) {
    TW_TRY(tw_device_begin(device, err));
    return tw_device_end(device, await(device, ranges, count, stream, stalls, err));
}

void tw_device_flush(tw_device *device) {
    if (tw_device_begin(device, NULL) == TW_OK) {
        pthread_mutex_unlock(&device->lock);
        device->cu.StreamSynchronize(device->stream);
        pthread_mutex_lock(&device->lock);
        tw_device_end(device, TW_OK);
    }
}

static tw_status settle(tw_device *device, tw_fences *fences, const char *at, uint64_t bytes,
                        tw_error *err) {
    for (tw_fence *fence; (fence = last_over(fences, &(tw_range){at, bytes}, 1));) {
        TW_TRY(wait_for(device, fences, fence, err));
    }
    return TW_OK;
}

tw_status tw_device_settle(tw_device *device, const char *at, uint64_t bytes, tw_error *err) {
    if (device->owner != getpid()) {
        return tw_device_enter(device, err);
    }
    tw_status status = tw_device_begin(device, err);
    if (status == TW_OK) {
        status = settle(device, &device->copies, at, bytes, err);
        status = status == TW_OK ? settle(device, &device->guards, at, bytes, err) : status;
        tw_device_end(device, status);
    }
    if (status != TW_OK) {
        /* The caller may free the memory even so, and no copy must land in it then. */
        bool entered = tw_device_enter(device, NULL) == TW_OK;
        pthread_mutex_lock(&device->lock);
        drain(device, device->stream);
        pthread_mutex_unlock(&device->lock);
        if (entered) {
            tw_device_leave(device);
        }
    }
    return status;
}

tw_status tw_device_check_stream(tw_device *device, void *stream, tw_error *err) {
    TW_TRY(tw_device_enter(device, err));
    unsigned capture = TW_CU_STREAM_CAPTURE_STATUS_NONE;
    tw_status status = TW_CU(&device->cu, err, StreamIsCapturing, stream, &capture);
    tw_device_leave(device);
    if (status == TW_OK && capture != TW_CU_STREAM_CAPTURE_STATUS_NONE) {
        return TW_FAIL(err, TW_ERR_UNSUPPORTED,
                       "a CUDA graph cannot hold streamed weights, since their addresses are "
                       "reused: turn graphs off, or free enough VRAM for the whole model");
    }
    return status;
}

tw_status tw_device_copy(tw_device *device, void *to, const void *from, uint64_t bytes,
                         void *stream, tw_error *err) {
    TW_TRY(tw_device_check_stream(device, stream, err));
    tw_range target = {to, bytes};
    tw_device_guard(device, &target, bytes != 0, stream);
    tw_status status = tw_device_relay(device, to, from, bytes, err);
    status = status == TW_OK ? tw_device_await(device, &target, 1, stream, NULL, err) : status;
    if (status != TW_OK) {
        tw_status ignored = tw_device_settle(device, to, bytes, NULL);
        (void)ignored;
    }
    return status;
}
