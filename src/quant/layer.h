/* One quantised weight and the tensors that belong to it. */
#ifndef TW_QUANT_LAYER_H
#define TW_QUANT_LAYER_H

#include "quant/scheme.h"
#include "recipe/recipe.h"

typedef struct tw_layer {
    const tw_tensor *codes;
    const tw_tensor *scales;
    const tw_tensor *zeros;  /* or NULL */
    const tw_tensor *global; /* or NULL */
    bool as_transformers;    /* the scales have one of transformers' names */
    tw_family family;        /* unknown if nothing but the tensors' names tells */
    const json_t *marker;    /* ComfyUI's, or NULL */
} tw_layer;

/* The weight's values. Fails unless all of the layer's tensors have a use in a known layout. */
TW_NODISCARD tw_status tw_layer_recipe(const tw_layer *layer, const tw_scheme *scheme,
                                       tw_recipe **out, tw_error *err);

/* Fails if the marker names a format that is not supported, or that the codes do not have. */
TW_NODISCARD tw_status tw_layer_check_marker(const tw_layer *layer, tw_error *err);

/* Reads the value of a floating-point tensor of one element. */
TW_NODISCARD tw_status tw_read_single(const tw_tensor *tensor, float *value, tw_error *err);

/* Sets the rows, columns and blocks of `coding` from the shapes of the weight and its scales. */
TW_NODISCARD tw_status tw_find_grid(const tw_layer *layer, const tw_scheme *scheme,
                                    tw_coding *coding, tw_error *err);

/* Refuses scales whose type or shape does not suit the weight. */
TW_NODISCARD tw_status tw_refuse_scales(const tw_tensor *weight, const tw_tensor *scales,
                                        tw_error *err);

static inline uint64_t tw_elements(const tw_tensor *tensor) {
    uint64_t count = 1;
    for (int d = 0; d < tensor->rank; d++) {
        count *= tensor->shape[d];
    }
    return count;
}

static inline bool tw_is_wide(tw_dtype dtype) {
    return dtype == TW_F32 || dtype == TW_F16 || dtype == TW_BF16;
}

#endif
