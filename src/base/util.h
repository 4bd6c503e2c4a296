#ifndef TW_BASE_UTIL_H
#define TW_BASE_UTIL_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define TW_KIB ((uint64_t)1 << 10)
#define TW_MIB ((uint64_t)1 << 20)
#define TW_GIB ((uint64_t)1 << 30)
#define TW_COUNT(array) (sizeof(array) / sizeof((array)[0]))

static inline uint64_t tw_min(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline uint64_t tw_max(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

/* a - b, or 0 where b is the larger. */
static inline uint64_t tw_less(uint64_t a, uint64_t b) {
    return a > b ? a - b : 0;
}

static inline uint64_t tw_round_down(uint64_t value, uint64_t unit) {
    return value - value % unit;
}

static inline uint64_t tw_round_up(uint64_t value, uint64_t unit) {
    return tw_round_down(value + unit - 1, unit);
}

/* The first address at or after `at` that is a multiple of `unit`. */
static inline char *tw_align(void *at, uint64_t unit) {
    return (char *)at + (tw_round_up((uintptr_t)at, unit) - (uintptr_t)at);
}

/* Copies between two versions of a struct that starts with `size`: the fields that both have,
 * but not `size` itself. `from` may be NULL. A release must add its first field at the old `sizeof`
 * or later, never in the padding before that, where older callers leave anything. */
static inline void tw_copy_sized(void *to, const void *from) {
    if (from) {
        size_t shared = tw_min(*(const size_t *)to, *(const size_t *)from);
        memcpy((size_t *)to + 1, (const size_t *)from + 1, tw_less(shared, sizeof(size_t)));
    }
}

/* Cuts a cgroup's path off a limit's source, for a message. `limits` shows it whole. */
static inline char *tw_without_path(char *source) {
    char *path = strstr(source, " /");
    if (path) {
        *path = '\0';
    }
    return source;
}

#endif
