/* The arithmetic of the layouts that keep codes and scales apart, for the host and the GPU. */
#ifndef TW_KERNELS_CODES_H
#define TW_KERNELS_CODES_H

#include "kernels/numbers.h"

typedef enum tw_code {
    TW_CODE_F32,
    TW_CODE_I8,
    TW_CODE_E4M3,
    TW_CODE_E5M2,
    TW_CODE_E2M1,           /* two a byte, the low nibble first */
    TW_CODE_E2M1_PLUS_ZERO, /* likewise, but code 8 is +0 */
    TW_CODE_E2M1_HIGH_FIRST
} tw_code;

/* Swizzled scales come in tiles of this many rows and columns. */
enum {
    TW_SWIZZLE_ROWS = 128,
    TW_SWIZZLE_COLUMNS = 4
};

/* Code `index` of the E2M1 codes in `word`. */
TW_SHARED float tw_nibble_value(tw_code code, uint32_t word, unsigned index) {
    uint32_t nibble = word >> 4 * (index ^ (code == TW_CODE_E2M1_HIGH_FIRST)) & 15;
    nibble = nibble == 8 && code == TW_CODE_E2M1_PLUS_ZERO ? 0 : nibble;
    /* Moved to their places in an F16, the bits stand for 2^14 times less. */
    return tw_from_f16((nibble & 8) << 12 | (nibble & 7) << 9) * 16384;
}

/* What every layout comes down to. Each step rounds to F32, so none may be fused. */
TW_SHARED float tw_scaled_value(float code, float zero, float scale, float min) {
    return (code - zero) * scale - min;
}

/* Applies a tensor's global scale to a stored one, in the type `narrow` if that is F16 or BF16.
 * `global` has been rounded to that type already. */
TW_SHARED float tw_finished_scale(float stored, float global, bool divides, tw_dtype narrow) {
    float scale = tw_rounded(narrow, stored);
    return global == 1 ? scale : tw_rounded(narrow, divides ? scale / global : scale * global);
}

/* Where a scale lies in its band of TW_SWIZZLE_ROWS rows. */
TW_SHARED uint64_t tw_swizzled_at(uint64_t row, uint64_t column) {
    uint64_t in_tile = row % 32 * 16 + row % TW_SWIZZLE_ROWS / 32 * TW_SWIZZLE_COLUMNS;
    return column / TW_SWIZZLE_COLUMNS * TW_SWIZZLE_ROWS * TW_SWIZZLE_COLUMNS + in_tile +
           column % TW_SWIZZLE_COLUMNS;
}

/* ConvRot's matrix is a Kronecker power of ones(4, 4) with -1 on the anti-diagonal. So an entry is
 * -1 to the number of base-4 digits in which its row and column add up to 3. Both are below 256. */
TW_SHARED uint32_t tw_rotation_negates(uint32_t row, uint32_t column) {
    uint32_t digits = (row ^ column) & (row ^ column) >> 1 & 0x55;
    return 0x6996U >> ((digits ^ digits >> 4) & 15) & 1;
}

/* Applies all but the last two digits of the matrix: sums the group's rows of sixteen codes with
 * the signs of the row that holds code `first`. Four sums share a word, so each code is made
 * positive first: 128 + code, or 127 - code. */
TW_SHARED void tw_sum_rows(const uint8_t *codes, uint32_t group, uint32_t first, int *sums) {
    uint64_t lanes[4] = {0, 0, 0, 0}, pairs = 0x00ff00ff00ff00ffU;
    uint32_t bias = 0;
    for (uint32_t row = 0; row < group / 16; row++, codes += 16) {
        uint32_t negates = tw_rotation_negates(first / 16, row);
        uint64_t flip = negates ? 0x7f7f7f7f7f7f7f7fU : 0x8080808080808080U;
        uint64_t low = tw_load64(codes) ^ flip, high = tw_load64(codes + 8) ^ flip;
        lanes[0] += low & pairs;
        lanes[1] += low >> 8 & pairs;
        lanes[2] += high & pairs;
        lanes[3] += high >> 8 & pairs;
        bias += 128 - negates;
    }
    TW_UNROLL
    for (unsigned i = 0; i < 16; i++) {
        sums[i] = (int)(lanes[i / 8 * 2 + i % 2] >> i % 8 / 2 * 16 & 0xffff) - (int)bias;
    }
}

/* The eight rotated values around the one at `first` in a group of INT8 codes, not normalised. A
 * group of 4 has only the first four. They are exact. */
TW_SHARED void tw_rotated(const uint8_t *codes, uint32_t group, uint32_t first, float *values) {
    int x[8];
    if (group == 4) {
        TW_UNROLL
        for (unsigned i = 0; i < 8; i++) {
            x[i] = (codes[i % 4] ^ 128) - 128;
        }
    } else {
        int s[16];
        tw_sum_rows(codes, group, first, s);
        TW_UNROLL
        for (unsigned i = 0; i < 8; i++) {
            unsigned lane = i % 4, opposite = 12 - i / 4 * 4 + lane;
            int all = s[lane] + s[4 + lane] + s[8 + lane] + s[12 + lane];
            x[i] = all - 2 * (first & 8 ? s[opposite - 8] : s[opposite]);
        }
    }
    TW_UNROLL
    for (unsigned i = 0; i < 8; i++) {
        values[i] = (float)(x[i] + x[i ^ 1] + x[i ^ 2] - x[i ^ 3]);
    }
}

#endif
