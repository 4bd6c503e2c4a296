/* The GPU's kernel, which turns a weight's packed bytes into its values. Threads share nothing, so
 * the host can run them one by one.
 *
 * A thread makes a run of eight stored neighbours, and writes them as 16 or 32 aligned bytes. Next
 * threads write the next bytes, also for a transpose, where a run is written element by element.
 *
 * Only the stored types in TW_KINDS are compiled in. All else is decided at run time, by branches
 * that a whole block of threads takes together, so there are few kernels. */
#ifndef TW_KERNELS_WIDEN_H
#define TW_KERNELS_WIDEN_H

#include "kernels/block_types.h"
#include "kernels/codes.h"

#ifndef TW_KINDS
#define TW_KINDS (~(uint64_t)0)
#endif

/* The stored types whose elements are whole bytes. */
#define TW_PLAIN_KINDS(X)                                                                          \
    X(TW_I8)                                                                                       \
    X(TW_F16)                                                                                      \
    X(TW_BF16)                                                                                     \
    X(TW_F32)                                                                                      \
    X(TW_F64) X(TW_F8_E4M3) X(TW_F8_E5M2) X(TW_F8_E8M0) X(TW_F8_E4M3FNUZ) X(TW_F8_E5M2FNUZ)

enum {
    TW_THREADS = 256, /* of a block */
    TW_RUN = 8,
    /* What fits in the 4 KiB of a launch's parameters. */
    TW_MOST_TASKS = 5,
    TW_MOST_GLOBALS = 512
};

/* What decides a task's path through the kernel. The types are tw_dtype, and may be none. */
typedef struct tw_path {
    uint8_t kind; /* the stored type; TW_F4 for E2M1 codes */
    uint8_t code;
    uint8_t scale_dtype, narrow; /* as tw_finished_scale takes it */
    uint8_t rounded, via, dtype; /* the values are rounded to each in turn */
    bool has_zeros, swizzled, divides;
    bool single;  /* runs are of one element, where eight would cross an edge */
    uint8_t root; /* of ConvRot's group, or 0 */
} tw_path;

typedef struct tw_axis {
    uint64_t size;     /* in threads */
    uint64_t from, to; /* strides, in stored elements and in the result's */
} tw_axis;

/* One or more pieces of a recipe that differ only in their global scales and by even steps. */
typedef struct tw_task {
    tw_path path;
    uint32_t inner_axes;
    uint32_t first_block, blocks; /* in the launch; those of one piece */
    uint32_t pieces, first_global;
    uint64_t threads;
    uint64_t packed_step, to_step; /* from piece to piece */
    /* Where in the packed bytes the stored tensor's parts would start, modulo 2^64. */
    uint64_t codes, scales, zeros;
    uint64_t from, to;
    uint64_t run_stride; /* in the result */
    uint64_t columns, matrix_rows, block_rows, block_columns;
    uint64_t grid_rows, grid_columns;         /* of one matrix */
    tw_axis axes[TW_MAX_RANK - 1], outermost; /* the innermost first; most weights have one */
} tw_task;

typedef struct __attribute__((aligned(16), may_alias)) tw_sixteen_bytes {
    uint32_t x, y, z, w;
} tw_sixteen_bytes;

typedef struct tw_factors {
    float zero, scale, min;
} tw_factors;

/* A GPU has no instruction for a division, and most of ours need none. */
TW_SHARED uint64_t tw_quotient(uint64_t a, uint64_t b) {
    return a < b ? 0 : b <= 1 ? a : a / b;
}

TW_SHARED bool tw_is_kind(const tw_task *t, tw_dtype kind) {
    return (TW_KINDS >> kind & 1) && (TW_KINDS == (uint64_t)1 << kind || t->path.kind == kind);
}

TW_SHARED unsigned tw_float_bytes(tw_dtype dtype) {
    return dtype == TW_F64 ? 8 : dtype == TW_F32 ? 4 : dtype == TW_F16 || dtype == TW_BF16 ? 2 : 1;
}

TW_SHARED tw_factors tw_grid_factors(const tw_task *t, const uint8_t *packed, uint64_t from,
                                     float global) {
    tw_factors f = {0, global, 0};
    tw_dtype stored = (tw_dtype)t->path.scale_dtype;
    if (stored == TW_DTYPE_NONE) {
        return f;
    }
    uint64_t row = tw_quotient(from, t->columns), matrix = tw_quotient(row, t->matrix_rows);
    uint64_t column = tw_quotient(from - row * t->columns, t->block_columns);
    row = matrix * t->grid_rows + tw_quotient(row - matrix * t->matrix_rows, t->block_rows);
    uint64_t cell = t->path.swizzled ? (row - row % TW_SWIZZLE_ROWS) * t->grid_columns +
                                           tw_swizzled_at(row, column)
                                     : row * t->grid_columns + column;
    float scale = tw_element(stored, packed + (t->scales + cell * tw_float_bytes(stored)), 0);
    f.scale = tw_finished_scale(scale, global, t->path.divides, (tw_dtype)t->path.narrow);
    f.zero = t->path.has_zeros ? (float)(int8_t)packed[t->zeros + cell] : 0;
    return f;
}

/* `kind` is TW_I8 or an FP8 type. */
TW_SHARED void tw_byte_values(tw_dtype kind, uint64_t word, float *values) {
    TW_UNROLL
    for (unsigned i = 0; i < TW_RUN; i++) {
        uint32_t byte = (uint32_t)(word >> 8 * i) & 255;
        uint32_t pair = (uint32_t)(word >> i / 4 * 32) << (i % 2 ? 0 : 8); /* two at a time */
        values[i] = kind == TW_I8 ? (float)(int8_t)byte
                    : kind == TW_F8_E4M3
                        ? tw_from_f16(tw_e4m3_as_f16(pair) >> i % 4 / 2 * 16 & 0xffff) * 256
                        : tw_from_f8(kind, byte);
    }
}

TW_SHARED tw_factors tw_block_run(tw_dtype type, const uint8_t *block, unsigned i, unsigned group,
                                  bool has_min, float *values) {
    tw_byte_values(TW_I8, tw_block_codes(type, block, i - i % TW_RUN) >> i % TW_RUN * 8, values);
    tw_factors f = {0, tw_block_d(type, block) * tw_block_a(type, block, i / group),
                    has_min ? tw_block_m(type, block) * tw_block_b(type, block, i / group) : 0};
    return f;
}

TW_SHARED void tw_plain_run(tw_dtype kind, const tw_task *t, const uint8_t *packed, uint64_t from,
                            float *values) {
    unsigned item = tw_float_bytes(kind);
    const uint8_t *at = packed + (t->codes + from * item);
    if (item == 1) {
        tw_byte_values(kind, t->path.single ? *at : tw_load64(at), values);
    } else if (t->path.single) {
        values[0] = tw_element(kind, at, 0);
    } else {
        TW_UNROLL
        for (unsigned i = 0; i < TW_RUN; i++) {
            if (item > 2) {
                values[i] = tw_element(kind, at, i);
            } else {
                uint32_t bits = (uint32_t)(tw_load64(at + i / 4 * 8) >> i % 4 * 16) & 0xffff;
                values[i] = kind == TW_F16 ? tw_from_f16(bits) : tw_float(bits << 16);
            }
        }
    }
}

TW_SHARED void tw_nibble_run(const tw_task *t, const uint8_t *packed, uint64_t from,
                             float *values) {
    const uint8_t *at = packed + (t->codes + from / 2);
    uint32_t word = t->path.single ? *at : tw_load32(at);
    TW_UNROLL
    for (unsigned i = 0; i < TW_RUN; i++) {
        values[i] = tw_nibble_value((tw_code)t->path.code, word, i ? i : from % 2);
    }
}

TW_SHARED void tw_rotated_run(const tw_task *t, const uint8_t *packed, uint64_t from,
                              float *values) {
    uint32_t group = (uint32_t)t->path.root * t->path.root, first = (uint32_t)from & (group - 1);
    tw_rotated(packed + (t->codes + from - first), group, first, values);
    if (t->path.single) { /* values[first % TW_RUN] would move the array out of the registers */
        float picked = 0;
        TW_UNROLL
        for (unsigned i = 0; i < TW_RUN; i++) {
            picked += (float)(first % TW_RUN == i) * values[i];
        }
        values[0] = picked;
    }
}

/* The codes' values from stored element `from` on, and what scales them. */
TW_SHARED tw_factors tw_read_run(const tw_task *t, const uint8_t *packed, uint64_t from,
                                 float global, float *values) {
/* Blocks of whole words are nearly always aligned, and code that knows so loads them more simply.
 */
#define TW_BLOCK_RUN(type, elements, bytes, group, has_min)                                        \
    if (tw_is_kind(t, type)) {                                                                     \
        const uint8_t *block = packed + (t->codes + from / (elements) * (bytes));                  \
        unsigned i = (unsigned)(from % (elements));                                                \
        return (bytes) % 8 || (uintptr_t)block % 8                                                 \
                   ? tw_block_run(type, block, i, group, has_min, values)                          \
                   : tw_block_run(type, (const uint8_t *)__builtin_assume_aligned(block, 8), i,    \
                                  group, has_min, values);                                         \
    }
    TW_BLOCK_TYPES(TW_BLOCK_RUN)
#undef TW_BLOCK_RUN
    if (tw_is_kind(t, TW_I8) && t->path.root) {
        tw_rotated_run(t, packed, from, values);
        tw_factors f = tw_grid_factors(t, packed, from, global);
        f.scale /= (float)t->path.root;
        return f;
    }
    if (tw_is_kind(t, TW_F4)) {
        tw_nibble_run(t, packed, from, values);
    }
#define TW_PLAIN_RUN(kind)                                                                         \
    if (tw_is_kind(t, kind)) {                                                                     \
        tw_plain_run(kind, t, packed, from, values);                                               \
    }
    TW_PLAIN_KINDS(TW_PLAIN_RUN)
#undef TW_PLAIN_RUN
    return tw_grid_factors(t, packed, from, global);
}

TW_SHARED void tw_round_run(tw_dtype to, float *values) {
    if (to == TW_BF16) {
        TW_UNROLL
        for (unsigned i = 0; i < TW_RUN; i++) {
            values[i] = tw_rounded(TW_BF16, values[i]);
        }
    } else if (to == TW_F16) {
        TW_UNROLL
        for (unsigned i = 0; i < TW_RUN; i++) {
            values[i] = tw_rounded(TW_F16, values[i]);
        }
    }
}

TW_SHARED void tw_store_wide(uint8_t *at, uint32_t x, uint32_t y, uint32_t z, uint32_t w) {
    tw_sixteen_bytes bytes = {x, y, z, w};
    *(tw_sixteen_bytes *)at = bytes;
}

TW_SHARED void tw_write_run(tw_dtype dtype, const tw_task *t, uint8_t *result, uint64_t to,
                            const float *values) {
    uint32_t b[TW_RUN];
    TW_UNROLL
    for (unsigned i = 0; i < TW_RUN; i++) {
        b[i] = dtype == TW_F32   ? tw_bits(values[i])
               : dtype == TW_F16 ? tw_to_f16(values[i])
                                 : tw_to_bf16(values[i]);
    }
    if (t->run_stride != 1 || to % TW_RUN) {
        TW_UNROLL
        for (unsigned i = 0; i < TW_RUN; i++) {
            if (i && t->path.single) {
                break;
            }
            if (dtype == TW_F32) {
                ((uint32_t *)result)[to + i * t->run_stride] = b[i];
            } else {
                ((uint16_t *)result)[to + i * t->run_stride] = (uint16_t)b[i];
            }
        }
    } else if (dtype == TW_F32) {
        tw_store_wide(result + 4 * to, b[0], b[1], b[2], b[3]);
        tw_store_wide(result + 4 * to + 16, b[4], b[5], b[6], b[7]);
    } else {
        tw_store_wide(result + 2 * to, b[0] | b[1] << 16, b[2] | b[3] << 16, b[4] | b[5] << 16,
                      b[6] | b[7] << 16);
    }
}

/* One thread of a launch. `tasks` holds `capacity` of them, of which the unused have no pieces.
 * `result` is aligned to 16 bytes, and `packed` need not be. */
TW_SHARED void tw_widen_thread(const tw_task *tasks, unsigned capacity, const float *globals,
                               const uint8_t *packed, uint8_t *result, uint32_t block,
                               uint32_t thread) {
    unsigned number = 0, piece = 0;
    for (unsigned i = 1; i < capacity; i++) {
        number = tasks[i].pieces && tasks[i].first_block <= block ? i : number;
    }
    const tw_task *t = &tasks[number];
    if (capacity > 1) {
        piece = (block - t->first_block) / t->blocks;
        block -= t->first_block + piece * t->blocks;
    }
    uint64_t index = (uint64_t)block * TW_THREADS + thread;
    if (index >= t->threads) {
        return;
    }
    uint64_t from = t->from, to = t->to + piece * t->to_step;
    TW_ROLLED
    for (unsigned d = 0; d < t->inner_axes; d++) {
        uint64_t outer = tw_quotient(index, t->axes[d].size);
        from += (index - outer * t->axes[d].size) * t->axes[d].from;
        to += (index - outer * t->axes[d].size) * t->axes[d].to;
        index = outer;
    }
    from += index * t->outermost.from;
    to += index * t->outermost.to;
    float values[TW_RUN] = {0};
    float global = globals[capacity > 1 ? t->first_global + piece : 0];
    tw_factors f = tw_read_run(t, packed + piece * t->packed_step, from, global, values);
    TW_UNROLL
    for (unsigned i = 0; i < TW_RUN; i++) {
        values[i] = tw_scaled_value(values[i], f.zero, f.scale, f.min);
    }
    tw_round_run((tw_dtype)t->path.rounded, values);
    tw_round_run((tw_dtype)t->path.via, values);
    if (t->path.dtype == TW_BF16) {
        tw_write_run(TW_BF16, t, result, to, values);
    } else if (t->path.dtype == TW_F16) {
        tw_write_run(TW_F16, t, result, to, values);
    } else {
        tw_write_run(TW_F32, t, result, to, values);
    }
}

#ifdef __CUDACC_RTC__
/* The compiler is also given TW_KERNEL, and TW_TASKS, which is 1 or TW_MOST_TASKS. */
struct tw_tasks {
    tw_task each[TW_TASKS];
};

struct tw_globals {
    float each[TW_TASKS > 1 ? TW_MOST_GLOBALS : 1];
};

extern "C" __global__ void __launch_bounds__(TW_THREADS)
    TW_KERNEL(const tw_tasks tasks, const tw_globals globals, const uint8_t *__restrict__ packed,
              uint8_t *__restrict__ result) {
    tw_widen_thread(tasks.each, TW_TASKS, globals.each, packed, result, blockIdx.x, threadIdx.x);
}
#endif

#endif
