/* tw_scaled_value over arrays on the host, with one rounding to the result's type. */
#ifndef TW_KERNELS_SCALE_H
#define TW_KERNELS_SCALE_H

#include "kernels/codes.h"

#define TW_SCALE_STEP 16

typedef struct tw_scaled {
    tw_code code;
    const uint8_t *codes; /* need no alignment */
    size_t count;
    size_t group; /* elements to each entry of the three arrays */
    const float *scales;
    const float *zeros; /* both for TW_CODE_I8 only; NULL stands for 0 */
    const float *mins;
} tw_scaled;

static inline unsigned tw_code_bits(tw_code code) {
    return code == TW_CODE_F32 ? 32 : code >= TW_CODE_E2M1 ? 4 : 8;
}

/* `to` is F32, F16 or BF16. Quick where `group` is a multiple of TW_SCALE_STEP or covers all. */
void tw_scale(const tw_scaled *in, tw_dtype to, void *destination);

/* The paths behind it, which give the same bits but for a NaN's. The reference starts at element
 * `first`. The others do whole vectors only, if they can, and return the number of elements done.
 */
void tw_scale_scalar(const tw_scaled *in, size_t first, tw_dtype to, void *destination);
size_t tw_scale_vector(const tw_scaled *in, tw_dtype to, void *destination);
size_t tw_scale_avx512(const tw_scaled *in, tw_dtype to, void *destination);

/* Multiplies each `group` values by ConvRot's Hadamard matrix, which is not normalised here.
 * `group` is a power of 4 that divides `count`. Exact for INT8 codes. */
void tw_rotate(float *values, size_t count, size_t group);

#endif
