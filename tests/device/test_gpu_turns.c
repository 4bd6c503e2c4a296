/* Groups on the simulated GPU, uploads to the caller's memory, and who is resident when. */
#include "rig.h"

#include "base/util.h"
#include "os/os.h"

#include <stdlib.h>
#include <unistd.h>

#define COUNT 24
#define EACH (1280 * TW_KIB)
#define HOST (12 * TW_MIB)

static tw_error err;

/* A caller that only obeys, on a GPU of `capacity` bytes. */
typedef struct caller {
    toy *made;
    tw_device *device;
    tw_model *model;
    char *window, *own[COUNT];
    uint8_t states[COUNT];
    uint64_t capacity, window_bytes;
} caller;

/* The first `first` weights are component 0, and the others component 1. */
static caller with_components(size_t first, toy_form form) {
    caller self = {toy_uniform("model.safetensors", EACH / TW_KIB, COUNT, form),
                   .capacity = 1000 * EACH};
    for (size_t i = first; i < COUNT; i++) {
        self.made->weights[i].component = 1;
    }
    return self;
}

static void start(caller *self, tw_options options) {
    options.host_budget = options.host_budget ? options.host_budget : HOST;
    assert_ok(tw_device_open(0, options.host_budget, &self->device, &err));
    options.device = self->device;
    self->model = toy_open(self->made, options);
}

static void stop(caller *self) {
    tw_model_close(self->model);
    assert_int_equal(wrong_kernels(), 0);
    for (size_t i = 0; i < COUNT; i++) {
        free(self->own[i]);
    }
    free(self->window);
    tw_device_close(self->device);
    toy_free(self->made);
}

static size_t residents(const caller *self, size_t first, size_t end) {
    size_t count = 0;
    for (size_t i = first; i < end; i++) {
        count += self->own[i] != NULL;
    }
    return count;
}

static uint64_t held(const caller *self) {
    uint64_t bytes = self->window_bytes;
    for (size_t i = 0; i < COUNT; i++) {
        bytes += self->own[i] ? self->made->bytes[i] : 0;
    }
    return bytes;
}

static tw_turn turn(caller *self, tw_turn_cause why, int component, uint64_t wanted) {
    tw_turn asked = {sizeof asked, why, component, tw_less(self->capacity, held(self)),
                     .wanted = wanted};
    assert_ok(tw_model_turn(self->model, &asked, self->states, &err));
    assert_int_equal(wrong_kernels(), 0);
    size_t indices[COUNT] = {0}, count = 0;
    void *to[COUNT] = {0};
    for (size_t i = 0; i < COUNT; i++) {
        if (!self->states[i]) {
            free(self->own[i]);
            self->own[i] = NULL;
        } else if (!self->own[i]) {
            assert_int_equal(why, TW_TURN_BEGIN);
            to[count] = self->own[i] = calloc(EACH, 1);
            indices[count++] = i;
        }
    }
    if (asked.window && !self->window) {
        self->window = malloc(self->window_bytes = asked.window);
        assert_ok(tw_model_set_window(self->model, self->window, asked.window, NULL, &err));
    }
    assert_ok(tw_model_upload(self->model, indices, to, count, NULL, &err));
    assert_true(held(self) <= tw_model_plan(self->model)->device_budget);
    assert_int_equal(stats_of(self->model).device, held(self));
    return asked;
}

/* Runs weights `first` to `end` as one block, of which the streamed ones are a group. */
static void run_block(caller *self, size_t first, size_t end, void *stream) {
    size_t indices[COUNT] = {0}, count = 0;
    for (size_t i = first; i < end; i++) {
        indices[count] = i;
        count += !self->own[i];
    }
    void *addresses[COUNT];
    tw_lease *lease;
    assert_ok(
        tw_model_acquire_group(self->model, indices, count, 0, stream, addresses, &lease, &err));
    for (size_t i = first, next = 0; i < end; i++) {
        const void *at = self->own[i] ? self->own[i] : addresses[next++];
        launch_check(stream, at, self->made->expected[i], self->made->bytes[i]);
    }
    tw_lease_release(lease);
}

static void run(caller *self, size_t first, size_t end) {
    for (size_t i = first; i < end; i++) {
        run_block(self, i, i + 1, sim_side_stream(0));
    }
}

static void a_group_costs_one_wait_and_one_event(void **state) {
    (void)state;
    caller gpu = with_components(COUNT, TOY_MIXED);
    start(&gpu, (tw_options){.device_budget = 4 * EACH, .resident = "0"});
    turn(&gpu, TW_TURN_BEGIN, 0, 0);
    for (uint64_t seed = 0; seed < 3; seed++) {
        simulate((sim_settings){.seed = seed});
        for (size_t first = 0; first < COUNT; first += 3) {
            run_block(&gpu, first, first + 3, sim_side_stream((int)(first % 2)));
        }
        sim_order_counts order;
        sim_count_order(&order);
        assert_in_range(order.waits, seed ? 0 : 1, COUNT / 3);
        assert_int_equal(order.records, COUNT / 3);
        assert_int_equal(order.timed_records, 2 * order.waits);
    }
    stop(&gpu);
}

static void widened_bytes_count_against_a_roomy_group(void **state) {
    (void)state;
    caller gpu = with_components(COUNT, TOY_STORED);
    gpu.made->weights[1].widened = 2 * EACH;
    start(&gpu, (tw_options){.device_budget = 4 * EACH, .resident = "0"});
    turn(&gpu, TW_TURN_BEGIN, 0, 0);
    for (size_t index = 0; index < 2; index++) {
        void *address;
        tw_lease *lease;
        assert_ok(tw_model_acquire_group(gpu.model, &index, 1, TW_GROUP_IF_ROOMY, NULL, &address,
                                         &lease, &err));
        assert_int_equal(lease != NULL, index == 0);
        tw_lease_release(lease);
    }
    stop(&gpu);
}

static void stalls_count_a_streams_wait_once_it_has_ended(void **state) {
    (void)state;
    caller gpu = with_components(COUNT, TOY_STORED);
    start(&gpu, (tw_options){.host_budget = TW_GIB, .device_budget = 4 * EACH, .resident = "0"});
    turn(&gpu, TW_TURN_BEGIN, 0, 0);
    run_block(&gpu, 0, 3, NULL);
    double before = stats_of(gpu.model).stall_seconds;
    assert_true(sim_is_target(gpu.window, 1));
    sim_finish(NULL);
    double waited = stats_of(gpu.model).stall_seconds - before;
    assert_in_range((uint64_t)(waited * 1e9), 3 * EACH - 100, 3 * EACH + 100);
    stop(&gpu);
}

static void an_upload_follows_the_streams_work_and_has_arrived_when_it_returns(void **state) {
    (void)state;
    static const char zeros[4096];
    caller gpu = with_components(COUNT, TOY_MIXED);
    start(&gpu, (tw_options){.host_budget = 60 * TW_MIB, .device_free = 100 * EACH});
    assert_true(tw_model_plan(gpu.model)->stays);
    size_t indices[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        indices[i] = i;
        gpu.own[i] = calloc(EACH, 1);
        launch_check(sim_side_stream(1), gpu.own[i], zeros, sizeof zeros);
    }
    assert_ok(
        tw_model_upload(gpu.model, indices, (void **)gpu.own, COUNT, sim_side_stream(1), &err));
    for (size_t i = 0; i < COUNT; i++) {
        assert_int_equal(memcmp(gpu.own[i], gpu.made->expected[i], gpu.made->bytes[i]), 0);
    }
    tw_stats stats = stats_of(gpu.model);
    assert_true(stats.bytes_copied == gpu.made->total && stats.device == gpu.made->total);
    assert_int_equal(stats.ram + stats.mapped + stats.streamed, 0);
    stop(&gpu);
}

static void a_failed_upload_leaves_no_copy_under_way(void **state) {
    (void)state;
    caller gpu = with_components(COUNT, TOY_STORED);
    start(&gpu, (tw_options){.device_free = 100 * EACH});
    void *to[] = {gpu.own[0] = malloc(EACH), gpu.own[1] = malloc(EACH), NULL};
    const size_t indices[] = {0, 1, 2};
    assert_int_equal(tw_model_upload(gpu.model, indices, to, 3, NULL, &err), TW_ERR_ARGUMENT);
    assert_int_equal(truncate("model.safetensors", EACH * 3 / 2), 0);
    assert_int_equal(tw_model_upload(gpu.model, indices, to, 2, NULL, &err), TW_ERR_CHECKPOINT);
    assert_false(sim_is_target(to[0], EACH) || sim_is_target(to[1], EACH));
    assert_int_equal(stats_of(gpu.model).device, 0);
    stop(&gpu);
}

static void residents_are_neither_read_ahead_nor_kept_until_they_come_back(void **state) {
    (void)state;
    caller gpu = with_components(COUNT, TOY_STORED);
    start(&gpu, (tw_options){.host_budget = 60 * TW_MIB,
                             .host_mode = TW_HOST_MMAP,
                             .device_budget = 18 * EACH});
    turn(&gpu, TW_TURN_BEGIN, 0, 0);
    size_t streamed = COUNT - residents(&gpu, 0, COUNT);
    assert_int_equal(streamed * EACH, tw_model_plan(gpu.model)->copy_per_pass);
    run(&gpu, 0, COUNT);
    run(&gpu, 0, COUNT);
    tw_stats stats = stats_of(gpu.model);
    assert_true(stats.bytes_read == gpu.made->total && stats.mapped == streamed * EACH);
    assert_in_range(stats.bytes_copied, (COUNT + streamed) * EACH,
                    (COUNT + streamed) * EACH + gpu.window_bytes);
    for (int round = 0; round < 3; round++) {
        turn(&gpu, TW_TURN_SHORT, -1, 0);
        assert_int_equal(residents(&gpu, 0, COUNT), 0);
        turn(&gpu, TW_TURN_BEGIN, 0, 0);
    }
    assert_int_equal(stats_of(gpu.model).bytes_read, (2 * (size_t)COUNT - streamed) * EACH);
    stop(&gpu);
}

static void an_idle_component_keeps_what_fits_beside_the_one_that_runs(void **state) {
    (void)state;
    caller gpu = with_components(20, TOY_STORED);
    gpu.made->weights[3].flags = TW_WEIGHT_IN_RAM;
    start(&gpu, (tw_options){.device_budget = 16 * EACH});
    assert_int_equal(turn(&gpu, TW_TURN_BEGIN, 0, 0).lacks, 0);
    size_t most = residents(&gpu, 0, 20);
    assert_true(most * EACH == tw_model_plan(gpu.model)->device && !residents(&gpu, 20, COUNT));
    run(&gpu, 0, 20);
    size_t last = 19;
    while (!gpu.own[last]) {
        last--;
    }
    gpu.states[last] = TW_STATE_UNMOVABLE;
    turn(&gpu, TW_TURN_BEGIN, 1, 0);
    assert_true(residents(&gpu, 20, COUNT) == 4 && residents(&gpu, 0, 20) == most - 4);
    run(&gpu, 0, COUNT);

    /* Room that the second component once needed is made again before it runs. */
    turn(&gpu, TW_TURN_SHORT, 1, 0);
    assert_true(residents(&gpu, 0, COUNT) == 6 && gpu.own[3]);
    assert_int_equal(gpu.states[last], TW_STATE_UNMOVABLE);
    turn(&gpu, TW_TURN_BEGIN, 0, 0);
    assert_int_equal(residents(&gpu, 0, 20), most);
    turn(&gpu, TW_TURN_BEGIN, 1, 0);
    assert_int_equal(residents(&gpu, 0, COUNT), 6);
    stop(&gpu);
}

static void a_whole_model_gets_a_window_when_weights_give_way_for_good(void **state) {
    (void)state;
    caller gpu = with_components(COUNT, TOY_STORED);
    gpu.capacity = 32 * EACH;
    start(&gpu, (tw_options){.device_free = gpu.capacity});
    assert_false(tw_model_plan(gpu.model)->stays);
    tw_turn begun = turn(&gpu, TW_TURN_BEGIN, 0, 0);
    assert_true(residents(&gpu, 0, COUNT) == COUNT && !begun.window && begun.low == 2 * EACH);
    assert_true(turn(&gpu, TW_TURN_SHORT, 0, 0).window >= 3 * EACH);
    assert_in_range(residents(&gpu, 0, COUNT), 20, 21);
    run(&gpu, 0, COUNT);
    turn(&gpu, TW_TURN_ROOM, 0, 16 * EACH);
    assert_in_range(gpu.capacity - held(&gpu), 16 * EACH, 17 * EACH);
    size_t left = residents(&gpu, 0, COUNT);
    assert_int_equal(turn(&gpu, TW_TURN_BEGIN, 0, 0).lacks, 0);
    assert_int_equal(residents(&gpu, 0, COUNT), left);
    for (size_t i = 0; i + 4 <= COUNT; i++) {
        assert_true(residents(&gpu, i, i + 4) > 0);
    }
    run(&gpu, 0, COUNT);
    stop(&gpu);
}

static void what_a_neighbour_takes_is_lacking_and_comes_back(void **state) {
    (void)state;
    caller gpu = with_components(COUNT, TOY_STORED);
    start(&gpu, (tw_options){.device_free = 24 * EACH});
    const tw_plan *plan = tw_model_plan(gpu.model);
    gpu.capacity = 12 * EACH;
    tw_turn begun = turn(&gpu, TW_TURN_BEGIN, 0, 0);
    assert_in_range(gpu.capacity - held(&gpu), 3 * EACH, 4 * EACH);
    assert_in_range(begun.low, 1, (gpu.capacity - held(&gpu)) / 2);
    gpu.capacity += begun.lacks - 1;
    assert_int_equal(turn(&gpu, TW_TURN_BEGIN, 0, 0).lacks, 1);
    gpu.capacity++;
    turn(&gpu, TW_TURN_BEGIN, 0, 0);
    assert_int_equal(residents(&gpu, 0, COUNT) * EACH, plan->device);
    assert_int_equal(turn(&gpu, TW_TURN_ROOM, -1, gpu.capacity).low, 0);
    assert_int_equal(residents(&gpu, 0, COUNT), 0);
    turn(&gpu, TW_TURN_BEGIN, 0, 0);
    assert_int_equal(residents(&gpu, 0, COUNT) * EACH, plan->device);

    /* A model that is opened again learns what is there. */
    tw_model_close(gpu.model);
    gpu.model =
        toy_open(gpu.made,
                 (tw_options){.host_budget = HOST, .device = gpu.device, .device_free = 24 * EACH});
    assert_ok(tw_model_set_window(gpu.model, gpu.window, gpu.window_bytes, NULL, &err));
    turn(&gpu, TW_TURN_BEGIN, 0, 0);
    assert_int_equal(stats_of(gpu.model).bytes_copied, 0);
    stop(&gpu);
}

static void an_edit_of_the_callers_memory_replaces_what_was_read_ahead(void **state) {
    (void)state;
    caller gpu = with_components(COUNT, TOY_STORED);
    tw_recipe_free(gpu.made->weights[1].recipe);
    gpu.made->weights[1] =
        (tw_weight){sizeof(tw_weight), "edited", .memory = gpu.made->expected[1], .bytes = EACH};
    start(&gpu, (tw_options){.device_budget = 4 * EACH, .resident = "0"});
    turn(&gpu, TW_TURN_BEGIN, 0, 0);
    run(&gpu, 0, 1);
    for (double end = tw_now() + 20; stats_of(gpu.model).bytes_copied < 3 * EACH; usleep(1000)) {
        assert_true(tw_now() < end);
    }
    memset(gpu.made->expected[1], 5, EACH);
    tw_model_forget(gpu.model, 1);
    run(&gpu, 1, 3);
    stop(&gpu);
}

static void wrong_input_is_named(void **state) {
    (void)state;
    caller gpu = with_components(COUNT, TOY_STORED);
    start(&gpu,
          (tw_options){.host_mode = TW_HOST_STREAM, .device_budget = TW_GIB, .resident = "layers"});
    assert_true(tw_model_notice(gpu.model, &err));
    assert_string_equal(err.message,
                        "resident='layers' selects no weight; their names are like w12");
    tw_turn asked = {0};
    assert_int_equal(tw_model_turn(gpu.model, &asked, gpu.states, &err), TW_ERR_ARGUMENT);
    asked.size = sizeof asked;
    gpu.states[2] = 3;
    assert_int_equal(tw_model_turn(gpu.model, &asked, gpu.states, &err), TW_ERR_ARGUMENT);
    assert_contains(err.message, "given for w2");
    stop(&gpu);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        device_test(a_group_costs_one_wait_and_one_event),
        device_test(widened_bytes_count_against_a_roomy_group),
        device_test(stalls_count_a_streams_wait_once_it_has_ended),
        device_test(an_upload_follows_the_streams_work_and_has_arrived_when_it_returns),
        device_test(a_failed_upload_leaves_no_copy_under_way),
        device_test(residents_are_neither_read_ahead_nor_kept_until_they_come_back),
        device_test(an_idle_component_keeps_what_fits_beside_the_one_that_runs),
        device_test(a_whole_model_gets_a_window_when_weights_give_way_for_good),
        device_test(what_a_neighbour_takes_is_lacking_and_comes_back),
        device_test(an_edit_of_the_callers_memory_replaces_what_was_read_ahead),
        device_test(wrong_input_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
