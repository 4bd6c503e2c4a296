/* Each library's layouts and rounding, as a coding. docs/formats.md has them as a table. */
#include "quant/layer.h"

#include "catalog/files.h"
#include "kernels/cast.h"

enum {
    NVFP4_GROUP = 16,
    MX_GROUP = 32,
    DEFAULT_ROTATION = 256
};

tw_status tw_read_single(const tw_tensor *tensor, float *value, tw_error *err) {
    char stored[sizeof *value];
    TW_TRY(tw_file_read(tw_tensor_file(tensor), tensor->offset, tensor->bytes, stored, err));
    tw_cast(tensor->dtype, stored, TW_F32, value, 1);
    return TW_OK;
}

static void set_part(tw_coding *coding, tw_part part, const tw_tensor *tensor) {
    coding->parts[part].file = tw_tensor_file(tensor);
    coding->parts[part].offset = tensor->offset;
}

static bool has_format(const tw_layer *layer, const char *name) {
    const char *format = tw_json_string(json_object_get(layer->marker, "format"));
    return format && strcmp(format, name) == 0;
}

tw_status tw_layer_check_marker(const tw_layer *layer, tw_error *err) {
    static const struct {
        const char *format;
        tw_dtype codes[2]; /* ComfyUI calls every old FP8 layer e4m3 */
    } formats[] = {{"float8_e4m3fn", {TW_F8_E4M3, TW_F8_E5M2}},
                   {"float8_e5m2", {TW_F8_E5M2}},
                   {"int8_tensorwise", {TW_I8}},
                   {"mxfp8", {TW_F8_E4M3}},
                   {"nvfp4", {TW_U8}}};
    const tw_tensor *codes = layer->codes;
    const char *format = tw_json_string(json_object_get(layer->marker, "format"));
    for (size_t i = 0; i < TW_COUNT(formats); i++) {
        if (has_format(layer, formats[i].format) &&
            (codes->dtype == formats[i].codes[0] || codes->dtype == formats[i].codes[1])) {
            return TW_OK;
        }
    }
    return TW_REFUSE(err, codes->file,
                     "\"%.200s\" is %s in ComfyUI's format \"%.100s\", which is not supported. %s",
                     codes->name, tw_dtype_name(codes->dtype), format ? format : "",
                     TW_OTHER_CHECKPOINT);
}

static const json_t *marker_setting(const json_t *marker, const char *key) {
    const json_t *value = json_object_get(marker, key);
    return value ? value : json_object_get(json_object_get(marker, "params"), key);
}

static tw_status find_rotation(const tw_layer *layer, tw_coding *coding, tw_error *err) {
    const json_t *flag = marker_setting(layer->marker, "convrot");
    if (!flag || json_is_false(flag) || json_is_null(flag)) {
        return TW_OK;
    }
    const json_t *size = marker_setting(layer->marker, "convrot_groupsize");
    uint64_t group = size ? (uint64_t)json_integer_value(size) : DEFAULT_ROTATION;
    for (uint64_t power = 4; power <= TW_MAX_ROTATION; power *= 4) {
        coding->rotation = power == group ? group : coding->rotation;
    }
    if (!json_is_true(flag) || !coding->rotation || coding->code != TW_CODE_I8 || layer->zeros ||
        coding->block_columns != coding->columns || coding->columns % group) {
        return TW_REFUSE(err, layer->codes->file,
                         "the ConvRot marker of \"%.200s\" needs INT8 with a scale for each row, "
                         "and a group that is a power of 4 up to %d and divides the row. %s",
                         layer->codes->name, TW_MAX_ROTATION, TW_OTHER_CHECKPOINT);
    }
    return TW_OK;
}

static tw_status add_zeros(const tw_layer *layer, tw_coding *coding, tw_error *err) {
    const tw_tensor *zeros = layer->zeros;
    if (coding->code != TW_CODE_I8 || zeros->dtype != TW_I8 || zeros->rank != layer->scales->rank ||
        memcmp(zeros->shape, layer->scales->shape, sizeof zeros->shape) != 0) {
        return tw_refuse_scales(layer->codes, zeros, err);
    }
    set_part(coding, TW_PART_ZEROS, zeros);
    return TW_OK;
}

static bool scales_fit_groups(const tw_tensor *weight, const tw_tensor *scales,
                              const tw_coding *coding) {
    if (coding->columns % coding->block_columns) {
        return false;
    }
    if (coding->swizzled) {
        return weight->rank == 2 &&
               scales->bytes ==
                   tw_round_up(weight->shape[0], TW_SWIZZLE_ROWS) * tw_coding_grid_columns(coding);
    }
    int last = weight->rank - 1;
    return scales->rank == weight->rank && scales->shape[last] == tw_coding_grid_columns(coding) &&
           memcmp(scales->shape, weight->shape, (size_t)last * sizeof *weight->shape) == 0;
}

/* The names and shapes are the same whether or not the scales are swizzled. */
static tw_status code_mxfp8(const tw_layer *layer, const tw_scheme *scheme, tw_coding *coding,
                            tw_error *err) {
    const tw_tensor *codes = layer->codes;
    tw_family family = layer->family;
    if (coding->code == TW_CODE_I8 || codes->rank < 2 || layer->zeros) {
        return tw_refuse_scales(codes, layer->zeros ? layer->zeros : layer->scales, err);
    }
    if (!family || (family == TW_FAMILY_MODELOPT && scheme->exported && !scheme->stated)) {
        return TW_REFUSE(err, codes->file,
                         "\"%.200s\" is MXFP8, but nothing says in which order its scales are "
                         "stored. State it with the option `layout`: comfy, modelopt, "
                         "modelopt-swizzled or compressed-tensors",
                         codes->name);
    }
    coding->columns = codes->shape[codes->rank - 1];
    coding->matrix_rows = coding->block_rows = 1;
    coding->block_columns = MX_GROUP;
    coding->swizzled = family == TW_FAMILY_COMFY || family == TW_FAMILY_MODELOPT_SWIZZLED;
    coding->rounded = family == TW_FAMILY_COMPRESSED_TENSORS ? TW_BF16 : TW_DTYPE_NONE;
    return scales_fit_groups(codes, layer->scales, coding)
               ? TW_OK
               : tw_refuse_scales(codes, layer->scales, err);
}

/* FP8 and INT8. */
static tw_status code_bytes(const tw_layer *layer, const tw_scheme *scheme, tw_coding *coding,
                            tw_error *err) {
    const tw_tensor *scales = layer->scales;
    tw_dtype dtype = layer->codes->dtype;
    tw_family family = layer->family            ? layer->family
                       : layer->as_transformers ? TW_FAMILY_TRANSFORMERS
                                                : TW_FAMILY_COMFY;
    bool exponents = scales->dtype == TW_U8 || scales->dtype == TW_F8_E8M0;
    if (layer->global || !(exponents || tw_is_wide(scales->dtype)) ||
        (layer->marker && exponents != has_format(layer, "mxfp8"))) {
        return tw_refuse_scales(layer->codes, layer->global ? layer->global : scales, err);
    }
    coding->code = dtype == TW_I8 ? TW_CODE_I8 : dtype == TW_F8_E4M3 ? TW_CODE_E4M3 : TW_CODE_E5M2;
    coding->scale_dtype = exponents ? TW_F8_E8M0 : scales->dtype;
    if (exponents && !layer->as_transformers) {
        return code_mxfp8(layer, scheme, coding, err);
    }
    if (family == TW_FAMILY_COMPRESSED_TENSORS || family == TW_FAMILY_QUANTO) {
        coding->rounded = tw_dtype_bits(scales->dtype) == 16 ? scales->dtype : TW_DTYPE_NONE;
    } else {
        coding->narrows = family != TW_FAMILY_TRANSFORMERS && dtype != TW_I8;
    }
    TW_TRY(tw_find_grid(layer, scheme, coding, err));
    if (layer->zeros) {
        TW_TRY(add_zeros(layer, coding, err));
    } else if (tw_elements(scales) == 1 && !exponents) {
        /* Read once, it costs no request of its own on every pass. */
        coding->parts[TW_PART_SCALES].file = NULL;
        return tw_read_single(scales, &coding->global, err);
    }
    return TW_OK;
}

static tw_status choose_nvfp4(const tw_layer *layer, const tw_scheme *scheme, tw_coding *coding,
                              tw_error *err) {
    const tw_tensor *codes = layer->codes;
    tw_family family = layer->family;
    if (tw_ends_with(codes->name, "_packed")) {
        coding->divides = true;
    } else if (family == TW_FAMILY_COMFY) {
        coding->code = TW_CODE_E2M1_HIGH_FIRST;
        coding->swizzled = coding->narrows = true;
    } else if (family == TW_FAMILY_MODELOPT_SWIZZLED ||
               (family == TW_FAMILY_MODELOPT && (scheme->stated || !scheme->exported))) {
        coding->code = TW_CODE_E2M1_PLUS_ZERO;
        coding->swizzled = family == TW_FAMILY_MODELOPT_SWIZZLED;
    } else {
        return TW_REFUSE(err, codes->file,
                         "\"%.200s\" is NVFP4, but nothing says in which order its nibbles and "
                         "scales are stored. State it with the option `layout`: comfy, modelopt or "
                         "modelopt-swizzled",
                         codes->name);
    }
    if (!tw_is_wide(layer->global->dtype) || tw_elements(layer->global) != 1) {
        return tw_refuse_scales(codes, layer->global, err);
    }
    return tw_read_single(layer->global, &coding->global, err);
}

/* NVFP4 and MXFP4. `weight` has the shape of the values. */
static tw_status code_nibbles(const tw_layer *layer, const tw_tensor *weight,
                              const tw_scheme *scheme, tw_coding *coding, tw_error *err) {
    const tw_tensor *scales = layer->scales;
    coding->code = TW_CODE_E2M1;
    coding->scale_dtype = layer->global ? TW_F8_E4M3 : TW_F8_E8M0;
    coding->columns = weight->shape[weight->rank - 1];
    coding->matrix_rows = coding->block_rows = 1;
    coding->block_columns = layer->global ? NVFP4_GROUP : MX_GROUP;
    coding->rounded = tw_ends_with(weight->name, "_packed") ? TW_BF16 : TW_DTYPE_NONE;
    if (layer->zeros || (scales->dtype != coding->scale_dtype && scales->dtype != TW_U8)) {
        return tw_refuse_scales(layer->codes, layer->zeros ? layer->zeros : scales, err);
    }
    if (layer->global) {
        TW_TRY(choose_nvfp4(layer, scheme, coding, err));
    }
    /* A U8 `weight` with no global scale says nothing of its nibbles; only ModelOpt's are known. */
    bool unknown = !layer->global && weight->dtype == TW_U8 &&
                   tw_ends_with(weight->name, "weight") && layer->family != TW_FAMILY_MODELOPT;
    if (unknown || !scales_fit_groups(weight, scales, coding)) {
        return tw_refuse_scales(layer->codes, scales, err);
    }
    return TW_OK;
}

/* transformers stores experts as [E, N, K / 32, 16] bytes, and uses them as [E, K, N]. */
static tw_status transposed_recipe(const tw_coding *coding, const uint64_t *stored, tw_recipe **out,
                                   tw_error *err) {
    tw_recipe *values;
    TW_TRY(tw_recipe_coded(coding, 3, stored, &values, err));
    uint64_t shape[] = {stored[0], stored[2], stored[1]};
    uint64_t strides[] = {stored[1] * stored[2], 1, stored[2]};
    tw_status status = tw_recipe_view(values, 3, shape, strides, 0, out, err);
    tw_recipe_free(values);
    return status;
}

tw_status tw_layer_recipe(const tw_layer *layer, const tw_scheme *scheme, tw_recipe **out,
                          tw_error *err) {
    tw_tensor weight = *layer->codes;
    tw_coding coding = {.global = 1};
    *out = NULL;
    set_part(&coding, TW_PART_CODES, layer->codes);
    set_part(&coding, TW_PART_SCALES, layer->scales);
    bool experts = tw_ends_with(weight.name, "_blocks");
    bool nibbles = weight.dtype == TW_U8 || weight.dtype == TW_F4 ||
                   (weight.dtype == TW_I8 && layer->as_transformers);
    if (weight.bytes == 0 || (weight.dtype == TW_F4 && !layer->as_transformers) ||
        (nibbles && weight.rank < 2) ||
        (experts && (weight.rank != 4 || weight.shape[3] != MX_GROUP / 2))) {
        return tw_refuse_scales(layer->codes, layer->scales, err);
    }
    if (experts) {
        weight.shape[2] *= weight.shape[3];
        weight.rank = 3;
    }
    if (nibbles) {
        weight.shape[weight.rank - 1] *= tw_dtype_bits(weight.dtype) / 4;
        TW_TRY(code_nibbles(layer, &weight, scheme, &coding, err));
    } else {
        TW_TRY(code_bytes(layer, scheme, &coding, err));
    }
    TW_TRY(find_rotation(layer, &coding, err));
    return experts ? transposed_recipe(&coding, weight.shape, out, err)
                   : tw_recipe_coded(&coding, weight.rank, weight.shape, out, err);
}
