/* How the engine shares the room under a limit: with neighbours, among components, among ranks. */
#include "base/util.h"
#include "host/peers.h"
#include "os/os.h"
#include "support/testing.h"
#include "support/toy.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#define FILE_NAME "toy.safetensors"

/* The margin on a machine of 1 GiB is 32 MiB. Its counters ignore what the engine holds. */
static void leave_room(uint64_t mib) {
    fake_machine(1024, 1024 - 32 - mib);
}

#define assert_soon(condition)                                                                     \
    do {                                                                                           \
        for (double end = tw_now() + 20; !(condition); usleep(5000)) {                             \
            assert_true(tw_now() < end);                                                           \
        }                                                                                          \
    } while (0)

static void the_kept_set_gives_way_and_comes_back(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 1100, 16, TOY_STORED);
    leave_room(24);
    tw_model *model = toy_open(made, (tw_options){0});
    toy_pass(made, model);
    assert_int_equal(stats_of(model).mapped, made->stored);
    leave_room(0);
    assert_soon(stats_of(model).mapped == 0);
    assert_true(toy_pass(made, model) >= made->stored - 2 * made->bytes[0]);
    assert_in_range(stats_of(model).window, 1, tw_model_plan(model)->floor);
    leave_room(24);
    assert_soon(toy_pass(made, model) == 0);
    assert_int_equal(stats_of(model).mapped, made->stored);
    assert_soon(toy_pass(made, model) == 0 && stats_of(model).window == 0);
    tw_model_close(model);
    toy_free(made);
}

static size_t count_mapped(tw_model *model, size_t first, size_t end) {
    size_t count = 0;
    for (size_t i = first; i < end; i++) {
        count += tw_model_home(model, i) == TW_HOME_MAPPED;
    }
    return count;
}

static void room_goes_to_the_component_that_is_reused(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 1100, 24, TOY_STORED);
    for (size_t i = 0; i < made->count; i++) {
        made->weights[i].component = (unsigned)(i / 8);
    }
    tw_model *model = toy_open(made, (tw_options){.host_budget = 18 * TW_MIB});
    for (int prompt = 0; prompt < 3; prompt++) {
        toy_run(made, model, 0, 8);
        for (int step = 0; step < 4; step++) {
            toy_run(made, model, 8, 16);
            assert_int_equal(count_mapped(model, 8, 16), 8);
        }
        toy_run(made, model, 16, 24);
        assert_int_equal(count_mapped(model, 8, 16), 8);
    }
    /* Two that take turns settle, and one that is left behind gives way. */
    for (int turn = 0; turn < 8; turn++) {
        toy_run(made, model, turn % 2 ? 0 : 16, turn % 2 ? 8 : 24);
        assert_true(turn < 4 || count_mapped(model, 16, 24) == 8);
    }
    tw_model_close(model);
    toy_free(made);
}

static void weights_that_passes_skip_give_way(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 1100, 20, TOY_STORED);
    tw_model *model = toy_open(made, (tw_options){.host_budget = 18 * TW_MIB});
    toy_run(made, model, 0, 12);
    for (int token = 0; token < 16; token++) {
        toy_run(made, model, 12, 20);
    }
    assert_int_equal(toy_run(made, model, 12, 20), 0);
    tw_model_close(model);
    toy_free(made);
}

static void an_idle_model_gives_way_to_one_that_runs(void **state) {
    (void)state;
    toy *encoder = toy_uniform("encoder.safetensors", 2200, 16, TOY_NARROWED);
    toy *denoiser = toy_uniform("denoiser.safetensors", 1100, 24, TOY_STORED);
    leave_room(28);
    tw_model *first = toy_open(encoder, (tw_options){0});
    tw_model *second = toy_open(denoiser, (tw_options){0});
    toy_pass(encoder, first);
    assert_true(stats_of(first).window > 0);
    assert_soon(toy_pass(denoiser, second) == 0 && stats_of(first).window == 0);
    assert_in_range(stats_of(first).mapped + stats_of(second).mapped, 0, 28 * TW_MIB);
    tw_model_close(first);
    tw_model_close(second);
    toy_free(encoder);
    toy_free(denoiser);
}

static void the_windows_of_all_models_share_half_the_room(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 1100, 16, TOY_STORED);
    leave_room(24);
    tw_model *models[4];
    for (size_t i = 0; i < TW_COUNT(models); i++) {
        models[i] = toy_open(made, (tw_options){.host_mode = TW_HOST_STREAM});
    }
    uint64_t windows = 0;
    for (size_t i = 0; i < TW_COUNT(models); i++) {
        toy_use(made, models[i], 0);
        assert_true(tw_model_plan(models[i])->window > 11 * TW_MIB);
        windows += stats_of(models[i]).window;
    }
    /* These counters ignore what is held, so the room seems to grow by as much. */
    assert_in_range(windows, 8 * TW_MIB, 20 * TW_MIB);
    for (size_t i = 0; i < TW_COUNT(models); i++) {
        tw_model_close(models[i]);
    }
    toy_free(made);
}

static tw_seat sit(uint64_t weights, uint64_t mib) {
    tw_seat seat = tw_seat_take(&(tw_limits){0});
    const uint64_t figures[TW_FIGURES] = {mib * TW_MIB, 2 * mib * TW_MIB, 3 * mib * TW_MIB,
                                          4 * mib * TW_MIB, weights};
    tw_seat_post(&seat, figures);
    return seat;
}

static void peers_see_each_others_figures(void **state) {
    (void)state;
    leave_room(100);
    tw_seat seats[] = {sit(7, 1), sit(7, 10), sit(8, 100), sit(8, 100), sit(9, 1000)};
    tw_peers peers = tw_seat_look(&seats[0]);
    assert_true(peers.count == 4 && peers.replicas == 1 && peers.sets == 2);
    assert_true(peers.held == 1210 * TW_MIB && peers.floor == 3630 * TW_MIB);
    assert_int_equal(peers.kept, 4400 * TW_MIB);
    tw_seat_post(&seats[4], (uint64_t[TW_FIGURES]){0});
    tw_seat_leave(&seats[1]);
    peers = tw_seat_look(&seats[0]);
    assert_true(peers.count == 3 && peers.replicas == 0 && peers.held == 200 * TW_MIB);
    for (size_t i = 0; i < TW_COUNT(seats); i++) {
        tw_seat_leave(&seats[i]);
    }
}

/* A rank that opens a model and then waits to be killed. */
static pid_t start_rank(const toy *made) {
    int opened[2];
    assert_int_equal(pipe(opened), 0);
    pid_t child = fork();
    if (child == 0) {
        tw_model *model;
        tw_options options = {sizeof options, .host_mode = TW_HOST_MMAP};
        if (tw_model_open(made->weights, made->count, &options, &model, NULL) == TW_OK &&
            close(opened[1]) == 0) {
            sleep(60);
        }
        _exit(1);
    }
    char end;
    assert_int_equal(close(opened[1]), 0);
    assert_int_equal(read(opened[0], &end, 1), 0);
    assert_int_equal(close(opened[0]), 0);
    return child;
}

static void kill_rank(pid_t rank) {
    assert_int_equal(kill(rank, SIGKILL), 0);
    assert_int_equal(waitpid(rank, NULL, 0), rank);
}

static void ranks_share_the_room_until_one_dies(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 1100, 16, TOY_STORED);
    toy *other = toy_uniform("other.safetensors", 1100, 8, TOY_STORED);
    leave_room(200);
    pid_t replica = start_rank(made);
    tw_model *model = toy_open(made, (tw_options){0});
    assert_int_equal(tw_model_plan(model)->mapped, made->stored);
    assert_false(tw_model_plan(model)->stays);
    tw_model_close(model);
    kill_rank(replica);

    pid_t strangers[] = {start_rank(other), start_rank(other), start_rank(other)};
    model = toy_open(made, (tw_options){0});
    assert_in_range(tw_model_plan(model)->budget, 49 * TW_MIB, 50 * TW_MIB);
    tw_model_close(model);
    for (size_t i = 0; i < TW_COUNT(strangers); i++) {
        kill_rank(strangers[i]);
    }
    model = toy_open(made, (tw_options){0});
    assert_int_equal(tw_model_plan(model)->budget, 200 * TW_MIB);
    assert_true(tw_model_plan(model)->stays);
    tw_model_close(model);

    /* Ranks that have not started are given room, but never at the price of a refusal. */
    leave_room(16);
    model = toy_open(made, (tw_options){.ranks = 4});
    assert_in_range(tw_model_plan(model)->window, 1, 2 * TW_MIB);
    tw_model_close(model);
    model = toy_open(made, (tw_options){.ranks = 64});
    toy_pass(made, model);
    tw_model_close(model);
    toy_free(made);
    toy_free(other);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(the_kept_set_gives_way_and_comes_back),
        scratch_test(room_goes_to_the_component_that_is_reused),
        scratch_test(weights_that_passes_skip_give_way),
        scratch_test(an_idle_model_gives_way_to_one_that_runs),
        scratch_test(the_windows_of_all_models_share_half_the_room),
        scratch_test(peers_see_each_others_figures),
        scratch_test(ranks_share_the_room_until_one_dies),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
