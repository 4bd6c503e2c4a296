#include "kernels/cast_paths.h"

__attribute__((flatten)) void tw_cast_scalar(tw_dtype from, const void *source, tw_dtype to,
                                             void *destination, size_t count) {
    for (size_t i = 0; i < count; i++) {
        float value = tw_element(from, source, i);
        if (to == TW_F32) {
            memcpy((char *)destination + 4 * i, &value, 4);
        } else {
            uint16_t narrow = (uint16_t)(to == TW_F16 ? tw_to_f16(value) : tw_to_bf16(value));
            memcpy((char *)destination + 2 * i, &narrow, 2);
        }
    }
}
