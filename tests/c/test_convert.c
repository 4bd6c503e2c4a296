/* What the command's tests in tests/python cannot reach: faults, and the text of configs. */
#include "convert/job.h"
#include "os/os.h"
#include "support/checkpoints.h"
#include "support/sweep.h"
#include "support/testing.h"

#include <errno.h>
#include <glob.h>
#include <stdlib.h>
#include <unistd.h>

static void write_inputs(void) {
    const test_tensor base[] = {{"q.weight", TW_F32, 2, {1, 2}, (float[]){1, 2}},
                                {"k.weight", TW_F32, 2, {1, 2}, (float[]){3, 4}},
                                {"other", TW_U8, 1, {3}, "abc"}};
    const test_tensor lora[] = {{"k.lora_up.weight", TW_F32, 2, {1, 1}, (float[]){2}},
                                {"k.lora_down.weight", TW_F32, 2, {1, 2}, (float[]){1, 3}},
                                {"k.alpha", TW_I64, 0, {0}, (int64_t[]){4}}};
    write_safetensors("in/model.safetensors", base, TW_COUNT(base));
    write_safetensors("lora", lora, TW_COUNT(lora));
    write_string("in/config.json", "{}");
    write_string("in/vocab.txt", "a");
    write_string("map", "{\"q[.]\":[\"qk.\",0,2],\"^k(.*)\":[\"qk\\\\1\",1,2]}");
}

static tw_status convert(tw_error *err) {
    tw_convert_options options = {.size = sizeof options,
                                  .dtype = "bf16",
                                  .mapping_file = "map",
                                  .lora = "lora",
                                  .shard_bytes = 8};
    return tw_convert("in", "out", &options, err);
}

static void check_result(tw_status status) {
    assert_int_equal(access(".out.tensorweir-partial", F_OK), -1);
    assert_int_equal(access("out", F_OK) == 0, status == TW_OK);
    if (status != TW_OK) {
        return;
    }
    tw_checkpoint *checkpoint = must_open("out");
    const tw_tensor *joined = tw_checkpoint_find(checkpoint, NULL, "qk.weight");
    const uint16_t expected[] = {0x3f80, 0x4000, 0x4130, 0x41e0}; /* 1, 2, 11, 28 */
    uint16_t stored[4];
    tw_error err;
    assert_ok(tw_file_read(tw_tensor_file(joined), joined->offset, sizeof stored, stored, &err));
    assert_memory_equal(stored, expected, sizeof stored);
    tw_checkpoint_close(checkpoint);
    glob_t files;
    assert_int_equal(glob("out/*", 0, NULL, &files), 0);
    assert_int_equal(files.gl_pathc, 5);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        unlink(files.gl_pathv[i]);
    }
    globfree(&files);
    assert_int_equal(rmdir("out"), 0);
}

static void any_failed_call_gives_all_or_nothing(void **state) {
    (void)state;
    write_inputs();
    assert_true(sweep_calls(convert, check_result) > 100);
}

static ssize_t write_by_the_byte(int fd, const void *from, size_t bytes, off_t offset) {
    static unsigned calls;
    errno = EINTR;
    return calls++ % 2 ? -1 : pwrite(fd, from, tw_min(bytes, 1), offset);
}

static void short_and_interrupted_writes_lose_nothing(void **state) {
    (void)state;
    write_inputs();
    tw_os.pwrite = write_by_the_byte;
    tw_error err;
    assert_ok(convert(&err));
    check_result(TW_OK);
}

static bool occupy_destination(void *context, uint64_t done, uint64_t total) {
    (void)context, (void)done, (void)total;
    write_string("out/mine", "");
    return true;
}

static void a_destination_that_fills_meanwhile_is_left_alone(void **state) {
    (void)state;
    write_inputs();
    tw_convert_options options = {.size = sizeof options, .progress = occupy_destination};
    tw_error err;
    assert_int_equal(tw_convert("in", "out", &options, &err), TW_ERR_SYSTEM);
    assert_contains(err.message, "overwrites nothing");
    assert_int_equal(unlink("out/mine") | rmdir("out"), 0);
    check_result(TW_ERR_SYSTEM);
}

static bool convert_beside(void *context, uint64_t done, uint64_t total) {
    (void)context;
    return done < total || access("other", F_OK) == 0 ||
           tw_convert("in", "other", NULL, NULL) == TW_OK;
}

static void a_live_conversion_is_not_swept_away(void **state) {
    (void)state;
    write_inputs();
    write_string(".dead.tensorweir-partial/model.safetensors", "");
    tw_convert_options options = {.size = sizeof options, .progress = convert_beside};
    tw_error err;
    assert_ok(tw_convert("in", "out", &options, &err));
    assert_int_equal(access("out/config.json", F_OK) | access("other/config.json", F_OK), 0);
    assert_int_equal(access(".dead.tensorweir-partial", F_OK), -1);
}

static bool take_hidden_folder(void *context, uint64_t done, uint64_t total) {
    (void)context, (void)total;
    return done == 0 || access("taken", F_OK) == 0 ||
           rename(".out.tensorweir-partial", "taken") == 0;
}

static void a_result_that_lost_files_is_not_published(void **state) {
    (void)state;
    write_inputs();
    tw_convert_options options = {
        .size = sizeof options, .shard_bytes = 8, .progress = take_hidden_folder};
    tw_error err;
    assert_int_equal(tw_convert("in", "out", &options, &err), TW_ERR_SYSTEM);
    assert_contains(err.message, "was removed");
    check_result(TW_ERR_SYSTEM);
}

#define QUANTISED "\"quantization_config\": {\"dtype\": \"float16\", \"a\": [\"}\\\"\", {}]}"

static void drops_a_quantization_config_with_one_comma(void **state) {
    (void)state;
    const char *cases[][2] = {
        {"{" QUANTISED "}", "{}"},
        {"{\n " QUANTISED ",\n \"b\": 1}", "{\n \"b\": 1}"},
        {"{\"dtype\": \"float32\",\n " QUANTISED "\n}", "{\"dtype\": \"bfloat16\"}"},
        {"{\"t\": {\"a\": 1, " QUANTISED ", \"b\": 2}}", "{\"t\": {\"a\": 1, \"b\": 2}}"},
        {"{\"a\": \"quantization_config\"}", "{\"a\": \"quantization_config\"}"},
    };
    for (size_t i = 0; i < TW_COUNT(cases); i++) {
        char text[128] = "";
        FILE *to = fmemopen(text, sizeof text, "w");
        assert_true(tw_config_print(&(tw_config){cases[i][0], TW_BF16, true}, to));
        fclose(to);
        assert_string_equal(text, cases[i][1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(any_failed_call_gives_all_or_nothing),
        scratch_test(short_and_interrupted_writes_lose_nothing),
        scratch_test(a_destination_that_fills_meanwhile_is_left_alone),
        scratch_test(a_live_conversion_is_not_swept_away),
        scratch_test(a_result_that_lost_files_is_not_published),
        cmocka_unit_test(drops_a_quantization_config_with_one_comma),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
