/* How much of a host's available memory weights may use. */
#ifndef TW_HOST_ROOM_H
#define TW_HOST_ROOM_H

#include "host/host.h"

/* For what grows between two samples, and for the kernel's own tables. */
uint64_t tw_margin(uint64_t limit);

/* What is available, less a margin and the code that this process runs from files. `kept` is the
 * bytes of checkpoints that the process has mapped in: they count as room. Swap does not:
 * swapped weights wear the disk, and are slower than streamed ones. */
uint64_t tw_room_for_weights(const tw_host_room *room, uint64_t kept);

#endif
