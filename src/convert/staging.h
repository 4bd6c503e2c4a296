/* The result grows in a hidden folder beside its destination, and one rename makes it appear. */
#ifndef TW_CONVERT_STAGING_H
#define TW_CONVERT_STAGING_H

#include "tensorweir.h"

#include <sys/stat.h>

typedef struct tw_staging {
    char *destination; /* absolute */
    char *path;
    int fd;               /* holds a lock, which tells a live conversion from a killed one */
    bool owned;           /* `path` is ours to remove */
    struct stat replaced; /* the empty folder at `destination`, or zeros */
} tw_staging;

/* Refuses a destination that holds anything, or has no room for `bytes`. Removes what killed
 * conversions left beside it. Close `staging` after a failure too. */
TW_NODISCARD tw_status tw_staging_open(const char *destination, uint64_t bytes, tw_staging *staging,
                                       tw_error *err);
TW_NODISCARD tw_status tw_staging_publish(tw_staging *staging, tw_error *err);

/* Removes whatever was not published. */
void tw_staging_close(tw_staging *staging);

#endif
