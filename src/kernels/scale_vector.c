/* Each processor supplies `widen`, which turns sixteen codes into F32. FP4 and FP8 go by way of
 * F16: an E5M2 code is its high byte, and every E2M1 value is an E5M2 value. */
#include "base/util.h"
#include "kernels/scale.h"
#include "kernels/simd.h"

#ifdef TARGET
/* An E4M3 code's bits, moved to their places in an F16, stand for this much less. */
#define E4M3_FACTOR 256.0F
/* The processor stops fetching ahead at the end of each page. */
#define AHEAD 2048

/* Constant arguments give each combination a loop of its own, with no branch inside. */
#define RETURN_FOR_CODE(loop, in, ...)                                                             \
    switch ((in)->code) {                                                                          \
    case TW_CODE_F32:                                                                              \
        return loop(TW_CODE_F32, false, *(in), __VA_ARGS__);                                       \
    case TW_CODE_I8:                                                                               \
        return (in)->zeros || (in)->mins ? loop(TW_CODE_I8, true, *(in), __VA_ARGS__)              \
                                         : loop(TW_CODE_I8, false, *(in), __VA_ARGS__);            \
    case TW_CODE_E4M3:                                                                             \
        return loop(TW_CODE_E4M3, false, *(in), __VA_ARGS__);                                      \
    case TW_CODE_E5M2:                                                                             \
        return loop(TW_CODE_E5M2, false, *(in), __VA_ARGS__);                                      \
    case TW_CODE_E2M1:                                                                             \
        return loop(TW_CODE_E2M1, false, *(in), __VA_ARGS__);                                      \
    case TW_CODE_E2M1_PLUS_ZERO:                                                                   \
        return loop(TW_CODE_E2M1_PLUS_ZERO, false, *(in), __VA_ARGS__);                            \
    default:                                                                                       \
        return loop(TW_CODE_E2M1_HIGH_FIRST, false, *(in), __VA_ARGS__);                           \
    }

static const uint8_t e2m1_as_e5m2[2][16] = {
    {0, 0x38, 0x3c, 0x3e, 0x40, 0x42, 0x44, 0x46, 0x80, 0xb8, 0xbc, 0xbe, 0xc0, 0xc2, 0xc4, 0xc6},
    {0, 0x38, 0x3c, 0x3e, 0x40, 0x42, 0x44, 0x46, 0x00, 0xb8, 0xbc, 0xbe, 0xc0, 0xc2, 0xc4, 0xc6}};
#endif

#if defined(__x86_64__)
enum {
    PARTS = 2
};
typedef struct sixteen {
    __m256 part[PARTS];
} sixteen;

INLINE __m128i unpack_nibbles(tw_code code, const uint8_t *codes) {
    __m128i pairs = _mm_loadl_epi64((const void *)codes);
    __m128i low = _mm_and_si128(pairs, _mm_set1_epi8(15));
    __m128i high = _mm_and_si128(_mm_srli_epi16(pairs, 4), _mm_set1_epi8(15));
    __m128i table = _mm_loadu_si128((const void *)e2m1_as_e5m2[code == TW_CODE_E2M1_PLUS_ZERO]);
    return _mm_shuffle_epi8(table, code == TW_CODE_E2M1_HIGH_FIRST ? _mm_unpacklo_epi8(high, low)
                                                                   : _mm_unpacklo_epi8(low, high));
}

INLINE __m256i e4m3_as_f16(__m128i bytes) {
    __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(bytes), 7);
    __m256i largest = _mm256_set1_epi16(0x3f80);
    __m256i is_nan = _mm256_cmpeq_epi16(_mm256_and_si256(moved, largest), largest);
    return _mm256_or_si256(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), moved), is_nan);
}

INLINE sixteen widen_e4m3(__m128i bytes) {
    __m256i halves = e4m3_as_f16(bytes);
    return (sixteen){{_mm256_cvtph_ps(_mm256_castsi256_si128(halves)) * E4M3_FACTOR,
                      _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)) * E4M3_FACTOR}};
}

INLINE __m256 widen_i8(const uint8_t *codes) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)codes)));
}

INLINE sixteen widen(tw_code code, const uint8_t *codes) {
    if (code == TW_CODE_F32) {
        return (sixteen){{load(TW_F32, codes), load(TW_F32, codes + 32)}};
    }
    if (code == TW_CODE_I8) {
        return (sixteen){{widen_i8(codes), widen_i8(codes + 8)}};
    }
    __m128i bytes = tw_code_bits(code) == 4 ? unpack_nibbles(code, codes)
                                            : _mm_loadu_si128((const void *)codes);
    if (code == TW_CODE_E4M3) {
        return widen_e4m3(bytes);
    }
    return (sixteen){{_mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), bytes)),
                      _mm256_cvtph_ps(_mm_unpackhi_epi8(_mm_setzero_si128(), bytes))}};
}

/* A NaN becomes all ones: rounding could carry it into an infinity or a zero. */
INLINE __m256i round_to_high_half(__m256 values) {
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
    __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    return _mm256_srli_epi32(_mm256_or_si256(rounded, is_nan), 16);
}

INLINE void store_sixteen(tw_dtype to, uint8_t *destination, sixteen values) {
    if (to == TW_BF16) {
        __m256i packed = _mm256_packus_epi32(round_to_high_half(values.part[0]),
                                             round_to_high_half(values.part[1]));
        _mm256_storeu_si256((void *)destination, _mm256_permute4x64_epi64(packed, 0xd8));
    } else {
        store(to, destination, values.part[0]);
        store(to, destination + (to == TW_F32 ? 32 : 16), values.part[1]);
    }
}

/* Rounding to BF16 is most of the work above, and AVX-512 has an instruction for it. */
#define TARGET_512                                                                                 \
    __attribute__((target("avx2,f16c,avx512f,avx512dq,avx512bw,avx512vl,avx512bf16")))
#define INLINE_512 TARGET_512 __attribute__((always_inline)) static inline
#define SUBNORMAL_CLASS 0x20

INLINE_512 __m512 widen_512(tw_code code, const uint8_t *codes) {
    if (code == TW_CODE_F32) {
        return _mm512_loadu_ps(codes);
    }
    __m128i bytes = tw_code_bits(code) == 4 ? unpack_nibbles(code, codes)
                                            : _mm_loadu_si128((const void *)codes);
    if (code == TW_CODE_I8) {
        return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes));
    }
    if (code == TW_CODE_E4M3) {
        return _mm512_cvtph_ps(e4m3_as_f16(bytes)) * E4M3_FACTOR;
    }
    return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(bytes), 8));
}

INLINE_512 void store_512(uint8_t *destination, __m512 values) {
    /* The instruction would flush them. */
    if (__builtin_expect(_mm512_fpclass_ps_mask(values, SUBNORMAL_CLASS), 0)) {
        store_sixteen(
            TW_BF16, destination,
            (sixteen){{_mm512_castps512_ps256(values), _mm512_extractf32x8_ps(values, 1)}});
    } else {
        _mm256_storeu_si256((void *)destination, (__m256i)_mm512_cvtneps_pbh(values));
    }
}

INLINE_512 size_t scale_512(tw_code code, bool shifted, tw_scaled in, uint8_t *destination) {
    size_t count = tw_round_down(in.count, TW_SCALE_STEP);
    for (size_t done = 0, group = 0; done < count; group++) {
        float factor = in.scales[group];
        float zero = shifted && in.zeros ? in.zeros[group] : 0;
        float min = shifted && in.mins ? in.mins[group] : 0;
        for (size_t end = tw_min(done + in.group, count); done < end; done += TW_SCALE_STEP) {
            const uint8_t *codes = in.codes + done / 8 * tw_code_bits(code);
            __m512 values = widen_512(code, codes);
            __builtin_prefetch(destination + 2 * done + AHEAD, 1);
            __builtin_prefetch(codes + AHEAD);
            store_512(destination + 2 * done,
                      shifted ? (values - zero) * factor - min : values * factor);
        }
    }
    return count;
}

TARGET_512 static size_t scale_any_512(const tw_scaled *in, void *destination) {
    RETURN_FOR_CODE(scale_512, in, destination)
}

#elif defined(__aarch64__)
enum {
    PARTS = 4
};
typedef struct sixteen {
    float32x4_t part[PARTS];
} sixteen;

INLINE uint8x16_t unpack_nibbles(tw_code code, const uint8_t *codes) {
    uint8x16_t pairs = vcombine_u8(vld1_u8(codes), vdup_n_u8(0));
    uint8x16_t low = vandq_u8(pairs, vdupq_n_u8(15));
    uint8x16_t high = vshrq_n_u8(pairs, 4);
    return vqtbl1q_u8(vld1q_u8(e2m1_as_e5m2[code == TW_CODE_E2M1_PLUS_ZERO]),
                      code == TW_CODE_E2M1_HIGH_FIRST ? vzip1q_u8(high, low)
                                                      : vzip1q_u8(low, high));
}

INLINE void widen_eight(tw_code code, uint8x8_t bytes, float32x4_t *values) {
    int16x8_t integers = vmovl_s8(vreinterpret_s8_u8(bytes));
    if (code == TW_CODE_I8) {
        values[0] = vcvtq_f32_s32(vmovl_s16(vget_low_s16(integers)));
        values[1] = vcvtq_f32_s32(vmovl_high_s16(integers));
        return;
    }
    uint16x8_t halves = vshll_n_u8(bytes, 8);
    if (code == TW_CODE_E4M3) {
        uint16x8_t moved = vreinterpretq_u16_s16(vshlq_n_s16(integers, 7));
        uint16x8_t largest = vdupq_n_u16(0x3f80);
        halves = vorrq_u16(vbicq_u16(moved, vdupq_n_u16(0x4000)),
                           vceqq_u16(vandq_u16(moved, largest), largest));
    }
    values[0] = vcvt_f32_f16(vget_low_f16(vreinterpretq_f16_u16(halves)));
    values[1] = vcvt_high_f32_f16(vreinterpretq_f16_u16(halves));
    if (code == TW_CODE_E4M3) {
        values[0] *= E4M3_FACTOR;
        values[1] *= E4M3_FACTOR;
    }
}

INLINE sixteen widen(tw_code code, const uint8_t *codes) {
    sixteen values;
    if (code == TW_CODE_F32) {
        memcpy(&values, codes, sizeof values);
        return values;
    }
    uint8x16_t bytes = tw_code_bits(code) == 4 ? unpack_nibbles(code, codes) : vld1q_u8(codes);
    widen_eight(code, vget_low_u8(bytes), values.part);
    widen_eight(code, vget_high_u8(bytes), values.part + 2);
    return values;
}

INLINE uint32x4x2_t bits_of(float32x4_t first, float32x4_t second) {
    return (uint32x4x2_t){{vreinterpretq_u32_f32(first), vreinterpretq_u32_f32(second)}};
}

INLINE void store_sixteen(tw_dtype to, uint8_t *destination, sixteen values) {
    store(to, destination, bits_of(values.part[0], values.part[1]));
    store(to, destination + (to == TW_F32 ? 32 : 16), bits_of(values.part[2], values.part[3]));
}
#endif

#ifdef TARGET
INLINE size_t scale(tw_code code, bool shifted, tw_scaled in, tw_dtype to, uint8_t *destination) {
    size_t count = tw_round_down(in.count, TW_SCALE_STEP);
    for (size_t done = 0, group = 0; done < count; group++) {
        float factor = in.scales[group];
        float zero = shifted && in.zeros ? in.zeros[group] : 0;
        float min = shifted && in.mins ? in.mins[group] : 0;
        for (size_t end = tw_min(done + in.group, count); done < end; done += TW_SCALE_STEP) {
            sixteen values = widen(code, in.codes);
#pragma GCC unroll 4
            for (int i = 0; i < PARTS; i++) {
                values.part[i] =
                    shifted ? (values.part[i] - zero) * factor - min : values.part[i] * factor;
            }
            __builtin_prefetch(destination + AHEAD, 1);
            __builtin_prefetch(in.codes + AHEAD);
            store_sixteen(to, destination, values);
            in.codes += TW_SCALE_STEP * tw_code_bits(code) / 8;
            destination += TW_SCALE_STEP * (to == TW_F32 ? 4 : 2);
        }
    }
    return count;
}

INLINE size_t scale_to(const tw_scaled *in, tw_dtype to,
                       void *destination){RETURN_FOR_CODE(scale, in, to, destination)}

TARGET static size_t scale_any(const tw_scaled *in, tw_dtype to, void *destination) {
    return to == TW_F32   ? scale_to(in, TW_F32, destination)
           : to == TW_F16 ? scale_to(in, TW_F16, destination)
                          : scale_to(in, TW_BF16, destination);
}
#endif

static inline bool has_whole_vectors(const tw_scaled *in) {
    return in->group % TW_SCALE_STEP == 0 || in->group >= in->count;
}

size_t tw_scale_vector(const tw_scaled *in, tw_dtype to, void *destination) {
#ifdef TARGET
    return has_whole_vectors(in) && tw_simd_available() ? scale_any(in, to, destination) : 0;
#else
    (void)in, (void)to, (void)destination;
    return 0;
#endif
}

size_t tw_scale_avx512(const tw_scaled *in, tw_dtype to, void *destination) {
#ifdef TARGET_512
    bool can = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512dq") &&
               __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    return to == TW_BF16 && can && has_whole_vectors(in) ? scale_any_512(in, destination) : 0;
#else
    (void)in, (void)to, (void)destination;
    return 0;
#endif
}
