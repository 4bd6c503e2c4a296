/* The widening kernel's place on a stream, its failures, and the ring's trial copy. */
#include "kernels.h"

#include "os/os.h"
#include "sim/kernels.h"
#include "support/checkpoints.h"

#include <stdlib.h>
#include <string.h>

enum {
    COUNT = 4096
};

static tw_error err;
static _Alignas(16) uint8_t stored[COUNT];
static _Alignas(16) float expected[COUNT], got[COUNT];

static tw_recipe *write_weight(void) {
    setenv("TENSORWEIR_NVRTC", secure_getenv("TENSORWEIR_CUDA_DRIVER"), 1);
    for (size_t i = 0; i < COUNT; i++) {
        stored[i] = (uint8_t)(i % 127);
    }
    write_safetensors("a.safetensors", &(test_tensor){"a", TW_F8_E4M3, 1, {COUNT}, stored}, 1);
    tw_checkpoint *checkpoint = must_open("a.safetensors");
    tw_recipes *list;
    tw_recipes_options options = {.size = sizeof options, .dtype = TW_F32};
    assert_ok(tw_recipes_make(checkpoint, &options, &list, &err));
    tw_recipe *recipe = tw_recipes_get(list, 0);
    tw_recipes_free(list);
    tw_checkpoint_close(checkpoint);
    assert_ok(tw_recipe_read(recipe, 0, COUNT, expected, &err));
    return recipe;
}

static tw_status open_widener(const tw_recipe *recipe, tw_widener **out) {
    tw_kernels *kernels;
    *out = NULL;
    tw_status status = tw_kernels_open(0, NULL, NULL, &kernels, &err);
    status = status ? status : tw_widener_open(kernels, recipe, out, &err);
    tw_kernels_close(kernels);
    return status;
}

static void a_launch_waits_its_turn_on_the_callers_stream(void **state) {
    (void)state;
    static const float zeros[COUNT];
    tw_recipe *recipe = write_weight();
    tw_widener *widener;
    assert_ok(open_widener(recipe, &widener));
    tw_recipe_free(recipe);
    void *stream = sim_side_stream(1);
    memset(got, 0, sizeof got);
    launch_check(stream, got, zeros, sizeof got);
    sim_set_capturing(stream, true);
    uint64_t calls = counted().calls;
    assert_ok(tw_widen(widener, stored, got, stream, &err));
    assert_int_equal(counted().calls - calls, 3); /* the context's push and pop, and the launch */
    sim_set_capturing(stream, false);
    launch_check(stream, got, expected, sizeof got);
    assert_int_equal(tw_widen(widener, stored, got + 1, stream, &err), TW_ERR_ARGUMENT);
    tw_widener_close(widener);
    assert_int_equal(wrong_kernels(), 0);
}

static void widen_or_fail(const tw_recipe *recipe) {
    tw_widener *widener;
    memset(got, 0, sizeof got);
    tw_status status = open_widener(recipe, &widener);
    status = status ? status : tw_widen(widener, stored, got, NULL, &err);
    tw_widener_close(widener);
    if (status == TW_OK) {
        assert_memory_equal(got, expected, sizeof got);
    }
    assert_int_equal(counted().handles, 0);
}

static tw_os_calls real;
static int allocations_left;

static void *failing_calloc(size_t count, size_t size) {
    return allocations_left-- == 0 ? NULL : real.calloc(count, size);
}

static void any_failed_call_gives_an_error_or_the_right_values(void **state) {
    (void)state;
    tw_recipe *recipe = write_weight();
    uint64_t call = 0;
    do {
        simulate((sim_settings){.fail_call = ++call});
        widen_or_fail(recipe);
    } while (counted().failures);
    assert_true(call > 20);
    simulate((sim_settings){0});
    real = tw_os;
    tw_os.calloc = failing_calloc;
    for (int n = 0; n == 0 || allocations_left < 0; n++) {
        allocations_left = n;
        widen_or_fail(recipe);
    }
    tw_recipe_free(recipe);
}

static void a_ring_whose_first_copy_changes_is_not_trusted(void **state) {
    (void)state;
    tw_device *device;
    sim_the_gpu.spoils_copies = 1;
    assert_ok(tw_device_open(0, 1, &device, &err));
    assert_true(tw_device_notice(device, &err));
    assert_contains(err.message, "from pinned memory reached GPU 0 changed");
    assert_false(tw_device_notice(device, &err));
    assert_int_equal(counted().pinned, 0);
    assert_ok(tw_device_copy(device, got, "abc", 4, NULL, &err));
    sim_finish(NULL);
    assert_string_equal((char *)got, "abc");
    tw_device_close(device);

    sim_the_gpu.spoils_copies = 2;
    assert_int_equal(tw_device_open(0, 1, &device, &err), TW_ERR_DEVICE);
    assert_contains(err.message, "came back changed");
    sim_the_gpu.spoils_copies = 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        device_test(a_launch_waits_its_turn_on_the_callers_stream),
        device_test(any_failed_call_gives_an_error_or_the_right_values),
        device_test(a_ring_whose_first_copy_changes_is_not_trusted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
