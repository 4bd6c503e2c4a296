/* The two paths behind tw_cast. They give the same bits, for NaN too, whatever the caller's
 * rounding and flush-to-zero modes are. */
#ifndef TW_KERNELS_CAST_PATHS_H
#define TW_KERNELS_CAST_PATHS_H

#include "kernels/numbers.h"

/* The reference: from F32, F16, BF16 or an FP8 type to the first three. */
void tw_cast_scalar(tw_dtype from, const void *source, tw_dtype to, void *destination,
                    size_t count);

/* Between two different types of F32, F16 and BF16. Converts whole vectors only, and returns the
 * number of elements done: 0 on a processor that lacks the instructions. */
size_t tw_cast_vector(tw_dtype from, const void *source, tw_dtype to, void *destination,
                      size_t count);

#endif
