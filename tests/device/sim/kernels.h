/* What the simulated driver's modules and launches share with the rest of it. */
#ifndef TW_TESTS_SIM_KERNELS_H
#define TW_TESTS_SIM_KERNELS_H

#include "device/driver.h"
#include "queue.h"

/* tests/device/test_widening.py repeats this struct. Zeros give a sound sm_86 with CUDA 12.4. */
typedef struct sim_gpu {
    uint64_t architecture, driver_version;
    uint64_t nvrtc_major;            /* of the simulated NVRTC */
    uint64_t flushes_subnormals;     /* in kernels */
    uint64_t spoils_copies;          /* of trials: 1 for those from pinned memory, 2 for all */
    uint64_t is_full;                /* cuMemAlloc fails */
    uint64_t compilations, launches; /* counts, of which trials are no launches */
} sim_gpu;

SIM_API extern sim_gpu sim_the_gpu;

/* calls.c's lock, with its checks and injected failures. */
tw_cu_result sim_enter(bool needs_context);
tw_cu_result sim_leave(tw_cu_result result, int new_handles);

/* The caller of these holds the lock. */
void sim_require(bool holds, const char *rule);
void sim_queue_kernel(void *stream, void (*kernel)(void *), void *argument);
bool sim_describes_architecture(unsigned attribute, int *value);
/* False unless `to` is from cuMemAlloc, whose copies are not counted. */
bool sim_queue_trial_copy(sim_stream *stream, tw_cu_address to, const void *from, size_t bytes,
                          bool pinned);

#endif
