/* tw_rotated for whole groups: the matrix is applied one base-4 digit of the index at a time.
 * Vectors of four need no more than SSE2 or NEON. */
#include "kernels/scale.h"

typedef float four __attribute__((vector_size(16), aligned(4), may_alias));

static four rotate_lanes(four x) {
    four reversed = {x[3], x[2], x[1], x[0]};
    four pairs = x + reversed;
    return pairs + (four){pairs[1], pairs[0], pairs[3], pairs[2]} - (reversed + reversed);
}

static void rotate_vectors(four *x, size_t stride) {
    four first_sum = x[0] + x[stride];
    four first_difference = x[0] - x[stride];
    four second_sum = x[2 * stride] + x[3 * stride];
    four second_difference = x[2 * stride] - x[3 * stride];
    x[0] = first_sum + second_difference;
    x[stride] = first_sum - second_difference;
    x[2 * stride] = second_sum + first_difference;
    x[3 * stride] = second_sum - first_difference;
}

void tw_rotate(float *values, size_t count, size_t group) {
    four *vectors = (four *)values;
    for (size_t i = 0; i < count / 4; i++) {
        vectors[i] = rotate_lanes(vectors[i]);
    }
    for (size_t stride = 1; stride < group / 4; stride *= 4) {
        for (size_t start = 0; start < count / 4; start += 4 * stride) {
            for (size_t i = 0; i < stride; i++) {
                rotate_vectors(vectors + start + i, stride);
            }
        }
    }
}
