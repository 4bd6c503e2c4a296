"""Slurm with no cgroups: all jobs share one, and only the environment gives a job's limit."""

import json
import os
import shlex
import sys

import pytest
from support.command import COMMAND, blocks, write_shard
from support.limits import GIB, MIB, Cgroup, Neighbour

JOB_MIB = 512

# Holds 64 MiB, which three forks share, while a command runs.
TASK = """
import os, subprocess, sys
held = b"x" * 2**26
reader, writer = os.pipe()
for _ in range(3):
    if os.fork() == 0:
        os.close(writer)
        os._exit(len(os.read(reader, 1)))
subprocess.run(sys.argv[1:], check=True)
"""

STREAM = """
import sys, tensorweir
print(sum(weight.nbytes for _, weight in tensorweir.stream(sys.argv[1], host_budget="32MiB")))
"""


@pytest.fixture(scope="module")
def in_job(tmp_path_factory):
    """Runs a command beneath a slurmstepd, beside another job that holds more than our limit."""
    daemon = tmp_path_factory.mktemp("slurm") / "slurmstepd"
    daemon.symlink_to("/bin/sh")

    def run(*words):
        script = shlex.join(map(str, words)) + "; exit $?"
        job = os.environ | {"SLURM_MEM_PER_NODE": str(JOB_MIB)}
        result = node.run([daemon, "-c", script], env=job)
        assert result.returncode == 0, result.stderr
        return result

    with Cgroup(2 * GIB) as node:
        other_job = Neighbour(node)
        other_job.hold((JOB_MIB + 16) * MIB)
        yield run


def test_only_the_jobs_own_processes_count(in_job):
    found = json.loads(
        in_job(sys.executable, "-IS", "-c", TASK, COMMAND, "limits", "--json").stdout
    )
    assert found["limit"] == JOB_MIB * MIB
    assert 64 * MIB <= found["limit"] - found["available"] <= 80 * MIB


def test_run_does_not_warn_of_another_jobs_memory(in_job):
    said = in_job(COMMAND, "run", "sleep", "0.2").stderr
    assert f"{JOB_MIB} MiB, set by Slurm" in said
    assert "warning" not in said


def test_weights_stream_within_a_host_budget(in_job, tmp_path):
    size = write_shard(tmp_path / "model.safetensors", blocks(16))
    assert int(in_job(sys.executable, "-c", STREAM, tmp_path / "model.safetensors").stdout) == size
