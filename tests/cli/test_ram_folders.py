"""An overlay is RAM if its upper layer is, although it reports a type of its own."""

import subprocess
import sys

import pytest
from support.command import COMMAND, blocks, write_shard
from support.limits import MIB, run_capped

# The lower layer is on the disk in each. Where the disk is an overlay itself, it serves as it is.
MOUNT = """
cd "$0" && mkdir -p lower on-disk on-tmpfs disk tmpfs && mount -t tmpfs none tmpfs || exit
for upper in disk tmpfs; do
    [ "$(stat -f -c %T $upper)" = overlayfs ] && continue
    mkdir -p $upper/files $upper/work
    options=lowerdir=lower,upperdir=$upper/files,workdir=$upper/work
    mount -t overlay -o $options none on-$upper || exit
done
exec "$@"
"""

OFFLOAD = """
import sys, torch, tensorweir
for folder in sys.argv[1:]:
    try:
        model = tensorweir.offload(torch.nn.Linear(8, 8, bias=False), spill_dir=folder)
        print(folder, tensorweir.stats(model).backed)
    except tensorweir.BudgetError as error:
        print(error)
"""


@pytest.fixture
def with_overlays(tmp_path):
    """The words before a command that runs with private mounts."""
    if subprocess.call(["unshare", "--mount", "true"]):
        pytest.skip("cannot make a mount namespace")
    return ["unshare", "--mount", "--propagation=private", "sh", "-c", MOUNT, tmp_path]


def test_spill_files_go_to_an_overlay_only_over_a_disk(with_overlays):
    command = [*with_overlays, sys.executable, "-c", OFFLOAD, "on-disk", "on-tmpfs"]
    disk, ram = subprocess.check_output(command, text=True).splitlines()
    assert disk == "on-disk 256"
    assert "on-tmpfs: the folder is backed by RAM" in ram


def test_a_conversion_into_ram_must_fit_the_limit(with_overlays, tmp_path):
    write_shard(tmp_path / "model.safetensors", blocks(64))
    command = [*with_overlays, COMMAND, "convert", "model.safetensors", "on-tmpfs/result"]
    result = run_capped(128 * MIB, command)
    assert result.returncode == 3, result.stderr
    assert "the RAM behind this folder" in result.stderr
