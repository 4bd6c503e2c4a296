/* Gathers the stored bytes behind a recipe, so that they can be widened somewhere else. */
#include "recipe/pack.h"

#include "base/error.h"
#include "base/util.h"

#include <jansson.h>

static const char *const code_names[] = {
    [TW_CODE_I8] = "I8",
    [TW_CODE_E4M3] = "F8_E4M3",
    [TW_CODE_E5M2] = "F8_E5M2",
    [TW_CODE_E2M1] = "E2M1",
    [TW_CODE_E2M1_PLUS_ZERO] = "E2M1_PLUS_ZERO",
    [TW_CODE_E2M1_HIGH_FIRST] = "E2M1_HIGH_FIRST",
};

static json_t *numbers(const uint64_t *values, int count) {
    json_t *array = json_array();
    for (int i = 0; i < count; i++) {
        if (json_array_append_new(array, json_integer((json_int_t)values[i])) != 0) {
            json_decref(array);
            return NULL;
        }
    }
    return array;
}

/* A quantised piece travels as whole rows. Widens `*first` and `*end` to those. */
static void whole_rows(const tw_piece *piece, int rank, uint64_t *first, uint64_t *end) {
    uint64_t columns = piece->coding ? piece->coding->columns : 1;
    *first = tw_round_down(piece->first, columns);
    *end = tw_round_up(tw_piece_end(piece, rank), columns);
}

tw_span tw_packed_span(const tw_piece *piece, int rank, tw_part part) {
    uint64_t first, end;
    whole_rows(piece, rank, &first, &end);
    if (piece->coding) {
        return tw_coding_span(piece->coding, part, first, end);
    }
    size_t item = tw_item_size(piece->stored);
    return part == TW_PART_CODES
               ? (tw_span){piece->file, piece->origin + first * item, (end - first) * item}
               : (tw_span){0};
}

static json_t *describe_coding(const tw_coding *c, uint64_t first, uint64_t end) {
    if (!c) {
        return json_null();
    }
    uint32_t global;
    memcpy(&global, &c->global, sizeof global);
    uint64_t rows[] = {first / c->columns, end / c->columns};
    uint64_t block[] = {c->block_rows, c->block_columns};
    return json_pack("{ss ss? so sI sI so sb sI sb sb ss? sI}", "code",
                     c->blocks ? tw_dtype_name(c->blocks) : code_names[c->code], "scale_dtype",
                     tw_dtype_name(c->scale_dtype), "rows", numbers(rows, 2), "columns",
                     (json_int_t)c->columns, "matrix_rows", (json_int_t)c->matrix_rows, "block",
                     numbers(block, 2), "swizzled", c->swizzled, "global_bits", (json_int_t)global,
                     "divides", c->divides, "narrows", c->narrows, "rounded",
                     tw_dtype_name(c->rounded), "rotation", (json_int_t)c->rotation);
}

static json_t *describe_piece(const tw_piece *piece, int rank) {
    uint64_t first, end;
    uint64_t bytes[TW_PARTS];
    whole_rows(piece, rank, &first, &end);
    for (tw_part part = 0; part < TW_PARTS; part++) {
        bytes[part] = tw_packed_span(piece, rank, part).bytes;
    }
    return json_pack("{so so so sI so ss ss? so}", "start", numbers(piece->box.start, rank), "size",
                     numbers(piece->box.size, rank), "stride", numbers(piece->stride, rank),
                     "offset", (json_int_t)(piece->first - first), "bytes",
                     numbers(bytes, TW_PARTS), "stored", tw_dtype_name(piece->stored), "via",
                     tw_dtype_name(piece->via), "coding",
                     describe_coding(piece->coding, first, end));
}

static char *describe(const tw_recipe *recipe) {
    json_t *pieces = json_array();
    bool complete = pieces != NULL;
    for (size_t i = 0; complete && i < recipe->count; i++) {
        complete = json_array_append_new(
                       pieces, describe_piece(&recipe->pieces[i], recipe->info.rank)) == 0;
    }
    char *text = complete ? json_dumps(pieces, JSON_COMPACT) : NULL;
    json_decref(pieces);
    return text;
}

tw_status tw_recipe_pack(const tw_recipe *from, tw_recipe **out, char **description,
                         tw_error *err) {
    if (description) {
        *description = NULL;
    }
    uint64_t total = 0;
    for (size_t i = 0; i < from->count * TW_PARTS; i++) {
        total += tw_packed_span(&from->pieces[i / TW_PARTS], from->info.rank, i % TW_PARTS).bytes;
    }
    TW_TRY(tw_recipe_new(TW_U8, 1, &total, from->count * TW_PARTS, out, err));
    (*out)->unpacked = tw_recipe_retain((tw_recipe *)from);
    tw_piece piece = {.stride = {1}, .stored = TW_U8};
    for (size_t i = 0; i < from->count * TW_PARTS; i++) {
        tw_span span = tw_packed_span(&from->pieces[i / TW_PARTS], from->info.rank, i % TW_PARTS);
        if (span.file) {
            piece.file = span.file;
            piece.origin = span.offset;
            piece.box.size[0] = span.bytes;
            tw_recipe_add(*out, &piece);
            piece.box.start[0] += span.bytes;
        }
    }
    if (description && !(*description = describe(from))) {
        tw_recipe_free(*out);
        *out = NULL;
        return TW_FAIL_ALLOC(err);
    }
    return TW_OK;
}
