#include "host/room.h"

#include "base/util.h"
#include "host/procfs.h"

uint64_t tw_margin(uint64_t limit) {
    return tw_min(16 * TW_MIB + limit / 64, TW_GIB);
}

uint64_t tw_room_for_weights(const tw_host_room *room, uint64_t kept) {
    tw_counters status;
    bool known = tw_counters_read("/proc/self", "status", &status, NULL) == TW_OK;
    uint64_t libraries = known ? tw_less(tw_counter(&status, "RssFile", 0) * TW_KIB, kept) : 0;
    /* Libraries that were first read outside the limit are not charged to it. */
    uint64_t code = tw_min(libraries, tw_less(room->mapped, kept));
    /* Spill files and the caller's own mappings look the same, but spread over whatever is free. */
    code = tw_min(code, room->available / 2);
    return tw_less(room->available, code + tw_margin(room->limit));
}
