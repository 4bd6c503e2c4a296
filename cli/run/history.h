/* Memory by kind, and its course over a run of any length in a fixed space. */
#ifndef CLI_RUN_HISTORY_H
#define CLI_RUN_HISTORY_H

#include <stddef.h>
#include <stdint.h>

/* In the order in which curves stack them. Only the cache can be taken back. */
typedef enum kind {
    ANONYMOUS,
    SHARED,
    KERNEL,
    CACHE,
    KIND_COUNT
} kind;

extern const char *const kind_names[KIND_COUNT];

typedef struct memory {
    uint64_t bytes[KIND_COUNT];
} memory;

/* The sum of the kinds up to and with `last`. */
uint64_t memory_up_to(const memory *use, kind last);

/* Cuts that sum to `bytes`, taking from `last` first. */
void memory_trim(memory *use, kind last, uint64_t bytes);

static inline uint64_t memory_held(const memory *use) {
    return memory_up_to(use, KERNEL);
}

static inline uint64_t memory_total(const memory *use) {
    return memory_up_to(use, CACHE);
}

enum {
    HISTORY_POINTS = 480
};

typedef struct history {
    memory points[HISTORY_POINTS]; /* each is the fullest sample of its step, so no peak is lost */
    size_t count;
    unsigned halvings;
    memory peak; /* the sample that held the most */
    uint64_t peak_total;
} history;

void history_add(history *course, double seconds, const memory *use);

/* The fullest point in part number `part` of `parts` equal ones. */
const memory *history_part(const history *course, size_t part, size_t parts);

#endif
