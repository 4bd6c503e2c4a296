/* Times a stream's waits for copies, with an event on each side. The host never waits for these,
 * and a failure among them only loses a figure. */
#include "device/state.h"

#include "os/os.h"

#include <stdlib.h>
#include <unistd.h>

typedef struct tw_stopwatch {
    tw_cu_event before, after;
    struct tw_stopwatch *next;
} tw_stopwatch;

static void free_all(tw_device *device, tw_stopwatch *watch) {
    for (tw_stopwatch *next; watch; watch = next) {
        next = watch->next;
        if (watch->before) {
            device->cu.EventDestroy(watch->before);
        }
        if (watch->after) {
            device->cu.EventDestroy(watch->after);
        }
        free(watch);
    }
}

static void collect(tw_device *device, tw_stalls *stalls) {
    for (tw_stopwatch *watch; (watch = stalls->first);) {
        float milliseconds = 0;
        tw_cu_result result =
            device->cu.EventElapsedTime(&milliseconds, watch->before, watch->after);
        if (result == TW_CU_ERROR_NOT_READY) {
            return;
        }
        stalls->seconds += result == TW_CU_SUCCESS ? (double)milliseconds / 1000 : 0;
        stalls->first = watch->next;
        watch->next = stalls->spare;
        stalls->spare = watch;
    }
}

static bool ensure_spare(tw_device *device, tw_stalls *stalls) {
    collect(device, stalls);
    if (stalls->spare) {
        return true;
    }
    tw_stopwatch *watch = tw_os.calloc(1, sizeof *watch);
    if (watch && device->cu.EventCreate(&watch->before, 0) == TW_CU_SUCCESS &&
        device->cu.EventCreate(&watch->after, 0) == TW_CU_SUCCESS) {
        stalls->spare = watch;
        return true;
    }
    free_all(device, watch);
    return false;
}

tw_status tw_wait_timed(tw_device *device, tw_cu_stream stream, tw_cu_event event,
                        tw_stalls *stalls, tw_error *err) {
    bool timed = stalls && ensure_spare(device, stalls) &&
                 device->cu.EventRecord(stalls->spare->before, stream) == TW_CU_SUCCESS;
    tw_status status = TW_CU(&device->cu, err, StreamWaitEvent, stream, event, 0);
    if (timed && device->cu.EventRecord(stalls->spare->after, stream) == TW_CU_SUCCESS) {
        tw_stopwatch *watch = stalls->spare;
        stalls->spare = watch->next;
        watch->next = NULL;
        *(stalls->first ? &stalls->last->next : &stalls->first) = watch;
        stalls->last = watch;
    }
    return status;
}

double tw_device_stalled(tw_device *device, tw_stalls *stalls) {
    if (device->owner != getpid()) {
        return stalls->seconds;
    }
    if (tw_device_begin(device, NULL) == TW_OK) {
        collect(device, stalls);
        tw_device_end(device, TW_OK);
    }
    pthread_mutex_lock(&device->lock);
    double seconds = stalls->seconds;
    pthread_mutex_unlock(&device->lock);
    return seconds;
}

void tw_device_end_stalls(tw_device *device, tw_stalls *stalls) {
    bool entered = tw_device_enter(device, NULL) == TW_OK;
    free_all(device, stalls->first);
    free_all(device, stalls->spare);
    if (entered) {
        tw_device_leave(device);
    }
}
