#include "host/peers.h"

#include "base/util.h"
#include "host/slurm.h"
#include "os/os.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

/* A seat is a range of offsets, with a smaller range for each figure. */
#define SEATS ((uint64_t)1 << 26)
#define SEAT_SPAN ((uint64_t)1 << 36)
#define FIGURE_SPAN ((uint64_t)1 << 32)
#define UNIT (64 * TW_KIB)
#define MOST_SETS 64

static void set_lock(int fd, short type, uint64_t start, uint64_t length) {
    struct flock lock = {.l_type = type, .l_start = (off_t)start, .l_len = (off_t)length};
    fcntl(fd, F_OFD_SETLK, &lock);
}

/* Finds any lock of another process in a range. */
static bool find_lock(int fd, uint64_t start, uint64_t length, struct flock *lock) {
    *lock = (struct flock){.l_type = F_WRLCK, .l_start = (off_t)start, .l_len = (off_t)length};
    return fcntl(fd, F_OFD_GETLK, lock) == 0 && lock->l_type != F_UNLCK &&
           (uint64_t)lock->l_start >= start;
}

tw_seat tw_seat_take(const tw_limits *limits) {
    const char *key = limits->limiting_cgroup;
    tw_slurm job;
    char leader[32];
    if (!*key && tw_slurm_find("", &job, NULL) == TW_OK && job.limit == limits->limit &&
        job.leader) {
        /* Our cgroup may hold other jobs. */
        snprintf(leader, sizeof leader, "/proc/%d", job.leader);
        key = leader;
    } else if (!*key) {
        key = limits->limit < limits->machine && *limits->cgroup ? limits->cgroup : "/proc/meminfo";
    }
    /* Process numbers repeat across containers. */
    uint64_t seed = (uint64_t)getpid() << 32 ^ (uint64_t)(tw_now() * 1e9);
    return (tw_seat){.fd = tw_os.open(key, O_RDONLY, 0),
                     .number = (seed * 0x9e3779b97f4a7c15U >> 32) % SEATS};
}

void tw_seat_leave(tw_seat *seat) {
    if (seat->fd >= 0) {
        close(seat->fd);
    }
    seat->fd = -1;
}

void tw_seat_post(tw_seat *seat, const uint64_t figures[TW_FIGURES]) {
    for (size_t i = 0; seat->fd >= 0 && i < TW_FIGURES; i++) {
        uint64_t value = i == TW_WEIGHTS ? figures[i] : tw_round_up(figures[i], UNIT) / UNIT;
        uint64_t length = 1 + value % (FIGURE_SPAN / 2);
        uint64_t start = seat->number * SEAT_SPAN + i * FIGURE_SPAN;
        if (length != seat->posted[i]) {
            set_lock(seat->fd, F_RDLCK, start, length);
            set_lock(seat->fd, F_UNLCK, start + length, FIGURE_SPAN - length);
            seat->posted[i] = length;
        }
    }
}

typedef struct tally {
    const tw_seat *own;
    tw_peers peers;
    uint64_t sets[MOST_SETS];
} tally;

static void add_seat(tally *sum, uint64_t number) {
    uint64_t posted[TW_FIGURES];
    for (size_t i = 0; i < TW_FIGURES; i++) {
        struct flock lock;
        bool found = find_lock(sum->own->fd, number * SEAT_SPAN + i * FIGURE_SPAN, 1, &lock);
        posted[i] = found ? (uint64_t)lock.l_len : 0;
    }
    tw_peers *peers = &sum->peers;
    peers->count++;
    peers->held += tw_less(posted[TW_HELD], 1) * UNIT;
    peers->claimed += tw_less(posted[TW_CLAIMED], 1) * UNIT;
    peers->floor += tw_less(posted[TW_FLOOR], 1) * UNIT;
    bool known = posted[TW_WEIGHTS] == sum->own->posted[TW_WEIGHTS];
    peers->replicas += known;
    for (size_t i = 0; i < peers->sets; i++) {
        known |= sum->sets[i] == posted[TW_WEIGHTS];
    }
    if (!known && peers->sets < MOST_SETS) {
        sum->sets[peers->sets++] = posted[TW_WEIGHTS];
        peers->kept += tw_less(posted[TW_KEPT], 1) * UNIT;
    }
}

/* The kernel names any one lock in a range, so search on both sides of it. */
static void add_seats(tally *sum, uint64_t first, uint64_t end) {
    struct flock lock;
    while (first < end &&
           find_lock(sum->own->fd, first * SEAT_SPAN, (end - first) * SEAT_SPAN, &lock)) {
        uint64_t number = (uint64_t)lock.l_start / SEAT_SPAN;
        add_seat(sum, number);
        add_seats(sum, first, number);
        first = number + 1;
    }
}

tw_peers tw_seat_look(const tw_seat *seat) {
    tally sum = {.own = seat};
    add_seats(&sum, 0, seat->fd >= 0 ? SEATS : 0);
    return sum.peers;
}
