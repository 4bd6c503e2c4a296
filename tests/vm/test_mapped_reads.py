"""Mapped weights come from the disk in large reads.

Before Linux 5.18, MADV_HUGEPAGE on a file succeeds and reads nothing ahead.
"""

import re
import subprocess
from pathlib import Path

import pytest
from support.command import blocks, write_shard
from support.limits import MIB
from vm.machine import run_cases

import tensorweir._core

pytestmark = pytest.mark.vm

ROOT = Path(__file__).parents[2]
KERNELS = {"current": "TENSORWEIR_VM_KERNEL", "old": "TENSORWEIR_VM_OLD_KERNEL"}
COUNT = 24
WEIGHTS = COUNT * 4 * MIB

# Prints the disk's own counts before and after three passes.
MEASURE = """
    mkdir -p /disk; mount -t ext4 -o ro /dev/nvme0n1 /disk
    reads() { awk '{ print "reads", $1, "sectors", $3 }' /sys/block/nvme0n1/stat; }
    reads; $WITHIN stream /disk/model.safetensors; status=$?; reads
    umount /disk; exit $status"""

CASES = {
    "release": "uname -r",
    "all_mapped": MEASURE,
    "partly_mapped": """
        echo +memory > $C/cgroup.subtree_control; mkdir $C/job; echo 96M > $C/job/memory.max
        WITHIN="inside $C/job"
    """
    + MEASURE,
}


@pytest.fixture(scope="module", params=KERNELS)
def outcomes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    library = Path(tensorweir._core.__file__).with_name("libtensorweir.so.0")
    program = folder / "stream"
    sources = [ROOT / "examples/stream.c", library, f"-Wl,-rpath,{library.parent}"]
    subprocess.run(["cc", "-O2", "-I", ROOT / "include", *sources, "-o", program], check=True)
    checkpoint = folder / "files/model.safetensors"
    write_shard(checkpoint, blocks(COUNT), sparse=False)
    found = run_cases(
        folder, CASES, kernel=KERNELS[request.param], programs=[program], disk=checkpoint.parent
    )
    checkpoint.unlink()
    release = tuple(map(int, found["release"].output.split(".")[:2]))
    assert (release < (5, 18)) == (request.param == "old")
    return found


@pytest.mark.parametrize("case", ["all_mapped", "partly_mapped"])
def test_mapped_weights_arrive_in_large_reads(outcomes, case):
    outcome = outcomes[case]
    print(outcome.output)
    assert outcome.status == 0
    assert outcome.output.count(f"checksum {WEIGHTS},") == 3
    mapped = float(re.search(r"([\d.]+) MiB in the page cache", outcome.output)[1]) * MIB
    assert mapped == WEIGHTS if case == "all_mapped" else WEIGHTS // 4 < mapped < WEIGHTS
    before, after = re.findall(r"reads (\d+) sectors (\d+)", outcome.output)
    reads, sectors = (int(last) - int(first) for first, last in zip(before, after, strict=True))
    assert sectors * 512 >= WEIGHTS
    assert sectors * 512 / reads >= 64 << 10
