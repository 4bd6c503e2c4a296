#include "run/history.h"

#include "run/files.h"

#define FIRST_STEP_SECONDS 0.005

const char *const kind_names[KIND_COUNT] = {"anonymous", "shared or pinned", "kernel",
                                            "page cache"};

uint64_t memory_up_to(const memory *use, kind last) {
    uint64_t sum = 0;
    for (size_t i = 0; i <= last; i++) {
        sum += use->bytes[i];
    }
    return sum;
}

void memory_trim(memory *use, kind last, uint64_t bytes) {
    for (size_t i = 0; i <= last; i++) {
        use->bytes[i] = tw_min(use->bytes[i], bytes);
        bytes -= use->bytes[i];
    }
}

static const memory *fuller(const memory *a, const memory *b) {
    return memory_held(a) > memory_held(b) ? a : b;
}

static size_t point_at(const history *course, double seconds) {
    return (size_t)(seconds / FIRST_STEP_SECONDS) >> course->halvings;
}

static void halve(history *course) {
    for (size_t i = 0; i < course->count; i += 2) {
        course->points[i / 2] =
            *fuller(&course->points[i], &course->points[tw_min(i + 1, course->count - 1)]);
    }
    course->count = (course->count + 1) / 2;
    course->halvings++;
}

void history_add(history *course, double seconds, const memory *use) {
    while (point_at(course, seconds) >= HISTORY_POINTS) {
        halve(course);
    }
    size_t at = point_at(course, seconds);
    for (; course->count < at; course->count++) {
        course->points[course->count] = course->points[tw_less(course->count, 1)];
    }
    course->points[at] = at < course->count ? *fuller(&course->points[at], use) : *use;
    course->count = at + 1;
    course->peak = *fuller(&course->peak, use);
    course->peak_total = tw_max(course->peak_total, memory_total(use));
}

const memory *history_part(const history *course, size_t part, size_t parts) {
    size_t first = part * course->count / parts;
    const memory *fullest = &course->points[first];
    for (size_t i = first + 1; i < (part + 1) * course->count / parts; i++) {
        fullest = fuller(fullest, &course->points[i]);
    }
    return fullest;
}
