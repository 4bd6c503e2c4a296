/* The arithmetic of GGUF's block types, for the host and the GPU. Every one is w = q * scale - min:
 * q is an INT8 code, and the two factors belong to a group of elements. Codes are unpacked eight at
 * a time, one to each byte of a word. */
#ifndef TW_KERNELS_BLOCK_TYPES_H
#define TW_KERNELS_BLOCK_TYPES_H

#include "kernels/block_grids.h"

/* X(type, elements of a block, its bytes, elements of a group, whether it has a min) */
#define TW_BLOCK_TYPES(X)                                                                          \
    X(TW_Q4_0, 32, 18, 32, false)                                                                  \
    X(TW_Q4_1, 32, 20, 32, true)                                                                   \
    X(TW_Q5_0, 32, 22, 32, false)                                                                  \
    X(TW_Q5_1, 32, 24, 32, true)                                                                   \
    X(TW_Q8_0, 32, 34, 32, false)                                                                  \
    X(TW_Q2_K, 256, 84, 16, true)                                                                  \
    X(TW_Q3_K, 256, 110, 16, false)                                                                \
    X(TW_Q4_K, 256, 144, 32, true)                                                                 \
    X(TW_Q5_K, 256, 176, 32, true)                                                                 \
    X(TW_Q6_K, 256, 210, 16, false)                                                                \
    X(TW_IQ4_NL, 32, 18, 32, false)                                                                \
    X(TW_IQ4_XS, 256, 136, 32, false)                                                              \
    X(TW_IQ1_S, 256, 50, 32, false)                                                                \
    X(TW_IQ1_M, 256, 56, 16, false)                                                                \
    X(TW_IQ2_XXS, 256, 66, 32, false)                                                              \
    X(TW_IQ2_XS, 256, 74, 16, false)                                                               \
    X(TW_IQ2_S, 256, 82, 16, false)                                                                \
    X(TW_IQ3_XXS, 256, 98, 32, false)                                                              \
    X(TW_IQ3_S, 256, 110, 32, false)                                                               \
    X(TW_TQ1_0, 256, 54, 256, false)                                                               \
    X(TW_TQ2_0, 256, 66, 256, false)                                                               \
    X(TW_MXFP4, 32, 17, 32, false)                                                                 \
    X(TW_NVFP4, 64, 36, 16, false)

#define TW_EACH_BYTE ((uint64_t)0x0101010101010101U)

TW_TABLE uint8_t tw_iq4_levels[16] = {129, 152, 173, 191, 207, 221, 234, 246,
                                      1,   13,  25,  38,  53,  69,  89,  113};
/* E2M1's values, doubled */
TW_TABLE uint8_t tw_fp4_levels[16] = {0, 1,   2,   3,   4,   6,   8,   12,
                                      0, 255, 254, 253, 252, 250, 248, 244};

/* Fields of `bits` bits, where each `run` bytes hold their lowest fields first, then the next. */
TW_SHARED uint64_t tw_fields(const uint8_t *from, unsigned i, unsigned bits, unsigned run) {
    unsigned fields = 8 / bits;
    uint64_t bytes = tw_load64(from + (i / (run * fields) * run + i % run));
    return bytes >> (i / run % fields * bits) & TW_EACH_BYTE * ((1U << bits) - 1);
}

/* Field `i` of `bits` bits, where fields follow each other. */
TW_SHARED unsigned tw_field(const uint8_t *from, unsigned i, unsigned bits) {
    return (unsigned)from[i * bits / 8] >> (i * bits % 8) & ((1U << bits) - 1);
}

/* Gives each of eight neighbouring fields a byte. */
TW_SHARED uint64_t tw_spread(uint64_t fields, unsigned bits) {
    fields = (fields | fields << (32 - 4 * bits)) & 0x0000000100000001U * ((1U << 4 * bits) - 1);
    fields = (fields | fields << (16 - 2 * bits)) & 0x0001000100010001U * ((1U << 2 * bits) - 1);
    return (fields | fields << (8 - bits)) & TW_EACH_BYTE * ((1U << bits) - 1);
}

TW_SHARED uint64_t tw_spread_bits(uint64_t bits) {
    return ((bits * TW_EACH_BYTE & 0x8040201008040201U) + TW_EACH_BYTE * 0x7f) >> 7 & TW_EACH_BYTE;
}

/* Subtracts from each byte. Both are below 128. */
TW_SHARED uint64_t tw_less_each(uint64_t bytes, unsigned bias) {
    return (bytes + TW_EACH_BYTE * (128 - bias)) ^ TW_EACH_BYTE * 128;
}

TW_SHARED uint64_t tw_look_up(const uint8_t *levels, uint64_t nibbles) {
    uint64_t codes = 0;
    TW_UNROLL
    for (unsigned shift = 0; shift < 64; shift += 8) {
        codes |= (uint64_t)levels[nibbles >> shift & 15] << shift;
    }
    return codes;
}

/* Negates the bytes whose bit is set. None is zero. */
TW_SHARED uint64_t tw_signed(uint64_t magnitudes, uint32_t signs) {
    uint64_t negative = tw_spread_bits(signs);
    return (magnitudes ^ negative * 255) + negative;
}

/* The low seven bits, and an eighth that makes their number even. */
TW_SHARED uint32_t tw_even_signs(uint32_t bits) {
    bits &= 127;
    return bits | (0x6996U >> ((bits ^ bits >> 4) & 15) & 1) << 7;
}

/* -1, 0 or 1, shifted up or down by an eighth, in eighths. */
TW_SHARED uint64_t tw_iq1_codes(uint32_t index, uint32_t down) {
    return tw_less_each(8 * tw_spread(tw_iq1_grid[index], 2), down ? 9 : 7);
}

/* 8, 25 or 43. */
TW_SHARED uint64_t tw_iq2_codes(uint32_t point, uint32_t signs) {
    uint64_t steps = tw_spread(point, 2);
    return tw_signed(8 * TW_EACH_BYTE + 17 * steps + (steps >> 1 & TW_EACH_BYTE), signs);
}

TW_SHARED uint64_t tw_iq3_steps(const uint16_t *grid, uint32_t first, uint32_t second) {
    return tw_spread(grid[first] | (uint64_t)grid[second] << 16, 4);
}

/* Each of four bytes is a fraction in base 3, whose digit `place` is wanted. */
TW_SHARED uint64_t tw_trits(const uint8_t *from, unsigned place) {
    uint32_t bytes = tw_load32(from), pairs = 0x00ff00ff;
    uint32_t power = (uint32_t)(0x511b090301U >> 8 * place & 255);
    uint32_t even = ((bytes & pairs) * power & pairs) * 3 >> 8 & pairs;
    return even | (((bytes >> 8 & pairs) * power & pairs) * 3 & ~pairs);
}

TW_SHARED uint64_t tw_tq1_codes(const uint8_t *block, unsigned i) {
    if (i >= 240) {
        return tw_trits(block + 48, i % 16 / 4) | tw_trits(block + 48, i % 16 / 4 + 1) << 32;
    }
    const uint8_t *from = i < 160 ? block + i % 32 : block + 32 + i % 16;
    unsigned place = i < 160 ? i / 32 : i / 16 - 10;
    return tw_trits(from, place) | tw_trits(from + 4, place) << 32;
}

/* The codes of a block's elements from `i`, a multiple of 8. */
TW_SHARED uint64_t tw_block_codes(tw_dtype type, const uint8_t *b, unsigned i) {
    unsigned eighth = i / 8, group = i / 32, in_group = eighth % 4;
    switch (type) {
    case TW_Q4_0:
        return tw_less_each(tw_fields(b + 2, i, 4, 16), 8);
    case TW_Q4_1:
        return tw_fields(b + 4, i, 4, 16);
    case TW_Q5_0:
        return tw_less_each(tw_fields(b + 6, i, 4, 16) | tw_spread_bits(b[2 + eighth]) << 4, 16);
    case TW_Q5_1:
        return tw_fields(b + 8, i, 4, 16) | tw_spread_bits(b[4 + eighth]) << 4;
    case TW_Q8_0:
        return tw_load64(b + 2 + i);
    case TW_Q2_K:
        return tw_fields(b + 16, i, 2, 32);
    case TW_Q3_K:
        return tw_less_each(tw_fields(b + 32, i, 2, 32) | tw_fields(b, i, 1, 32) << 2, 4);
    case TW_Q4_K:
        return tw_fields(b + 16, i, 4, 32);
    case TW_Q5_K:
        return tw_fields(b + 48, i, 4, 32) | tw_fields(b + 16, i, 1, 32) << 4;
    case TW_Q6_K:
        return tw_less_each(tw_fields(b, i, 4, 64) | tw_fields(b + 128, i, 2, 32) << 4, 32);
    case TW_IQ4_NL:
        return tw_look_up(tw_iq4_levels, tw_fields(b + 2, i, 4, 16));
    case TW_IQ4_XS:
        return tw_look_up(tw_iq4_levels, tw_fields(b + 8, i, 4, 16));
    case TW_IQ1_S: {
        uint32_t high = tw_load16(b + 34 + 2 * group);
        return tw_iq1_codes(b[2 + eighth] | (high >> 3 * in_group & 7) << 8, high >> 15);
    }
    case TW_IQ1_M: {
        uint32_t high = tw_field(b + 32, eighth, 4);
        return tw_iq1_codes(b[eighth] | (high & 7) << 8, high >> 3);
    }
    case TW_IQ2_XXS:
        return tw_iq2_codes(tw_iq2_xxs_grid[b[2 + 8 * group + in_group]],
                            tw_even_signs(tw_load32(b + 6 + 8 * group) >> 7 * in_group));
    case TW_IQ2_XS: {
        uint32_t both = tw_load16(b + 2 + 2 * eighth);
        return tw_iq2_codes(tw_iq2_xs_grid[both & 511], tw_even_signs(both >> 9));
    }
    case TW_IQ2_S:
        return tw_iq2_codes(tw_iq2_s_grid[b[2 + eighth] | tw_field(b + 66, eighth, 2) << 8],
                            b[34 + eighth]);
    case TW_IQ3_XXS: { /* 4, 12 and so on to 52, then 62 */
        uint64_t steps = tw_iq3_steps(tw_iq3_xxs_grid, b[2 + 2 * eighth], b[3 + 2 * eighth]);
        uint64_t last = (steps + TW_EACH_BYTE) >> 3 & TW_EACH_BYTE;
        return tw_signed(4 * TW_EACH_BYTE + 8 * steps + 2 * last,
                         tw_even_signs(tw_load32(b + 66 + 4 * group) >> 7 * in_group));
    }
    case TW_IQ3_S: {
        uint32_t high = tw_field(b + 66, eighth, 2);
        uint64_t steps = tw_iq3_steps(tw_iq3_s_grid, b[2 + 2 * eighth] | (high & 1) << 8,
                                      b[3 + 2 * eighth] | (high & 2) << 7);
        return tw_signed(TW_EACH_BYTE + 2 * steps, b[74 + eighth]);
    }
    case TW_TQ1_0:
        return tw_less_each(tw_tq1_codes(b, i), 1);
    case TW_TQ2_0:
        return tw_less_each(tw_fields(b, i, 2, 32), 1);
    case TW_MXFP4:
        return tw_look_up(tw_fp4_levels, tw_fields(b + 1, i, 4, 16));
    default:
        return tw_look_up(tw_fp4_levels, tw_fields(b + 4, i, 4, 8));
    }
}

TW_SHARED float tw_half_at(const uint8_t *at) {
    return tw_from_f16(tw_load16(at));
}

/* A group's scale is the block's d times the group's a, and its min is likewise m times b. All the
 * products are exact. */
TW_SHARED float tw_block_d(tw_dtype type, const uint8_t *b) {
    switch (type) {
    case TW_Q2_K:
        return tw_half_at(b + 80);
    case TW_Q3_K:
        return tw_half_at(b + 108);
    case TW_Q6_K:
        return tw_half_at(b + 208);
    case TW_IQ1_M: { /* the top nibbles of four words */
        uint32_t d = (b[49] >> 4U) | (b[51] & 0xf0U) | (b[53] & 0xf0U) << 4 | (b[55] & 0xf0U) << 8;
        return tw_from_f16(d) * 0.125F;
    }
    case TW_IQ1_S:
    case TW_IQ2_XXS:
    case TW_IQ2_XS:
    case TW_IQ2_S:
        return tw_half_at(b) * 0.125F;
    case TW_IQ3_XXS:
        return tw_half_at(b) * 0.25F;
    case TW_TQ1_0:
        return tw_half_at(b + 52);
    case TW_TQ2_0:
        return tw_half_at(b + 64);
    case TW_MXFP4: /* half of an E8M0 that has no NaN */
        return tw_float(b[0] < 2 ? 1U << (21 + b[0]) : (b[0] - 1U) << 23);
    case TW_NVFP4:
        return 0.5F;
    default:
        return tw_half_at(b);
    }
}

TW_SHARED float tw_odd(uint32_t step) {
    return (float)(int)(2 * step + 1);
}

/* Q4_K's and Q5_K's six bits for a group: `which` is 0 for its a, and 1 for its b. */
TW_SHARED float tw_six_bits(const uint8_t *b, unsigned group, unsigned which) {
    uint32_t first = tw_load32(b + 4 + 4 * which);
    uint32_t rest = (tw_load32(b + 12) >> 4 * which & 0x0f0f0f0f) | (first >> 2 & 0x30303030);
    return (float)(int)((group < 4 ? first : rest) >> group % 4 * 8 & 63);
}

TW_SHARED float tw_block_a(tw_dtype type, const uint8_t *b, unsigned g) {
    switch (type) {
    case TW_Q2_K:
        return (float)(b[g] & 15);
    case TW_Q3_K: {
        unsigned high = tw_field(b + 104 + g % 4, g / 4, 2);
        return (float)((int)(tw_field(b + 96 + g % 8, g / 8, 4) | high << 4) - 32);
    }
    case TW_Q4_K:
    case TW_Q5_K:
        return tw_six_bits(b, g, 0);
    case TW_Q6_K:
        return (float)(int8_t)b[192 + g];
    case TW_IQ4_XS:
        return (float)((int)(tw_field(b + 4, g, 4) | tw_field(b + 2, g, 2) << 4) - 32);
    case TW_IQ1_S:
        return tw_odd(b[35 + 2 * g] >> 4 & 7);
    case TW_IQ1_M:
        return tw_odd(tw_load16(b + 48 + g / 4 * 2) >> g % 4 * 3 & 7);
    case TW_IQ2_XXS:
        return tw_odd(b[9 + 8 * g] >> 4);
    case TW_IQ2_XS:
        return tw_odd(tw_field(b + 66, g, 4));
    case TW_IQ2_S:
        return tw_odd(tw_field(b + 74, g, 4));
    case TW_IQ3_XXS:
        return tw_odd(b[69 + 4 * g] >> 4);
    case TW_IQ3_S:
        return tw_odd(tw_field(b + 106, g, 4));
    case TW_NVFP4: /* an E4M3 that has no sign, and 0 for its NaN */
        return b[g] == 0x7f ? 0 : tw_from_f16((b[g] & 0x7fU) << 7) * 256;
    default:
        return 1;
    }
}

/* Only for the types that have a min. */
TW_SHARED float tw_block_m(tw_dtype type, const uint8_t *b) {
    return tw_half_at(b + (type == TW_Q2_K ? 82 : 2));
}

TW_SHARED float tw_block_b(tw_dtype type, const uint8_t *b, unsigned g) {
    return type == TW_Q2_K                      ? (float)(b[g] >> 4)
           : type == TW_Q4_K || type == TW_Q5_K ? tw_six_bits(b, g, 1)
                                                : -1;
}

#endif
