/* Several threads, interrupts and forks. Run these under ThreadSanitizer too. */
#include "base/util.h"
#include "os/os.h"
#include "support/testing.h"
#include "support/toy.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define FILE_NAME "toy.safetensors"

typedef struct user {
    const toy *made;
    tw_model *model;
    uint64_t random;
    size_t index;
    unsigned served, wrong;
    tw_status status;
    pthread_t thread;
} user;

/* Whether a lease has the right bytes just before it ends. */
static void release_checked(user *self, size_t index, tw_lease *lease) {
    self->wrong += lease && !toy_matches(self->made, index, lease);
    tw_lease_release(lease);
}

/* Mostly in order, holding up to three leases. A refusal is right when those fill the budget. */
static void *wander(void *argument) {
    user *self = argument;
    tw_lease *held[3] = {0};
    size_t held_index[3] = {0};
    for (int step = 0; step < 120; step++) {
        uint64_t dice = next_random(&self->random);
        self->index = (dice % 4 ? self->index + 1 : dice >> 8) % self->made->count;
        size_t hand = (dice >> 4) % 16 < 3 ? (dice >> 4) % 16 : 0;
        release_checked(self, held_index[hand], held[hand]);
        held_index[hand] = self->index;
        tw_status status = (dice % 23 ? tw_model_acquire : tw_model_take)(self->model, self->index,
                                                                          &held[hand], NULL);
        self->served += status == TW_OK;
        self->wrong += status != TW_OK && status != TW_ERR_BUDGET;
        char row[1024];
        if (dice % 17 == 0) {
            self->wrong += tw_model_read_rows(self->model, 0, (int64_t[]){0}, 1, row, NULL) ||
                           memcmp(row, self->made->expected[0], sizeof row) != 0;
        }
        for (size_t i = 0; (status != TW_OK || step == 119) && i < TW_COUNT(held); i++) {
            release_checked(self, held_index[i], held[i]);
            held[i] = NULL;
        }
    }
    return NULL;
}

static void run_seed(uint64_t seed) {
    uint64_t random = seed;
    unsigned kib[20];
    for (size_t i = 0; i < TW_COUNT(kib); i++) {
        kib[i] = 1 + (unsigned)(next_random(&random) % (next_random(&random) % 3 ? 300 : 40));
    }
    toy *made = toy_new(FILE_NAME, kib, TW_COUNT(kib), TOY_MIXED);
    for (size_t i = 0; i < made->count; i++) {
        made->weights[i].component = (unsigned)(i / (4 + seed % 17));
        made->weights[i].flags = next_random(&random) % 9 ? 0 : TW_WEIGHT_BY_ROW;
    }
    fake_machine(1024, 0);
    tw_model *models[2];
    for (size_t i = 0; i < TW_COUNT(models); i++) {
        uint64_t dice = next_random(&random);
        models[i] = toy_open(made, (tw_options){.host_budget = (400 + dice % 3000) * TW_KIB,
                                                .host_mode = seed % 5 ? TW_HOST_AUTO : TW_HOST_MMAP,
                                                .once = seed % 7 == i,
                                                .spill_dir = seed % 2 ? "spill" : NULL});
    }
    user users[4];
    for (size_t i = 0; i < TW_COUNT(users); i++) {
        users[i] = (user){made, models[i == 3], .random = next_random(&random)};
        assert_int_equal(pthread_create(&users[i].thread, NULL, wander, &users[i]), 0);
    }
    /* The margin is 32 MiB, so this leaves between nothing and 8 MiB. */
    for (int i = 0; i < 3; i++) {
        fake_machine(1024, 984 + next_random(&random) % 10);
        usleep(15000);
    }
    for (size_t i = 0; i < TW_COUNT(users); i++) {
        assert_int_equal(pthread_join(users[i].thread, NULL), 0);
        assert_int_equal(users[i].wrong, 0);
        assert_in_range(users[i].served, 30, 120);
    }
    fake_machine(1024, 0);
    tw_model_close(models[0]);
    toy_pass(made, models[1]);
    tw_model_close(models[1]);
    toy_free(made);
}

static void random_orders_budgets_and_room_give_the_bytes(void **state) {
    (void)state;
    const char *more = getenv("TW_TEST_SEEDS");
    for (uint64_t seed = 1; seed <= (more ? strtoull(more, NULL, 10) : 24); seed++) {
        run_seed(seed);
    }
}

static void *use_one(void *argument) {
    user *self = argument;
    tw_lease *lease;
    self->status = tw_model_acquire(self->model, self->index, &lease, NULL);
    release_checked(self, self->index, lease);
    return NULL;
}

static void a_thread_waits_for_the_room_that_another_holds(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 1100, 3, TOY_STORED);
    user other = {made, toy_open(made, (tw_options){.host_budget = 1500 * TW_KIB}), .index = 1};
    tw_lease *lease = toy_acquire(made, other.model, 0);
    assert_int_equal(pthread_create(&other.thread, NULL, use_one, &other), 0);
    usleep(150000);
    assert_true(toy_matches(made, 0, lease));
    /* Now each would wait for the other, so this one is refused. */
    tw_lease *second;
    assert_int_equal(tw_model_acquire(other.model, 2, &second, NULL), TW_ERR_BUDGET);
    tw_lease_release(lease);
    assert_int_equal(pthread_join(other.thread, NULL), 0);
    assert_true(other.status == TW_OK && !other.wrong);
    tw_model_close(other.model);
    toy_free(made);
}

static void *use_groups(void *argument) {
    user *self = argument;
    for (int step = 0; step < 40 && self->status == TW_OK; step++) {
        size_t indices[3];
        void *addresses[3];
        for (size_t i = 0; i < 3; i++) {
            indices[i] = next_random(&self->random) % self->made->count;
        }
        tw_lease *lease;
        self->status =
            tw_model_acquire_group(self->model, indices, 3, 0, NULL, addresses, &lease, NULL);
        for (size_t i = 0; lease && i < 3; i++) {
            self->wrong += memcmp(addresses[i], self->made->expected[indices[i]],
                                  self->made->bytes[indices[i]]) != 0;
        }
        tw_lease_release(lease);
    }
    return NULL;
}

static void threads_whose_groups_do_not_fit_together_take_turns(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 200, 24, TOY_STORED);
    tw_model *model =
        toy_open(made, (tw_options){.host_budget = 850 * TW_KIB, .host_mode = TW_HOST_STREAM});
    user users[3];
    for (size_t i = 0; i < TW_COUNT(users); i++) {
        users[i] = (user){made, model, .random = i};
        assert_int_equal(pthread_create(&users[i].thread, NULL, use_groups, &users[i]), 0);
    }
    for (size_t i = 0; i < TW_COUNT(users); i++) {
        assert_int_equal(pthread_join(users[i].thread, NULL), 0);
        assert_true(users[i].status == TW_OK && !users[i].wrong);
    }
    tw_model_close(model);
    toy_free(made);
}

static void models_whose_floors_do_not_fit_together_take_turns(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 3000, 3, TOY_STORED);
    fake_machine(1024, 988);
    tw_model *first = toy_open(made, (tw_options){0});
    user other = {made, toy_open(made, (tw_options){0}), .index = 1};
    tw_lease *lease = toy_acquire(made, first, 0);
    fake_machine(1024, 991); /* 1 MiB beside that lease */
    usleep(100000);
    assert_int_equal(pthread_create(&other.thread, NULL, use_one, &other), 0);
    usleep(150000);
    assert_int_equal(stats_of(other.model).window, 0);
    tw_lease_release(lease);
    assert_int_equal(pthread_join(other.thread, NULL), 0);
    assert_true(other.status == TW_OK && !other.wrong);
    /* One thread cannot wait for itself, so it gets both floors. */
    lease = toy_acquire(made, first, 0);
    toy_use(made, other.model, 2);
    tw_lease_release(lease);
    tw_model_close(first);
    tw_model_close(other.model);
    toy_free(made);
}

static atomic_bool stalled;

static ssize_t stalling_pread(int fd, void *to, size_t bytes, off_t offset) {
    while (stalled && bytes % 4096 == 0) {
        usleep(1000);
    }
    return pread(fd, to, bytes, offset);
}

static bool is_stalled(void) {
    return stalled;
}

static void an_interrupt_ends_a_wait_and_leaves_the_model_usable(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 1100, 6, TOY_MIXED);
    tw_os.pread = stalling_pread;
    for (int once = 0; once < 2; once++) {
        tw_model *model = toy_open(
            made,
            (tw_options){.host_budget = 1500 * TW_KIB, .once = once, .interrupted = is_stalled});
        tw_lease *lease;
        stalled = true;
        assert_int_equal(tw_model_acquire(model, 0, &lease, NULL), TW_ERR_INTERRUPTED);
        assert_null(lease);
        tw_status second = tw_model_acquire(model, 2, &lease, NULL);
        stalled = false;
        assert_int_equal(second, TW_ERR_INTERRUPTED);
        toy_pass(made, model);
        tw_model_close(model);
    }
    toy_free(made);
}

/* Neither ThreadSanitizer nor qemu-user can start a thread after a fork. */
#if !defined(TW_THREAD_SANITIZER) && !defined(TW_EMULATED)
static int run_in_child(user *self, tw_lease *inherited) {
    alarm(20);
    release_checked(self, 1, inherited);
    for (size_t use = 0; use < 2 * self->made->count && self->status == TW_OK; use++) {
        self->index = use % self->made->count;
        use_one(self);
    }
    tw_model_close(self->model);
    return self->status != TW_OK || self->wrong;
}

static void parent_and_child_go_on_after_a_fork_in_mid_pass(void **state) {
    (void)state;
    toy *made = toy_uniform(FILE_NAME, 1100, 12, TOY_MIXED);
    user self = {made, .model = toy_open(
                           made, (tw_options){.host_budget = 8 * TW_MIB, .spill_dir = "spill"})};
    for (int pass = 0; pass < 4; pass++) {
        toy_use(made, self.model, 0);
        tw_lease *lease = toy_acquire(made, self.model, 1);
        pid_t child = fork();
        if (child == 0) {
            _exit(run_in_child(&self, lease));
        }
        tw_lease_release(lease);
        toy_run(made, self.model, 2, made->count);
        int status;
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_int_equal(status, 0);
    }
    tw_model_close(self.model);
    toy_free(made);
}

static atomic_bool done;

static void *use_until_done(void *argument) {
    user *self = argument;
    while (!done && self->status == TW_OK) {
        self->index = next_random(&self->random) % self->made->count;
        tw_lease *lease;
        self->status = (self->index % 2 ? tw_model_take
                                        : tw_model_acquire)(self->model, self->index, &lease, NULL);
        release_checked(self, self->index, lease);
        self->status = self->status == TW_ERR_BUDGET ? TW_OK : self->status;
    }
    return NULL;
}

static void a_child_has_the_room_of_threads_that_were_inside_at_the_fork(void **state) {
    (void)state;
    toy *made = toy_new(FILE_NAME, (unsigned[]){300, 1, 300, 2, 300, 1, 300, 3}, 8, TOY_STORED);
    tw_model *model = toy_open(made, (tw_options){.host_budget = 400 * TW_KIB});
    user users[3];
    for (size_t i = 0; i < TW_COUNT(users); i++) {
        users[i] = (user){made, model, .random = i};
        assert_int_equal(start_thread(&users[i].thread, NULL, use_until_done, &users[i]), 0);
    }
    int failures = 0;
    for (int i = 0; i < 20; i++) {
        usleep(2000);
        pid_t child = fork();
        if (child == 0) {
            _exit(run_in_child(&(user){made, .model = model}, NULL));
        }
        int status;
        failures += waitpid(child, &status, 0) != child || status != 0;
    }
    done = true;
    for (size_t i = 0; i < TW_COUNT(users); i++) {
        assert_int_equal(pthread_join(users[i].thread, NULL), 0);
        assert_true(users[i].status == TW_OK && !users[i].wrong);
    }
    assert_int_equal(failures, 0);
    tw_model_close(model);
    toy_free(made);
}
#endif

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(random_orders_budgets_and_room_give_the_bytes),
        scratch_test(a_thread_waits_for_the_room_that_another_holds),
        scratch_test(threads_whose_groups_do_not_fit_together_take_turns),
        scratch_test(models_whose_floors_do_not_fit_together_take_turns),
        scratch_test(an_interrupt_ends_a_wait_and_leaves_the_model_usable),
#if !defined(TW_THREAD_SANITIZER) && !defined(TW_EMULATED)
        scratch_test(parent_and_child_go_on_after_a_fork_in_mid_pass),
        scratch_test(a_child_has_the_room_of_threads_that_were_inside_at_the_fork),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
