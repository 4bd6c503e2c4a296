/* One GPU: a ring of pinned lanes, a copy stream, and the order between copies and kernels.
 *
 * Order is kept by address, so callers hold no events. There are three waits:
 *   1. A lane is lent again only after the copy out of it has ended.        (tw_device_lend)
 *   2. A copy starts only after the work that guards its destination.       (tw_device_guard)
 *   3. A caller's stream goes on only after the copies to the range it uses. (tw_device_await)
 * Each waits for an event that has already been recorded, so none can deadlock. */
#ifndef TW_DEVICE_DEVICE_H
#define TW_DEVICE_DEVICE_H

#include "tensorweir.h"

typedef struct tw_range {
    const char *at;
    uint64_t bytes;
} tw_range;

/* How long streams have waited for copies. Starts as zeros, and belongs to the device's lock. */
typedef struct tw_stalls {
    struct tw_stopwatch *first, *last; /* running, the oldest first */
    struct tw_stopwatch *spare;
    double seconds;
} tw_stalls;

/* The size of the ring that goes with a host budget. */
uint64_t tw_ring_bytes(uint64_t host_budget);

tw_device *tw_device_retain(tw_device *device);

int tw_device_ordinal(const tw_device *device);

/* A multiple of TW_IO_ALIGN, and at least 256 KiB. */
uint64_t tw_device_lane_bytes(const tw_device *device);

/* Waits for a free lane, which is aligned to TW_IO_ALIGN. Hold one at a time. */
TW_NODISCARD tw_status tw_device_lend(tw_device *device, char **lane, tw_error *err);

/* Gives back a lane that was not sent. */
void tw_device_return(tw_device *device, char *lane);

/* Queues a copy. `from` lies in `lane`, which this call takes back whatever its result. Where
 * `lane` is NULL, it lies in one range given to tw_device_pin, and must not change. */
TW_NODISCARD tw_status tw_device_send(tw_device *device, char *lane, char *to, const char *from,
                                      uint64_t bytes, tw_error *err);

/* Queues a copy of any host memory through lanes. `from` is free when the call returns. */
TW_NODISCARD tw_status tw_device_relay(tw_device *device, char *to, const char *from,
                                       uint64_t bytes, tw_error *err);

/* Later copies to the ranges wait for the work that `stream` has now, at the cost of one event. If
 * that cannot be ensured, every later copy fails. */
void tw_device_guard(tw_device *device, const tw_range *ranges, size_t count, void *stream);

/* Later work on `stream` waits, once, for the copies that have been queued to the ranges, unless
 * they have ended. The wait is added to `stalls`, which may be NULL. */
TW_NODISCARD tw_status tw_device_await(tw_device *device, const tw_range *ranges, size_t count,
                                       void *stream, tw_stalls *stalls, tw_error *err);

/* The seconds of the waits that have ended. Does not block. */
double tw_device_stalled(tw_device *device, tw_stalls *stalls);
void tw_device_end_stalls(tw_device *device, tw_stalls *stalls);

/* Blocks until the copies that have been queued have ended, or the context has died. */
void tw_device_flush(tw_device *device);

/* Blocks until the range's copies and guarded work have ended, so that anyone may use it. */
TW_NODISCARD tw_status tw_device_settle(tw_device *device, const char *at, uint64_t bytes,
                                        tw_error *err);

/* Fails if `stream` records a CUDA graph, whose replay would not repeat our copies. */
TW_NODISCARD tw_status tw_device_check_stream(tw_device *device, void *stream, tw_error *err);

/* Pins whole pages of anonymous memory. False, with a notice, if the driver refuses. */
bool tw_device_pin(tw_device *device, char *memory, uint64_t bytes);

/* The copies out of the memory must have ended. */
void tw_device_unpin(tw_device *device, char *memory, uint64_t bytes);

#endif
