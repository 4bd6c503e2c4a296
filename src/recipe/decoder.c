#include "recipe/decoder.h"

#include "base/error.h"
#include "base/util.h"
#include "kernels/blocks.h"
#include "kernels/cast.h"

#include <math.h>

enum {
    RUN = TW_MAX_ROTATION, /* values at a time, which stay in the nearest cache */
    GROUPS = RUN / TW_SCALE_STEP,
    TILE_BYTES = TW_SWIZZLE_ROWS * TW_SWIZZLE_COLUMNS
};

#define LEAST_SHARE (4 * TW_IO_ALIGN)

static tw_dtype narrow_type(const tw_decoder *decoder) {
    return decoder->coding->narrows ? decoder->dtype : TW_F32;
}

static void finish_scales(const tw_decoder *decoder, const void *stored, size_t count,
                          float *scales) {
    tw_cast(decoder->coding->scale_dtype, stored, TW_F32, scales, count);
    tw_dtype narrow = narrow_type(decoder);
    for (size_t i = 0; i < count && (narrow != TW_F32 || decoder->global != 1); i++) {
        scales[i] = tw_finished_scale(scales[i], decoder->global, decoder->coding->divides, narrow);
    }
}

/* An eighth of the buffer suits the densest grids. A swizzled row touches its whole band. */
static size_t grid_share(const tw_coding *coding, size_t capacity) {
    uint64_t share = tw_max(capacity / 8, LEAST_SHARE);
    if (coding->swizzled) {
        uint64_t band = tw_coding_span(coding, TW_PART_SCALES, 0, 1).bytes;
        share = tw_max(share, tw_min(band + 2 * TW_IO_ALIGN, capacity - LEAST_SHARE));
    }
    return tw_round_down(share, TW_IO_ALIGN);
}

void tw_decoder_open(tw_decoder *decoder, const tw_coding *coding, tw_dtype dtype,
                     tw_reader *reader) {
    *decoder = (tw_decoder){
        .coding = coding, .dtype = dtype, .unit = tw_coding_unit(coding), .lender = reader};
    size_t left = reader->capacity;
    for (int part = TW_PARTS - 1; part >= 0 && reader->buffer; part--) {
        if (coding->parts[part].file) {
            size_t share = part == TW_PART_CODES ? left : grid_share(coding, reader->capacity);
            left -= share;
            decoder->readers[part] =
                (tw_reader){.buffer = reader->buffer + left, .capacity = share};
        }
    }
    decoder->global = tw_rounded(narrow_type(decoder), coding->global);
    if (tw_dtype_bits(coding->scale_dtype) == 8) {
        uint8_t every[TW_COUNT(decoder->byte_scales)];
        for (size_t i = 0; i < sizeof every; i++) {
            every[i] = (uint8_t)i;
        }
        finish_scales(decoder, every, sizeof every, decoder->byte_scales);
    }
}

void tw_decoder_close(tw_decoder *decoder) {
    decoder->lender->file = NULL;
    for (int part = 0; part < TW_PARTS; part++) {
        decoder->lender->bytes_read += decoder->readers[part].bytes_read;
    }
}

uint64_t tw_decoder_reach(const tw_decoder *decoder) {
    uint64_t unit_bytes = tw_coding_span(decoder->coding, TW_PART_CODES, 0, 1).bytes;
    /* One unit is spare, for a range that starts inside another. */
    return (tw_reader_reach(&decoder->readers[TW_PART_CODES]) / unit_bytes - 1) * decoder->unit;
}

static tw_status fetch(tw_decoder *decoder, tw_part part, uint64_t offset, size_t bytes,
                       const uint8_t **out, tw_error *err) {
    const char *at;
    TW_TRY(tw_reader_fetch(&decoder->readers[part], decoder->coding->parts[part].file, offset,
                           bytes, decoder->useful_end[part], &at, err));
    *out = (const uint8_t *)at;
    return TW_OK;
}

static tw_status fetch_codes(tw_decoder *decoder, uint64_t first, uint64_t count,
                             const uint8_t **out, tw_error *err) {
    tw_span span = tw_coding_span(decoder->coding, TW_PART_CODES, first, first + count);
    return fetch(decoder, TW_PART_CODES, span.offset, span.bytes, out, err);
}

tw_status tw_decoder_expect(tw_decoder *decoder, uint64_t first, uint64_t count,
                            uint64_t useful_end, tw_error *err) {
    for (tw_part part = 0; part < TW_PARTS; part++) {
        tw_span span =
            tw_coding_span(decoder->coding, part, first, tw_max(useful_end, first + count));
        decoder->useful_end[part] = span.offset + span.bytes;
    }
    const uint8_t *codes;
    return fetch_codes(decoder, first, count, &codes, err);
}

/* A run of entries in one row of the grid. */
typedef struct cells {
    uint64_t row, column;
    size_t count;
} cells;

static tw_status read_swizzled(tw_decoder *decoder, cells c, float *scales, tw_error *err) {
    const tw_coding *coding = decoder->coding;
    uint64_t band = coding->parts[TW_PART_SCALES].offset +
                    tw_round_down(c.row, TW_SWIZZLE_ROWS) * tw_coding_grid_columns(coding);
    size_t reach = tw_reader_reach(&decoder->readers[TW_PART_SCALES]) / TILE_BYTES;
    uint64_t end = c.column + c.count;
    while (c.column < end) {
        uint64_t tile = c.column / TW_SWIZZLE_COLUMNS;
        size_t count = tw_min((end - 1) / TW_SWIZZLE_COLUMNS + 1 - tile, reach);
        const uint8_t *tiles;
        TW_TRY(fetch(decoder, TW_PART_SCALES, band + tile * TILE_BYTES, count * TILE_BYTES, &tiles,
                     err));
        for (uint64_t stop = tw_min(end, (tile + count) * TW_SWIZZLE_COLUMNS); c.column < stop;
             c.column++) {
            *scales++ =
                decoder->byte_scales[tiles[tw_swizzled_at(c.row, c.column) - tile * TILE_BYTES]];
        }
    }
    return TW_OK;
}

static tw_status read_grid(tw_decoder *decoder, tw_part part, cells c, float *values,
                           tw_error *err) {
    const tw_coding *coding = decoder->coding;
    if (coding->swizzled) {
        return read_swizzled(decoder, c, values, err);
    }
    size_t item = part == TW_PART_SCALES ? tw_dtype_bits(coding->scale_dtype) / 8 : 1;
    uint64_t index = c.row * tw_coding_grid_columns(coding) + c.column;
    const uint8_t *stored;
    TW_TRY(fetch(decoder, part, coding->parts[part].offset + index * item, c.count * item, &stored,
                 err));
    if (item > 1) {
        finish_scales(decoder, stored, c.count, values);
        return TW_OK;
    }
    for (size_t i = 0; i < c.count; i++) {
        values[i] =
            part == TW_PART_SCALES ? decoder->byte_scales[stored[i]] : (float)(int8_t)stored[i];
    }
    return TW_OK;
}

/* Finds the scales for the values from `first` on, and shortens `in` to what one call can do. */
static tw_status choose_scales(tw_decoder *decoder, uint64_t first, tw_scaled *in, float *scales,
                               float *zeros, tw_error *err) {
    const tw_coding *coding = decoder->coding;
    uint64_t column = first % coding->columns;
    uint64_t into_block = column % coding->block_columns;
    in->count = tw_min(in->count, coding->columns - column);
    in->group = coding->block_columns;
    if (in->group == 1) {
        in->count = tw_min(in->count, GROUPS);
    } else if (into_block || in->group % TW_SCALE_STEP) {
        in->count = tw_min(in->count, in->group - into_block);
    }
    cells c = {tw_coding_grid_row(coding, first / coding->columns), column / in->group,
               (in->count + in->group - 1) / in->group};
    in->scales = scales;
    TW_TRY(read_grid(decoder, TW_PART_SCALES, c, scales, err));
    if (!coding->parts[TW_PART_ZEROS].file) {
        return TW_OK;
    }
    in->zeros = zeros;
    return read_grid(decoder, TW_PART_ZEROS, c, zeros, err);
}

/* The codes are rotated before they are scaled, which is exact. One scale serves the run. */
static void scale_rotated(const tw_scaled *in, uint64_t rotation, tw_dtype dtype, void *to) {
    float values[RUN];
    float factor = 1;
    tw_scaled step = *in;
    step.scales = &factor;
    tw_scale(&step, TW_F32, values);
    tw_rotate(values, in->count, rotation);
    factor = in->scales[0] / sqrtf((float)rotation);
    step.code = TW_CODE_F32;
    step.codes = (const uint8_t *)values;
    tw_scale(&step, dtype, to);
}

/* Where each value has its own scale, puts the scaled values in the place of `in`'s codes. */
static void scale_each(tw_scaled *in, float *values) {
    static const float one = 1;
    tw_scaled plain = {
        .code = in->code, .codes = in->codes, .count = in->count, .group = RUN, .scales = &one};
    tw_scale(&plain, TW_F32, values);
    for (size_t i = 0; i < in->count; i++) {
        values[i] = tw_scaled_value(values[i], in->zeros ? in->zeros[i] : 0, in->scales[i], 0);
    }
    plain.code = TW_CODE_F32;
    plain.codes = (const uint8_t *)values;
    *in = plain;
}

/* Decodes whole units, at most `*count` values of them, and sets `*count` to how many. */
static tw_status decode_units(tw_decoder *decoder, uint64_t first, size_t *count, void *to,
                              tw_error *err) {
    const tw_coding *coding = decoder->coding;
    float scales[GROUPS];
    float zeros[GROUPS];
    tw_scaled in = {
        .code = coding->code, .count = *count, .group = RUN, .scales = &decoder->global};
    if (coding->parts[TW_PART_SCALES].file) {
        TW_TRY(choose_scales(decoder, first, &in, scales, zeros, err));
    }
    *count = in.count;
    TW_TRY(fetch_codes(decoder, first, in.count, &in.codes, err));
    float scaled[GROUPS];
    if (in.group == 1) {
        scale_each(&in, scaled);
    }
    if (coding->blocks) {
        tw_blocks_widen(coding->blocks, in.codes, in.count / decoder->unit, decoder->dtype, to);
    } else if (coding->rotation) {
        scale_rotated(&in, coding->rotation, decoder->dtype, to);
    } else if (coding->rounded && coding->rounded != decoder->dtype) {
        uint16_t rounded[RUN];
        tw_scale(&in, coding->rounded, rounded);
        tw_cast(coding->rounded, rounded, decoder->dtype, to, in.count);
    } else {
        tw_scale(&in, decoder->dtype, to);
    }
    return TW_OK;
}

tw_status tw_decode(tw_decoder *decoder, uint64_t first, uint64_t count, void *to, tw_error *err) {
    size_t item = tw_dtype_bits(decoder->dtype) / 8;
    char *next = to;
    for (uint64_t end = first + count; first < end;) {
        uint64_t into_unit = first % decoder->unit;
        size_t step = tw_round_down(tw_min(end - first, RUN), decoder->unit);
        if (into_unit || step == 0) {
            float whole[RUN];
            step = decoder->unit;
            TW_TRY(decode_units(decoder, first - into_unit, &step, whole, err));
            step = tw_min(step - into_unit, end - first);
            memcpy(next, (char *)whole + into_unit * item, step * item);
        } else {
            TW_TRY(decode_units(decoder, first, &step, next, err));
        }
        first += step;
        next += step * item;
    }
    return TW_OK;
}
