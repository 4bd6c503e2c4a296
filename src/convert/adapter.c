#include "convert/adapter.h"

#include "catalog/files.h"
#include "catalog/json.h"
#include "kernels/cast.h"
#include "mapping/regex.h"
#include "os/os.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define MERGE_ELSEWHERE "Such a merge needs the library that trained it"

/* How the names of a module's tensors end. */
static const struct spelling {
    const char *up, *down, *weight;
    tw_update_kind kind;
} spellings[] = {
    {".lora_B.weight", ".lora_A.weight", ".weight", TW_UPDATE_PRODUCT},
    {".lora_B.default.weight", ".lora_A.default.weight", ".weight", TW_UPDATE_PRODUCT},
    {".lora_up.weight", ".lora_down.weight", ".weight", TW_UPDATE_PRODUCT},
    {".lora.up.weight", ".lora.down.weight", ".weight", TW_UPDATE_PRODUCT},
    {
        ".lora_linear_layer.up.weight",
        ".lora_linear_layer.down.weight",
        ".weight",
        TW_UPDATE_PRODUCT,
    },
    {".lora_embedding_B", ".lora_embedding_A", ".weight", TW_UPDATE_EMBEDDING},
    {".lora_B.bias", ".lora_A.weight", ".bias", TW_UPDATE_ADD},
    {".hada_w1_a", ".hada_w1_b", ".weight", TW_UPDATE_HADAMARD},
    {".lokr_w1_a", ".lokr_w1_b", ".weight", TW_UPDATE_KRONECKER},
    {".lokr_w1", NULL, ".weight", TW_UPDATE_KRONECKER},
    {".diff", NULL, ".weight", TW_UPDATE_ADD},
    {".diff_b", NULL, ".bias", TW_UPDATE_ADD},
    {".base_layer.weight", NULL, ".weight", TW_UPDATE_REPLACE},
    {".base_layer.bias", NULL, ".bias", TW_UPDATE_REPLACE},
};

typedef struct reader {
    tw_adapter *adapter;
    json_t *settings; /* peft's config, or diffusers' with each key after its component's name */
    json_t *used;     /* the names of the tensors that have a use */
} reader;

/* A setting for `module`, or NULL. Sets `*inner` to the module's name within its model. */
static json_t *setting(const reader *self, const char *module, const char *key,
                       const char **inner) {
    char prefixed[256];
    size_t length = strcspn(module, ".");
    snprintf(prefixed, sizeof prefixed, "%.*s.%s", (int)tw_min(length, 200), module, key);
    json_t *value = json_object_get(self->settings, prefixed);
    size_t skipped = tw_starts_with(module, TW_PEFT_PREFIX) ? strlen(TW_PEFT_PREFIX) : 0;
    if (inner) {
        *inner = module + (value && module[length] ? length + 1 : skipped);
    }
    return value ? value : json_object_get(self->settings, key);
}

static bool is_set(const json_t *value) {
    return json_is_true(value) || json_array_size(value) || json_is_object(value);
}

/* Refuses the variants whose merge is not W + BA, or whose W is not the stored one. */
static tw_status check_plain(const reader *self, const char *module, const char *file,
                             tw_error *err) {
    static const char *const variants[] = {
        "use_dora",     "use_qalora",  "use_bdlora",        "alora_invocation_tokens",
        "arrow_config", "kasa_config", "layer_replication", "target_parameters",
    };
    for (size_t i = 0; i < TW_COUNT(variants); i++) {
        if (is_set(setting(self, module, variants[i], NULL))) {
            return TW_REFUSE(err, file, "its config sets %s, so it is %s. " MERGE_ELSEWHERE,
                             variants[i], i ? "not a plain LoRA" : "a DoRA, not a plain LoRA");
        }
    }
    const char *type = tw_json_string(setting(self, module, "peft_type", NULL));
    if (type && strcmp(type, "LORA") != 0) {
        return TW_REFUSE(err, file, "its type is %.40s, not a plain LoRA. " MERGE_ELSEWHERE, type);
    }
    const char *start = tw_json_string(setting(self, module, "init_lora_weights", NULL));
    if (start && strcmp(start, "gaussian") != 0 && strcmp(start, "eva") != 0 &&
        strcmp(start, "orthogonal") != 0) {
        return TW_REFUSE(
            err, file,
            "it was initialised with \"%.40s\", which changes the base weights. " MERGE_ELSEWHERE,
            start);
    }
    return TW_OK;
}

/* The tensor named `module` + `suffix`, or NULL. Finding it counts as a use. */
static const tw_tensor *take(const reader *self, const char *module, const char *suffix) {
    char name[TW_MAX_NAME_BYTES + 64];
    snprintf(name, sizeof name, "%s%s", module, suffix);
    const tw_tensor *tensor = tw_checkpoint_find(self->adapter->checkpoint, NULL, name);
    return tensor && json_object_set_new_nocheck(self->used, name, json_true()) == 0 ? tensor
                                                                                     : NULL;
}

static tw_status read_alpha(const tw_tensor *tensor, double *alpha, tw_error *err) {
    union {
        double f64;
        int64_t i64;
        int32_t i32;
    } stored = {0};
    tw_dtype dtype = tensor->dtype;
    bool is_narrow = dtype == TW_F32 || dtype == TW_F16 || dtype == TW_BF16;
    if (tensor->bytes * 8 != tw_dtype_bits(dtype) ||
        !(is_narrow || dtype == TW_F64 || dtype == TW_I64 || dtype == TW_I32)) {
        return TW_REFUSE(err, tensor->file, "\"%.200s\" is not one number. " MERGE_ELSEWHERE,
                         tensor->name);
    }
    TW_TRY(tw_file_read(tw_tensor_file(tensor), tensor->offset, tensor->bytes, &stored, err));
    if (is_narrow) {
        float value;
        tw_cast(dtype, &stored, TW_F32, &value, 1);
        *alpha = value;
    } else {
        *alpha = dtype == TW_F64 ? stored.f64 : (double)(dtype == TW_I64 ? stored.i64 : stored.i32);
    }
    return TW_OK;
}

/* The first alpha_pattern that fits the end of the module's name, else lora_alpha, else NULL. */
static tw_status find_alpha(const reader *self, const char *module, const json_t **alpha,
                            tw_error *err) {
    const char *inner;
    json_t *patterns = setting(self, module, "alpha_pattern", &inner);
    const char *key;
    json_t *value;
    json_object_foreach(patterns, key, value) {
        char pattern[TW_MAX_NAME_BYTES];
        snprintf(pattern, sizeof pattern, "(.*\\.)?(%s)$", key);
        tw_regex *regex;
        bool found;
        TW_TRY(tw_regex_compile("the adapter's alpha_pattern", pattern, NULL, &regex, err));
        tw_status status = tw_regex_match(regex, inner, &found, err);
        tw_regex_free(regex);
        if (status != TW_OK || found) {
            *alpha = value;
            return status;
        }
    }
    *alpha = setting(self, module, "lora_alpha", NULL);
    return TW_OK;
}

static tw_status find_scale(const reader *self, const char *module, tw_update *update,
                            tw_error *err) {
    const tw_tensor *down = update->down2 ? update->down2 : update->down;
    const tw_tensor *stored = take(self, module, ".alpha");
    if (!down) {
        return TW_OK; /* LyCORIS ignores alpha unless a factor has a rank */
    }
    const json_t *configured;
    TW_TRY(find_alpha(self, module, &configured, err));
    double rank = (double)down->shape[0];
    double alpha = configured ? json_number_value(configured) : rank;
    if (stored) {
        TW_TRY(read_alpha(stored, &alpha, err));
    } else if (configured ? !json_is_number(configured) : tw_starts_with(module, TW_PEFT_PREFIX)) {
        return TW_REFUSE(err, down->file,
                         "nothing gives its strength. Put its adapter_config.json beside it, with "
                         "a number as lora_alpha");
    }
    bool stabilised = json_is_true(setting(self, module, "use_rslora", NULL));
    update->scale = alpha / (stabilised ? sqrt(rank) : rank);
    update->fan_in_fan_out = json_is_true(setting(self, module, "fan_in_fan_out", NULL));
    return TW_OK;
}

/* The second half of a LoHa or a LoKr. */
static bool take_second(const reader *self, const char *module, tw_update *update) {
    bool is_kronecker = update->kind == TW_UPDATE_KRONECKER;
    if (is_kronecker && (update->up2 = take(self, module, ".lokr_w2"))) {
        return true;
    }
    update->up2 = take(self, module, is_kronecker ? ".lokr_w2_a" : ".hada_w2_a");
    update->down2 = take(self, module, is_kronecker ? ".lokr_w2_b" : ".hada_w2_b");
    return update->up2 && update->down2;
}

static tw_status add_update(const reader *self, const tw_tensor *up,
                            const struct spelling *spelling, tw_error *err) {
    tw_name module;
    snprintf(module.text, sizeof module.text, "%.*s",
             (int)(strlen(up->name) - strlen(spelling->up)), up->name);
    TW_TRY(check_plain(self, module.text, up->file, err));
    tw_update update = {.kind = spelling->kind, .up = up, .scale = 1, .unties = !*spelling->up};
    if (spelling->down) {
        update.down = take(self, module.text, spelling->down);
        if (!update.down) {
            return TW_REFUSE(err, up->file, "\"%.200s\" has no %s beside it. " TW_WRITTEN_WRONGLY,
                             up->name, spelling->down + 1);
        }
    }
    bool has_halves = update.kind == TW_UPDATE_HADAMARD || update.kind == TW_UPDATE_KRONECKER;
    if (has_halves && !take_second(self, module.text, &update)) {
        return TW_REFUSE(err, up->file,
                         "\"%.200s\" has no second factor beside it. " TW_DOWNLOAD_AGAIN, up->name);
    }
    if (spelling->down || has_halves) {
        TW_TRY(find_scale(self, module.text, &update, err));
    }
    tw_adapter *adapter = self->adapter;
    update.weight = tw_format("%s%s", module.text, spelling->weight);
    adapter->updates[adapter->count++] = update;
    return update.weight && take(self, up->name, "") ? TW_OK : TW_FAIL_ALLOC(err);
}

static tw_status add_updates(const reader *self, tw_error *err) {
    const tw_tensor *tensor;
    for (size_t i = 0; (tensor = tw_checkpoint_tensor(self->adapter->checkpoint, i)); i++) {
        if (strstr(tensor->name, "dora_scale") || strstr(tensor->name, "lora_magnitude_vector")) {
            return TW_REFUSE(err, tensor->file,
                             "\"%.200s\" makes it a DoRA, not a plain LoRA. " MERGE_ELSEWHERE,
                             tensor->name);
        }
        for (size_t s = 0; s < TW_COUNT(spellings); s++) {
            if (tw_ends_with(tensor->name, spellings[s].up)) {
                TW_TRY(add_update(self, tensor, &spellings[s], err));
                break;
            }
        }
    }
    for (size_t i = 0; (tensor = tw_checkpoint_tensor(self->adapter->checkpoint, i)); i++) {
        if (json_object_get(self->used, tensor->name)) {
            continue;
        }
        /* peft saves its modules_to_save under their own names. */
        if (!tw_starts_with(tensor->name, TW_PEFT_PREFIX) || strstr(tensor->name, "lora_")) {
            return TW_REFUSE(err, tensor->file,
                             "\"%.200s\" is no part of a LoRA pair, so the merge would leave it "
                             "unused. Check that the file is a LoRA. " MERGE_ELSEWHERE,
                             tensor->name);
        }
        TW_TRY(add_update(self, tensor, &(struct spelling){"", NULL, "", TW_UPDATE_REPLACE}, err));
    }
    return TW_OK;
}

static tw_status read_settings(reader *self, const tw_tensor *first, tw_error *err) {
    json_t *metadata = json_loads(tw_tensor_metadata(first), JSON_ALLOW_NUL, NULL);
    const char *text = tw_json_string(json_object_get(metadata, "lora_adapter_metadata"));
    char *config = tw_path_beside(first->file, "adapter_config.json");
    bool is_peft = tw_starts_with(first->name, TW_PEFT_PREFIX) ||
                   tw_starts_with(tw_path_name(first->file), "adapter_model");
    tw_status status = metadata && config ? TW_OK : TW_FAIL_ALLOC(err);
    if (status == TW_OK && text) {
        self->settings = strlen(text) <= TW_MIB ? json_loads(text, 0, NULL) : NULL;
        status = json_is_object(self->settings)
                     ? TW_OK
                     : TW_REFUSE(err, first->file,
                                 "its lora_adapter_metadata is not a JSON object of at most 1 MiB. "
                                 "Save it again");
    } else if (status == TW_OK && is_peft && !tw_path_is_absent(config)) {
        status = tw_json_load(config, "an adapter's config", TW_MIB, &self->settings, err);
    }
    free(config);
    json_decref(metadata);
    return status;
}

tw_status tw_adapter_open(const char *path, tw_adapter *adapter, tw_error *err) {
    *adapter = (tw_adapter){0};
    TW_TRY(tw_checkpoint_open(path, NULL, &adapter->checkpoint, err));
    const tw_tensor *first = tw_checkpoint_tensor(adapter->checkpoint, 0);
    if (!first) {
        return TW_REFUSE(err, path, "it holds no tensors. Name a LoRA file");
    }
    adapter->updates = tw_os.calloc(tw_checkpoint_count(adapter->checkpoint), sizeof(tw_update));
    reader self = {.adapter = adapter, .used = json_object()};
    tw_status status =
        adapter->updates && self.used ? read_settings(&self, first, err) : TW_FAIL_ALLOC(err);
    if (status == TW_OK) {
        status = add_updates(&self, err);
    }
    json_decref(self.settings);
    json_decref(self.used);
    return status;
}

void tw_adapter_close(tw_adapter *adapter) {
    for (size_t i = 0; i < adapter->count; i++) {
        free(adapter->updates[i].weight);
    }
    free(adapter->updates);
    tw_checkpoint_close(adapter->checkpoint);
}
