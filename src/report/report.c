/* Gathers a plan's report: homes by component, and what the usual ways of loading would need. */
#include "report/report.h"

#include "base/error.h"
#include "base/util.h"
#include "engine/budget.h"
#include "os/os.h"
#include "recipe/recipe.h"

#include <stdlib.h>

/* The probe's buffers must not be what gets a process killed. */
#define PROBE_ROOM (32 * TW_MIB)

const char *const tw_way_names[TW_WAY_COUNT] = {
    [TW_WAY_PLAIN] = "plain loading",
    [TW_WAY_OFFLOAD] = "group offload",
    [TW_WAY_OFFLOAD_STREAMS] = "group offload with streams",
    [TW_WAY_STATE_DICT] = "a whole converted state dict",
};

/* Plans, and sets the homes in `needs`. */
static tw_status plan(const tw_weight *weights, tw_needs *needs, tw_report *report, tw_error *err) {
    tw_home *homes = tw_os.calloc(needs->count + 1, sizeof *homes);
    if (!homes) {
        return TW_FAIL_ALLOC(err);
    }
    tw_status status = tw_plan_make(weights, needs->count, &report->options, &report->plan, homes,
                                    &report->refusal);
    for (size_t i = 0; i < needs->count; i++) {
        needs->of[i].home = homes[i];
    }
    free(homes);
    bool planned = status == TW_OK || status == TW_ERR_BUDGET;
    return planned ? TW_OK : TW_FAIL(err, status, "%s", report->refusal.message);
}

static void add_to_part(const tw_need *need, const tw_report *report, tw_component_sums *part) {
    const tw_plan *plan = &report->plan;
    bool spills = plan->spill && need->narrows && (need->has_gaps || report->options.ranks == 1);
    bool converted = need->home >= TW_HOME_RAM || spills;
    part->weights += tw_used_bytes(need);
    part->shares[need->home] += tw_used_bytes(need);
    part->homes[need->home] += plan->stays ? tw_used_bytes(need)
                               : converted ? need->bytes
                                           : need->stored;
}

static tw_status sum_parts(const tw_needs *needs, tw_report *report, tw_error *err) {
    size_t count = 0;
    for (size_t first = 0; first < needs->count; first = tw_component_end(needs, first)) {
        count++;
    }
    report->parts = tw_os.calloc(count + 1, sizeof *report->parts);
    if (!report->parts) {
        return TW_FAIL_ALLOC(err);
    }
    report->total.name = "total";
    for (size_t i = 0; i < needs->count;) {
        tw_component_sums *part = &report->parts[report->part_count++];
        const char *const *names = report->asked.components;
        part->name =
            names && *names[needs->of[i].component] ? names[needs->of[i].component] : "model";
        for (size_t end = tw_component_end(needs, i); i < end; i++) {
            add_to_part(&needs->of[i], report, part);
            add_to_part(&needs->of[i], report, &report->total);
            report->stored += needs->of[i].stored;
        }
    }
    return TW_OK;
}

static void keep_part(const tw_need *need, uint64_t kept, tw_component_sums *part) {
    double fraction = (double)kept / (double)tw_max(need->stored, 1);
    uint64_t share = (uint64_t)(fraction * (double)tw_used_bytes(need));
    part->homes[TW_HOME_STREAMED] -= kept;
    part->homes[TW_HOME_MAPPED] += kept;
    part->shares[TW_HOME_STREAMED] -= share;
    part->shares[TW_HOME_MAPPED] += share;
}

/* One stack may be kept in part, which no home says. */
static void count_kept_part(const tw_needs *needs, tw_report *report) {
    tw_component_sums *part = report->parts;
    for (size_t i = 0; i < needs->count; part++) {
        for (size_t end = tw_component_end(needs, i); i < end; i++) {
            const tw_need *need = &needs->of[i];
            if (need->slices && need->home == TW_HOME_STREAMED) {
                uint64_t kept = tw_less(report->plan.mapped, report->total.homes[TW_HOME_MAPPED]);
                kept = tw_min(kept, need->stored);
                keep_part(need, kept, part);
                keep_part(need, kept, &report->total);
            }
        }
    }
}

static uint64_t power_of_two_above(uint64_t bytes) {
    return bytes > 1 ? (uint64_t)2 << (63 - __builtin_clzll(bytes - 1)) : bytes;
}

/* from_pretrained maps a weight that is used as stored, and copies any other. Group offload brings
 * each back from the GPU into memory of its own. With streams it pins a copy of each at the start,
 * beside the loaded model, and PyTorch rounds a pinned block up to a power of two. */
static void weigh_ways(const tw_weight *weights, const tw_needs *needs, tw_report *report) {
    for (size_t i = 0; i < needs->count; i++) {
        const tw_recipe *recipe = tw_weight_at(weights, i).recipe;
        if (!recipe) {
            continue;
        }
        uint64_t bytes = tw_used_bytes(&needs->of[i]);
        uint64_t copied = tw_recipe_is_as_stored(recipe) && !needs->of[i].widened ? 0 : bytes;
        report->ways[TW_WAY_PLAIN] += copied;
        report->ways[TW_WAY_OFFLOAD] += bytes;
        report->ways[TW_WAY_OFFLOAD_STREAMS] += copied + power_of_two_above(bytes);
        report->ways[TW_WAY_STATE_DICT] += bytes;
    }
    for (tw_way way = 0; way < TW_WAY_COUNT; way++) {
        report->ways[way] *= report->options.ranks;
    }
    uint64_t asked = report->options.host_budget;
    report->room = asked ? asked : report->limits.available;
}

static void probe(const tw_weight *weights, const tw_needs *needs, tw_report *report) {
    size_t largest = 0;
    for (size_t i = 0; i < needs->count; i++) {
        largest = needs->of[i].stored > needs->of[largest].stored ? i : largest;
    }
    if (report->plan.read_per_pass && report->limits.available >= PROBE_ROOM) {
        report->disk_rate = tw_probe_disk(tw_weight_at(weights, largest).recipe);
    }
}

static tw_status gather(const tw_weight *weights, tw_needs *needs, tw_report *report,
                        tw_error *err) {
    TW_TRY(tw_limits_read(NULL, &report->limits, err));
    TW_TRY(plan(weights, needs, report, err));
    TW_TRY(sum_parts(needs, report, err));
    count_kept_part(needs, report);
    report->knows_chances = true;
    for (size_t i = 0; i < needs->count; i++) {
        report->knows_chances &=
            !tw_is_routed(&needs->of[i]) || tw_weight_at(weights, i).chance > 0;
    }
    weigh_ways(weights, needs, report);
    probe(weights, needs, report);
    return TW_OK;
}

tw_status tw_plan_report(const tw_weight *weights, size_t count, const tw_options *options,
                         const tw_report_options *asked, char **json, tw_error *err) {
    *json = NULL;
    tw_report report = {.asked = TW_INIT(tw_report_options),
                        .limits = TW_INIT(tw_limits),
                        .plan = TW_INIT(tw_plan)};
    TW_TRY(tw_take_options(&report.asked, asked, err));
    TW_TRY(tw_options_read(options, &report.options, err));
    tw_needs needs;
    tw_status status = tw_needs_list(weights, count, &report.options, &needs, err);
    if (status == TW_OK) {
        status = gather(weights, &needs, &report, err);
    }
    if (status == TW_OK && !(*json = tw_report_json(&report))) {
        status = TW_FAIL_ALLOC(err);
    }
    free(report.parts);
    tw_needs_free(&needs);
    return status;
}
