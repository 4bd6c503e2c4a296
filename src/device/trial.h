/* Tries the GPU on a few bytes whose right answer the host knows, before any weight depends on it.
 * These are the only allocations of GPU memory that are not the caller's. */
#ifndef TW_DEVICE_TRIAL_H
#define TW_DEVICE_TRIAL_H

#include "device/driver.h"

/* Memory of the current context, for one round trip on a stream of its own. */
typedef struct tw_trial {
    const tw_driver *cu;
    unsigned other_capture_mode;
    tw_cu_stream stream;
    tw_cu_event event;
    tw_cu_address memory;
} tw_trial;

/* Allocates `room` bytes, and queues a copy of `bytes` of `input` to their start. `input` is first
 * filled with noise. Fails with TW_ERR_BUDGET if the GPU is full. Whatever the result, tw_trial_end
 * follows. */
TW_NODISCARD tw_status tw_trial_begin(tw_trial *trial, const tw_driver *cu, size_t room,
                                      void *input, size_t bytes, tw_error *err);

/* Unless `status` is a failure, copies `bytes` at `offset` back to `output`. Waits for the stream,
 * frees all, and returns the first failure. */
TW_NODISCARD tw_status tw_trial_end(tw_trial *trial, tw_status status, size_t offset, void *output,
                                    size_t bytes, tw_error *err);

/* Sends noise from a lane of the ring to the current context, and reads it back. */
TW_NODISCARD tw_status tw_trial_copy(const tw_driver *cu, char *lane, size_t bytes, bool *same,
                                     tw_error *err);

#endif
