"""A model that is larger than a real memory limit, as the kernel counts it."""

import json
import subprocess
import sys

import pytest
import torch
from support import toy_job
from support.limits import GIB, MIB, Cgroup, Neighbour, evict, run_capped

WEIGHTS = 640 * MIB
LIMIT = 560 * MIB
BLOCK = 16 * MIB


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """A checkpoint in fp32, and what it gives in RAM in each dtype."""
    path = tmp_path_factory.mktemp("toy") / "toy.safetensors"
    model = toy_job.write(path)
    yield path, {"fp32": toy_job.digest(model), "bf16": toy_job.digest(model.bfloat16())}
    path.unlink()


def passes_under(limit, path, count, **options):
    command = toy_job.command(path, count, **options)
    result = run_capped(limit, command, evict=[path], env=toy_job.ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    return result, [json.loads(line) for line in result.stdout.splitlines()]


def test_the_room_that_is_left_saves_reads(toy):
    path, expected = toy
    result, passes = passes_under(LIMIT, path, 6)
    assert {each["digest"] for each in passes} == {expected["fp32"]}
    free = LIMIT - result.peak_unreclaimable
    assert passes[-1]["read"] <= WEIGHTS - free + 6 * BLOCK < WEIGHTS
    assert passes[-1]["stats"]["bytes_written"] == 0
    assert result.bytes_written < MIB


@pytest.mark.parametrize("limit", [GIB, 4 * GIB], ids=["mapped", "ram"])
def test_nothing_is_read_again_where_all_fits(toy, limit):
    path, expected = toy
    _, passes = passes_under(limit, path, 3)
    assert {each["digest"] for each in passes} == {expected["fp32"]}
    assert sum(each["read"] for each in passes[1:]) < MIB


def test_widening(tmp_path):
    path = tmp_path / "toy.safetensors"
    expected = toy_job.digest(toy_job.write(path, torch.bfloat16).float())
    result, passes = passes_under(LIMIT, path, 4)
    path.unlink()
    assert {each["digest"] for each in passes} == {expected}
    assert passes[-1]["read"] < WEIGHTS // 2
    assert result.bytes_written < MIB


def test_narrowed_weights_are_spilled_once_and_announced(toy, tmp_path):
    path, expected = toy
    result, passes = passes_under(400 * MIB, path, 6, dtype="bf16", spill_dir=str(tmp_path))
    assert {each["digest"] for each in passes} == {expected["bf16"]}
    assert f"to {tmp_path}" in result.stderr
    assert WEIGHTS // 4 < result.bytes_written < WEIGHTS // 2 + MIB
    assert passes[-1]["read"] < WEIGHTS // 2 + 2 * BLOCK
    assert list(tmp_path.iterdir()) == []


def test_a_limit_below_the_floor_is_refused_before_any_read(tmp_path):
    path, width = tmp_path / "wide.safetensors", 16384
    entry = {"dtype": "F32", "shape": [width, width], "data_offsets": [0, GIB]}
    header = json.dumps({"weight": entry}).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + GIB)
    code = (
        "import sys, torch, tensorweir\n"
        f"layer = torch.nn.Linear({width}, {width}, bias=False, device='meta')\n"
        "tensorweir.attach(layer, sys.argv[1], device='cpu')"
    )
    with Cgroup(LIMIT) as group:
        result = group.run([sys.executable, "-c", code, path])
    message = result.stderr.splitlines()[-1]
    assert message.startswith("tensorweir.BudgetError")
    assert all(words in message for words in ("needs 1.00 GiB", "560 MiB", "of the cgroup"))
    assert group.path.name not in message


def test_the_cache_gives_way_to_a_neighbour_and_comes_back(toy):
    path, expected = toy
    limit = 800 * MIB
    pipes = {"stdout": subprocess.PIPE, "text": True}
    with Cgroup(limit) as group:
        evict(path)
        neighbour = Neighbour(group)
        job = group.start(toy_job.command(path, 10_000), env=toy_job.ENVIRONMENT, **pipes)

        def kept_after(taken, reached):
            neighbour.hold(taken)
            for _ in range(40):
                latest = json.loads(job.stdout.readline())
                assert latest["digest"] == expected["fp32"]
                if reached(latest["stats"]["mapped"]):
                    return
            pytest.fail(f"with {taken} bytes taken, the engine holds {latest['stats']}")

        for _ in range(4):
            kept_after(0, lambda mapped: mapped > 300 * MIB)
            kept_after(limit - group.unreclaimable() - 128 * MIB, lambda mapped: mapped < 128 * MIB)
        assert group.oom_kills() == 0
