"""Operators give streamed weights the results, and make the writes, that they do plain tensors."""

import subprocess
import sys

import pytest
import torch
from support.models import Toy, attached, is_streamed, same_bits
from support.toy_job import ENVIRONMENT

X = torch.randn(4, 640, generator=torch.Generator().manual_seed(0))


def test_a_sample_of_the_operator_database():
    """In a process of its own, since importing the database changes PyTorch's settings."""
    command = [sys.executable, "-m", "support.operators", "--sample"]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and result.stdout.endswith(" 0 faults\n"), result


def grow(weight):
    torch.add(torch.ones(700, 640), X[0], out=weight)
    weight.data = weight[30:670]


WRITES = {
    "to_dlpack": lambda w: torch.from_dlpack(torch.utils.dlpack.to_dlpack(w.data)).mul_(2),
    "apply_": lambda w: w.data[0].apply_(abs),
    "map_": lambda w: w.data[0].map_(w.data[1], max),
    "map2_": lambda w: w.data[0].map2_(w.data[1], X[0], max),
    "batch_norm": lambda w: torch.nn.functional.batch_norm(X, w[0], w[1], training=True),
    "instance_norm": lambda w: torch.nn.functional.instance_norm(X.T[None], w[0], w[1]),
    "update_stats": lambda w: torch.batch_norm_update_stats(X, w[0], w[1], 0.1),
    "t_": lambda w: w.t_(),
    "grown": grow,
}


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("host_mode", ["stream", "mmap"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_lasts(write, host_mode, tmp_path):
    reference, model = attached(Toy, tmp_path, host_mode=host_mode, host_budget="8MiB")
    with torch.no_grad():
        before = model(X)
        assert is_streamed(model.blocks[1].weight)
        for each in (reference, model):
            WRITES[write](each.requires_grad_(False).blocks[1].weight)
        assert not same_bits(reference(X), before)
        assert all(same_bits(model(X), reference(X)) for _ in range(2))


def test_a_norm_that_only_reads_its_statistics_spills_nothing(tmp_path):
    pair = attached(Toy, tmp_path, spill_dir=False)
    weights = [each.blocks[0].weight.data for each in pair]
    assert same_bits(*(torch.nn.functional.batch_norm(X, w[0], w[1]) for w in weights))


def test_code_that_we_cannot_reach_gets_an_error_for_an_address(tmp_path):
    _, model = attached(Toy, tmp_path)
    with pytest.raises(RuntimeError, match="data pointer"):
        torch._C._to_dlpack(model.blocks[0].weight.data)
