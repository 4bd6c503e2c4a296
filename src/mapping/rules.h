/* The `mapping` and `split` of tw_recipes_options, and what they do to one name. */
#ifndef TW_MAPPING_RULES_H
#define TW_MAPPING_RULES_H

#include "mapping/regex.h"

/* docs/formats.md states it. */
#define TW_MAX_RULES_BYTES TW_MIB

typedef enum tw_rules_kind {
    TW_RULES_MAPPING,
    TW_RULES_SPLIT
} tw_rules_kind;

typedef struct tw_slot {
    int index;
    int total; /* 0 for a tensor that is no part of a join */
} tw_slot;

typedef struct tw_rules {
    struct tw_rule *items;
    size_t count;
} tw_rules;

/* Each leaves `rules` to be closed, also on failure. A NULL `text` or `path` gives no rules. */
TW_NODISCARD tw_status tw_rules_parse(tw_rules_kind kind, const char *text, tw_rules *rules,
                                      tw_error *err);
TW_NODISCARD tw_status tw_rules_read_mapping(const char *path, tw_rules *rules, tw_error *err);
void tw_rules_close(tw_rules *rules);

/* Sets `*mapped`, which the caller frees, as SGLang's mapping function does. */
TW_NODISCARD tw_status tw_rules_map(tw_rules *mapping, const char *name, char **mapped,
                                    tw_slot *slot, tw_error *err);

/* The dimension that the first matching rule gives. */
TW_NODISCARD tw_status tw_rules_split(tw_rules *split, const char *name, bool *found,
                                      int *dimension, tw_error *err);

#endif
