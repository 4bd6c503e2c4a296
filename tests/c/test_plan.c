/* The planner, on weights that exist only as holes in a file. */
#include "base/util.h"
#include "plan/plan.h"
#include "recipe/recipe.h"
#include "support/checkpoints.h"
#include "support/testing.h"
#include "support/toy.h"

#include <stdio.h>
#include <stdlib.h>

#define MOST (TW_MOST_MAPPINGS + 1)

typedef struct list {
    size_t count;
    tw_weight weights[MOST];
    tw_home homes[MOST];
    char names[MOST][64];
    tw_file *file;
    tw_plan plan;
    tw_error err;
} list;

static list model;

static void add(uint64_t bytes, tw_dtype used, unsigned flags) {
    tw_error err;
    tw_recipe *stored;
    tw_weight *weight = &model.weights[model.count++];
    *weight = (tw_weight){sizeof *weight, "big.weight", .flags = flags};
    if (!model.file) {
        assert_ok(tw_file_open("empty", &model.file, &err));
    }
    assert_ok(tw_recipe_at(model.file, 8, TW_F32, 1, (uint64_t[]){bytes / 4}, &stored, &err));
    assert_ok(tw_recipe_cast(stored, used, &weight->recipe, &err));
    tw_recipe_free(stored);
}

static void clear(void) {
    while (model.count) {
        tw_recipe_free(model.weights[--model.count].recipe);
    }
    tw_file_release(model.file);
    model.file = NULL;
    write_string("empty", "");
}

static void add_blocks(size_t blocks, tw_dtype used) {
    clear();
    for (size_t i = 0; i < blocks; i++) {
        add(64 * TW_MIB, used, 0);
        add(16 * TW_KIB, used, 0);
    }
}

static void add_list(const char *name, size_t blocks, size_t each, uint64_t bytes) {
    for (size_t i = 0; i < blocks * each; i++) {
        char *text = model.names[model.count];
        snprintf(text, sizeof model.names[0], "%s.%zu.%zu.w", name, i / each, i % each);
        add(bytes, TW_F32, 0);
        model.weights[model.count - 1].name = text;
    }
}

static size_t count_homes(size_t first, size_t end, tw_home home) {
    size_t count = 0;
    for (size_t i = first; i < end; i++) {
        count += model.homes[i] == home;
    }
    return count;
}

static tw_status plan(tw_options options) {
    options.size = sizeof options;
    model.plan = (tw_plan)TW_INIT(tw_plan);
    return tw_plan_make(model.weights, model.count, &options, &model.plan, model.homes, &model.err);
}

static void the_order_is_a_permutation_with_even_prefixes(void **state) {
    (void)state;
    clear();
    for (size_t count = 1; count < 300; count++) {
        add(4, TW_F32, 0);
        tw_needs needs;
        tw_error err;
        assert_ok(tw_needs_list(model.weights, count, &(tw_options){0}, &needs, &err));
        bool kept[300] = {0};
        for (size_t k = 0; k < count; k++) {
            assert_true(needs.order[k] < count && !kept[needs.order[k]]);
            kept[needs.order[k]] = true;
            for (size_t i = 0, gap = 0; i < count; i++) {
                gap = kept[i] ? 0 : gap + 1;
                assert_in_range(gap, 0, 4 * count / (k + 1));
            }
        }
        tw_needs_free(&needs);
    }
}

static void the_floor_fits_and_a_byte_less_is_explained(void **state) {
    (void)state;
    add_blocks(16, TW_F32);
    assert_int_equal(plan((tw_options){.host_budget = 10 * TW_MIB}), TW_ERR_BUDGET);
    assert_false(model.plan.fits);
    assert_contains(model.err.message, "whose largest weight is big.weight, needs 68.0 MiB");
    assert_contains(model.err.message, "there is 10.0 MiB (10485760 bytes): 58.0 MiB short");
    assert_contains(model.err.message, "Set it to 69MiB");
    uint64_t floor = model.plan.floor;
    assert_int_equal(plan((tw_options){.host_budget = floor}), TW_OK);
    assert_int_equal(plan((tw_options){.host_budget = floor - 1}), TW_ERR_BUDGET);
    assert_int_equal(plan((tw_options){.host_budget = floor, .ranks = 4}), TW_ERR_BUDGET);
    assert_int_equal(model.plan.floor, 4 * floor);

    fake_machine(512, 450);
    assert_int_equal(plan((tw_options){0}), TW_ERR_BUDGET);
    assert_contains(model.err.message, "The limit is 512 MiB, set by the machine's RAM");
    uint64_t advised = strtoull(strstr(model.err.message, "limit to ") + 9, NULL, 10);
    fake_machine(advised, 450);
    assert_int_equal(plan((tw_options){0}), TW_OK);
}

static void the_window_does_not_grow_with_the_blocks(void **state) {
    (void)state;
    add_blocks(20, TW_F32);
    assert_int_equal(plan((tw_options){.host_budget = TW_GIB}), TW_OK);
    uint64_t window = model.plan.window;
    assert_in_range(window, 192 * TW_MIB, 193 * TW_MIB);
    add_blocks(2000, TW_F32);
    assert_int_equal(plan((tw_options){.host_budget = TW_GIB}), TW_OK);
    assert_int_equal(model.plan.window, window);
}

static void a_far_larger_weight_is_held_in_place_of_a_larger_window(void **state) {
    (void)state;
    add_blocks(32, TW_F32);
    add(400 * TW_MIB, TW_F32, 0);
    assert_int_equal(plan((tw_options){.host_budget = TW_GIB}), TW_OK);
    assert_int_equal(model.homes[model.count - 1], TW_HOME_RAM);
    assert_in_range(model.plan.window, 192 * TW_MIB, 193 * TW_MIB);
    assert_int_equal(model.plan.read_per_pass, (32 - 6) * (64 * TW_MIB));
    assert_int_equal(plan((tw_options){.host_budget = 600 * TW_MIB}), TW_OK);
    assert_int_not_equal(model.homes[model.count - 1], TW_HOME_RAM);
}

static void staying_needs_a_wide_margin_and_no_other_rank(void **state) {
    (void)state;
    add_blocks(16, TW_F32);
    fake_machine(2400, 0);
    assert_int_equal(plan((tw_options){0}), TW_OK);
    assert_true(model.plan.stays && model.plan.mapped == TW_GIB && model.plan.window == 0);
    assert_int_equal(model.plan.ram, model.plan.weights - TW_GIB);
    assert_int_equal(plan((tw_options){.ranks = 2}), TW_OK);
    assert_false(model.plan.stays);
    assert_int_equal(model.plan.mapped, TW_GIB);
    fake_machine(1500, 0);
    assert_int_equal(plan((tw_options){0}), TW_OK);
    assert_int_equal(model.plan.mapped, TW_GIB);
    assert_int_equal(model.plan.window + model.plan.read_per_pass, 0);
    assert_int_equal(model.homes[1], TW_HOME_RAM);
    assert_int_equal(plan((tw_options){.host_mode = TW_HOST_PINNED}), TW_OK);
    assert_int_equal(model.plan.ram, model.plan.weights);
    fake_machine(900, 0);
    assert_int_equal(plan((tw_options){.host_mode = TW_HOST_PINNED}), TW_ERR_BUDGET);
    assert_contains(model.err.message, "\"pinned\"");
}

static void copies_start_where_the_model_is_half_the_room(void **state) {
    (void)state;
    add_blocks(16, TW_BF16);
    /* Less the margin, these leave 1.9, 3 and 4.1 times the weights. */
    const uint64_t machine_mib[] = {1000, 1590, 2160};
    const size_t held[] = {0, 8, 16};
    for (size_t i = 0; i < TW_COUNT(held); i++) {
        fake_machine(machine_mib[i], 0);
        assert_int_equal(plan((tw_options){0}), TW_OK);
        assert_int_equal(model.plan.ram / (32 * TW_MIB), held[i]);
        assert_int_equal(model.plan.stays, held[i] == 16);
    }
}

static void a_spill_is_planned_only_where_it_saves_reads(void **state) {
    (void)state;
    add_blocks(16, TW_BF16);
    fake_machine(700, 0);
    assert_int_equal(plan((tw_options){0}), TW_OK);
    assert_true(model.plan.spill == 0 && model.plan.read_per_pass > 400 * TW_MIB);
    assert_int_equal(plan((tw_options){.spill_dir = "spill"}), TW_OK);
    assert_true(model.plan.spill == 512 * TW_MIB && model.plan.read_per_pass == 0);
    fake_machine(4000, 0);
    assert_int_equal(plan((tw_options){.spill_dir = "spill"}), TW_OK);
    assert_int_equal(model.plan.spill, 0);
}

static void random_plans_stay_within_their_budgets(void **state) {
    (void)state;
    fake_machine(64, 0);
    for (uint64_t seed = 1; seed <= 2000; seed++) {
        uint64_t random = seed;
        uint64_t largest = 0, held = 0;
        clear();
        for (uint64_t count = next_random(&random) % 24; count > 0; count--) {
            unsigned flags = next_random(&random) % 4 ? 0 : (unsigned)(next_random(&random) % 8);
            uint64_t bytes = next_random(&random) % (1U << next_random(&random) % 28);
            add(bytes, seed % 3 ? TW_F32 : TW_BF16, flags);
            largest = tw_max(largest, bytes);
            held += flags & TW_WEIGHT_IN_RAM ? bytes : 0;
        }
        tw_options options = {.host_budget = 1 + next_random(&random) % (TW_GIB >> seed % 7),
                              .host_mode = seed % 5 ? TW_HOST_AUTO : TW_HOST_STREAM,
                              .once = seed % 11 == 0,
                              .spill_dir = seed % 2 ? "spill" : NULL,
                              .ranks = (unsigned)(1 + next_random(&random) % 3)};
        bool fits = plan(options) == TW_OK;
        const tw_plan *made = &model.plan;
        assert_int_equal(fits, made->floor <= options.host_budget);
        assert_in_range(made->floor / options.ranks, 0, held + 2 * largest + TW_MIB);
        assert_in_range(options.ranks * (made->window + made->ram) + made->mapped, 0,
                        fits ? options.host_budget : made->floor);
        for (size_t i = 0; i < model.count; i++) {
            assert_true(model.homes[i] == TW_HOME_RAM ||
                        !(model.weights[i].flags & TW_WEIGHT_IN_RAM));
        }
    }
}

static void the_window_holds_two_blocks_where_that_is_cheap(void **state) {
    (void)state;
    clear();
    add_list("layers", 400, 8, 16 * TW_MIB);
    uint64_t two = 16 * (16 * TW_MIB + 4096);
    fake_machine(64, 0);
    assert_int_equal(plan((tw_options){.host_budget = 16 * two}), TW_OK);
    assert_int_equal(model.plan.window, two);
    assert_in_range(model.plan.floor, 16 * TW_MIB, 18 * TW_MIB);
    assert_int_equal(plan((tw_options){.host_budget = 8 * two}), TW_OK);
    assert_int_equal(model.plan.window, 96 * TW_MIB);
    assert_int_equal(plan((tw_options){.host_budget = 2 * two, .host_mode = TW_HOST_STREAM}),
                     TW_OK);
    assert_int_equal(model.plan.window, two);
    tw_options gpu = {.host_budget = TW_GIB, .device_budget = 16 * two};
    assert_int_equal(plan(gpu), TW_OK);
    assert_int_equal(model.plan.device_window, two);
    gpu.resident = "1";
    assert_int_equal(plan(gpu), TW_OK);
    assert_int_equal(model.plan.device_window, two / 16 * 3);
}

static void too_many_weights_for_mappings_stay_in_ram(void **state) {
    (void)state;
    clear();
    fake_machine(8192, 0);
    add_list("experts", TW_MOST_MAPPINGS, 1, 64 * TW_KIB);
    assert_int_equal(plan((tw_options){0}), TW_OK);
    assert_true(model.plan.stays && model.plan.mapped == TW_GIB);
    add(64 * TW_KIB, TW_F32, 0);
    assert_int_equal(plan((tw_options){0}), TW_OK);
    assert_true(model.plan.stays && model.plan.ram == model.plan.weights);
    clear();
}

static void a_gpu_budget_leaves_a_reserve_and_a_model_stays_in_most_of_it(void **state) {
    (void)state;
    clear();
    add_list("layers", 30, 1, 256 * TW_MIB);
    uint64_t all = 30 * (256 * TW_MIB);
    const struct {
        uint64_t free_gib, given_gib, budget_mib;
        const char *resident;
        bool stays;
    } cases[] = {{20, 0, 16384, NULL, true}, {10, 0, 8192, NULL, false}, {2, 0, 1536, NULL, false},
                 {10, 8, 8192, NULL, true},  {10, 99, 9216, NULL, true}, {4, 99, 3584, NULL, false},
                 {0, 8, 8192, NULL, true},   {10, 0, 9216, "30", true},  {10, 0, 9216, "29", false},
                 {20, 0, 16384, "0", false}};
    for (size_t i = 0; i < TW_COUNT(cases); i++) {
        assert_int_equal(plan((tw_options){.host_budget = TW_GIB,
                                           .device_free = cases[i].free_gib * TW_GIB,
                                           .device_budget = cases[i].given_gib * TW_GIB,
                                           .resident = cases[i].resident}),
                         TW_OK);
        assert_int_equal(model.plan.device_budget, cases[i].budget_mib * TW_MIB);
        assert_int_equal(model.plan.stays, cases[i].stays);
        assert_true(model.plan.device + model.plan.device_window <= model.plan.device_budget);
    }
    for (size_t i = 0; i < model.count; i++) {
        model.weights[i].widened = 512 * TW_MIB;
    }
    assert_int_equal(plan((tw_options){.device_free = 24 * TW_GIB}), TW_OK);
    assert_true(model.plan.stays && model.plan.weights == 2 * all && model.plan.device == 2 * all);
    assert_int_equal(plan((tw_options){.device_free = 20 * TW_GIB}), TW_OK);
    assert_true(!model.plan.stays && model.plan.weights == 2 * all && model.plan.device == all);
    assert_int_equal(plan((tw_options){.device_free = 300 * TW_MIB}), TW_ERR_BUDGET);
    assert_contains(model.err.message, "the device_budget is 225 MiB");
    assert_contains(model.err.message, "That budget is the 300 MiB that is free on the GPU, less");
}

static void resident_selects_leading_blocks_or_names(void **state) {
    (void)state;
    clear();
    add_list("time", 2, 1, 2 * TW_MIB);
    add_list("double", 2, 2, 16 * TW_MIB);
    add_list("single", 12, 2, 16 * TW_MIB);
    add_list("vae", 4, 1, 16 * TW_MIB);
    for (size_t i = 30; i < model.count; i++) {
        model.weights[i].component = 1;
    }
    tw_options options = {.device_free = 8 * TW_GIB, .resident = "3"};
    assert_int_equal(plan(options), TW_OK);
    assert_int_equal(count_homes(2, 8, TW_HOME_DEVICE), 6);
    assert_int_equal(count_homes(30, 33, TW_HOME_DEVICE), 3);
    assert_int_equal(count_homes(0, 34, TW_HOME_DEVICE), 9);
    options.resident = "gle\\.1\\d?\\.0";
    assert_int_equal(plan(options), TW_OK);
    assert_int_equal(count_homes(0, 34, TW_HOME_DEVICE), 3);
    assert_true(model.homes[8] == TW_HOME_DEVICE && model.homes[28] == TW_HOME_DEVICE);
    options.resident = "a(";
    assert_int_equal(plan(options), TW_ERR_ARGUMENT);
    assert_contains(model.err.message,
                    "resident is 'a(', which is no number and no regex: missing");
}

static void small_weights_yield_to_the_gpus_floor_and_fixed_ones_raise_it(void **state) {
    (void)state;
    add_blocks(16, TW_F32);
    tw_options options = {.host_budget = TW_GIB, .device_budget = 200 * TW_MIB};
    assert_int_equal(plan(options), TW_OK);
    assert_int_equal(model.homes[1], TW_HOME_DEVICE);
    options.device_budget = model.plan.device_floor;
    assert_int_equal(plan(options), TW_OK);
    assert_int_equal(model.plan.device, 0);
    model.weights[2].flags = TW_WEIGHT_IN_RAM;
    assert_int_equal(plan(options), TW_ERR_BUDGET);
    assert_int_equal(model.plan.device_floor, options.device_budget + 64 * TW_MIB);
    assert_int_equal(model.homes[2], TW_HOME_DEVICE);
}

/* Blocks of weights of `grain` bytes. The seeds between them bring each rule into play. */
static void add_random_model(uint64_t seed, uint64_t grain, tw_needs *needs,
                             const tw_options *options) {
    uint64_t random = seed;
    tw_error err;
    clear();
    add_list("layers", 2 + next_random(&random) % 12, 1 + next_random(&random) % 24, grain);
    if (seed % 3 == 0) {
        add(grain * (7 + next_random(&random) % 60), TW_F32, 0);
    }
    add(next_random(&random) % (40 * grain), TW_F32, TW_WEIGHT_IN_RAM);
    for (uint64_t count = next_random(&random) % 200; count > 0; count--) {
        add(next_random(&random) % TW_MIB, TW_F32, 0);
    }
    assert_ok(tw_needs_list(model.weights, model.count, options, needs, &err));
    for (size_t i = 0; i < needs->count; i++) {
        tw_need *need = &needs->of[i];
        bool odd = need->bytes <= grain && next_random(&random) % 4 < seed % 5;
        need->remote = odd && seed % 4 == 0;
        need->verbatim = !odd || seed % 4 == 0;
        need->stored = need->verbatim ? need->bytes : need->bytes * (seed % 4) / 2;
    }
}

/* Between any two limits, what we hold grows by at most three quarters of the difference, and the
 * few weights that cannot be held in part. */
static void a_higher_limit_leaves_more_free(void **state) {
    (void)state;
    for (uint64_t seed = 1; seed <= 160; seed++) {
        uint64_t grain = TW_MIB << seed % 6;
        tw_options options = {.host_mode = seed % 13 ? TW_HOST_AUTO : TW_HOST_STREAM,
                              .device_budget = seed % 7 ? 0 : 120 * grain};
        tw_needs needs;
        add_random_model(seed, grain, &needs, &options);
        options.only_marked = true;
        tw_plan least = tw_plan_solve(&needs, &options, (tw_means){.ranks = 1}).plan;
        /* On the host, a weight far larger than the rest takes its room in the window anyway. */
        uint64_t step = 2 * grain + 4 * TW_MIB + (options.device_budget ? least.device_window : 0);
        int64_t most_free = INT64_MIN;
        for (uint64_t room = least.floor + 4 * TW_MIB; room < 5 * least.weights;
             room += room / 50) {
            tw_plan made = tw_plan_solve(&needs, &options, (tw_means){room, room, 1, false}).plan;
            assert_true(made.fits && made.ram + made.window <= room);
            int64_t left = (int64_t)(room / 4 * 3) - (int64_t)(made.ram + made.window);
            if (left + (int64_t)step < most_free) {
                fail_msg("seed %d holds too much in %s", (int)seed, tw_size_format(room).text);
            }
            most_free = left > most_free ? left : most_free;
        }
        tw_needs_free(&needs);
    }
}

static void wrong_arguments_are_refused(void **state) {
    (void)state;
    add_blocks(1, TW_F32);
    assert_int_equal(plan((tw_options){.host_mode = (tw_host_mode)9}), TW_ERR_ARGUMENT);
    tw_options unsized = {.host_budget = TW_GIB};
    assert_int_equal(tw_plan_make(NULL, 0, &unsized, &model.plan, NULL, &model.err),
                     TW_ERR_ARGUMENT);
    assert_contains(model.err.message, "TW_INIT");
    model.weights[model.count++] = (tw_weight){sizeof(tw_weight), .name = "a\033b"};
    assert_int_equal(plan((tw_options){0}), TW_ERR_ARGUMENT);
    assert_contains(model.err.message, "a\\x1bb (number 2) has no recipe");
    model.weights[0].size = 0;
    assert_int_equal(plan((tw_options){0}), TW_ERR_ARGUMENT);
    clear();
    assert_int_equal(plan((tw_options){0}), TW_OK);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(the_order_is_a_permutation_with_even_prefixes),
        scratch_test(the_floor_fits_and_a_byte_less_is_explained),
        scratch_test(the_window_does_not_grow_with_the_blocks),
        scratch_test(a_far_larger_weight_is_held_in_place_of_a_larger_window),
        scratch_test(staying_needs_a_wide_margin_and_no_other_rank),
        scratch_test(copies_start_where_the_model_is_half_the_room),
        scratch_test(a_spill_is_planned_only_where_it_saves_reads),
        scratch_test(random_plans_stay_within_their_budgets),
        scratch_test(the_window_holds_two_blocks_where_that_is_cheap),
        scratch_test(too_many_weights_for_mappings_stay_in_ram),
        scratch_test(a_gpu_budget_leaves_a_reserve_and_a_model_stays_in_most_of_it),
        scratch_test(resident_selects_leading_blocks_or_names),
        scratch_test(small_weights_yield_to_the_gpus_floor_and_fixed_ones_raise_it),
        scratch_test(a_higher_limit_leaves_more_free),
        scratch_test(wrong_arguments_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
