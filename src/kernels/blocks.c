/* Unpacks a batch of blocks into codes and factors, and leaves the rest to tw_scale. */
#include "kernels/blocks.h"

#include "base/util.h"
#include "kernels/block_types.h"
#include "kernels/scale.h"
#include "kernels/simd.h"

/* A sanitizer's checks on every unrolled load would take half a minute to compile. */
#ifdef TW_SANITIZED
#define FLATTEN
#define UNROLL
#else
#define FLATTEN __attribute__((flatten))
#define UNROLL _Pragma("GCC unroll 32")
#endif

enum {
    BATCH = 2048, /* elements, which stay in the nearest cache */
    AHEAD = 2048  /* bytes: the disk has just written them, past every cache */
};

typedef struct block_type {
    tw_block_size size;
    unsigned group;
    bool has_min;
} block_type;

static const block_type types[] = {
#define ENTRY(type, elements, bytes, group, has_min) [type] = {{elements, bytes}, group, has_min},
    TW_BLOCK_TYPES(ENTRY)
#undef ENTRY
};

typedef struct batch {
    uint64_t codes[BATCH / 8];
    float scales[BATCH / 16], mins[BATCH / 16];
} batch;

tw_block_size tw_block_size_of(tw_dtype dtype) {
    return (size_t)dtype < TW_COUNT(types) ? types[dtype].size : (tw_block_size){0};
}

/* With a constant type, the compiler turns the inner loops into vector code. */
TW_SHARED void unpack_as(tw_dtype type, block_type t, const uint8_t *restrict block, size_t count,
                         batch *restrict to) {
    size_t words = t.size.elements / 8, groups = t.size.elements / t.group;
    for (size_t n = 0; n < count; n++, block += t.size.bytes) {
        for (unsigned line = 0; line < t.size.bytes; line += 64) {
            __builtin_prefetch(block + AHEAD + line);
        }
        UNROLL
        for (unsigned i = 0; i < words; i++) {
            to->codes[n * words + i] = tw_block_codes(type, block, 8 * i);
        }
        float d = tw_block_d(type, block), m = t.has_min ? tw_block_m(type, block) : 0;
        for (unsigned g = 0; g < groups; g++) {
            to->scales[n * groups + g] = d * tw_block_a(type, block, g);
            if (t.has_min) {
                to->mins[n * groups + g] = m * tw_block_b(type, block, g);
            }
        }
    }
}

static void unpack_scalar(tw_dtype type, const uint8_t *blocks, size_t count, batch *to) {
    unpack_as(type, types[type], blocks, count, to);
}

#ifdef TARGET
TARGET FLATTEN static void unpack_vector(tw_dtype type, const uint8_t *restrict blocks,
                                         size_t count, batch *restrict to) {
    switch (type) {
#define CASE(type, elements, bytes, group, has_min)                                                \
    case type:                                                                                     \
        unpack_as(type, (block_type){{elements, bytes}, group, has_min}, blocks, count, to);       \
        break;
        TW_BLOCK_TYPES(CASE)
#undef CASE
    default:
        break;
    }
}
#else
#define unpack_vector unpack_scalar
#endif

void tw_blocks_widen(tw_dtype type, const void *blocks, size_t count, tw_dtype to,
                     void *destination) {
    block_type t = types[type];
    size_t step = BATCH / t.size.elements;
    for (size_t done = 0; done < count; done += step) {
        batch unpacked;
        size_t some = tw_min(count - done, step);
        (tw_simd_available() ? unpack_vector : unpack_scalar)(
            type, (const uint8_t *)blocks + done * t.size.bytes, some, &unpacked);
        tw_scaled in = {.code = TW_CODE_I8,
                        .codes = (const uint8_t *)unpacked.codes,
                        .count = some * t.size.elements,
                        .group = t.group,
                        .scales = unpacked.scales,
                        .mins = t.has_min ? unpacked.mins : NULL};
        tw_scale(&in, to, (char *)destination + done * t.size.elements * tw_dtype_bits(to) / 8);
    }
}
