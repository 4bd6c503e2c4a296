/* A Slurm job's limit, and what the job holds where no cgroup of its own counts that. */
#ifndef TW_HOST_SLURM_H
#define TW_HOST_SLURM_H

#include "tensorweir.h"

typedef struct tw_slurm {
    uint64_t limit;       /* 0 outside a job, and for one that has the whole node */
    const char *variable; /* that gives it */
    int leader;           /* the step's highest visible process, or 0 where no step is seen */
    int self;
} tw_slurm;

/* `root` has no trailing slash, so "" is the real root. */
TW_NODISCARD tw_status tw_slurm_find(const char *root, tw_slurm *out, tw_error *err);

/* The anonymous and shared memory of the step's processes. Allocates nothing. */
TW_NODISCARD tw_status tw_slurm_held(const char *root, const tw_slurm *job, uint64_t *bytes,
                                     tw_error *err);

#endif
