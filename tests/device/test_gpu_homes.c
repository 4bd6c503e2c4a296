/* Where the weights of a model on a GPU live, and what is read, pinned and copied for them. */
#include "rig.h"

#include "base/util.h"
#include "os/os.h"
#include "recipe/recipe.h"

#include <stdlib.h>
#include <unistd.h>

#define COUNT 24
#define EACH (1280 * TW_KIB)
#define RING (4 * TW_MIB) /* for host budgets below 64 MiB */

static tw_error err;

static toy *blocks(toy_form form) {
    return toy_uniform("model.safetensors", EACH / TW_KIB, COUNT, form);
}

static uint64_t read_by_third_pass(rig *gpu) {
    rig_copied_by_pass(gpu);
    rig_copied_by_pass(gpu);
    uint64_t before = stats_of(gpu->model).bytes_read;
    rig_copied_by_pass(gpu);
    return stats_of(gpu->model).bytes_read - before;
}

static void a_model_that_fits_is_copied_once_and_has_no_host_copy(void **state) {
    (void)state;
    toy *made = blocks(TOY_STORED);
    rig gpu;
    rig_must_open(&gpu, made,
                  (tw_options){.host_budget = 60 * TW_MIB, .device_budget = made->total}, NULL);
    assert_int_equal(rig_copied_by_pass(&gpu), made->total);
    assert_int_equal(rig_copied_by_pass(&gpu), 0);
    tw_stats stats = stats_of(gpu.model);
    assert_int_equal(stats.bytes_read, made->total);
    assert_int_equal(stats.ram + stats.mapped + stats.streamed, 0);
    assert_int_equal(counted().peak_pinned, RING);
    rig_close(&gpu);
    toy_free(made);
}

static void resident_weights_are_spread_and_the_rest_is_copied_each_pass(void **state) {
    (void)state;
    toy *made = blocks(TOY_STORED);
    rig gpu;
    tw_options options = {.host_budget = 12 * TW_MIB, .device_budget = 18 * EACH};
    rig_must_open(&gpu, made, options, NULL);
    const tw_plan *plan = tw_model_plan(gpu.model);
    assert_in_range(plan->device, 12 * EACH, 15 * EACH);
    assert_int_equal(plan->device + plan->copy_per_pass, made->total);
    for (size_t i = 2; i < COUNT; i++) {
        assert_true(gpu.places[i] || gpu.places[i - 1] || gpu.places[i - 2]);
    }
    uint64_t ahead = plan->device_window;
    assert_in_range(read_by_third_pass(&gpu), tw_less(plan->read_per_pass, ahead),
                    plan->read_per_pass + ahead);
    assert_in_range(rig_copied_by_pass(&gpu), plan->copy_per_pass - ahead,
                    plan->copy_per_pass + ahead);
    tw_stats stats = stats_of(gpu.model);
    assert_true(stats.mapped > 0 && stats.mapped + stats.window <= options.host_budget);
    assert_int_equal(counted().peak_pinned, RING);
    assert_int_equal(counted().copied_pageable, 0);
    rig_close(&gpu);
    toy_free(made);
}

static void pinned_holds_one_copy_or_refuses_first(void **state) {
    (void)state;
    toy *made = blocks(TOY_STORED);
    made->weights[0].flags = made->weights[1].flags = TW_WEIGHT_ON_DEVICE;
    tw_options options = {.host_budget = 20 * TW_MIB,
                          .host_mode = TW_HOST_PINNED,
                          .device_budget = 10 * EACH,
                          .only_marked = true};
    rig gpu;
    assert_int_equal(rig_open(&gpu, made, options, NULL), TW_ERR_BUDGET);
    assert_contains(gpu.err.message, "\"pinned\"");
    assert_contains(gpu.err.message, "Set it to 32MiB");
    rig_close(&gpu);

    options.host_budget = 32 * TW_MIB;
    rig_must_open(&gpu, made, options, NULL);
    assert_int_equal(read_by_third_pass(&gpu), 0);
    assert_int_equal(counted().peak_pinned, RING + (COUNT - 2) * EACH);
    assert_int_equal(counted().copied_pageable + stats_of(gpu.model).mapped, 0);
    rig_close(&gpu);

    simulate((sim_settings){.largest_pin = 8 * TW_MIB});
    rig_must_open(&gpu, made, options, NULL);
    assert_true(tw_device_notice(gpu.device, &err));
    assert_int_equal(read_by_third_pass(&gpu), 0);
    assert_int_equal(counted().peak_pinned, RING);
    rig_close(&gpu);
    toy_free(made);
}

static _Atomic int large_reads;

static ssize_t read_slowly(int fd, void *to, size_t bytes, off_t offset) {
    if (bytes >= TW_MIB) {
        large_reads++;
        usleep(50000);
    }
    return pread(fd, to, bytes, offset);
}

static void a_place_given_up_in_mid_read_leaves_no_partial_copy_in_ram(void **state) {
    (void)state;
    toy *made = toy_new("model.safetensors", (unsigned[]){4, 40 << 10}, 2, TOY_STORED);
    tw_os.pread = read_slowly;
    tw_options options = {.host_budget = 512 * TW_MIB,
                          .host_mode = TW_HOST_PINNED,
                          .device_budget = 64 * TW_MIB,
                          .only_marked = true};
    rig gpu;
    rig_must_open(&gpu, made, options, NULL);
    assert_int_equal(tw_model_home(gpu.model, 1), TW_HOME_RAM);
    assert_ok(rig_place(&gpu, 1));
    assert_ok(rig_use(&gpu, 0, NULL, &err));
    while (!large_reads) {
        usleep(1000);
    }
    assert_ok(rig_evict(&gpu, 1));
    assert_ok(rig_use(&gpu, 1, NULL, &err));
    rig_close(&gpu);
    toy_free(made);
}

static void an_empty_weight_is_lent_like_any_other(void **state) {
    (void)state;
    toy *made = toy_uniform("model.safetensors", 64, 3, TOY_STORED);
    tw_recipe_free(made->weights[1].recipe);
    made->bytes[1] = 0;
    assert_ok(tw_recipe_new(TW_F32, 1, &made->bytes[1], 0, &made->weights[1].recipe, &err));
    rig gpu;
    rig_must_open(&gpu, made, (tw_options){.host_budget = 8 * TW_MIB, .device_budget = TW_MIB},
                  NULL);
    assert_ok(rig_pass(&gpu));
    rig_close(&gpu);
    toy_free(made);
}

static void a_graph_may_be_captured_on_another_stream_meanwhile(void **state) {
    (void)state;
    toy *made = toy_uniform("model.safetensors", 64, 12, TOY_STORED);
    rig gpu;
    tw_options options = {.host_budget = 8 * TW_MIB, .device_budget = 300 * TW_KIB};
    rig_must_open(&gpu, made, options, sim_side_stream(0));
    sim_set_capturing(sim_side_stream(1), true);
    assert_ok(rig_pass(&gpu));
    sim_set_capturing(sim_side_stream(1), false);
    assert_int_equal(counted().violations, 0);
    rig_close(&gpu);
    toy_free(made);
}

static void auto_pins_half_of_the_room_that_the_weights_leave(void **state) {
    (void)state;
    toy *made = blocks(TOY_STORED);
    const uint64_t used_mib[] = {100, 945, 974};
    /* All of 30 MiB; half of the 17 MiB that they and the ring leave of the room; none. */
    const uint64_t pinned[] = {made->total, 6 * EACH, 0};
    for (size_t i = 0; i < TW_COUNT(used_mib); i++) {
        fake_machine(1024, used_mib[i]);
        rig gpu;
        rig_must_open(&gpu, made, (tw_options){.device_budget = 4 * EACH, .only_marked = true},
                      NULL);
        assert_int_equal(tw_model_plan(gpu.model)->ram, pinned[i]);
        assert_int_equal(read_by_third_pass(&gpu) == 0, i < 2);
        rig_close(&gpu);
    }
    toy_free(made);
}

static void what_auto_pinned_gives_way_when_the_room_falls(void **state) {
    (void)state;
    toy *made = blocks(TOY_MIXED);
    for (tw_host_mode mode = TW_HOST_AUTO; mode <= TW_HOST_PINNED; mode++) {
        fake_machine(1024, 100);
        rig gpu;
        tw_options options = {.host_mode = mode, .device_budget = 4 * EACH, .only_marked = true};
        rig_must_open(&gpu, made, options, NULL);
        rig_copied_by_pass(&gpu);
        uint64_t ram = tw_model_plan(gpu.model)->ram;
        assert_true(ram >= made->total - EACH);
        uint64_t ring = counted().pinned - ram;
        fake_machine(1024, 985);
        for (double end = tw_now() + (mode == TW_HOST_AUTO ? 20 : 0.1);
             stats_of(gpu.model).ram && tw_now() < end;) {
            rig_copied_by_pass(&gpu);
        }
        uint64_t left = mode == TW_HOST_AUTO ? 0 : ram;
        assert_int_equal(stats_of(gpu.model).ram, left);
        assert_int_equal(counted().pinned, ring + left);
        assert_int_equal(read_by_third_pass(&gpu) == 0, left != 0);
        rig_close(&gpu);
    }
    toy_free(made);
}

static void a_gpu_that_shares_host_memory_has_one_budget(void **state) {
    (void)state;
    toy *made = blocks(TOY_STORED);
    simulate((sim_settings){.integrated = true});
    const uint64_t pools[] = {made->total * 3 / 2, made->total / 2};
    for (size_t i = 0; i < TW_COUNT(pools); i++) {
        rig gpu;
        rig_must_open(&gpu, made, (tw_options){.host_budget = pools[i], .device_budget = TW_GIB},
                      NULL);
        assert_int_equal(read_by_third_pass(&gpu) == 0, i == 0);
        tw_stats stats = stats_of(gpu.model);
        assert_in_range(stats.device + stats.window, tw_min(pools[i], made->total) - EACH,
                        pools[i]);
        assert_int_equal(stats.ram + stats.mapped, 0);
        rig_close(&gpu);
    }
    toy_free(made);
}

static void narrowed_weights_cross_the_bus_narrow_and_are_spilled(void **state) {
    (void)state;
    toy *made = blocks(TOY_NARROWED);
    rig gpu;
    tw_options options = {.host_budget = 8 * TW_MIB,
                          .spill_dir = "spill",
                          .device_budget = 2 * EACH,
                          .only_marked = true};
    rig_must_open(&gpu, made, options, NULL);
    assert_in_range(rig_copied_by_pass(&gpu), made->total, made->total + 2 * EACH);
    rig_copied_by_pass(&gpu);
    assert_true(read_by_third_pass(&gpu) <= made->total);
    assert_in_range(stats_of(gpu.model).bytes_written, made->total, made->total + COUNT * 4096);
    rig_close(&gpu);
    toy_free(made);
}

static void weights_may_come_from_the_callers_memory(void **state) {
    (void)state;
    toy *made = blocks(TOY_STORED);
    for (size_t i = 0; i < COUNT; i++) {
        tw_recipe_free(made->weights[i].recipe);
        made->weights[i] = (tw_weight){sizeof(tw_weight), made->names[i],
                                       .memory = made->expected[i], .bytes = EACH};
    }
    rig gpu;
    rig_must_open(&gpu, made, (tw_options){.host_budget = 60 * TW_MIB, .device_budget = 9 * EACH},
                  NULL);
    assert_int_equal(read_by_third_pass(&gpu), 0);
    assert_int_equal(counted().peak_pinned, RING);
    rig_close(&gpu);
    tw_model *model;
    assert_int_equal(tw_model_open(made->weights, COUNT, NULL, &model, &err), TW_ERR_ARGUMENT);
    toy_free(made);
}

static void what_cannot_work_is_explained(void **state) {
    (void)state;
    toy *made = blocks(TOY_STORED);
    rig gpu;
    tw_options options = {.host_budget = 32 * TW_MIB, .device_budget = TW_MIB};
    assert_int_equal(rig_open(&gpu, made, options, NULL), TW_ERR_BUDGET);
    assert_contains(gpu.err.message, "of GPU memory, but the device_budget is 1.00 MiB");
    assert_contains(gpu.err.message, "2MiB or more");
    rig_close(&gpu);

    options.device_budget = 2 * TW_MIB;
    rig_must_open(&gpu, made, options, NULL);
    tw_lease *first, *second;
    assert_int_equal(tw_model_acquire(gpu.model, 0, &first, &err), TW_ERR_ARGUMENT);
    assert_ok(tw_model_acquire_on(gpu.model, 0, NULL, &first, &err));
    assert_int_equal(tw_model_acquire_on(gpu.model, 1, NULL, &second, &err), TW_ERR_BUDGET);
    assert_contains(err.message, "still held by the caller");
    tw_lease_release(first);
    sim_set_capturing(sim_side_stream(0), true);
    assert_int_equal(rig_use(&gpu, 0, sim_side_stream(0), &err), TW_ERR_UNSUPPORTED);
    sim_set_capturing(sim_side_stream(0), false);
    assert_ok(rig_pass(&gpu));
    rig_close(&gpu);
    toy_free(made);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        device_test(a_model_that_fits_is_copied_once_and_has_no_host_copy),
        device_test(resident_weights_are_spread_and_the_rest_is_copied_each_pass),
        device_test(pinned_holds_one_copy_or_refuses_first),
        device_test(a_place_given_up_in_mid_read_leaves_no_partial_copy_in_ram),
        device_test(an_empty_weight_is_lent_like_any_other),
        device_test(a_graph_may_be_captured_on_another_stream_meanwhile),
        device_test(auto_pins_half_of_the_room_that_the_weights_leave),
        device_test(what_auto_pinned_gives_way_when_the_room_falls),
        device_test(a_gpu_that_shares_host_memory_has_one_budget),
        device_test(narrowed_weights_cross_the_bus_narrow_and_are_spilled),
        device_test(weights_may_come_from_the_callers_memory),
        device_test(what_cannot_work_is_explained),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
