/* What the files of this folder share. */
#ifndef TW_DEVICE_STATE_H
#define TW_DEVICE_STATE_H

#include "device/device.h"
#include "device/driver.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>
#include <sys/types.h>

#define TW_MAX_LANES 64

/* An event, and the ranges of device memory whose copy or use it follows. */
typedef struct tw_fence {
    TAILQ_ENTRY(tw_fence) link;
    tw_cu_event event;
    tw_range *ranges;
    size_t count, capacity;
    char *lane; /* that a copy holds, or NULL */
} tw_fence;

typedef TAILQ_HEAD(tw_fences, tw_fence) tw_fences;

struct tw_device {
    tw_driver cu;
    int ordinal, handle;
    bool shares_host;
    pid_t owner; /* the child of a fork cannot use the driver */
    atomic_int references;
    tw_cu_context context;
    tw_cu_stream stream;
    char *ring;
    uint64_t ring_bytes, lane_bytes;
    bool ring_pinned;
    bool pins_corrupt; /* the trial copy from pinned memory arrived changed */

    pthread_mutex_t lock; /* of all below; never held while the GPU is waited for, but on failure */
    pthread_cond_t lane_moved;
    char *free_lanes[TW_MAX_LANES];
    size_t free_count;
    tw_fences copies; /* not known to have ended, in the copy stream's order */
    tw_fences guards; /* that the copy stream has not waited for */
    tw_fences spares;
    uint64_t pinned, bytes_copied;
    bool broken; /* an order was lost; `fault` says how */
    tw_error fault;
    bool refused, notice_due;
    tw_error notice;
};

/* Makes the GPU's context current on this thread until tw_device_leave, which puts the caller's
 * own back. */
TW_NODISCARD tw_status tw_device_enter(tw_device *device, tw_error *err);
void tw_device_leave(tw_device *device);

/* Bracket work on the lists: as those two, and with the lock. The second returns `status`. */
TW_NODISCARD tw_status tw_device_begin(tw_device *device, tw_error *err);
tw_status tw_device_end(tw_device *device, tw_status status);

/* stalls.c: makes `stream` wait for `event`, and times that on the GPU where it can. */
TW_NODISCARD tw_status tw_wait_timed(tw_device *device, tw_cu_stream stream, tw_cu_event event,
                                     tw_stalls *stalls, tw_error *err);

#endif
