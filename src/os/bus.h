/* The mappings that the SIGBUS handler can name. */
#ifndef TW_OS_BUS_H
#define TW_OS_BUS_H

#include "tensorweir.h"

/* `path` must live until the mapping is unwatched. */
void tw_bus_watch(const char *base, uint64_t bytes, const char *path);
void tw_bus_unwatch(const char *base);

#endif
