/* The dequantising kernels. Python's tests compare their results with each layout's library. */
#include "support/testing.h"

#include "base/util.h"
#include "kernels/cast.h"
#include "kernels/scale.h"

#include <math.h>

enum {
    COUNT = 1024 + 6
};

static const tw_dtype results[] = {TW_F32, TW_F16, TW_BF16};

static void assert_same_values(tw_dtype dtype, const void *a, const void *b) {
    float left[COUNT], right[COUNT];
    tw_cast(dtype, a, TW_F32, left, COUNT);
    tw_cast(dtype, b, TW_F32, right, COUNT);
    for (size_t i = 0; i < COUNT; i++) {
        if (!isnan(left[i]) || !isnan(right[i])) {
            assert_memory_equal(&left[i], &right[i], sizeof(float));
        }
    }
}

static void vectors_equal_the_reference_on_every_code(void **state) {
    (void)state;
    uint64_t seed = 1;
    uint8_t codes[4 * COUNT + 1];
    for (size_t i = 0; i < sizeof codes; i++) {
        codes[i] = (uint8_t)(i <= 512 ? i : next_random(&seed));
    }
    for (int round = 0; round < 24; round++) {
        /* Any bits at all: subnormal, huge, infinite and NaN scales too. */
        float scales[COUNT / 16 + 1], zeros[COUNT / 16 + 1], mins[COUNT / 16 + 1];
        for (size_t i = 0; i < TW_COUNT(scales); i++) {
            uint32_t bits = (uint32_t)next_random(&seed);
            memcpy(&scales[i], &bits, sizeof bits);
            scales[i] = round % 2 ? scales[i] : (float)(bits % 100000) / 65537;
            zeros[i] = (float)(int8_t)bits;
            mins[i] = (float)(int16_t)bits / 977;
        }
        for (tw_code code = TW_CODE_F32; code <= TW_CODE_E2M1_HIGH_FIRST; code++) {
            tw_scaled in = {code, codes + 1, COUNT, (size_t)16 << round % 8, scales, NULL, NULL};
            in.zeros = code == TW_CODE_I8 && round % 3 == 1 ? zeros : NULL;
            in.mins = code == TW_CODE_I8 && round % 3 == 2 ? mins : NULL;
            for (size_t r = 0; r < TW_COUNT(results); r++) {
                char quick[4 * COUNT + 1], reference[4 * COUNT];
                tw_scale(&in, results[r], quick + 1);
                tw_scale_scalar(&in, 0, results[r], reference);
                assert_same_values(results[r], quick + 1, reference);
                /* tw_scale may have taken AVX-512. */
                assert_int_equal(tw_scale_vector(&in, results[r], quick + 1), 1024);
                assert_same_values(results[r], quick + 1, reference);
            }
        }
    }
}

static void nibbles_have_their_values_and_order(void **state) {
    (void)state;
    static const uint8_t codes[] = {0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe};
    static const float doubled[] = {0, 1, 2, 3, 4, 6, 8, 12, -0.0F, -1, -2, -3, -4, -6, -8, -12};
    float two = 2, values[16];
    tw_scale(&(tw_scaled){TW_CODE_E2M1, codes, 16, 16, &two, NULL, NULL}, TW_F32, values);
    assert_memory_equal(values, doubled, sizeof values);
    tw_scale(&(tw_scaled){TW_CODE_E2M1_HIGH_FIRST, codes, 16, 16, &two, NULL, NULL}, TW_F32,
             values);
    assert_true(values[0] == 1 && values[15] == -8);
    tw_scale(&(tw_scaled){TW_CODE_E2M1_PLUS_ZERO, codes, 16, 16, &two, NULL, NULL}, TW_F32, values);
    assert_false(signbit(values[8]));
}

static int hadamard(size_t row, size_t column) {
    int sign = 1;
    for (; row || column; row /= 4, column /= 4) {
        sign *= row % 4 + column % 4 == 3 ? -1 : 1;
    }
    return sign;
}

static void rotation_equals_the_matrix_product(void **state) {
    (void)state;
    uint64_t seed = 2;
    for (size_t group = 4; group <= 1024; group *= 4) {
        int codes[2048];
        float values[2048];
        for (size_t i = 0; i < 2 * group; i++) {
            codes[i] = (int)(next_random(&seed) % 256) - 128;
            values[i] = (float)codes[i];
        }
        tw_rotate(values, 2 * group, group);
        for (size_t i = 0; i < 2 * group; i++) {
            int sum = 0;
            for (size_t j = 0; j < group; j++) {
                sum += codes[i / group * group + j] * hadamard(i % group, j);
            }
            assert_true(values[i] == (float)sum);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(vectors_equal_the_reference_on_every_code),
        cmocka_unit_test(nibbles_have_their_values_and_order),
        cmocka_unit_test(rotation_equals_the_matrix_product),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
