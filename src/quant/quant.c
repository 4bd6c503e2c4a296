/* Pairs tensors by their names. Whatever is left over must be an ordinary weight: a scale that no
 * layer took would mean running on unscaled values. */
#include "quant/quant.h"

#include "catalog/files.h"
#include "kernels/blocks.h"
#include "os/os.h"
#include "quant/layer.h"

#include <stdio.h>
#include <stdlib.h>

#define MAX_MARKER_TENSOR 4096

/* Lists end in NULL. These names occur in quantised checkpoints only. */
static const char *const quantisation_endings[] = {
    "weight_scale",        "weight_scale_2",    "_scale_inv",      "scale_weight",
    "weight_global_scale", "weight_zero_point", "weight_packed",   "weight_g_idx",
    "pre_quant_scale",     "comfy_quant",       "svdquant_lora_a", "qweight",
    "qscale_weight",       "weight._scale",     "weight._shift",   NULL};

/* These serve only kernels that quantise a layer's input or output too. */
static const char *const activation_leaves[] = {"input_scale",
                                                "scale_input",
                                                "input_global_scale",
                                                "input_zero_point",
                                                "k_scale",
                                                "output_scale",
                                                "output_zero_point",
                                                "activation_scale",
                                                "v_scale",
                                                "qscale_act",
                                                NULL};

typedef struct model {
    const tw_checkpoint *checkpoint;
    const char *component;
    size_t first, end; /* its entries */
    bool *taken;       /* for each of those */
    tw_scheme scheme;
    tw_quant_sink *sink;
} model;

typedef struct name_text {
    char text[TW_MAX_NAME_BYTES + 32];
} name_text;

static name_text compose(const char *name, size_t length, const char *ending) {
    name_text made;
    snprintf(made.text, sizeof made.text, "%.*s%s", (int)length, name, ending);
    return made;
}

/* The tensor whose name is the first `length` bytes of `name`, and then `ending`. */
static const tw_tensor *find(const model *m, const char *name, size_t length, const char *ending) {
    return tw_checkpoint_find(m->checkpoint, m->component, compose(name, length, ending).text);
}

static bool *taken(const model *m, const tw_tensor *tensor) {
    return &m->taken[(size_t)((const tw_entry *)tensor - m->checkpoint->entries) - m->first];
}

static const tw_tensor *take(model *m, const char *name, size_t length, const char *ending) {
    const tw_tensor *tensor = find(m, name, length, ending);
    if (tensor) {
        *taken(m, tensor) = true;
    }
    return tensor;
}

/* The length of a name's layer, with its dot. */
static size_t layer_length(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? (size_t)(dot - name) + 1 : 0;
}

static bool is_weight(const tw_tensor *tensor) {
    return strcmp(tensor->name + layer_length(tensor->name), "weight") == 0;
}

static bool ends_with_any(const char *name, const char *const *endings) {
    while (*endings && !tw_ends_with(name, *endings)) {
        endings++;
    }
    return *endings != NULL;
}

static bool is_code_type(tw_dtype dtype) {
    return dtype == TW_F8_E4M3 || dtype == TW_F8_E5M2 || dtype == TW_I8 || dtype == TW_U8 ||
           dtype == TW_F4;
}

/* Whether a tensor is a matrix of something narrower than a weight's own values can be. */
static bool could_be_codes(const tw_tensor *tensor) {
    unsigned bits = tensor ? tw_dtype_bits(tensor->dtype) : 0;
    return bits && tensor->rank >= 2 && tensor->dtype != TW_BOOL &&
           (bits <= 8 || (tensor->dtype >= TW_U16 && tensor->dtype <= TW_I32));
}

static tw_status read_marker(model *m, const tw_tensor *weight, json_t **out, tw_error *err) {
    size_t length = layer_length(weight->name);
    const tw_tensor *tensor = take(m, weight->name, length, "comfy_quant");
    /* The metadata's names may lack a prefix that the tensors have, such as the model's own. */
    name_text layer = compose(weight->name, tw_less(length, 1), "");
    static const char prefix[] = "model.diffusion_model.";
    *out = json_object_get(m->scheme.layers, layer.text);
    if (!*out && tw_starts_with(layer.text, prefix)) {
        *out = json_object_get(m->scheme.layers, layer.text + strlen(prefix));
    }
    if (json_incref(*out) || !tensor) {
        return TW_OK;
    }
    char text[MAX_MARKER_TENSOR];
    size_t bytes = tw_min(tensor->bytes, sizeof text);
    TW_TRY(tw_file_read(tw_tensor_file(tensor), tensor->offset, bytes, text, err));
    return tw_marker_parse(tensor->file, tensor->name, text, strnlen(text, bytes), out, err);
}

/* Ordinary weights are named `scale` too, so that takes the config's word, or the rank of a grid.
 */
static const tw_tensor *take_renamed_scales(model *m, const tw_tensor *weight) {
    size_t length = layer_length(weight->name);
    const tw_tensor *scale = find(m, weight->name, length, "scale");
    bool is_grid = scale && !m->scheme.family && scale->rank == 2 && weight->rank == 2;
    bool is_declared = scale && m->scheme.family == TW_FAMILY_TRANSFORMERS;
    return take(m, weight->name, length, is_grid || is_declared ? "scale" : "qscale_weight");
}

/* Takes the scales that go by the codes' name. Returns the length of the weight's own name. */
static size_t take_scales(model *m, tw_layer *layer) {
    const char *name = layer->codes->name;
    size_t length = strlen(name);
    if (layer->codes->dtype == TW_U8 && tw_ends_with(name, "_blocks")) {
        length -= strlen("_blocks");
        layer->scales = take(m, name, length, "_scales");
        return length;
    }
    if (tw_ends_with(name, "weight._data") && layer->codes->dtype != TW_U8) {
        length -= strlen("._data");
        layer->scales = take(m, name, length, "._scale");
        layer->family = TW_FAMILY_QUANTO;
        return length;
    }
    bool packed = layer->codes->dtype == TW_U8 && tw_ends_with(name, "weight_packed");
    length -= packed ? strlen("_packed") : 0;
    layer->scales = take(m, name, length, "_scale_inv");
    layer->as_transformers = layer->scales != NULL;
    if (!layer->scales && (packed || tw_ends_with(name, "weight"))) {
        layer->scales = take(m, name, length, "_scale");
    }
    if (!layer->scales && is_weight(layer->codes)) {
        layer->scales = take(m, name, layer_length(name), "scale_weight");
    }
    if (!layer->scales && is_weight(layer->codes)) {
        layer->scales = take_renamed_scales(m, layer->codes);
        layer->as_transformers = true;
    }
    if (layer->scales) {
        layer->zeros = take(m, name, length, "_zero_point");
        layer->global = take(m, name, length, packed ? "_global_scale" : "_scale_2");
    }
    return length;
}

static tw_status refuse_unscaled(const tw_tensor *weight, tw_error *err) {
    return TW_REFUSE(err, weight->file,
                     "\"%.200s\" is quantised to %s, but has no scale under a known name. %s",
                     weight->name, tw_dtype_name(weight->dtype), TW_OTHER_CHECKPOINT);
}

static void take_activation_scales(model *m, const char *name) {
    for (const char *const *leaf = activation_leaves; *leaf; leaf++) {
        take(m, name, layer_length(name), *leaf);
    }
}

static tw_status add_layer(model *m, tw_layer layer, tw_error *err) {
    const tw_tensor *codes = layer.codes;
    layer.family = layer.marker && !m->scheme.stated ? TW_FAMILY_COMFY : m->scheme.family;
    size_t length = take_scales(m, &layer);
    name_text name = compose(codes->name, length, "");
    if (layer.marker) {
        TW_TRY(tw_layer_check_marker(&layer, err));
    }
    if (!layer.scales) {
        return layer.marker || tw_ends_with(codes->name, "weight._data")
                   ? refuse_unscaled(codes, err)
                   : TW_OK;
    }
    if (!layer.marker && m->scheme.layers && !m->scheme.stated && codes->dtype == TW_I8) {
        return TW_REFUSE(err, codes->file,
                         "its _quantization_metadata does not list \"%.200s\", which may be "
                         "rotated. If it is plain INT8, state the layout comfy",
                         codes->name);
    }
    tw_recipe *recipe;
    TW_TRY(tw_layer_recipe(&layer, &m->scheme, &recipe, err));
    *taken(m, codes) = true;
    take_activation_scales(m, name.text);
    m->sink->dequantised = true;
    return m->sink->add(m->sink->context, name.text, recipe, codes, err);
}

/* Some of ComfyUI's older files give a scale of 1 to the weights that they leave unquantised. */
static tw_status take_unit_scale(model *m, const tw_tensor *weight, tw_error *err) {
    const tw_tensor *scale = find(m, weight->name, layer_length(weight->name), "scale_weight");
    if (!scale || !tw_is_wide(scale->dtype) || tw_elements(scale) != 1) {
        return TW_OK;
    }
    float value;
    TW_TRY(tw_read_single(scale, &value, err));
    *taken(m, scale) = value == 1;
    take_activation_scales(m, weight->name);
    return TW_OK;
}

static tw_status add_if_quantised(model *m, const tw_tensor *tensor, tw_error *err) {
    if (!is_code_type(tensor->dtype)) {
        return is_weight(tensor) && tw_is_wide(tensor->dtype) ? take_unit_scale(m, tensor, err)
                                                              : TW_OK;
    }
    json_t *marker = NULL;
    if (is_weight(tensor)) {
        TW_TRY(read_marker(m, tensor, &marker, err));
    }
    tw_status status = add_layer(m, (tw_layer){.codes = tensor, .marker = marker}, err);
    json_decref(marker);
    return status;
}

/* A scale in a layout that we do not know stands beside its codes, or is named after them. */
static bool is_unused_scale(const model *m, const char *name) {
    if (ends_with_any(name, quantisation_endings)) {
        return true;
    }
    size_t length = layer_length(name);
    const char *leaf = name + length;
    const char *ending = strstr(leaf, "_scale");
    return (strstr(leaf, "scale") || strstr(leaf, "absmax") || strcmp(leaf, "SCB") == 0) &&
           (could_be_codes(find(m, name, length, "weight")) ||
            could_be_codes(find(m, name, length, "_data")) ||
            could_be_codes(find(m, name, length, "blocks")) ||
            could_be_codes(find(m, name, tw_less(length, 1), "")) ||
            (ending && could_be_codes(find(m, name, (size_t)(ending - name), ""))));
}

static tw_status check_leftovers(const model *m, tw_error *err) {
    const tw_tensor *unscaled = NULL;
    for (size_t i = m->first; i < m->end; i++) {
        const tw_tensor *tensor = &m->checkpoint->entries[i].tensor;
        if (*taken(m, tensor)) {
            continue;
        }
        if (is_unused_scale(m, tensor->name)) {
            return TW_REFUSE(err, tensor->file,
                             "\"%.200s\" is a scale, or another part of a quantised layer, that no "
                             "known layout uses; the weights would be wrong without it. %s",
                             tensor->name, TW_OTHER_CHECKPOINT);
        }
        bool integers = tensor->dtype == TW_I8 || tensor->dtype == TW_U8;
        if (is_weight(tensor) && could_be_codes(tensor) && (integers || m->scheme.configured)) {
            unscaled = unscaled ? unscaled : tensor;
        }
    }
    return unscaled ? refuse_unscaled(unscaled, err) : TW_OK;
}

static tw_status read_scheme(model *m, const tw_tensor *suspect, tw_error *err) {
    TW_TRY(tw_scheme_read_config(&m->scheme, suspect->file, err));
    for (const tw_source *source = m->checkpoint->sources; source; source = source->next) {
        if (strcmp(source->component, m->component) == 0) {
            TW_TRY(tw_scheme_read_metadata(&m->scheme, source, err));
        }
    }
    return TW_OK;
}

static tw_status add_quantised(model *m, tw_error *err) {
    const tw_tensor *suspect = NULL;
    for (size_t i = m->first; i < m->end; i++) {
        const tw_tensor *tensor = &m->checkpoint->entries[i].tensor;
        *taken(m, tensor) = strcmp(tensor->name + layer_length(tensor->name), "scaled_fp8") == 0;
        if (!suspect && (could_be_codes(tensor) || is_unused_scale(m, tensor->name))) {
            suspect = tensor;
        }
    }
    if (!suspect) {
        return TW_OK;
    }
    TW_TRY(read_scheme(m, suspect, err));
    for (size_t i = m->first; i < m->end; i++) {
        const tw_tensor *tensor = &m->checkpoint->entries[i].tensor;
        if (!*taken(m, tensor)) {
            TW_TRY(add_if_quantised(m, tensor, err));
        }
    }
    return check_leftovers(m, err);
}

static tw_status add_all(model *m, tw_error *err) {
    if (m->scheme.family != TW_FAMILY_NONE) {
        TW_TRY(add_quantised(m, err));
    }
    for (size_t i = m->first; i < m->end; i++) {
        const tw_tensor *tensor = &m->checkpoint->entries[i].tensor;
        if (*taken(m, tensor)) {
            continue;
        }
        tw_recipe *recipe;
        tw_status status = tw_recipe_stored(tensor, &recipe, err);
        if (status != TW_OK && status != TW_ERR_UNSUPPORTED) {
            return status;
        }
        m->sink->dequantised |= tw_block_size_of(tensor->dtype).bytes > 0;
        TW_TRY(m->sink->add(m->sink->context, tensor->name, recipe, tensor, err));
    }
    return TW_OK;
}

tw_status tw_quant_weights(const tw_checkpoint *checkpoint, const char *component,
                           const char *layout, tw_quant_sink *sink, tw_error *err) {
    model m = {.checkpoint = checkpoint, .component = component, .sink = sink};
    TW_TRY(tw_scheme_open(&m.scheme, layout, err));
    for (size_t i = 0; i < checkpoint->count; i++) {
        if (strcmp(checkpoint->entries[i].tensor.component, component) == 0) {
            m.first = m.end ? m.first : i;
            m.end = i + 1;
        }
    }
    m.taken = tw_os.calloc(m.end - m.first + 1, sizeof *m.taken);
    tw_status status = m.taken ? add_all(&m, err) : TW_FAIL_ALLOC(err);
    free(m.taken);
    tw_scheme_close(&m.scheme);
    return status;
}
