#include "quant/scheme.h"

#include "catalog/files.h"

#include <stdlib.h>
#include <strings.h>

#define MAX_MARKER_BYTES (2 * TW_MIB)
#define MAX_CONFIG_BYTES (64 * TW_MIB)

typedef struct named_family {
    const char *name;
    tw_family family;
} named_family;

static const named_family layouts[] = {
    {"none", TW_FAMILY_NONE},
    {"comfy", TW_FAMILY_COMFY},
    {"modelopt", TW_FAMILY_MODELOPT},
    {"modelopt-swizzled", TW_FAMILY_MODELOPT_SWIZZLED},
    {"compressed-tensors", TW_FAMILY_COMPRESSED_TENSORS},
    {"transformers", TW_FAMILY_TRANSFORMERS},
    {0},
};

static const named_family methods[] = {
    {"modelopt", TW_FAMILY_MODELOPT},  {"compressed-tensors", TW_FAMILY_COMPRESSED_TENSORS},
    {"fp8", TW_FAMILY_TRANSFORMERS},   {"fbgemm_fp8", TW_FAMILY_TRANSFORMERS},
    {"mxfp4", TW_FAMILY_TRANSFORMERS}, {"mxfp8", TW_FAMILY_TRANSFORMERS},
    {"quanto", TW_FAMILY_QUANTO},      {0},
};

static tw_family find_family(const named_family *list, const char *name, size_t length) {
    while (list->name && (strncasecmp(list->name, name, length) != 0 || list->name[length])) {
        list++;
    }
    return list->family;
}

static void add_block(tw_scheme *scheme, json_int_t rows, json_int_t columns) {
    if (rows > 0 && columns > 0 && scheme->block_count < TW_COUNT(scheme->blocks)) {
        scheme->blocks[scheme->block_count++] = (tw_block_shape){(uint64_t)rows, (uint64_t)columns};
    }
}

tw_status tw_scheme_open(tw_scheme *scheme, const char *layout, tw_error *err) {
    static const char spaces[] = " \t\r\n";
    *scheme = (tw_scheme){0};
    const char *name = layout ? layout + strspn(layout, spaces) : "";
    if (!*name) {
        return TW_OK;
    }
    size_t length = strcspn(name, ": \t\r\n");
    scheme->family = find_family(layouts, name, length);
    scheme->stated = true;
    const char *rest = name + length;
    if (*rest == ':') {
        char *end;
        long long rows = strtoll(rest + 1, &end, 10);
        add_block(scheme, rows, *end == 'x' ? strtoll(end + 1, &end, 10) : 0);
        rest = scheme->block_count ? end : rest;
    }
    if (!scheme->family || rest[strspn(rest, spaces)]) {
        return TW_FAIL(err, TW_ERR_ARGUMENT,
                       "\"%.100s\" is not a layout. Give comfy, modelopt, modelopt-swizzled, "
                       "compressed-tensors, transformers or none; a block size may follow, as in "
                       "transformers:128x128",
                       layout);
    }
    return TW_OK;
}

void tw_scheme_close(tw_scheme *scheme) {
    json_decref(scheme->layers);
}

static void add_listed_block(tw_scheme *scheme, const json_t *pair) {
    add_block(scheme, json_integer_value(json_array_get(pair, 0)),
              json_integer_value(json_array_get(pair, 1)));
}

static tw_status check_format(const json_t *holder, const char *path, tw_error *err) {
    static const char *const known[] = {
        "dense",           "float-quantized",      "int-quantized",        "naive-quantized",
        "mixed-precision", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"};
    const char *format = tw_json_string(json_object_get(holder, "format"));
    for (size_t i = 0; i < TW_COUNT(known); i++) {
        if (!format || strcmp(format, known[i]) == 0) {
            return TW_OK;
        }
    }
    return TW_REFUSE(err, path, "the compressed-tensors format \"%.100s\" is not supported. %s",
                     format, TW_OTHER_CHECKPOINT);
}

static tw_status read_compressed_tensors(tw_scheme *scheme, const json_t *config, const char *path,
                                         tw_error *err) {
    TW_TRY(check_format(config, path, err));
    TW_TRY(check_format(json_object_get(config, "sparsity_config"), path, err));
    if (json_object_size(json_object_get(config, "transform_config")) > 0) {
        return TW_REFUSE(err, path, "its transform_config rotates the layers' inputs, %s. %s",
                         "which is not supported", TW_OTHER_CHECKPOINT);
    }
    json_t *groups = json_object_get(config, "config_groups");
    for (void *at = json_object_iter(groups); at; at = json_object_iter_next(groups, at)) {
        const json_t *group = json_object_iter_value(at);
        const json_t *weights = json_object_get(group, "weights");
        TW_TRY(check_format(group, path, err));
        add_listed_block(scheme, json_object_get(weights, "block_structure"));
        add_block(scheme, 1, json_integer_value(json_object_get(weights, "group_size")));
    }
    return TW_OK;
}

static tw_status read_quantization(tw_scheme *scheme, const json_t *config, const char *path,
                                   tw_error *err) {
    if (json_object_size(config) == 0 || scheme->configured) {
        return TW_OK;
    }
    const char *method = tw_json_string(json_object_get(config, "quant_method"));
    if (!method) {
        method = json_object_get(config, "quant_algo") ? "modelopt" : "";
    }
    tw_family family = find_family(methods, method, strlen(method));
    if (!family && !scheme->stated) {
        return TW_REFUSE(err, path, "the quantisation method \"%.100s\" is not supported. %s",
                         method, TW_OTHER_CHECKPOINT);
    }
    scheme->family = scheme->stated ? scheme->family : family;
    scheme->configured = true;
    size_t stated_blocks = scheme->block_count;
    add_listed_block(scheme, json_object_get(config, "weight_block_size"));
    if (family == TW_FAMILY_COMPRESSED_TENSORS) {
        TW_TRY(read_compressed_tensors(scheme, config, path, err));
    }
    scheme->block_count = stated_blocks ? stated_blocks : scheme->block_count;
    return TW_OK;
}

/* The other members are skipped: Python writes Infinity and NaN there, which jansson refuses. */
static tw_status read_quantization_member(tw_json *json, const char *key, void *scheme,
                                          tw_error *err) {
    if (strcmp(key, "quantization_config") != 0 && strcmp(key, "compression_config") != 0) {
        return tw_json_skip(json, err);
    }
    json_t *config;
    TW_TRY(tw_json_value(json, &config, err));
    tw_status status = read_quantization(scheme, config, json->file->path, err);
    json_decref(config);
    return status;
}

static tw_status read_member(tw_json *json, const char *key, void *scheme, tw_error *err) {
    int first;
    TW_TRY(tw_json_peek(json, &first, err));
    if (strcmp(key, "text_config") == 0 && first == '{') {
        return tw_json_members(json, read_quantization_member, scheme, err);
    }
    return read_quantization_member(json, key, scheme, err);
}

static tw_status read_config(tw_scheme *scheme, const char *path, tw_error *err) {
    if (tw_path_is_absent(path)) {
        return TW_OK;
    }
    tw_json json;
    TW_TRY(tw_json_open(path, "a model's config", MAX_CONFIG_BYTES, &json, err));
    tw_status status = tw_json_members(&json, read_member, scheme, err);
    tw_json_close(&json);
    return status;
}

tw_status tw_scheme_read_config(tw_scheme *scheme, const char *path, tw_error *err) {
    char *config = tw_path_beside(path, "config.json");
    char *modelopt = tw_path_beside(path, "hf_quant_config.json");
    tw_status status = config && modelopt ? read_config(scheme, config, err) : TW_FAIL_ALLOC(err);
    if (status == TW_OK && !scheme->family && !tw_path_is_absent(modelopt)) {
        scheme->family = TW_FAMILY_MODELOPT;
        scheme->configured = true;
    }
    free(config);
    free(modelopt);
    return status;
}

static tw_status parse_object(const char *path, const char *what, const char *text, size_t length,
                              json_t **out, tw_error *err) {
    json_error_t error;
    *out = json_loadb(text, length, JSON_ALLOW_NUL, &error);
    if (json_is_object(*out)) {
        return TW_OK;
    }
    json_decref(*out);
    *out = NULL;
    return TW_REFUSE(err, path, "its %.200s is not a JSON object. " TW_WRITTEN_WRONGLY, what);
}

tw_status tw_marker_parse(const char *path, const char *what, const char *text, size_t length,
                          json_t **out, tw_error *err) {
    *out = NULL;
    if (length > MAX_MARKER_BYTES) {
        return TW_REFUSE(err, path, "its %.200s passes the limit of %d MiB. " TW_CHECK_SOURCE, what,
                         (int)(MAX_MARKER_BYTES / TW_MIB));
    }
    return parse_object(path, what, text, length, out, err);
}

static tw_status add_layers(tw_scheme *scheme, const json_t *text, const char *path,
                            tw_error *err) {
    json_t *markers;
    TW_TRY(tw_marker_parse(path, "_quantization_metadata", json_string_value(text),
                           json_string_length(text), &markers, err));
    json_t *layers = json_object_get(markers, "layers");
    tw_status status = TW_OK;
    if (!json_is_object(layers)) {
        status = TW_REFUSE(err, path, "its _quantization_metadata lists no layers. %s",
                           TW_OTHER_CHECKPOINT);
    } else if (!scheme->layers) {
        scheme->layers = json_incref(layers);
    } else if (json_object_update(scheme->layers, layers) != 0) {
        status = TW_FAIL_ALLOC(err);
    }
    json_decref(markers);
    return status;
}

tw_status tw_scheme_read_metadata(tw_scheme *scheme, const tw_source *source, tw_error *err) {
    if (!strstr(source->metadata, "quantization_")) {
        return TW_OK;
    }
    const char *path = source->file->path;
    json_t *metadata;
    TW_TRY(parse_object(path, "__metadata__", source->metadata, strlen(source->metadata), &metadata,
                        err));
    const json_t *markers = json_object_get(metadata, "_quantization_metadata");
    const char *config = tw_json_string(json_object_get(metadata, "quantization_config"));
    tw_status status = TW_OK;
    if (config && (strstr(config, "modelopt") || strstr(config, "quant_algo"))) {
        /* Its markers are in ComfyUI's form, but its nibbles are not. */
        scheme->exported = true;
        scheme->family = scheme->stated ? scheme->family : TW_FAMILY_MODELOPT;
    } else if (markers) {
        status = add_layers(scheme, markers, path, err);
    }
    json_decref(metadata);
    return status;
}
