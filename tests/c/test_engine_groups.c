/* Groups, writes to lent memory, and weights that stay, on the host. */
#include "base/util.h"
#include "engine/engine.h"
#include "os/os.h"
#include "support/testing.h"
#include "support/toy.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define FILE_NAME "toy.safetensors"

static tw_error err;

/* Acquires weights `first` to `end`, and checks their bytes if it gets them. */
static tw_status try_group(const toy *made, tw_model *model, size_t first, size_t end,
                           unsigned flags, tw_lease **out) {
    size_t indices[TOY_MOST] = {0};
    void *addresses[TOY_MOST];
    for (size_t i = first; i < end; i++) {
        indices[i - first] = i;
    }
    tw_status status =
        tw_model_acquire_group(model, indices, end - first, flags, NULL, addresses, out, &err);
    for (size_t i = first; *out && i < end; i++) {
        assert_int_equal(memcmp(addresses[i - first], made->expected[i], made->bytes[i]), 0);
    }
    return status;
}

static bool use_group(const toy *made, tw_model *model, size_t first, size_t end, unsigned flags) {
    tw_lease *lease;
    assert_ok(try_group(made, model, first, end, flags, &lease));
    bool lent = lease != NULL;
    tw_lease_release(lease);
    return lent;
}

static void groups_give_the_bytes_from_every_home_and_read_each_once(void **state) {
    (void)state;
    const unsigned kib[] = {1100, 1, 300, 0, 1100, 40, 300, 2, 1100, 1, 300, 33};
    toy *made = toy_new(FILE_NAME, kib, TW_COUNT(kib), TOY_MIXED);
    for (unsigned run = 0; run < 8; run++) {
        tw_host_mode mode = (tw_host_mode)(run % 4);
        uint64_t budget = run < 4 && mode != TW_HOST_PINNED ? 3500 * TW_KIB : 0;
        tw_model *model = toy_open(made, (tw_options){.host_budget = budget, .host_mode = mode});
        for (size_t first = 0; first < 8 * made->count; first += 4) {
            use_group(made, model, first % made->count, first % made->count + 4, 0);
        }
        assert_in_range(stats_of(model).bytes_read, made->stored, 9 * made->stored);
        tw_lease *empty, *twice;
        void *addresses[2];
        assert_ok(try_group(made, model, 0, 0, 0, &empty));
        assert_ok(
            tw_model_acquire_group(model, (size_t[]){4, 4}, 2, 0, NULL, addresses, &twice, &err));
        tw_model_close(model);
        assert_true(addresses[0] == addresses[1] && toy_matches(made, 4, twice));
        tw_lease_release(twice);
        tw_lease_release(empty);
    }
    toy_free(made);
}

static atomic_int reading, most_reading;

/* Waits for company, for a while. */
static ssize_t read_together(int fd, void *to, size_t bytes, off_t offset) {
    if (bytes >= 64 * TW_KIB) {
        int now = ++reading;
        most_reading = now > most_reading ? now : most_reading;
        for (double end = tw_now() + 5; most_reading < 3 && tw_now() < end;) {
            usleep(1000);
        }
        reading--;
    }
    return pread(fd, to, bytes, offset);
}

static void members_are_read_side_by_side(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 100, 3, TOY_STORED);
    tw_os.pread = read_together;
    tw_model *model = toy_open(made, (tw_options){.host_mode = TW_HOST_STREAM});
    use_group(made, model, 0, 3, 0);
    assert_int_equal(most_reading, 3);
    tw_model_close(model);
    toy_free(made);
}

static _Thread_local unsigned looks;

static int count_looks(int fd, struct stat *info) {
    looks++;
    return fstat(fd, info);
}

static void each_file_is_looked_at_once_and_a_change_is_named(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 1100, 6, TOY_STORED);
    toy *other = toy_uniform("other.safetensors", 1100, 6, TOY_STORED);
    toy mixed = *made;
    tw_recipe *recipes[6];
    for (size_t i = 0; i < 6; i++) {
        const toy *from = i % 2 ? other : made;
        recipes[i] = mixed.weights[i].recipe = from->weights[i].recipe;
        mixed.expected[i] = from->expected[i];
    }
    tw_os.fstat = count_looks;
    tw_model *model = toy_open(&mixed, (tw_options){.host_mode = TW_HOST_MMAP});
    use_group(&mixed, model, 0, 6, 0);
    looks = 0;
    use_group(&mixed, model, 0, 6, 0);
    assert_int_equal(looks, 2);
    assert_ok(tw_recipe_check_files(recipes, 6, &err));
    assert_int_equal(looks, 4);
    assert_int_equal(truncate("other.safetensors", 64 * TW_MIB), 0);
    tw_lease *lease;
    assert_int_equal(try_group(&mixed, model, 0, 6, 0, &lease), TW_ERR_CHECKPOINT);
    assert_int_equal(tw_recipe_check_files(recipes, 6, &err), TW_ERR_CHECKPOINT);
    assert_contains(err.message, "other.safetensors: the file was written to");
    tw_model_close(model);
    toy_free(made);
    toy_free(other);
}

static void a_group_that_is_too_large_is_declined_or_refused_and_holds_nothing(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 1100, 16, TOY_STORED);
    tw_model *model =
        toy_open(made, (tw_options){.host_budget = 10 * TW_MIB, .host_mode = TW_HOST_STREAM});
    assert_false(use_group(made, model, 0, 3, TW_GROUP_IF_ROOMY));
    assert_true(model->clock == 0 && model->slots == 0);
    assert_true(use_group(made, model, 0, 2, TW_GROUP_IF_ROOMY));
    tw_lease *lease;
    assert_int_equal(try_group(made, model, 0, 10, 0, &lease), TW_ERR_BUDGET);
    assert_null(lease);
    assert_true(use_group(made, model, 7, 16, 0));
    assert_ok(try_group(made, model, 0, 7, 0, &lease));
    assert_false(use_group(made, model, 8, 10, TW_GROUP_IF_ROOMY));
    tw_lease_release(lease);
    assert_int_equal(try_group(made, model, 15, 17, 0, &lease), TW_ERR_ARGUMENT);
    assert_int_equal(try_group(made, model, 0, 1, 2, &lease), TW_ERR_ARGUMENT);
    tw_model_close(model);

    /* Mapped weights take none of the window, but a quarter of the budget bounds them. */
    model = toy_open(made, (tw_options){.host_budget = 18 * TW_MIB, .host_mode = TW_HOST_MMAP});
    assert_true(use_group(made, model, 0, 4, TW_GROUP_IF_ROOMY));
    assert_false(use_group(made, model, 0, 5, TW_GROUP_IF_ROOMY));
    tw_model_close(model);
    toy_free(made);
}

static bool is_all(const void *at, uint64_t bytes, int value) {
    const unsigned char *first = at;
    return *first == value && memcmp(first, first + 1, bytes - 1) == 0;
}

static tw_lease *spoil(const toy *made, tw_model *model, size_t index, int value) {
    tw_lease *lease = toy_acquire(made, model, index);
    memset(tw_lease_data(lease), value, made->bytes[index]);
    return lease;
}

static void a_write_reaches_no_other_weight_or_model_and_is_forgotten(void **state) {
    (void)state;
    toy *made = toy_new(FILE_NAME, (unsigned[]){1101, 1101, 1101, 1}, 4, TOY_STORED);
    tw_model *witness = toy_open(made, (tw_options){.host_mode = TW_HOST_MMAP});
    for (tw_host_mode mode = TW_HOST_AUTO; mode <= TW_HOST_STREAM; mode++) {
        tw_model *model = toy_open(made, (tw_options){.host_mode = mode});
        tw_lease *neighbour = spoil(made, model, 0, 1);
        for (size_t index = 1; index < 4; index += 2) {
            tw_lease *lease = spoil(made, model, index, 2);
            toy_use(made, model, 2);
            toy_pass(made, witness);
            tw_model_forget(model, index);
            toy_use(made, model, index);
            assert_true(is_all(tw_lease_data(lease), made->bytes[index], 2));
            tw_lease_release(lease);
            toy_use(made, model, index);
        }
        assert_true(is_all(tw_lease_data(neighbour), made->bytes[0], 1));
        tw_model_forget(model, 0);
        tw_model_forget(model, 99);
        tw_lease_release(neighbour);
        toy_pass(made, model);
        tw_model_close(model);
    }
    tw_model_close(witness);
    toy_free(made);
}

static void a_forgotten_weight_is_neither_kept_nor_read_ahead(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 1100, 4, TOY_STORED);
    tw_model *model = toy_open(made, (tw_options){.host_mode = TW_HOST_MMAP});
    toy_pass(made, model);
    tw_model_forget(model, 3);
    assert_int_equal(toy_run(made, model, 0, 3) + toy_run(made, model, 0, 3), 0);
    usleep(20000);
    assert_int_equal(stats_of(model).mapped, 3 * made->bytes[0]);
    assert_int_equal(toy_pass(made, model), made->bytes[3]);
    assert_int_equal(stats_of(model).mapped, made->total);
    tw_model_close(model);
    toy_free(made);
}

static void a_write_outlasts_the_loss_of_the_kept_set(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 1100, 16, TOY_STORED);
    fake_machine(1024, 968);
    tw_model *model = toy_open(made, (tw_options){0});
    tw_lease *lease = spoil(made, model, 1, 7);
    assert_int_equal(tw_model_home(model, 1), TW_HOME_MAPPED);
    fake_machine(1024, 1000);
    for (double end = tw_now() + 20; stats_of(model).mapped; usleep(5000)) {
        assert_true(tw_now() < end);
    }
    assert_true(is_all(tw_lease_data(lease), made->bytes[1], 7));
    tw_lease_release(lease);
    tw_model_close(model);
    toy_free(made);
}

static void a_written_slot_never_becomes_the_source(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 2200, 8, TOY_NARROWED);
    tw_model *model = toy_open(made, (tw_options){.host_budget = 4 * TW_MIB, .spill_dir = "to"});
    tw_lease *lease = spoil(made, model, 0, 9);
    toy_run(made, model, 1, 8);
    /* The second pass spills the slot, which has been held, and so is still spoilt. */
    tw_lease *again;
    assert_ok(tw_model_acquire(model, 0, &again, &err));
    for (double end = tw_now() + 20; stats_of(model).bytes_written < made->bytes[0]; usleep(1000)) {
        assert_true(tw_now() < end);
    }
    tw_lease_release(again);
    tw_model_forget(model, 0);
    tw_lease_release(lease);
    toy_pass(made, model);
    toy_pass(made, model);
    tw_model_close(model);
    toy_free(made);
}

static void *refuse_files(void *at, size_t bytes, int protection, int flags, int fd, off_t offset) {
    errno = ENODEV;
    return fd >= 0 ? MAP_FAILED : mmap(at, bytes, protection, flags, fd, offset);
}

static void weights_that_stay_are_mapped_if_they_can_be_and_outlive_all(void **state) {
    (void)state;
    for (int can_map = 1; can_map >= 0; can_map--) {
        unsigned files = count_entries("/proc/self/fd");
        toy *made = toy_new(FILE_NAME, (unsigned[]){3000, 200, 100, 32, 1, 1, 33}, 7, TOY_MIXED);
        tw_os.mmap = can_map ? mmap : refuse_files;
        tw_model *model = toy_open(made, (tw_options){.host_budget = made->total + TW_MIB});
        const tw_plan *plan = tw_model_plan(model);
        uint64_t mapped = made->bytes[0] + made->bytes[6];
        assert_true(plan->stays && plan->mapped == mapped && plan->ram == made->total - mapped);
        tw_lease *taken[TOY_MOST] = {0};
        for (size_t i = 0; i < made->count; i++) {
            assert_ok(tw_model_take(model, i, &taken[i], &err));
            assert_true(toy_matches(made, i, taken[i]));
            memset(tw_lease_data(taken[i]), (int)i, made->bytes[i]);
        }
        tw_stats stats = stats_of(model);
        assert_int_equal(stats.mapped, can_map ? mapped : 0);
        assert_int_equal(stats.ram + stats.mapped + stats.window + stats.streamed, made->total);
        assert_int_equal(tw_model_notice(model, &err), !can_map);
        toy_pass(made, model);
        tw_model_close(model);
        toy sizes = *made;
        toy_free(made);
        assert_int_equal(count_entries("/proc/self/fd"), files);
        for (size_t i = 0; i < sizes.count; i++) {
            assert_true(is_all(tw_lease_data(taken[i]), sizes.bytes[i], (int)i));
            tw_lease_release(taken[i]);
        }
    }
}

static int ignore_huge_pages(void *at, size_t bytes, int advice) {
    return advice == MADV_HUGEPAGE ? 0 : madvise(at, bytes, advice);
}

static long major_faults(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_majflt;
}

static void kept_weights_come_in_large_requests_without_huge_pages(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 12 << 10, 2, TOY_STORED);
    fake_machine(1024, 950);
    tw_os.madvise = ignore_huge_pages;
    tw_model *model = toy_open(made, (tw_options){0});
    long before = major_faults();
    toy_pass(made, model);
    /* A page at a time would be 6144, and one for each request 192. */
    assert_in_range(major_faults() - before, 0, 1000);
    assert_int_equal(stats_of(model).mapped, made->total);
    tw_model_close(model);
    toy_free(made);
}

static atomic_int slow_calls, slow_calls_under_lock;

static int watch_madvise(void *at, size_t bytes, int advice) {
    slow_calls += advice == MADV_DONTNEED;
    slow_calls_under_lock += advice == MADV_DONTNEED && tw_pool_is_held;
    return madvise(at, bytes, advice);
}

static int watch_fallocate(int fd, int mode, off_t offset, off_t bytes) {
    slow_calls += 1000000;
    slow_calls_under_lock += tw_pool_is_held;
    return fallocate(fd, mode, offset, bytes);
}

static void no_lock_is_held_while_pages_are_dropped_or_space_is_reserved(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 2200, 16, TOY_NARROWED);
    fake_machine(1024, 976);
    tw_os.madvise = watch_madvise;
    tw_os.fallocate = watch_fallocate;
    tw_model *model = toy_open(made, (tw_options){.spill_dir = "to"});
    toy_pass(made, model);
    toy_pass(made, model);
    fake_machine(1024, 1000);
    for (double end = tw_now() + 20; stats_of(model).mapped; toy_pass(made, model)) {
        assert_true(tw_now() < end);
    }
    tw_model_close(model);
    assert_true(slow_calls > 1000002);
    assert_int_equal(slow_calls_under_lock, 0);
    toy_free(made);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(groups_give_the_bytes_from_every_home_and_read_each_once),
        scratch_test(members_are_read_side_by_side),
        scratch_test(each_file_is_looked_at_once_and_a_change_is_named),
        scratch_test(a_group_that_is_too_large_is_declined_or_refused_and_holds_nothing),
        scratch_test(a_write_reaches_no_other_weight_or_model_and_is_forgotten),
        scratch_test(a_forgotten_weight_is_neither_kept_nor_read_ahead),
        scratch_test(a_write_outlasts_the_loss_of_the_kept_set),
        scratch_test(a_written_slot_never_becomes_the_source),
        scratch_test(weights_that_stay_are_mapped_if_they_can_be_and_outlive_all),
        scratch_test(kept_weights_come_in_large_requests_without_huge_pages),
        scratch_test(no_lock_is_held_while_pages_are_dropped_or_space_is_reserved),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
