#include "kernels/scale.h"

#include "kernels/cast_paths.h"

static float code_value(const tw_scaled *in, size_t index) {
    switch (in->code) {
    case TW_CODE_F32:
        return tw_element(TW_F32, in->codes, index);
    case TW_CODE_I8:
        return (int8_t)in->codes[index];
    case TW_CODE_E4M3:
        return tw_element(TW_F8_E4M3, in->codes, index);
    case TW_CODE_E5M2:
        return tw_element(TW_F8_E5M2, in->codes, index);
    default:
        return tw_nibble_value(in->code, in->codes[index / 2], index % 2);
    }
}

void tw_scale_scalar(const tw_scaled *in, size_t first, tw_dtype to, void *destination) {
    size_t item = to == TW_F32 ? 4 : 2;
    for (size_t i = first; i < in->count; i++) {
        size_t group = i / in->group;
        float value = tw_scaled_value(code_value(in, i), in->zeros ? in->zeros[group] : 0,
                                      in->scales[group], in->mins ? in->mins[group] : 0);
        tw_cast_scalar(TW_F32, &value, to, (char *)destination + i * item, 1);
    }
}

void tw_scale(const tw_scaled *in, tw_dtype to, void *destination) {
    size_t done = tw_scale_avx512(in, to, destination);
    tw_scale_scalar(in, done ? done : tw_scale_vector(in, to, destination), to, destination);
}
