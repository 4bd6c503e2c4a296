/* Experts: slices of stacks, what is read ahead for them, and which ones are kept. */
#include "base/util.h"
#include "recipe/recipe.h"
#include "support/testing.h"
#include "support/toy.h"

#define FILE_NAME "toy.safetensors"

enum {
    DENSE = 2,
    STACKS = 2,
    EXPERTS = 32,
    KIB = 64, /* of an expert */
    ROWS = KIB
};

static tw_error err;

/* Some ordinary weights, and then stacks. */
static toy *mixture(toy_form form) {
    const unsigned kib[DENSE + STACKS] = {200, 200, EXPERTS * KIB, EXPERTS * KIB};
    toy *made = toy_new(FILE_NAME, kib, TW_COUNT(kib), form);
    for (tw_weight *weight = made->weights + DENSE; weight < made->weights + made->count;
         weight++) {
        tw_recipe *flat = weight->recipe;
        const uint64_t shape[] = {EXPERTS, ROWS, TOY_COLUMNS};
        const uint64_t strides[] = {(uint64_t)ROWS * TOY_COLUMNS, TOY_COLUMNS, 1};
        assert_ok(tw_recipe_view(flat, 3, shape, strides, 0, &weight->recipe, &err));
        tw_recipe_free(flat);
        weight->flags = TW_WEIGHT_STACKED;
        weight->chance = 4.0 / EXPERTS;
    }
    return made;
}

/* A token that uses experts `first` to `end` of each stack. Returns the experts that it read. */
static uint64_t token(const toy *made, tw_model *model, size_t first, size_t end) {
    uint64_t before = stats_of(model).expert_reads;
    toy_run(made, model, 0, DENSE);
    for (size_t stack = DENSE; stack < made->count; stack++) {
        size_t indices[EXPERTS];
        for (size_t i = first; i < end; i++) {
            indices[i] = tw_model_expert(model, stack, i);
        }
        assert_ok(tw_model_expect(model, indices + first, end - first, &err));
        for (size_t i = first; i < end; i++) {
            uint64_t bytes = made->bytes[stack] / EXPERTS;
            tw_lease *lease;
            assert_ok(tw_model_acquire(model, indices[i], &lease, &err));
            assert_memory_equal(tw_lease_data(lease), (char *)made->expected[stack] + i * bytes,
                                bytes);
            tw_lease_release(lease);
        }
    }
    return stats_of(model).expert_reads - before;
}

static void every_home_gives_the_bytes_and_a_prompt_reads_each_expert_once(void **state) {
    (void)state;
    for (toy_form form = TOY_STORED; form <= TOY_NARROWED; form++) {
        toy *made = mixture(form);
        for (unsigned run = 0; run < 8; run++) {
            tw_host_mode mode = (tw_host_mode)(run % 4);
            uint64_t budget = run < 4 && mode != TW_HOST_PINNED ? 1500 * TW_KIB : 0;
            tw_model *model =
                toy_open(made, (tw_options){.host_budget = budget, .host_mode = mode});
            assert_in_range(token(made, model, 3, 7), 0, STACKS * 4);
            assert_in_range(token(made, model, 0, EXPERTS), 0, STACKS * EXPERTS);
            if (!budget) {
                toy_use(made, model, DENSE);
            }
            assert_int_equal(tw_model_expert(model, DENSE, EXPERTS), SIZE_MAX);
            assert_int_equal(tw_model_expert(model, 0, 0), SIZE_MAX);
            assert_ok(
                tw_model_expect(model, (size_t[]){tw_model_expert(model, DENSE, 1)}, 1, &err));
            tw_model_close(model);
        }
        toy_free(made);
    }
}

static void the_floor_has_no_room_for_a_stack(void **state) {
    (void)state;
    toy *made = mixture(TOY_STORED);
    tw_plan plan = TW_INIT(tw_plan);
    tw_options options = {.size = sizeof options, .host_mode = TW_HOST_STREAM};
    assert_ok(tw_plan_make(made->weights, made->count, &options, &plan, NULL, &err));
    assert_in_range(plan.floor, 200 * TW_KIB, 256 * TW_KIB);
    assert_int_equal(plan.experts, TW_KIB * STACKS * EXPERTS * KIB);
    assert_int_equal(plan.read_per_pass - plan.read_per_token, plan.experts / 8 * 7);
    tw_model *model = toy_open(made, (tw_options){.host_budget = plan.floor});
    assert_int_equal(token(made, model, 0, EXPERTS), STACKS * EXPERTS);
    tw_lease *lease;
    assert_int_equal(tw_model_acquire(model, DENSE, &lease, &err), TW_ERR_BUDGET);
    tw_model_close(model);
    toy_free(made);
}

static void the_kept_experts_follow_use_and_outlast_a_prompt(void **state) {
    (void)state;
    toy *made = mixture(TOY_STORED);
    tw_model *model = toy_open(made, (tw_options){.host_budget = 2600 * TW_KIB});
    for (size_t first = 0; first < EXPERTS; first += 8) {
        for (int i = 0; i < 30; i++) {
            token(made, model, first, first + 4);
        }
        assert_int_equal(token(made, model, first, first + 4), 0);
        token(made, model, 0, EXPERTS);
        assert_int_equal(token(made, model, first, first + 4), 0);
        assert_int_equal(tw_model_home(model, 0), TW_HOME_MAPPED);
        assert_in_range(stats_of(model).mapped, TW_KIB * 8 * KIB, 1300 * TW_KIB);
    }
    /* Plain LRU would keep none of a cycle. */
    uint64_t kept = (stats_of(model).mapped - 400 * TW_KIB) / (KIB * TW_KIB);
    for (int i = 0; i < 20; i++) {
        assert_int_equal(token(made, model, 0, EXPERTS), (uint64_t)STACKS * EXPERTS - kept);
    }
    tw_model_close(model);
    toy_free(made);
}

static void kept_experts_give_way_when_the_room_falls(void **state) {
    (void)state;
    fake_machine(64, 40);
    toy *made = mixture(TOY_STORED);
    tw_model *model = toy_open(made, (tw_options){0});
    token(made, model, 0, EXPERTS);
    assert_int_equal(token(made, model, 0, EXPERTS), 0);
    fake_machine(64, 60);
    for (int i = 0; i < 20000 && stats_of(model).mapped; i++) {
        token(made, model, 0, 1);
    }
    assert_int_equal(stats_of(model).mapped, 0);
    tw_model_close(model);
    toy_free(made);
}

static void a_slice_of_neighbours_in_the_file_needs_no_copy(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 8, 1, TOY_STORED);
    const uint64_t shape[] = {1, 4, TOY_COLUMNS};
    const uint64_t strides[] = {0, TOY_COLUMNS, 1};
    for (uint64_t swapped = 0; swapped < 2; swapped++) {
        tw_recipe *halves[2], *joined, *slice;
        for (uint64_t i = 0; i < 2; i++) {
            assert_ok(tw_recipe_view(made->weights->recipe, 3, shape, strides, i * 4 * TOY_COLUMNS,
                                     &halves[i ^ swapped], &err));
        }
        assert_ok(tw_recipe_join(halves, 2, 1, &joined, &err));
        assert_int_equal(tw_recipe_slice(joined, 1, &slice, &err), TW_ERR_ARGUMENT);
        assert_ok(tw_recipe_slice(joined, 0, &slice, &err));
        assert_int_equal(tw_recipe_is_as_stored(slice), !swapped);
        char bytes[8 << 10];
        assert_ok(tw_recipe_read(slice, 0, sizeof bytes / 4, bytes, &err));
        assert_memory_equal(bytes + swapped * sizeof bytes / 2, made->expected[0],
                            sizeof bytes / 2);
        tw_recipe_free(halves[0]);
        tw_recipe_free(halves[1]);
        tw_recipe_free(joined);
        tw_recipe_free(slice);
    }
    toy_free(made);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(every_home_gives_the_bytes_and_a_prompt_reads_each_expert_once),
        scratch_test(the_floor_has_no_room_for_a_stack),
        scratch_test(the_kept_experts_follow_use_and_outlast_a_prompt),
        scratch_test(kept_experts_give_way_when_the_room_falls),
        scratch_test(a_slice_of_neighbours_in_the_file_needs_no_copy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
