/* A plan's report, as programs read it. */
#include "os/os.h"
#include "report/report.h"

#include <jansson.h>
#include <stdlib.h>

static json_t *bytes(uint64_t count) {
    return json_integer((json_int_t)count);
}

/* Takes over `item`. Returns the array, or frees it and returns NULL. */
static json_t *append(json_t *array, json_t *item) {
    if (json_array_append_new(array, item) != 0) {
        json_decref(array);
        return NULL;
    }
    return array;
}

static json_t *part_json(const tw_component_sums *part) {
    char name[1024];
    return json_pack("{ss so so so so so}", "name", tw_text_escape(part->name, name, sizeof name),
                     "weights", bytes(part->weights), "device", bytes(part->homes[TW_HOME_DEVICE]),
                     "ram", bytes(part->homes[TW_HOME_RAM]), "mapped",
                     bytes(part->homes[TW_HOME_MAPPED]), "streamed",
                     bytes(part->homes[TW_HOME_STREAMED]));
}

static json_t *seconds_json(const tw_report *report) {
    uint64_t read = report->plan.read_per_pass;
    return read == 0           ? json_real(0)
           : report->disk_rate ? json_real((double)read / (double)report->disk_rate)
                               : json_null();
}

static json_t *report_json(const tw_report *report, const char *text) {
    json_t *parts = json_array();
    for (size_t i = 0; i < report->part_count; i++) {
        parts = append(parts, part_json(&report->parts[i]));
    }
    json_t *ways = json_array();
    for (tw_way way = 0; way < TW_WAY_COUNT; way++) {
        ways = append(ways, json_pack("{ss so sb}", "name", tw_way_names[way], "needs",
                                      bytes(report->ways[way]), "killed",
                                      report->ways[way] > report->room));
    }
    const tw_plan *plan = &report->plan;
    const uint64_t *homes = report->total.homes;
    const struct {
        const char *key;
        json_t *value;
    } fields[] = {
        {"fits", json_boolean(plan->fits)},
        {"reason", plan->fits ? json_null() : json_string(report->refusal.message)},
        {"weights", bytes(report->total.weights)},
        {"floor", bytes(plan->floor)},
        {"read_per_pass", bytes(plan->read_per_pass)},
        {"seconds_per_pass", seconds_json(report)},
        {"experts", bytes(plan->experts)},
        {"read_per_token", report->knows_chances ? bytes(plan->read_per_token) : json_null()},
        {"limit", bytes(report->limits.limit)},
        {"source", json_string(report->limits.source)},
        {"budget", bytes(plan->budget)},
        {"window", bytes(plan->window)},
        {"device", bytes(homes[TW_HOME_DEVICE])},
        {"ram", bytes(homes[TW_HOME_RAM])},
        {"mapped", bytes(homes[TW_HOME_MAPPED])},
        {"streamed", bytes(homes[TW_HOME_STREAMED])},
        {"spill", bytes(plan->spill)},
        {"components", parts},
        {"usual_ways", ways},
        {"text", json_string(text)},
    };
    json_t *object = json_object();
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) {
        if (json_object_set_new(object, fields[i].key, fields[i].value) != 0) {
            json_decref(object);
            object = NULL;
        }
    }
    return object;
}

char *tw_report_json(const tw_report *report) {
    char *text = tw_report_text(report);
    json_t *object = text ? report_json(report, text) : NULL;
    /* json_dumps would use jansson's allocator, which the host program may have replaced. */
    size_t length = json_dumpb(object, NULL, 0, 0);
    char *json = length ? tw_os.calloc(length + 1, 1) : NULL;
    if (json && json_dumpb(object, json, length, 0) != length) {
        free(json);
        json = NULL;
    }
    json_decref(object);
    free(text);
    return json;
}
