/* What the engine lends, and how much it reads and holds for that. */
#include "base/util.h"
#include "os/os.h"
#include "support/checkpoints.h"
#include "support/testing.h"
#include "support/toy.h"

#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define FILE_NAME "toy.safetensors"

static uint64_t floor_of(const toy *made) {
    tw_plan plan = TW_INIT(tw_plan);
    tw_error err;
    assert_ok(tw_plan_make(made->weights, made->count, NULL, &plan, NULL, &err));
    return plan.floor;
}

static void assert_within_budget(tw_model *model, uint64_t budget) {
    tw_stats stats = stats_of(model);
    assert_in_range(stats.window + stats.ram + stats.mapped, 0, budget);
}

static void every_mode_and_budget_gives_the_bytes(void **state) {
    (void)state;
    const unsigned kib[] = {9000, 5000, 4100, 1, 3, 2, 700, 0, 64, 33, 2048, 100};
    toy *made = toy_new(FILE_NAME, kib, TW_COUNT(kib), TOY_MIXED);
    const uint64_t budgets[] = {floor_of(made), 14 * TW_MIB, 20 * TW_MIB, 64 * TW_MIB};
    const tw_host_mode modes[] = {TW_HOST_AUTO, TW_HOST_MMAP, TW_HOST_STREAM};
    for (size_t b = 0; b < TW_COUNT(budgets); b++) {
        for (size_t m = 0; m < TW_COUNT(modes); m++) {
            tw_model *model =
                toy_open(made, (tw_options){.host_budget = budgets[b], .host_mode = modes[m]});
            for (size_t use = 0; use < 2 * made->count; use++) {
                toy_use(made, model, use % made->count);
                assert_within_budget(model, modes[m] == TW_HOST_MMAP ? UINT64_MAX : budgets[b]);
            }
            tw_model_close(model);
        }
    }
    toy_free(made);
}

static void a_pass_reads_what_the_plan_says(void **state) {
    (void)state;
    for (toy_form form = TOY_STORED; form <= TOY_NARROWED; form++) {
        toy *made = toy_uniform(FILE_NAME, 1100, 32, form);
        tw_model *model = toy_open(made, (tw_options){.host_budget = made->total * 2 / 3});
        const tw_plan *plan = tw_model_plan(model);
        assert_true(plan->mapped && plan->streamed);
        toy_pass(made, model);
        assert_int_equal(stats_of(model).mapped, plan->mapped);
        assert_int_equal(stats_of(model).streamed, plan->streamed);
        uint64_t read = 0;
        for (int pass = 0; pass < 16; pass++) {
            read += toy_pass(made, model);
        }
        assert_in_range(read / 16, plan->read_per_pass * 95 / 100, plan->read_per_pass * 105 / 100);
        assert_int_equal(stats_of(model).bytes_written, 0);
        tw_model_close(model);
        toy_free(made);
    }
}

static void ample_room_is_read_once(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 1100, 12, TOY_MIXED);
    for (tw_host_mode mode = TW_HOST_AUTO; mode <= TW_HOST_MMAP; mode++) {
        tw_model *model = toy_open(made, (tw_options){.host_mode = mode, .spill_dir = "spill"});
        assert_int_equal(tw_model_home(model, 5),
                         mode == TW_HOST_MMAP ? TW_HOME_MAPPED : TW_HOME_RAM);
        assert_in_range(toy_pass(made, model), made->stored, made->stored * 21 / 20);
        assert_int_equal(toy_pass(made, model) + toy_pass(made, model), 0);
        assert_int_equal(stats_of(model).bytes_written, 0);
        tw_model_close(model);
    }
    toy_free(made);
}

static void read_ahead_learns_the_order(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 256, 24, TOY_STORED);
    tw_model *model =
        toy_open(made, (tw_options){.host_budget = 2 * TW_MIB, .host_mode = TW_HOST_STREAM});
    /* Weight 7 is tied, weight 3 comes twice in a row, and half are never used. */
    const size_t order[] = {20, 7, 3, 3, 15, 1, 22, 9, 7, 11, 5, 18, 13};
    uint64_t before = 0;
    for (int pass = 0; pass < 23; pass++) {
        before = pass == 3 ? stats_of(model).bytes_read : before;
        for (size_t i = 0; i < TW_COUNT(order); i++) {
            toy_use(made, model, order[i]);
        }
    }
    assert_in_range(stats_of(model).bytes_read - before, 0, (20 * 12 + 4) * made->bytes[0]);
    /* With time to spare, the next pass's first weight is there before it is asked for. */
    usleep(300000);
    double stalled = stats_of(model).stall_seconds;
    toy_use(made, model, order[0]);
    assert_true(stats_of(model).stall_seconds == stalled);
    tw_model_close(model);
    toy_free(made);
}

static void held_leases_overflow_and_then_are_refused(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 1100, 16, TOY_STORED);
    tw_model *model =
        toy_open(made, (tw_options){.host_budget = 8 * TW_MIB, .host_mode = TW_HOST_STREAM});
    tw_lease *held[8];
    for (size_t i = 0; i < 7; i++) {
        held[i] = toy_acquire(made, model, i);
        assert_within_budget(model, 8 * TW_MIB);
    }
    tw_error err;
    assert_int_equal(tw_model_acquire(model, 7, &held[7], &err), TW_ERR_BUDGET);
    assert_null(held[7]);
    assert_contains(err.message, "w7, with the 7.55 MiB of weights that the caller still holds");
    assert_contains(err.message, "Set it to 9MiB");
    tw_lease_release(held[0]);
    held[7] = toy_acquire(made, model, 7);
    tw_model_close(model);
    for (size_t i = 1; i < 8; i++) {
        assert_true(toy_matches(made, i, held[i]));
        tw_lease_release(held[i]);
    }
    toy_free(made);
}

static void closing_gives_back_threads_and_files(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 300, 6, TOY_MIXED);
    tw_model_close(toy_open(made, (tw_options){0})); /* a sanitizer may start a thread now */
    toy_free(made);
    usleep(20000);
    unsigned threads = count_entries("/proc/self/task");
    unsigned files = count_entries("/proc/self/fd");
    made = toy_uniform(FILE_NAME, 300, 6, TOY_MIXED);
    tw_model *model = toy_open(made, (tw_options){.host_mode = TW_HOST_MMAP});
    tw_lease *mapped = toy_acquire(made, model, 0);
    tw_lease *taken;
    tw_error err;
    assert_ok(tw_model_take(model, 3, &taken, &err));
    tw_model_close(model);
    assert_true(toy_matches(made, 0, mapped) && toy_matches(made, 3, taken));
    tw_lease_release(mapped);
    toy_free(made);
    usleep(20000); /* a joined thread stays listed for a moment */
    assert_int_equal(count_entries("/proc/self/task"), threads);
    assert_int_equal(count_entries("/proc/self/fd"), files);
    tw_lease_release(taken);
}

static void weights_start_where_a_mapping_would_put_them(void **state) {
    (void)state;
    static const uint32_t values[40000] = {1, 2, 3};
    const test_tensor tensors[] = {{"a", TW_U8, 1, {4}, values},
                                   {"b", TW_F32, 1, {16}, values},
                                   {"c", TW_F32, 1, {40000}, values},
                                   {"d", TW_U8, 1, {3}, values},
                                   {"e", TW_F32, 1, {40000}, values}};
    write_safetensors(FILE_NAME, tensors, TW_COUNT(tensors));
    tw_checkpoint *checkpoint = must_open(FILE_NAME);
    tw_error err;
    const unsigned flags[] = {0, TW_WEIGHT_ALIGNED, TW_WEIGHT_UNALIGNED};
    for (unsigned variant = 0; variant < 4 * TW_COUNT(flags); variant++) {
        for (size_t i = 0; i < TW_COUNT(tensors); i++) {
            const tw_tensor *tensor = tw_checkpoint_tensor(checkpoint, i);
            tw_weight weight = {sizeof weight, .flags = flags[variant / 4]};
            tw_options options = {sizeof options, .host_mode = (tw_host_mode)(variant % 4)};
            tw_model *model;
            tw_lease *lease;
            assert_ok(tw_recipe_stored(tensor, &weight.recipe, &err));
            assert_ok(tw_model_open(&weight, 1, &options, &model, &err));
            assert_ok(tw_model_acquire(model, 0, &lease, &err));
            uintptr_t address = (uintptr_t)tw_lease_data(lease);
            assert_int_equal(tw_recipe_describe(weight.recipe)->offset, tensor->offset);
            if (weight.flags == TW_WEIGHT_ALIGNED || (!weight.flags && i == 4)) {
                assert_int_equal(address % 16, 0);
            } else {
                assert_int_equal(address % 64, tensor->offset % 64);
            }
            assert_memory_equal(tw_lease_data(lease), values, tensor->bytes);
            tw_lease_release(lease);
            tw_model_close(model);
            tw_recipe_free(weight.recipe);
        }
    }
    tw_checkpoint_close(checkpoint);
}

static void taken_weights_are_the_callers_until_the_budget_ends(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 2048, 16, TOY_NARROWED);
    tw_model *model = toy_open(made, (tw_options){.once = true, .host_budget = 6 * TW_MIB});
    tw_lease *leases[16];
    tw_error err;
    size_t count = 0;
    while (tw_model_take(model, count, &leases[count], &err) == TW_OK) {
        assert_within_budget(model, 6 * TW_MIB);
        count++;
    }
    assert_in_range(count, 5, 7);
    assert_contains(err.message, "that the caller still holds");
    for (size_t i = 0; i < made->count; i++) {
        if (i >= count) {
            assert_ok(tw_model_take(model, i, &leases[i], &err));
        }
        assert_true(toy_matches(made, i, leases[i]));
        memset(tw_lease_data(leases[i]), 0xff, made->bytes[i]);
        tw_lease_release(leases[i]);
    }
    toy_use(made, model, 0);
    tw_model_close(model);
    model = toy_open(made, (tw_options){.once = true, .host_budget = 6 * TW_MIB});
    assert_in_range(toy_pass(made, model), made->stored, made->stored * 21 / 20);
    tw_model_close(model);
    toy_free(made);
}

static unsigned requests;

static ssize_t count_request(int fd, void *to, size_t bytes, off_t offset) {
    if (bytes % 4096 == 0) {
        requests++;
    }
    return pread(fd, to, bytes, offset);
}

static void small_weights_share_their_reads(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 2, 128, TOY_MIXED);
    tw_os.pread = count_request;
    tw_model *model = toy_open(made, (tw_options){0});
    tw_error err;
    for (size_t i = 0; i < made->count; i++) {
        tw_lease *lease;
        assert_ok(tw_model_take(model, i, &lease, &err));
        assert_true(toy_matches(made, i, lease));
        tw_lease_release(lease);
    }
    tw_model_close(model);
    assert_int_equal(requests, 1);
    toy_free(made);
}

static void rows_come_from_every_home(void **state) {
    (void)state;
    toy *made = toy_new(FILE_NAME, (unsigned[]){8000, 8000, 100}, 3, TOY_MIXED);
    made->weights[0].flags = made->weights[1].flags = TW_WEIGHT_BY_ROW;
    assert_in_range(floor_of(made), 0, 200 * TW_KIB);
    const int64_t rows[] = {7999, 0, 1, 2, 4000, 4000, 17};
    char got[TW_COUNT(rows) * 1024];
    tw_error err;
    for (tw_host_mode mode = TW_HOST_AUTO; mode <= TW_HOST_STREAM; mode++) {
        tw_model *model = toy_open(made, (tw_options){.host_mode = mode});
        for (size_t index = 0; index < 2; index++) {
            size_t width = made->bytes[index] / 8000;
            assert_ok(tw_model_read_rows(model, index, rows, TW_COUNT(rows), got, &err));
            for (size_t i = 0; i < TW_COUNT(rows); i++) {
                const char *row = (char *)made->expected[index] + (size_t)rows[i] * width;
                assert_memory_equal(got + i * width, row, width);
            }
        }
        if (mode == TW_HOST_STREAM) {
            assert_in_range(stats_of(model).bytes_read, 1, 100 * TW_KIB);
        }
        toy_pass(made, model);
        assert_int_equal(tw_model_read_rows(model, 0, (int64_t[]){-1}, 1, got, &err),
                         TW_ERR_ARGUMENT);
        assert_contains(err.message, "w0 has 8000 rows, and so no row -1");
        tw_model_close(model);
    }
    toy_free(made);
}

static void narrowed_weights_are_spilled_once_when_reused(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 2200, 16, TOY_NARROWED);
    for (size_t i = 4; i < made->count; i++) {
        made->weights[i].component = 1;
    }
    tw_model *model = toy_open(made, (tw_options){.host_budget = 8 * TW_MIB, .spill_dir = "to"});
    tw_error notice;
    assert_true(tw_model_notice(model, &notice));
    assert_contains(notice.message, "up to 17.2 MiB of temporary copies will be written to to");
    toy_pass(made, model);
    assert_int_equal(stats_of(model).bytes_written, 0);
    uint64_t read = 0;
    for (int pass = 0; pass < 12; pass++) {
        read = toy_run(made, model, 4, 16) + (pass > 4 ? read : 0);
    }
    assert_int_equal(stats_of(model).bytes_written, 12 * made->bytes[0]);
    assert_in_range(read / 8, 1, 11 * made->bytes[0]);
    assert_false(tw_model_notice(model, &notice));
    assert_int_equal(count_entries("to"), 2);
    tw_model_close(model);

    model = toy_open(made, (tw_options){.host_budget = 8 * TW_MIB, .spill_dir = FILE_NAME "/x"});
    toy_pass(made, model);
    toy_pass(made, model);
    assert_true(tw_model_notice(model, &notice) && tw_model_notice(model, &notice));
    assert_contains(notice.message, "converted again on every use: " FILE_NAME "/x");
    tw_model_close(model);
    toy_free(made);
}

static int say_nfs(int fd, struct statfs *info) {
    int result = fstatfs(fd, info);
    info->f_type = NFS_SUPER_MAGIC;
    return result;
}

static void remote_files_are_never_mapped(void **state) {
    (void)state;
    tw_os.fstatfs = say_nfs;
    toy *made = toy_uniform(FILE_NAME, 1100, 16, TOY_STORED);
    tw_model *model = toy_open(made, (tw_options){.host_budget = 12 * TW_MIB});
    toy_pass(made, model);
    tw_stats stats = stats_of(model);
    assert_int_equal(stats.mapped, 0);
    assert_in_range(stats.ram, 4 * TW_MIB, 6 * TW_MIB);
    tw_model_close(model);
    toy_free(made);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(every_mode_and_budget_gives_the_bytes),
        scratch_test(a_pass_reads_what_the_plan_says),
        scratch_test(ample_room_is_read_once),
        scratch_test(read_ahead_learns_the_order),
        scratch_test(held_leases_overflow_and_then_are_refused),
        scratch_test(closing_gives_back_threads_and_files),
        scratch_test(weights_start_where_a_mapping_would_put_them),
        scratch_test(taken_weights_are_the_callers_until_the_budget_ends),
        scratch_test(small_weights_share_their_reads),
        scratch_test(rows_come_from_every_home),
        scratch_test(narrowed_weights_are_spilled_once_when_reused),
        scratch_test(remote_files_are_never_mapped),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
