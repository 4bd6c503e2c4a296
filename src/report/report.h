/* The facts behind tw_plan_report. docs/command.md explains each. */
#ifndef TW_REPORT_REPORT_H
#define TW_REPORT_REPORT_H

#include "tensorweir.h"

#define TW_HOME_COUNT (TW_HOME_DEVICE + 1)

typedef struct tw_component_sums {
    const char *name;
    uint64_t weights;
    uint64_t homes[TW_HOME_COUNT];  /* in the form that is held or read there */
    uint64_t shares[TW_HOME_COUNT]; /* as they are used, so that they add up to `weights` */
} tw_component_sums;

typedef enum tw_way {
    TW_WAY_PLAIN,
    TW_WAY_OFFLOAD,
    TW_WAY_OFFLOAD_STREAMS,
    TW_WAY_STATE_DICT,
    TW_WAY_COUNT
} tw_way;

extern const char *const tw_way_names[TW_WAY_COUNT];

typedef struct tw_report {
    tw_options options;
    tw_report_options asked;
    tw_limits limits;
    tw_plan plan;
    tw_error refusal; /* why it does not fit */
    tw_component_sums total;
    tw_component_sums *parts;
    size_t part_count;
    bool knows_chances;          /* of all experts, so that a token's figures mean something */
    uint64_t stored;             /* bytes on disk */
    uint64_t ways[TW_WAY_COUNT]; /* unreclaimable bytes, for all ranks */
    uint64_t room;               /* that the usual ways have */
    uint64_t disk_rate;          /* bytes a second, or 0 where it was not measured */
} tw_report;

/* Reads from the recipe's file for a moment. 0 if that would say nothing about the disk. */
uint64_t tw_probe_disk(const tw_recipe *recipe);

/* The caller frees the result, which is NULL if an allocation failed. */
char *tw_report_text(const tw_report *report);
char *tw_report_json(const tw_report *report);

#endif
