/* Single numbers of each type. Like the other headers that device/source.c embeds, this is compiled
 * both as the host's C and as CUDA C++, so it keeps to what they share.
 *
 * Every conversion widens to F32, which is exact, and then rounds once. None depends on the
 * processor's rounding or flush-to-zero modes. */
#ifndef TW_KERNELS_NUMBERS_H
#define TW_KERNELS_NUMBERS_H

#include "tensorweir.h"

#ifdef __CUDACC_RTC__
#define TW_SHARED static __device__ __forceinline__
#define TW_TABLE static __device__ const
#define TW_UNROLL _Pragma("unroll")
#define TW_ROLLED _Pragma("unroll 1")
#define TW_GPU_MEMORY
#else
#include <string.h>
#define TW_SHARED static inline
#define TW_TABLE static const
#define TW_UNROLL
#define TW_ROLLED
#endif

#define TW_BF16_NAN 0x7fc0
#define TW_F32_SIGN 0x80000000U
#define TW_F32_INFINITY 0x7f800000U
#define TW_F32_NAN 0x7fc00000U

/* Little-endian loads from any address. */
#ifdef TW_GPU_MEMORY
/* A GPU faults on a load that is not aligned, so these read the words that hold the bytes. */
TW_SHARED uint64_t tw_load64(const uint8_t *at) {
    unsigned skip = (unsigned)((uintptr_t)at % 8);
    const uint64_t *words = (const uint64_t *)(at - skip);
    return skip ? words[0] >> 8 * skip | words[1] << (64 - 8 * skip) : words[0];
}

TW_SHARED uint32_t tw_load32(const uint8_t *at) {
    unsigned skip = (unsigned)((uintptr_t)at % 4);
    const uint32_t *words = (const uint32_t *)(at - skip);
    return skip ? words[0] >> 8 * skip | words[1] << (32 - 8 * skip) : words[0];
}
#else
TW_SHARED uint64_t tw_load64(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

TW_SHARED uint32_t tw_load32(const uint8_t *at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return word;
}
#endif

TW_SHARED uint32_t tw_load16(const uint8_t *at) {
    return (uint32_t)at[0] | (uint32_t)at[1] << 8;
}

TW_SHARED float tw_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

TW_SHARED uint32_t tw_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* The F32 bits of a finite number without its sign, in a format whose least value is normal as an
 * F32. */
TW_SHARED uint32_t tw_widen_finite(uint32_t magnitude, uint32_t mantissa_bits, uint32_t bias) {
    if (magnitude >> mantissa_bits) {
        return (magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23);
    }
    return tw_bits((float)(int)magnitude * tw_float((128 - bias - mantissa_bits) << 23));
}

TW_SHARED float tw_from_f16(uint32_t bits) {
#ifdef __CUDACC_RTC__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16_t)bits));
    return value;
#else
    uint32_t sign = (bits & 0x8000) << 16;
    uint32_t magnitude = bits & 0x7fff;
    if (__builtin_expect(magnitude - 0x400 < 0x7800, 1)) { /* sign-extended, then rebiased */
        return tw_float(((uint32_t)(int16_t)bits << 13 & 0x8fffffff) + ((127U - 15) << 23));
    }
    if (magnitude >= 0x7c00) {
        return tw_float(sign |
                        (magnitude == 0x7c00 ? TW_F32_INFINITY : TW_F32_NAN | magnitude << 13));
    }
    return tw_float(sign | tw_widen_finite(magnitude, 10, 15));
#endif
}

/* Turns the E4M3 in the high byte of each half into the F16 of 1/256 of its value. */
TW_SHARED uint32_t tw_e4m3_as_f16(uint32_t halves) {
    uint32_t moved = halves >> 1 & 0x3f803f80;
    uint32_t nans = (moved + 0x00800080) & 0x40004000;
    return (halves & 0x80008000) | moved | nans;
}

/* `from` is an FP8 type. */
TW_SHARED float tw_from_f8(tw_dtype from, uint32_t bits) {
    uint32_t sign = (bits & 0x80) << 24;
    uint32_t magnitude = bits & 0x7f;
    switch (from) {
    case TW_F8_E4M3:
        return tw_float(sign | (magnitude == 0x7f ? TW_F32_NAN : tw_widen_finite(magnitude, 3, 7)));
    case TW_F8_E4M3FNUZ:
        return tw_float(bits == 0x80 ? TW_F32_NAN : sign | tw_widen_finite(magnitude, 3, 8));
    case TW_F8_E5M2FNUZ:
        return tw_float(bits == 0x80 ? TW_F32_NAN : sign | tw_widen_finite(magnitude, 2, 16));
    case TW_F8_E8M0:
        return tw_float(bits == 0xff ? TW_F32_NAN : bits == 0 ? 1U << 22 : bits << 23);
    default:
        return tw_from_f16(bits << 8);
    }
}

/* Element `index` of an array of F64, F32, F16, BF16 or an FP8 type. */
TW_SHARED float tw_element(tw_dtype from, const uint8_t *array, uint64_t index) {
    switch (from) {
    case TW_F64: { /* PyTorch also rounds twice */
        uint64_t bits = tw_load64(array + 8 * index);
        double wide;
        memcpy(&wide, &bits, sizeof wide);
        return (float)wide;
    }
    case TW_F32:
        return tw_float(tw_load32(array + 4 * index));
    case TW_F16:
        return tw_from_f16(tw_load16(array + 2 * index));
    case TW_BF16:
        return tw_float(tw_load16(array + 2 * index) << 16);
    default:
        return tw_from_f8(from, array[index]);
    }
}

/* value / 2^shift, rounded to nearest with ties to even. */
TW_SHARED uint32_t tw_shift_rounding(uint32_t value, uint32_t shift) {
    return (value + (1U << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

TW_SHARED uint32_t tw_to_bf16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    uint16_t bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    uint32_t bits = tw_bits(value);
    return (bits & ~TW_F32_SIGN) > TW_F32_INFINITY ? TW_BF16_NAN : tw_shift_rounding(bits, 16);
#endif
}

TW_SHARED uint32_t tw_to_f16(float value) {
#ifdef __CUDACC_RTC__
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    uint32_t sign = tw_bits(value) >> 16 & 0x8000;
    uint32_t magnitude = tw_bits(value) & ~TW_F32_SIGN;
    uint32_t exponent = magnitude >> 23;
    if (magnitude > TW_F32_INFINITY) {
        return sign | 0x7e00 | (magnitude >> 13 & 0x3ff);
    }
    if (exponent > 127 + 15) {
        return sign | 0x7c00;
    }
    if (exponent >= 127 - 14) {
        return sign | tw_shift_rounding(magnitude - ((127U - 15) << 23), 13);
    }
    if (exponent >= 127 - 25) {
        return sign | tw_shift_rounding((magnitude & 0x7fffff) | 0x800000, 126 - exponent);
    }
    return sign;
#endif
}

/* The nearest F16 or BF16. Any other type leaves the value as it is. */
TW_SHARED float tw_rounded(tw_dtype to, float value) {
    return to == TW_BF16  ? tw_float(tw_to_bf16(value) << 16)
           : to == TW_F16 ? tw_from_f16(tw_to_f16(value))
                          : value;
}

#endif
