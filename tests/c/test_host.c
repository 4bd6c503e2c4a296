#include "support/testing.h"

#include "base/util.h"
#include "host/host.h"
#include "host/peers.h"
#include "os/os.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <jansson.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define V2_MOUNT "34 24 0:29 / /cg rw shared:9 - cgroup2 cgroup2 rw\n"
#define V1_MOUNT(root) "41 33 0:36 " root " /cg rw - cgroup cgroup rw,cpu,memory\n"

static void put(const char *path, const char *text) {
    write_file(path, text, strlen(text));
}

static void put_mib(const char *path, uint64_t mib) {
    char text[32];
    snprintf(text, sizeof text, "%" PRIu64 "\n", mib * TW_MIB);
    put(path, text);
}

/* A machine of 64 GiB with 60 GiB available, outside Slurm. */
static void make_host(const char *membership, const char *mounts) {
    clearenv();
    put("proc/meminfo", "MemTotal: 67108864 kB\nMemFree: 1024 kB\nMemAvailable: 62914560 kB\n");
    put("proc/self/cgroup", membership);
    put("proc/self/mountinfo", mounts);
}

static tw_limits expect_mib(uint64_t limit, uint64_t available, const char *source) {
    tw_error err;
    tw_limits limits = TW_INIT(tw_limits);
    assert_ok(tw_limits_read("./", &limits, &err));
    assert_int_equal(limits.limit, limit * TW_MIB);
    assert_int_equal(limits.available, available * TW_MIB);
    assert_contains(limits.source, source);
    return limits;
}

static void check_described_host(const char *description, const char *root) {
    json_t *host = json_load_file(description, 0, NULL);
    assert_non_null(host);
    const char *key;
    json_t *value;
    clearenv();
    json_object_foreach(json_object_get(host, "env"), key, value) {
        setenv(key, json_string_value(value), 1);
    }
    json_object_foreach(json_object_get(host, "files"), key, value) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", root, key);
        put(path, json_string_value(value));
    }
    tw_error err;
    tw_limits limits = TW_INIT(tw_limits);
    assert_ok(tw_limits_read(root, &limits, &err));
    const json_t *expected = json_object_get(host, "expect");
    assert_int_equal(limits.limit, json_integer_value(json_object_get(expected, "limit")));
    assert_int_equal(limits.available, json_integer_value(json_object_get(expected, "available")));
    json_decref(host);
}

static void typical_hosts_give_their_limits(void **state) {
    (void)state;
    char pattern[PATH_MAX];
    int folder_length = (int)(strrchr(__FILE__, '/') - __FILE__);
    snprintf(pattern, sizeof pattern, "%.*s/../data/hosts/*.json", folder_length, __FILE__);
    glob_t found;
    assert_int_equal(glob(pattern, 0, NULL, &found), 0);
    assert_true(found.gl_pathc >= 8);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        check_described_host(found.gl_pathv[i], basename(found.gl_pathv[i]));
    }
    globfree(&found);
}

static void names_the_limiting_parent_on_v2(void **state) {
    (void)state;
    make_host("0::/parent/leaf\n", V2_MOUNT);
    put_mib("cg/memory.max", 8192);
    put_mib("cg/parent/memory.max", 1024);
    put("cg/parent/leaf/memory.max", "max\n");
    tw_limits limits = expect_mib(1024, 1024, "memory.max of the parent cgroup ./cg/parent");
    assert_string_equal(limits.limiting_cgroup, "./cg/parent");
    assert_string_equal(limits.cgroup, "./cg/parent/leaf");
    assert_int_equal(limits.cgroup_version, 2);
    assert_int_equal(limits.machine, 64 * TW_GIB);
}

static void names_the_limiting_parent_on_v1(void **state) {
    (void)state;
    make_host("0::/\n4:cpu,memory:/parent/leaf\n", V2_MOUNT V1_MOUNT("/"));
    put_mib("cg/memory.limit_in_bytes", 8192);
    put_mib("cg/parent/memory.limit_in_bytes", 1024);
    put("cg/parent/leaf/memory.limit_in_bytes", "9223372036854771712\n");
    put("cg/parent/leaf/memory.stat", "hierarchical_memory_limit 1073741824\n");
    assert_int_equal(expect_mib(1024, 1024, "parent cgroup ./cg/parent").cgroup_version, 1);
}

static void a_looser_parent_can_have_the_least_room(void **state) {
    (void)state;
    make_host("0::/leaf\n", V2_MOUNT);
    put_mib("cg/memory.max", 8192);
    put_mib("cg/memory.current", 8000);
    put_mib("cg/leaf/memory.max", 2048);
    put_mib("cg/leaf/memory.high", 1024);
    expect_mib(1024, 192, "memory.high of the cgroup ./cg/leaf");
    put_mib("cg/leaf/memory.current", 1100);
    expect_mib(1024, 0, "memory.high");
}

static void the_mount_may_start_at_the_container(void **state) {
    (void)state;
    make_host("4:memory:/docker/abc\n", V1_MOUNT("/docker/abc"));
    put_mib("cg/memory.limit_in_bytes", 1024);
    expect_mib(1024, 1024, "of the cgroup ./cg");
    put("proc/self/mountinfo", V1_MOUNT("/"));
    expect_mib(1024, 1024, "of the cgroup ./cg");
    put("proc/self/mountinfo", V1_MOUNT("/docker/ab"));
    expect_mib(65536, 61440, "no limit is visible");
}

static void v1_reveals_a_hidden_parent(void **state) {
    (void)state;
    make_host("4:memory:/\n", V1_MOUNT("/"));
    put_mib("cg/memory.usage_in_bytes", 24);
    put("cg/memory.stat", "hierarchical_memory_limit 1073741824\n");
    assert_string_equal(expect_mib(1024, 1000, "hidden parent").limiting_cgroup, "");
}

static void prefers_the_mount_that_shows_most_ancestors(void **state) {
    (void)state;
    make_host("0::/a/b\n", "1 2 0:29 /a/b /own rw - cgroup2 none rw\n" V2_MOUNT);
    put("own/memory.max", "max\n");
    put("cg/a/b/memory.max", "max\n");
    put_mib("cg/a/memory.max", 1024);
    expect_mib(1024, 1024, "./cg/a");
}

static void reads_odd_paths_in_a_long_mount_table(void **state) {
    (void)state;
    static char mounts[200000];
    size_t used = 0;
    while (used < 190000) {
        used += (size_t)sprintf(mounts + used, "1 2 0:1 / /mnt rw - tmpfs tmpfs rw\nbroken - \n");
    }
    sprintf(mounts + used, "1 2 0:29 /a\\040b /c\\134g\\040 rw - cgroup2 none rw");
    make_host("0::/a b/x:y\\040\x1b\n", mounts);
    put_mib("c\\g /x:y\\040\x1b/memory.max", 1024);
    expect_mib(1024, 1024, "./c\\g /x:y\\040\\x1b");
}

static void ignores_a_namespace_that_we_are_outside_of(void **state) {
    (void)state;
    make_host("0::/../other\n", V2_MOUNT);
    put_mib("cg/memory.max", 1024);
    put_mib("other/memory.max", 1024);
    assert_int_equal(expect_mib(65536, 61440, "no limit is visible").cgroup_version, 0);
}

static void slurm_gives_the_limit_that_a_namespace_hides(void **state) {
    (void)state;
    make_host("0::/\n", V2_MOUNT);
    put("cg/memory.max", "max\n");
    put_mib("cg/memory.current", 100);
    expect_mib(65536, 61440, "no limit is visible");
    setenv("SLURM_MEM_PER_NODE", "4000", 1);
    expect_mib(4000, 3900, "Slurm (SLURM_MEM_PER_NODE)");
    setenv("SLURM_MEM_PER_NODE", "0", 1);
    expect_mib(65536, 61440, "no limit is visible");
    setenv("SLURM_MEM_PER_GPU", "3000", 1);
    setenv("SLURM_GPUS_ON_NODE", "2", 1);
    expect_mib(6000, 5900, "SLURM_MEM_PER_GPU");
    setenv("SLURM_MEM_PER_CPU", "500", 1);
    setenv("SLURM_CPUS_ON_NODE", "8", 1);
    expect_mib(4000, 3900, "SLURM_MEM_PER_CPU");
}

static void put_process(int pid, const char *name, int parent, bool forked, int mib,
                        const char *children) {
    char path[64];
    char text[256];
    snprintf(path, sizeof path, "proc/%d/task/%d/status", pid, pid);
    snprintf(text, sizeof text, "Name:\t%s\nPPid:\t%d\nRssAnon:\t%d kB\nRssShmem:\t5120 kB\n", name,
             parent, mib * 1024);
    put(path, text);
    snprintf(path, sizeof path, "proc/%d/task/%d/stat", pid, pid);
    snprintf(text, sizeof text, "%d (%s) S %d 1 1 0 -1 %d 0\n", pid, name, parent,
             forked ? 0x400040 : 0x400000);
    put(path, text);
    snprintf(path, sizeof path, "proc/%d/task/%d/children", pid, pid);
    put(path, children);
}

/* Two ranks that hold 300 MiB and share 5; a fork that adds 10; a child that has just ended. */
static void make_job(const char *membership, const char *mounts) {
    make_host(membership, mounts);
    setenv("SLURM_MEM_PER_NODE", "4000", 1);
    put("proc/self/status", "Name:\tpython\nPid:\t12\nPPid:\t11\n");
    put_process(10, "slurmstepd", 1, false, 0, "11 ");
    put_process(11, "sh", 10, false, 0, "12 13 99 ");
    put_process(12, "python", 11, false, 100, "");
    put_process(13, "python", 11, false, 200, "14 ");
    put_process(14, "a) b", 13, true, 210, "");
}

static void slurm_without_cgroups_counts_only_the_job(void **state) {
    (void)state;
    make_job("4:memory:/\n", V1_MOUNT("/"));
    put_mib("cg/memory.usage_in_bytes", 3000);
    expect_mib(4000, 3685, "Slurm");
    make_job("0::/system.slice/slurmd.service\n", V2_MOUNT);
    put_mib("cg/system.slice/slurmd.service/memory.current", 3000);
    expect_mib(4000, 3685, "Slurm");
    make_job("0::/\n", V2_MOUNT);
    expect_mib(4000, 3685, "Slurm");
    put_mib("cg/memory.current", 50000);
    expect_mib(4000, 3685, "Slurm");
    assert_int_equal(remove("proc/10/task/10/status"), 0); /* hidepid */
    expect_mib(4000, 3685, "Slurm");
    put("proc/11/task/11/children", ""); /* a kernel that does not list them */
    expect_mib(4000, 3895, "Slurm");
}

static void a_steps_own_cgroup_counts_where_it_holds_more(void **state) {
    (void)state;
    make_job("0::/job_7/step_0\n", V2_MOUNT);
    put_mib("cg/job_7/step_0/memory.current", 100);
    expect_mib(4000, 3685, "Slurm");
    put_mib("cg/job_7/step_0/memory.current", 1000);
    expect_mib(4000, 3000, "Slurm");
}

static void only_one_jobs_processes_are_peers(void **state) {
    (void)state;
    clearenv();
    setenv("SLURM_MEM_PER_NODE", "1024", 1);
    const tw_limits limits = {.limit = TW_GIB, .machine = 2 * TW_GIB, .cgroup = "."};
    const uint64_t figures[TW_FIGURES] = {[TW_HELD] = TW_MIB};
    tw_seat other_job = {.fd = open(".", O_RDONLY)};
    tw_seat_post(&other_job, figures);
    pid_t daemon = fork();
    if (daemon == 0) {
        prctl(PR_SET_NAME, "slurmstepd");
        if (fork() == 0) {
            tw_seat ranks[] = {tw_seat_take(&limits), tw_seat_take(&limits)};
            tw_seat_post(&ranks[1], figures);
            _exit((int)tw_seat_look(&ranks[0]).count);
        }
        int status = 0;
        _exit(wait(&status) > 0 ? WEXITSTATUS(status) : 99);
    }
    int status;
    assert_int_equal(waitpid(daemon, &status, 0), daemon);
    assert_int_equal(WEXITSTATUS(status), 1);
    tw_seat_leave(&other_job);
}

static void a_limit_above_the_ram_is_not_the_limit(void **state) {
    (void)state;
    make_host("0::/\n", V2_MOUNT);
    put_mib("cg/memory.max", 100000);
    expect_mib(65536, 61440, "no lower limit is visible");
}

static void gvisor_has_no_statistics(void **state) {
    (void)state;
    make_host("4:memory:/sandbox\n", V1_MOUNT("/sandbox"));
    put("proc/meminfo", "MemTotal: 2097152 kB\nMemFree: 1048576 kB\n");
    put("cg/memory.limit_in_bytes", "9223372036854775807\n");
    put_mib("cg/memory.usage_in_bytes", 900);
    expect_mib(2048, 1024, "the machine's RAM");
    put_mib("cg/memory.limit_in_bytes", 1000);
    expect_mib(1000, 100, "memory.limit_in_bytes");
}

static void samples_follow_the_limit_and_count_clean_cache_as_room(void **state) {
    (void)state;
    make_host("0::/\n", V2_MOUNT);
    put_mib("cg/memory.max", 4096);
    put_mib("cg/memory.current", 3584);
    put("cg/memory.stat", "shmem 1000\nfile_mapped 5000\nfile_dirty 10\nfile_writeback 20\n"
                          "inactive_file 2147483648\nactive_file 1073741854\n");
    tw_error err;
    tw_host *host;
    tw_host_room room;
    assert_ok(tw_host_open(".", &host, &err));
    tw_os.calloc = NULL;
    tw_os.realloc = NULL;
    assert_ok(tw_host_sample(host, &room, &err));
    assert_int_equal(room.available, 3584 * TW_MIB);
    assert_int_equal(room.mapped, 4000);
    put_mib("cg/memory.max", 1024);
    assert_ok(tw_host_sample(host, &room, &err));
    assert_int_equal(room.limit, TW_GIB);
    assert_int_equal(room.available, 512 * TW_MIB);
    tw_host_close(host);
}

static tw_os_calls working;
static int calls_left;

static int failing_open(const char *path, int flags, mode_t mode) {
    errno = EMFILE;
    return calls_left-- == 0 ? -1 : working.open(path, flags, mode);
}

static void *failing_calloc(size_t count, size_t size) {
    return calls_left-- == 0 ? NULL : working.calloc(count, size);
}

static void a_failed_call_never_hides_a_limit(void **state) {
    (void)state;
    make_host("0::/\n", V2_MOUNT);
    put_mib("cg/memory.max", 1024);
    working = tw_os;
    tw_os.open = failing_open;
    tw_os.calloc = failing_calloc;
    for (int nth = 0; nth == 0 || calls_left < 0; nth++) {
        calls_left = nth;
        tw_limits limits = TW_INIT(tw_limits);
        tw_status status = tw_limits_read(".", &limits, NULL);
        assert_int_equal(status, calls_left < 0 ? TW_ERR_SYSTEM : TW_OK);
        assert_int_equal(limits.limit, calls_left < 0 ? 0 : TW_GIB);
    }
}

static void needs_meminfo(void **state) {
    (void)state;
    tw_error err;
    tw_limits limits = TW_INIT(tw_limits);
    assert_int_equal(tw_limits_read("nowhere", &limits, &err), TW_ERR_SYSTEM);
    assert_contains(err.message, "nowhere/proc/meminfo");
    assert_ok(tw_limits_read(NULL, &limits, &err));
    assert_in_range(limits.available, 1, limits.limit);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(typical_hosts_give_their_limits),
        scratch_test(names_the_limiting_parent_on_v2),
        scratch_test(names_the_limiting_parent_on_v1),
        scratch_test(a_looser_parent_can_have_the_least_room),
        scratch_test(the_mount_may_start_at_the_container),
        scratch_test(v1_reveals_a_hidden_parent),
        scratch_test(prefers_the_mount_that_shows_most_ancestors),
        scratch_test(reads_odd_paths_in_a_long_mount_table),
        scratch_test(ignores_a_namespace_that_we_are_outside_of),
        scratch_test(slurm_gives_the_limit_that_a_namespace_hides),
        scratch_test(slurm_without_cgroups_counts_only_the_job),
        scratch_test(a_steps_own_cgroup_counts_where_it_holds_more),
        scratch_test(only_one_jobs_processes_are_peers),
        scratch_test(a_limit_above_the_ram_is_not_the_limit),
        scratch_test(gvisor_has_no_statistics),
        scratch_test(samples_follow_the_limit_and_count_clean_cache_as_room),
        scratch_test(a_failed_call_never_hides_a_limit),
        scratch_test(needs_meminfo),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
