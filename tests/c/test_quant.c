/* Quantised recipes: any view, range and reader gives the same values as the whole. */
#include "support/checkpoints.h"
#include "support/sweep.h"
#include "support/testing.h"

#include "base/error.h"
#include "base/util.h"
#include "os/os.h"
#include "recipe/recipe.h"

#include <errno.h>
#include <stdlib.h>

enum {
    ROWS = 200,
    COLUMNS = 1024,
    VALUES = ROWS * COLUMNS,
    WEIGHTS = 7
};

#define MARKER(layer, text)                                                                        \
    { layer ".comfy_quant", TW_U8, 1, {sizeof(text) - 1}, text }

static uint8_t codes[VALUES];
static float scales[ROWS * 64];

/* One layer for each way in which the decoder finds scales. No byte is a NaN in any FP8 type. */
static tw_checkpoint *write_layers(void) {
    uint64_t seed = 3;
    for (size_t i = 0; i < VALUES; i++) {
        codes[i] = (uint8_t)(next_random(&seed) & 0xbb);
        scales[i % TW_COUNT(scales)] = (float)(next_random(&seed) % 1000 + 1) / 977;
    }
    const test_tensor tensors[] = {
        {"a.weight", TW_F8_E4M3, 2, {ROWS, COLUMNS}, codes},
        {"a.weight_scale", TW_F32, 0, {0}, scales},
        {"a.input_scale", TW_F32, 0, {0}, scales},
        {"b.weight", TW_F8_E5M2, 2, {ROWS, COLUMNS}, codes},
        {"b.weight_scale_inv", TW_F32, 2, {2, 8}, scales},
        {"c.weight", TW_I8, 2, {ROWS, COLUMNS}, codes},
        {"c.weight_scale", TW_F32, 2, {ROWS, 64}, scales},
        {"c.weight_zero_point", TW_I8, 2, {ROWS, 64}, codes},
        {"d.weight", TW_I8, 2, {ROWS, COLUMNS}, codes},
        {"d.weight_scale", TW_F32, 2, {ROWS, 1}, scales},
        MARKER("d", "{\"format\": \"int8_tensorwise\", \"convrot\": true}"),
        {"e.weight", TW_U8, 2, {ROWS, COLUMNS / 2}, codes},
        {"e.weight_scale", TW_F8_E4M3, 2, {256, COLUMNS / 16}, codes},
        {"e.weight_scale_2", TW_F32, 0, {0}, scales},
        MARKER("e", "{\"format\": \"nvfp4\"}"),
        {"f.weight_packed", TW_U8, 2, {ROWS, COLUMNS / 2}, codes},
        {"f.weight_scale", TW_F8_E4M3, 2, {ROWS, COLUMNS / 16}, codes},
        {"f.weight_global_scale", TW_F32, 1, {1}, scales},
        {"g.weight", TW_I8, 2, {ROWS, COLUMNS}, codes},
        {"g.weight_scale", TW_F32, 1, {ROWS}, scales},
    };
    write_safetensors("model.safetensors", tensors, TW_COUNT(tensors));
    write_string("config.json", "{\"limit\": [0, Infinity]}");
    return must_open("model.safetensors");
}

static tw_recipe *as_bf16(tw_recipe *from) {
    tw_error err;
    tw_recipe *narrow;
    assert_ok(tw_recipe_cast(from, TW_BF16, &narrow, &err));
    tw_recipe_free(from);
    return narrow;
}

/* The layers, and last a GGUF type over the same bytes. */
static void open_weights(tw_recipe *weights[WEIGHTS + 1]) {
    tw_error err;
    tw_checkpoint *checkpoint = write_layers();
    tw_recipes *list;
    assert_ok(tw_recipes_make(checkpoint, NULL, &list, &err));
    assert_int_equal(tw_recipes_count(list), WEIGHTS);
    assert_string_equal(tw_recipes_name(list, 5), "f.weight");
    for (size_t i = 0; i < WEIGHTS; i++) {
        weights[i] = as_bf16(tw_recipes_get(list, i));
    }
    tw_recipes_free(list);
    tw_coding blocks = {.parts = {{weights[0]->spans->file, weights[0]->spans->offset}},
                        .columns = 256,
                        .blocks = TW_Q4_K};
    assert_ok(tw_recipe_coded(&blocks, 2, weights[0]->info.shape, &weights[WEIGHTS], &err));
    weights[WEIGHTS] = as_bf16(weights[WEIGHTS]);
    tw_checkpoint_close(checkpoint);
}

static void check_view(tw_recipe *weight, const uint16_t *whole, uint64_t *seed,
                       tw_reader *reader) {
    tw_error err;
    uint64_t row = next_random(seed) % ROWS, column = next_random(seed) % COLUMNS;
    uint64_t step = next_random(seed) % 8 ? 1 : 61;
    uint64_t rows = next_random(seed) % (ROWS - row) + 1;
    uint64_t columns = next_random(seed) % (COLUMNS - column) / step + 1;
    bool turn = next_random(seed) % 2;
    uint64_t shape[] = {turn ? columns : rows, turn ? rows : columns};
    uint64_t strides[] = {turn ? step : COLUMNS, turn ? COLUMNS : step};
    tw_recipe *view;
    assert_ok(tw_recipe_view(weight, 2, shape, strides, row * COLUMNS + column, &view, &err));
    uint64_t first = next_random(seed) % (rows * columns);
    uint64_t count = next_random(seed) % (rows * columns - first) + 1;
    uint16_t *got = malloc(2 * count);
    assert_ok(tw_recipe_fill(view, first, count, got, reader, &err));
    for (uint64_t i = first; i < first + count; i++) {
        uint64_t at =
            row * COLUMNS + column + i / shape[1] * strides[0] + i % shape[1] * strides[1];
        assert_int_equal(got[i - first], whole[at]);
    }
    free(got);
    tw_recipe_free(view);
}

static void views_and_ranges_equal_the_whole(void **state) {
    (void)state;
    static uint16_t whole[VALUES];
    tw_error err;
    tw_recipe *weights[WEIGHTS + 1];
    open_weights(weights);
    tw_reader readers[2] = {{0}};
    assert_ok(tw_reader_open(&readers[1], 0, &err));
    uint64_t seed = 4;
    for (size_t w = 0; w <= WEIGHTS; w++) {
        assert_false(tw_recipe_is_as_stored(weights[w]));
        assert_ok(tw_recipe_read(weights[w], 0, VALUES, whole, &err));
        for (int round = 0; round < 40; round++) {
            check_view(weights[w], whole, &seed, &readers[round % 2]);
        }
        tw_recipe_free(weights[w]);
    }
    tw_reader_close(&readers[1]);
}

static void a_join_reads_its_codes_and_scales_once(void **state) {
    (void)state;
    static uint16_t joined[(WEIGHTS + 1) * VALUES], part[VALUES];
    tw_error err;
    tw_recipe *weights[WEIGHTS + 1], *all;
    open_weights(weights);
    assert_ok(tw_recipe_join(weights, WEIGHTS + 1, 0, &all, &err));
    uint64_t all_codes = 5 * VALUES + 2 * VALUES / 2 + VALUES / 256 * 144;
    uint64_t all_scales = 16 * 4 + ROWS * 64 * 5 + 2 * ROWS * 4 + 256 * 64 + ROWS * 64;
    assert_int_equal(all->info.stored_bytes, all_codes + all_scales);
    tw_reader reader;
    assert_ok(tw_reader_open(&reader, TW_READER_MOST, &err));
    assert_ok(tw_recipe_fill(all, 0, TW_COUNT(joined), joined, &reader, &err));
    assert_in_range(reader.bytes_read, all->info.stored_bytes,
                    all->info.stored_bytes + all->span_count * 2 * TW_IO_ALIGN);
    tw_reader_close(&reader);
    for (size_t w = 0; w <= WEIGHTS; w++) {
        assert_ok(tw_recipe_read(weights[w], 0, VALUES, part, &err));
        assert_memory_equal(part, joined + w * VALUES, sizeof part);
        tw_recipe_free(weights[w]);
    }
    tw_recipe_free(all);
}

static tw_os_calls real;
static int calls_left;

static void *failing_calloc(size_t count, size_t size) {
    return calls_left-- == 0 ? NULL : real.calloc(count, size);
}

static void *failing_realloc(void *memory, size_t size) {
    return calls_left-- == 0 ? NULL : real.realloc(memory, size);
}

static ssize_t failing_pread(int fd, void *to, size_t bytes, off_t offset) {
    errno = EIO;
    return calls_left-- == 0 ? -1 : real.pread(fd, to, bytes, offset);
}

static tw_status read_first_rows(const tw_checkpoint *checkpoint, float rows[WEIGHTS][COLUMNS]) {
    tw_recipes *list;
    tw_status status = tw_recipes_make(checkpoint, NULL, &list, NULL);
    for (size_t w = 0; status == TW_OK && w < WEIGHTS; w++) {
        tw_recipe *weight = tw_recipes_get(list, w), *packed = NULL;
        char *description = NULL;
        status = tw_recipe_read(weight, 0, COLUMNS, rows[w], NULL);
        status = status ? status : tw_recipe_pack(weight, &packed, &description, NULL);
        free(description);
        tw_recipe_free(packed);
        tw_recipe_free(weight);
    }
    tw_recipes_free(list);
    return status;
}

static void any_failed_call_gives_an_error_or_the_right_values(void **state) {
    (void)state;
    static float expected[WEIGHTS][COLUMNS], got[WEIGHTS][COLUMNS];
    tw_checkpoint *checkpoint = write_layers();
    assert_int_equal(read_first_rows(checkpoint, expected), TW_OK);
    real = tw_os;
    tw_os.calloc = failing_calloc;
    tw_os.realloc = failing_realloc;
    tw_os.pread = failing_pread;
    int failures = 0;
    for (int n = 0; n == 0 || calls_left < 0; n++) {
        calls_left = n;
        memset(got, 0, sizeof got);
        if (read_first_rows(checkpoint, got) == TW_OK) {
            assert_memory_equal(got, expected, sizeof got);
        } else {
            failures++;
        }
    }
    assert_true(failures > 4 * WEIGHTS);
    tw_checkpoint_close(checkpoint);
}

static struct {
    tw_recipe *recipes[WEIGHTS];
    float expected[WEIGHTS][COLUMNS], got[WEIGHTS][COLUMNS];
} sending;

static tw_status send_and_read(tw_error *err) {
    tw_exported *exported;
    tw_recipe *received[WEIGHTS];
    TW_TRY(tw_recipe_export(sending.recipes, WEIGHTS, &exported, err));
    assert_int_equal(exported->fd_count, 1);
    tw_status status = tw_recipe_import(exported, received, WEIGHTS, err);
    free(exported);
    memset(sending.got, 0, sizeof sending.got);
    for (size_t i = 0; i < WEIGHTS; i++) {
        if (status == TW_OK) {
            status = tw_recipe_read(received[i], 0, COLUMNS, sending.got[i], err);
        }
        tw_recipe_free(received[i]);
    }
    return status;
}

static void check_received(tw_status status) {
    if (status == TW_OK) {
        assert_memory_equal(sending.got, sending.expected, sizeof sending.got);
    }
}

static void exported_recipes_give_the_same_values(void **state) {
    (void)state;
    tw_error err;
    tw_recipes *all;
    tw_checkpoint *checkpoint = write_layers();
    assert_ok(tw_recipes_make(checkpoint, NULL, &all, &err));
    for (size_t i = 0; i < WEIGHTS; i++) {
        sending.recipes[i] = tw_recipes_get(all, i);
        assert_ok(tw_recipe_read(sending.recipes[i], 0, COLUMNS, sending.expected[i], &err));
    }
    assert_true(sweep_calls(send_and_read, check_received) > WEIGHTS);

    tw_exported *exported;
    tw_recipe *received[WEIGHTS];
    assert_ok(tw_recipe_export(sending.recipes, WEIGHTS, &exported, &err));
    for (tw_exported cut = *exported; cut.size > 7;) {
        cut.size -= 7;
        assert_int_equal(tw_recipe_import(&cut, received, WEIGHTS, &err), TW_ERR_ARGUMENT);
    }
    free(exported);
    for (size_t i = 0; i < WEIGHTS; i++) {
        tw_recipe_free(sending.recipes[i]);
    }
    tw_recipes_free(all);
    tw_checkpoint_close(checkpoint);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(views_and_ranges_equal_the_whole),
        scratch_test(a_join_reads_its_codes_and_scales_once),
        scratch_test(any_failed_call_gives_an_error_or_the_right_values),
        scratch_test(exported_recipes_give_the_same_values),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
