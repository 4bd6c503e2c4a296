/* Opens and closes a GPU, and pins memory for it. */
#include "device/state.h"

#include "base/error.h"
#include "base/util.h"
#include "device/trial.h"
#include "os/mapping.h"
#include "os/os.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define RING_LEAST (4 * TW_MIB)
#define RING_MOST (256 * TW_MIB)
#define LANE_MOST (RING_MOST / TW_MAX_LANES)
#define LANES_LEAST 16
#define TRIAL_BYTES (64 * TW_KIB)

uint64_t tw_ring_bytes(uint64_t host_budget) {
    return tw_min(tw_max(tw_round_down(host_budget / 8, RING_LEAST), RING_LEAST), RING_MOST);
}

tw_status tw_device_enter(tw_device *device, tw_error *err) {
    if (device->owner != getpid()) {
        return TW_FAIL(err, TW_ERR_DEVICE,
                       "a GPU cannot be used in the child of a fork: start the process with spawn");
    }
    return TW_CU(&device->cu, err, CtxPushCurrent, device->context);
}

void tw_device_leave(tw_device *device) {
    tw_cu_context ours;
    device->cu.CtxPopCurrent(&ours);
}

bool tw_device_pin(tw_device *device, char *memory, uint64_t bytes) {
    if (device->pins_corrupt || tw_device_enter(device, NULL) != TW_OK) {
        return false;
    }
    tw_cu_result result = device->cu.MemHostRegister(memory, bytes, TW_CU_MEMHOSTREGISTER_PORTABLE);
    tw_device_leave(device);
    pthread_mutex_lock(&device->lock);
    if (result == TW_CU_SUCCESS) {
        device->pinned += bytes;
    } else if (!device->refused) {
        device->refused = device->notice_due = true;
        tw_error_set(&device->notice,
                     "the CUDA driver refused to pin %s of host memory (error %u), so less or none "
                     "is pinned. Results are the same, but copies to the GPU may be slower",
                     tw_size_format(bytes).text, result);
    }
    pthread_mutex_unlock(&device->lock);
    return result == TW_CU_SUCCESS;
}

void tw_device_unpin(tw_device *device, char *memory, uint64_t bytes) {
    if (device->owner != getpid()) {
        return;
    }
    bool entered = tw_device_enter(device, NULL) == TW_OK;
    device->cu.MemHostUnregister(memory);
    if (entered) {
        tw_device_leave(device);
    }
    pthread_mutex_lock(&device->lock);
    device->pinned -= bytes;
    pthread_mutex_unlock(&device->lock);
}

/* A smaller ring that is pinned beats a larger one that is not. */
static tw_status make_ring(tw_device *device, uint64_t wanted, tw_error *err) {
    TW_TRY(tw_memory_map(wanted, &device->ring, err));
    /* A fork during a direct read or a copy would move the pages from under it. */
    tw_os.madvise(device->ring, wanted, MADV_DONTFORK);
    uint64_t bytes = wanted;
    while (bytes && !tw_device_pin(device, device->ring, bytes)) {
        bytes = tw_round_down(bytes / 2, RING_LEAST);
    }
    device->ring_pinned = bytes != 0;
    device->ring_bytes = bytes = bytes ? bytes : wanted;
    if (bytes < wanted) {
        munmap(device->ring + bytes, wanted - bytes);
    }
    device->lane_bytes = tw_min(bytes / LANES_LEAST, LANE_MOST);
    for (uint64_t at = 0; at < bytes; at += device->lane_bytes) {
        device->free_lanes[device->free_count++] = device->ring + at;
    }
    return TW_OK;
}

static tw_status try_ring(tw_device *device, bool *same, tw_error *err) {
    TW_TRY(tw_device_enter(device, err));
    char *lane = device->free_lanes[device->free_count - 1];
    tw_status status = tw_trial_copy(&device->cu, lane, TRIAL_BYTES, same, err);
    tw_device_leave(device);
    /* PyTorch's cache may hold all of the GPU's memory, which is no reason to refuse the GPU. */
    *same |= status == TW_ERR_BUDGET;
    return status == TW_ERR_BUDGET ? TW_OK : status;
}

/* The ring's first copy is read back. Pinned memory is reached by another way than pageable. */
static tw_status check_ring(tw_device *device, tw_error *err) {
    bool same = false;
    TW_TRY(try_ring(device, &same, err));
    if (!same && device->ring_pinned) {
        tw_device_unpin(device, device->ring, device->ring_bytes);
        device->ring_pinned = false;
        device->pins_corrupt = device->notice_due = true;
        tw_error_set(&device->notice,
                     "a test copy from pinned memory reached GPU %d changed, so none is pinned. "
                     "Results are the same, but copies are slower. Check the driver and the IOMMU",
                     device->ordinal);
        TW_TRY(try_ring(device, &same, err));
    }
    return same ? TW_OK
                : TW_FAIL(err, TW_ERR_DEVICE,
                          "a test copy to GPU %d came back changed, so it cannot be trusted with "
                          "weights: check it with nvidia-smi, or use another device",
                          device->ordinal);
}

static tw_status start(tw_device *device, uint64_t host_budget, tw_error *err) {
    if (!host_budget) {
        tw_limits limits = TW_INIT(tw_limits);
        TW_TRY(tw_limits_read(NULL, &limits, err));
        host_budget = limits.available / 2;
    }
    const tw_driver *cu = &device->cu;
    TW_TRY(tw_driver_load(&device->cu, err));
    TW_TRY(TW_CU(cu, err, DeviceGet, &device->handle, device->ordinal));
    int integrated = 0;
    TW_TRY(TW_CU(cu, err, DeviceGetAttribute, &integrated, TW_CU_DEVICE_ATTRIBUTE_INTEGRATED,
                 device->handle));
    device->shares_host = integrated != 0;
    tw_cu_context context;
    TW_TRY(TW_CU(cu, err, DevicePrimaryCtxRetain, &context, device->handle));
    device->context = context;

    TW_TRY(tw_device_enter(device, err));
    /* A blocking stream would take turns with PyTorch's default stream, and overlap nothing. */
    tw_cu_stream stream;
    tw_status status = TW_CU(cu, err, StreamCreate, &stream, TW_CU_STREAM_NON_BLOCKING);
    tw_device_leave(device);
    TW_TRY(status);
    device->stream = stream;
    TW_TRY(make_ring(device, tw_ring_bytes(host_budget), err));
    return check_ring(device, err);
}

tw_status tw_device_open(int ordinal, uint64_t host_budget, tw_device **out, tw_error *err) {
    *out = NULL;
    tw_device *device = tw_os.calloc(1, sizeof *device);
    if (!device) {
        return TW_FAIL_ALLOC(err);
    }
    device->ordinal = ordinal;
    device->owner = getpid();
    device->references = 1;
    pthread_mutex_init(&device->lock, NULL);
    pthread_cond_init(&device->lane_moved, NULL);
    TAILQ_INIT(&device->copies);
    TAILQ_INIT(&device->guards);
    TAILQ_INIT(&device->spares);
    tw_status status = start(device, host_budget, err);
    if (status != TW_OK) {
        tw_device_close(device);
        return status;
    }
    *out = device;
    return TW_OK;
}

tw_device *tw_device_retain(tw_device *device) {
    device->references++;
    return device;
}

static void free_fences(tw_device *device, tw_fences *fences) {
    for (tw_fence *fence = TAILQ_FIRST(fences), *next; fence; fence = next) {
        next = TAILQ_NEXT(fence, link);
        device->cu.EventDestroy(fence->event);
        free(fence->ranges);
        free(fence);
    }
}

/* Goes on past failures: after one the context is dead, and runs no more copies. */
static void stop(tw_device *device) {
    bool entered = tw_device_enter(device, NULL) == TW_OK;
    if (device->stream) {
        device->cu.StreamSynchronize(device->stream);
        device->cu.StreamDestroy(device->stream);
    }
    if (device->ring_pinned) {
        device->cu.MemHostUnregister(device->ring);
    }
    free_fences(device, &device->copies);
    free_fences(device, &device->guards);
    free_fences(device, &device->spares);
    if (entered) {
        tw_device_leave(device);
    }
    device->cu.DevicePrimaryCtxRelease(device->handle);
}

void tw_device_close(tw_device *device) {
    if (!device || device->owner != getpid() || --device->references) {
        return;
    }
    if (device->context) {
        stop(device);
    }
    if (device->ring) {
        munmap(device->ring, device->ring_bytes);
    }
    pthread_cond_destroy(&device->lane_moved);
    pthread_mutex_destroy(&device->lock);
    free(device);
}

int tw_device_ordinal(const tw_device *device) {
    return device->ordinal;
}

uint64_t tw_device_lane_bytes(const tw_device *device) {
    return device->lane_bytes;
}

void tw_device_describe(tw_device *device, tw_device_info *info) {
    tw_device_info all = {
        .size = sizeof all, .shares_host = device->shares_host, .ring = device->ring_bytes};
    if (device->owner == getpid()) {
        pthread_mutex_lock(&device->lock);
        all.pinned = device->pinned;
        all.bytes_copied = device->bytes_copied;
        pthread_mutex_unlock(&device->lock);
    }
    tw_copy_sized(info, &all);
}

bool tw_device_notice(tw_device *device, tw_error *notice) {
    if (device->owner != getpid()) {
        return false;
    }
    pthread_mutex_lock(&device->lock);
    bool due = device->notice_due;
    device->notice_due = false;
    if (due) {
        *notice = device->notice;
    }
    pthread_mutex_unlock(&device->lock);
    return due;
}
