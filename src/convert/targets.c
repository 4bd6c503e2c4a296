#include "convert/targets.h"

#include "catalog/files.h"
#include "convert/adapter.h"

#define AMBIGUOUS (-1)

/* What adapters put before a module's name, and the component that it stands for. NULL is the
 * denoiser. A component's own name and a dot do the same. */
static const struct {
    const char *prefix, *component;
} prefixes[] = {
    {"", NULL},
    {"unet.", "unet"},
    {"transformer.", "transformer"},
    {"text_encoder.", "text_encoder"},
    {"text_encoder_2.", "text_encoder_2"},
    {"diffusion_model.", NULL},
    {"model.diffusion_model.", NULL},
    {"lora_unet_", NULL},
    {"lora_transformer_", NULL},
    {"lora_te_", "text_encoder"},
    {"lora_te1_", "text_encoder"},
    {"lora_te2_", "text_encoder_2"},
    {"lora_te3_", "text_encoder_3"},
};

/* Where a file that holds a whole pipeline keeps each component. */
static const struct {
    const char *component, *prefix;
} homes[] = {
    {"unet", "model.diffusion_model."},
    {"unet", "diffusion_model."},
    {"transformer", "model.diffusion_model."},
    {"transformer", "diffusion_model."},
    {"text_encoder", "cond_stage_model.transformer."},
    {"text_encoder", "conditioner.embedders.0.transformer."},
    {"text_encoder", "text_encoders.clip_l.transformer."},
    {"text_encoder_2", "text_encoders.clip_g.transformer."},
    {"text_encoder_3", "text_encoders.t5xxl.transformer."},
};

/* A transformers checkpoint may be saved without the attribute that holds its base model. */
static const char *const wrappers[] = {"", "model.", "text_model.", "text_model_"};

static bool add_name(json_t *names, const char *name, json_int_t number) {
    const json_t *earlier = json_object_get(names, name);
    bool clashes = earlier && json_integer_value(earlier) != number;
    return json_object_set_new_nocheck(names, name, json_integer(clashes ? AMBIGUOUS : number)) ==
           0;
}

static size_t home_length(const char *name) {
    for (size_t i = 0; i < TW_COUNT(homes); i++) {
        if (tw_starts_with(name, homes[i].prefix)) {
            return strlen(homes[i].prefix);
        }
    }
    return 0;
}

static void flatten(char *name) {
    for (char *dot = name; (dot = strchr(dot, '.')) && strchr(dot + 1, '.');) {
        *dot = '_';
    }
}

/* From each name, also as kohya spells it, to its place in `list`. */
static json_t *index_names(const tw_recipes *list) {
    json_t *names = json_object();
    for (size_t i = 0; names && i < list->count; i++) {
        tw_name flat;
        snprintf(flat.text, sizeof flat.text, "%s", list->items[i].name);
        flatten(flat.text + home_length(flat.text));
        bool added = add_name(names, list->items[i].name, (json_int_t)i) &&
                     add_name(names, flat.text, (json_int_t)i);
        flatten(flat.text);
        if (!added || !add_name(names, flat.text, (json_int_t)i)) {
            json_decref(names);
            return NULL;
        }
    }
    return names;
}

json_t *tw_targets_index(const tw_job *job) {
    json_t *index = json_array();
    for (size_t i = 0; index && i < job->count; i++) {
        if (json_array_append_new(index, index_names(job->components[i].sources)) != 0 ||
            json_array_append_new(index, index_names(job->components[i].weights)) != 0) {
            json_decref(index);
            return NULL;
        }
    }
    return index;
}

static bool find_exactly(const tw_job *job, const json_t *index, size_t component, const char *name,
                         tw_target *target) {
    const json_t *stored = json_object_get(json_array_get(index, 2 * component), name);
    const json_t *mapped = json_object_get(json_array_get(index, 2 * component + 1), name);
    json_int_t number = json_integer_value(stored ? stored : mapped);
    if ((!stored && !mapped) || number == AMBIGUOUS) {
        return false;
    }
    const tw_named *weights = job->components[component].weights->items;
    if (!stored) {
        *target =
            (tw_target){&weights[number], 0, tw_recipe_describe(weights[number].recipe)->shape[0],
                        &job->components[component]};
        return true;
    }
    const tw_named *source = &job->components[component].sources->items[number];
    if (source->target != TW_DROPPED) {
        *target = (tw_target){&weights[source->target], source->first_row, source->rows,
                              &job->components[component]};
    }
    return source->target != TW_DROPPED;
}

static bool find_in(const tw_job *job, const json_t *index, size_t component, const char *name,
                    tw_target *target) {
    for (size_t i = 0; i < TW_COUNT(wrappers); i++) {
        if (tw_starts_with(name, wrappers[i]) &&
            find_exactly(job, index, component, name + strlen(wrappers[i]), target)) {
            return true;
        }
    }
    return false;
}

static bool find_at_home(const tw_job *job, const json_t *index, size_t component,
                         const char *meant, const char *name, tw_target *target) {
    for (size_t i = 0; i < TW_COUNT(homes); i++) {
        tw_name whole;
        snprintf(whole.text, sizeof whole.text, "%s%s", homes[i].prefix, name);
        if (strcmp(homes[i].component, meant ? meant : "unet") == 0 &&
            find_exactly(job, index, component, whole.text, target)) {
            return true;
        }
    }
    return false;
}

/* A lone model stands for any component. */
static bool stands_for(const char *component, const char *meant) {
    return !*component || strcmp(component, meant ? meant : "unet") == 0 ||
           (!meant && strcmp(component, "transformer") == 0);
}

bool tw_targets_find(const tw_job *job, const json_t *index, const char *name, tw_target *target) {
    name += tw_starts_with(name, TW_PEFT_PREFIX) ? strlen(TW_PEFT_PREFIX) : 0;
    for (size_t c = 0; c < job->count; c++) {
        const char *component = job->components[c].first->component;
        size_t length = strlen(component);
        if (length && tw_starts_with(name, component) && name[length] == '.') {
            return find_in(job, index, c, name + length + 1, target);
        }
        for (size_t i = 0; i < TW_COUNT(prefixes); i++) {
            const char *meant = prefixes[i].component;
            if (!stands_for(component, meant) || !tw_starts_with(name, prefixes[i].prefix)) {
                continue;
            }
            const char *rest = name + strlen(prefixes[i].prefix);
            if (find_in(job, index, c, rest, target) ||
                find_at_home(job, index, c, meant, rest, target)) {
                return true;
            }
        }
    }
    return false;
}
