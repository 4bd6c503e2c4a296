/* Shard indexes, variants, the hub's cache and pipelines. */
#include "base/util.h"
#include "support/checkpoints.h"
#include "support/sweep.h"
#include "support/testing.h"

#include <stdio.h>
#include <unistd.h>

#define INDEX "m/model.safetensors.index.json"
#define OVERLAY "{\"weight_map\":{\"b\":\"2\",\"c\":\"4\"}}"
#define OPTIONS(...) (&(tw_checkpoint_options){sizeof(tw_checkpoint_options), __VA_ARGS__})

/* Each tensor as "component:name", with a space after it. */
static const char *listing(const tw_checkpoint *checkpoint) {
    static char text[256];
    const tw_tensor *tensor;
    int used = 0;
    for (size_t i = 0; (tensor = tw_checkpoint_tensor(checkpoint, i)); i++) {
        used += sprintf(text + used, "%s:%s ", tensor->component, tensor->name);
    }
    return used ? text : "";
}

static void assert_lists(const char *path, const tw_checkpoint_options *options,
                         const char *expected, const char *warning) {
    tw_checkpoint *checkpoint;
    tw_error err;
    assert_ok(tw_checkpoint_open(path, options, &checkpoint, &err));
    assert_string_equal(listing(checkpoint), expected);
    if (warning) {
        assert_contains(tw_checkpoint_warning(checkpoint, 0), warning);
    }
    assert_null(tw_checkpoint_warning(checkpoint, warning ? 1 : 0));
    tw_checkpoint_close(checkpoint);
}

static void write_shards(void) {
    const test_tensor second[] = {{"b", TW_U8, 0, {0}, NULL}, {"c", TW_U8, 0, {0}, NULL}};
    write_one_tensor("m/1", "a");
    write_safetensors("m/2", second, 2);
    write_one_tensor("m/3", "d");
    write_string(INDEX, "\xef\xbb\xbf\r\n{\"metadata\": {\"total_size\": 1.8e1},\r\n\"weight_map\":"
                        "{\"d\":\"3\",\"b\":\"2\",\"a\":\"./1\",\"c\":\"2\"}}\r\n");
}

static void names_a_missing_or_foreign_shard(void **state) {
    (void)state;
    write_shards();
    assert_lists("m/", NULL, ":a :b :c :d ", NULL);
    assert_lists(INDEX, NULL, ":a :b :c :d ", NULL);
    write_one_tensor("m/2", "b");
    assert_refused("m", NULL, "m/2: it lacks tensor \"c\", which " INDEX " places there");
    write_string("m/2", "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 130\n");
    assert_refused("m", NULL, "m/2: it is a Git LFS pointer");
    assert_int_equal(unlink("m/2"), 0);
    assert_refused("m", NULL, "m/2: this shard is missing, and with it 2 tensors that " INDEX);
    assert_int_equal(unlink("m/3"), 0);
    assert_refused("m", NULL, "m/2: this shard and 1 more are missing, and with them 3 tensors");
}

static void checks_an_index_against_its_shards(void **state) {
    (void)state;
    write_shards();
    write_one_tensor("m/4", "c");
    write_string(INDEX, "{\"weight_map\":{\"b\":\"2\"}}");
    assert_lists("m", NULL, ":b :c ", "does not list 1 of its tensors, such as \"c\"");
    write_string(INDEX, "{\"metadata\":NaN,\"weight_map\":{\"a\":\"3\",\"d\":\"1\"}}");
    assert_lists("m", NULL, ":a :d ", "such as \"a\" in m/1");
    write_string(INDEX, OVERLAY);
    assert_lists("m", NULL, ":b :c ", "replaces 1 tensor, such as \"c\", whose old copy in m/2");
    const char *cases[][2] = {
        {"{\"weight_map\":{\"b\":\"2\",\"c\":\"1\",\"a\":\"4\"}}", "tensor \"c\" is also in"},
        {"{\"weight_map\":{\"b\":2}}", "no file name for tensor \"b\""},
        {"{\"weight_map\":{\"b\":\"2\\u0000x\"}}", "no file name"},
        {"{\"weight_map\":{}}", "not a shard index"},
        {"{\"weight_map\":[]}", "'{' is expected"},
        {"{\"weight_map\":{\"b\":\"2\"", "ends too soon"},
        {"\xff\xfe{", "UTF-16"},
    };
    for (size_t i = 0; i < TW_COUNT(cases); i++) {
        write_string(INDEX, cases[i][0]);
        assert_refused("m", NULL, cases[i][1]);
    }
}

static void keeps_names_inside_their_folder(void **state) {
    (void)state;
    write_shards();
    write_one_tensor("out/model.safetensors", "a");
    const char *names[] = {"../out", "/proc/self/cwd/out", "./../out", "x/../../out",
                           "\\u002e\\u002e/out"};
    for (size_t i = 0; i < TW_COUNT(names); i++) {
        char text[128];
        snprintf(text, sizeof text, "{\"weight_map\":{\"a\":\"%s/model.safetensors\"}}", names[i]);
        write_string(INDEX, text);
        assert_refused("m", NULL, "is not inside the index's folder");
        snprintf(text, sizeof text, "{\"%s\":[\"a\",\"B\"]}", names[i]);
        write_string("p/model_index.json", text);
        assert_refused("p", NULL, "does not name a folder inside");
        snprintf(text, sizeof text, "{\"vae\":[null,null,{\"subfolder\":\"%s\"}]}", names[i]);
        write_string("p/model_index.json", text);
        assert_refused("p", NULL, "does not name a folder inside");
    }
}

static void finds_shards_beside_the_links_of_a_hub_cache(void **state) {
    (void)state;
    write_one_tensor("hub/blobs/aa", "w");
    write_string("hub/blobs/bb", "{\"weight_map\":{\"w\":\"s.safetensors\"}}");
    write_string("hub/snapshots/1/config.json", "{}");
    assert_int_equal(symlink("../../blobs/aa", "hub/snapshots/1/s.safetensors"), 0);
    assert_int_equal(symlink("../../blobs/bb", "hub/snapshots/1/model.safetensors.index.json"), 0);
    assert_lists("hub/snapshots/1", NULL, ":w ", NULL);
    assert_refused("hub", NULL, "name one of the folders in snapshots");
    assert_int_equal(unlink("hub/blobs/aa"), 0);
    assert_refused("hub/snapshots/1", NULL, "a link to ../../blobs/aa, which is missing");
}

static void follows_a_config_that_names_its_weights(void **state) {
    (void)state;
    write_one_tensor("m/model.safetensors", "usual");
    write_one_tensor("m/ema.safetensors", "named");
    write_string("m/config.json", "{\"a\": NaN, \"transformers_weights\": \"ema.safetensors\"}");
    assert_lists("m", NULL, ":named ", NULL);
    write_string("m/config.json", "{\"transformers_weights\": \"../m/ema.safetensors\"}");
    assert_refused("m", NULL, "leads out of its folder");
    write_string("m/config.json", "{\"cut");
    assert_lists("m", NULL, ":usual ", NULL);
}

static void chooses_a_variant_and_never_guesses(void **state) {
    (void)state;
    write_one_tensor("m/model.fp16.safetensors", "half");
    write_one_tensor("m/lora.safetensors", "adapter");
    assert_refused("m", NULL, "only variants, such as model.fp16.safetensors");
    write_one_tensor("m/model.safetensors", "full");
    assert_lists("m", NULL, ":full ", NULL);
    assert_lists("m", OPTIONS("fp16", NULL), ":half ", NULL);
    assert_refused("m", OPTIONS("bf16", NULL), "no variant \"bf16\"");
    assert_refused("m", OPTIONS("*", NULL), "cannot be a variant");

    write_one_tensor("d/part", "old");
    write_string("d/diffusion_pytorch_model.safetensors.fp16.index.json",
                 "{\"weight_map\":{\"old\":\"part\"}}");
    assert_lists("d", OPTIONS("fp16", NULL), ":old ", NULL);

    write_one_tensor("o/flux.safetensors", "lone");
    write_string("o/._flux.safetensors", "from macOS");
    assert_lists("o", NULL, ":lone ", NULL);
    write_one_tensor("o/ae.safetensors", "second");
    assert_refused("o", NULL, "several checkpoints");
    write_one_tensor("s/model-00001-of-00002.safetensors", "a");
    assert_refused("s", NULL, "but not their index");
    write_string("t/pytorch_model.bin", "PK");
    assert_refused("t", NULL, "PyTorch's format");
}

static void write_pipeline(void) {
    write_shards();
    write_string("model_index.json", "{\"_class_name\":\"P\",\"m\":[\"t\",\"T\"],\"vae\":[\"d\","
                                     "\"V\"],\"no\":[null,null],\"tok\":[\"t\",\"K\"],\"x\":true}");
    write_one_tensor("vae/diffusion_pytorch_model.safetensors", "full");
    write_one_tensor("vae/diffusion_pytorch_model.fp16.safetensors", "half");
    write_one_tensor("unlisted/model.safetensors", "w");
    write_string("tok/tokenizer_config.json", "{}");
}

#define TEXT_ENCODER "m:a m:b m:c m:d "

static void opens_the_components_of_a_pipeline(void **state) {
    (void)state;
    write_pipeline();
    assert_lists(".", NULL, TEXT_ENCODER "vae:full ", NULL);
    assert_lists("model_index.json", OPTIONS("fp16", NULL), TEXT_ENCODER "vae:half ", NULL);
    assert_lists(".", OPTIONS(NULL, " vae, tok"), "vae:full ", NULL);
    assert_refused(".", OPTIONS(NULL, "unet"), "Choose among: m, vae, tok");
    assert_refused(".", OPTIONS("bf16", NULL), "no component has the variant");
    assert_refused("m", OPTIONS(NULL, "vae"), "not a pipeline");
    assert_int_equal(rename("vae", "gone"), 0);
    assert_lists(".", NULL, TEXT_ENCODER, "component \"vae\" are missing, so it is left out");
    assert_refused(".", OPTIONS(NULL, "vae"), "component \"vae\" are missing");
}

static tw_checkpoint *opened;

static tw_status open_pipeline(tw_error *err) {
    return tw_checkpoint_open(".", NULL, &opened, err);
}

static void check_opened(tw_status status) {
    assert_int_equal(opened != NULL, status == TW_OK);
    if (opened) {
        assert_string_equal(listing(opened), TEXT_ENCODER "vae:full ");
    }
    tw_checkpoint_close(opened);
}

static void any_failed_call_gives_an_error_or_the_whole_catalog(void **state) {
    (void)state;
    write_pipeline();
    assert_true(sweep_calls(open_pipeline, check_opened) > 50);
    write_one_tensor("m/4", "c");
    write_string(INDEX, "{\"weight_map\":{\"d\":\"1\",\"a\":\"3\",\"b\":\"2\",\"c\":\"4\"}}");
    assert_true(sweep_calls(open_pipeline, check_opened) > 50);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(names_a_missing_or_foreign_shard),
        scratch_test(checks_an_index_against_its_shards),
        scratch_test(keeps_names_inside_their_folder),
        scratch_test(finds_shards_beside_the_links_of_a_hub_cache),
        scratch_test(follows_a_config_that_names_its_weights),
        scratch_test(chooses_a_variant_and_never_guesses),
        scratch_test(opens_the_components_of_a_pipeline),
        scratch_test(any_failed_call_gives_an_error_or_the_whole_catalog),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
