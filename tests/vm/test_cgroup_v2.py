"""`run` on a real kernel with cgroup v2: bare, as in a container, and under systemd."""

import re

import pytest
from vm.machine import run_cases

pytestmark = pytest.mark.vm

WHAT_IS_LEFT = """
    status=$?
    echo left: $(find $C/box -name 'tensorweir-*') $(cat $C/box/cgroup.subtree_control).
    exit $status"""

BARE = {
    "limit_in_root": "tensorweir run --limit 64m hog 128",
    "parent_limit": """
        mkdir -p $C/pod/job; echo +memory > $C/pod/cgroup.subtree_control
        echo 64M > $C/pod/memory.max; echo 200M > $C/pod/job/memory.max
        inside $C/pod/job tensorweir run hog 128""",
    "high": """
        mkdir $C/slow; echo 32M > $C/slow/memory.high
        inside $C/slow tensorweir run timeout 4 hog 40""",
    "high_untouched": "inside $C/slow tensorweir run sh -c 'hog 8; sleep 1'",
    "alone": "mkdir $C/box; inside $C/box tensorweir run --limit 64m hog 128" + WHAT_IS_LEFT,
    "crowded": "inside $C/box sh -c 'tensorweir run --limit 64m echo ran; exit $?'" + WHAT_IS_LEFT,
    "unprivileged": "su nobody -c 'tensorweir run --limit 64m echo ran'",
    "other_sigkill": "inside $C/pod/job tensorweir run sh -c 'kill -KILL $$'",
    "machine": "tensorweir run hog 440",
    "hidden_parent": """
        mkdir -p $C/pod/container
        inside $C/pod/container /usr/bin/unshare --cgroup --mount sh -c '
            umount $C && mount -t cgroup2 cgroup $C && exec tensorweir run hog 128'""",
    "group_kill": """
        mkdir $C/kube; echo 64M > $C/kube/memory.max; echo 1 > $C/kube/memory.oom.group
        inside $C/kube tensorweir run hog 128""",
    "group_kill_unprivileged": """
        chmod 777 /tmp
        inside $C/kube su nobody -c 'tensorweir run --report /tmp/run.html sh -c "
            dd if=/dev/zero of=/tmp/fill bs=1M count=54; sleep 1; hog 32"'
        status=$?; cat /tmp/run.html; rm /tmp/fill; exit $status""",
}

SYSTEMD = {
    "scope": "tensorweir run --limit 64m hog 128",
    "arguments": """tensorweir run --limit 64m sh -c '
        echo "$0" ${TENSORWEIR_IN_SCOPE-unset}; tensorweir limits' '$HOME %n'""",
    "outer_limit": """systemd-run --scope -q -p MemoryMax=48M sh -c '
        tensorweir run --limit 200m hog 128; exit $?'""",
    "no_session": "su nobody -c 'tensorweir run --limit 64m echo ran; exit $?'",
    "nothing_left": "sleep 2; find $C -name 'tensorweir-*' -o -name 'run-*.scope'",
}


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return run_cases(tmp_path_factory.mktemp("bare"), BARE)


@pytest.fixture(scope="module")
def systemd(tmp_path_factory):
    return run_cases(tmp_path_factory.mktemp("systemd"), SYSTEMD, systemd=True)


def check(outcome, status, *patterns):
    assert outcome.status == status, outcome.output
    for pattern in patterns:
        assert re.search(pattern, outcome.output), outcome.output


def check_kill(outcome, limit, *patterns):
    explained = ["out of memory: the kernel killed the command", f"\n  limit +{limit}"]
    check(outcome, 137, *explained, r"held by +[\d.]+ MiB in process \d+: dd ", *patterns)


def test_limit_beneath_the_root(bare):
    check_kill(
        bare["limit_in_root"], "64.0 MiB, set by tensorweir run", r"[56]\d\.\d MiB anonymous"
    )


def test_limit_on_a_parent(bare):
    source = "memory.max of the parent cgroup /sys/fs/cgroup/pod\n"
    check_kill(bare["parent_limit"], f"64.0 MiB, set by {source}", "running out")


def test_machine_runs_out(bare):
    check_kill(bare["machine"], r"4\d\d MiB, set by the machine's RAM")


def test_limit_outside_the_container(bare):
    check_kill(bare["hidden_parent"], "none that is visible was near")


def test_stall_at_memory_high(bare):
    limit = "at the 32.0 MiB limit, set by memory.high of the cgroup"
    check(bare["high"], 143, f"warning: stalling {limit}", f"stalled +for .* {limit}")
    assert "out of memory" not in bare["high"].output
    check(bare["high_untouched"], 0)
    assert "stall" not in bare["high_untouched"].output


def test_alone_in_a_cgroup_and_leaves_it_as_it_was(bare):
    check_kill(bare["alone"], "64.0 MiB, set by tensorweir run", r"\nleft: \.")


def test_refusals_say_what_is_missing(bare, systemd):
    check(bare["crowded"], 1, "other processes are in it", "systemd is not running", r"left: \.")
    check(bare["unprivileged"], 1, "Permission denied.*Run as root")
    check(systemd["no_session"], 1, r"systemd-run failed \(.*bus")
    for outcome in (bare["crowded"], bare["unprivileged"], systemd["no_session"]):
        assert "ran\n" not in outcome.output


def test_other_sigkill(bare):
    check(bare["other_sigkill"], 137, "not by the kernel's OOM killer")


def test_kill_of_the_whole_group(bare):
    check_kill(bare["group_kill"], "64.0 MiB, set by memory.max of the cgroup /sys/fs/cgroup/kube")
    warning = "warning: memory is running out"
    left_behind = [f"tensorweir: {warning}", f"<td>{warning}", "<h1>still running"]
    check(bare["group_kill_unprivileged"], 137, *left_behind)


def test_limit_through_systemd(systemd):
    check_kill(systemd["scope"], "64.0 MiB, set by tensorweir run")
    check(systemd["arguments"], 0, r"^\$HOME %n unset\n", r"64.0 MiB, .*/run-\w+\.scope/")
    assert systemd["nothing_left"].output == ""


def test_scope_does_not_escape_an_outer_limit(systemd):
    check(systemd["outer_limit"], 137, r"\n  limit +48.0 MiB")
