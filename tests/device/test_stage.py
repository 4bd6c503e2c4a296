"""Offloaded models on a GPU: staged there whole, or streamed to it."""

import copy

import pytest
import torch
from support.models import Toy, same_bits, seeded
from support.on_gpu import BLOCK, DEPTH, TOTAL, WIDTH, agree, build, copied_by_pass, toy_on
from torch import nn

import tensorweir


class Aliased(Toy):
    def __init__(self):
        super().__init__(WIDTH, 4)
        self.blocks[1].weight = self.blocks[0].weight
        fused = torch.randn(3 * WIDTH, WIDTH) / WIDTH**0.5
        self.blocks[2].weight = nn.Parameter(fused[WIDTH : 2 * WIDTH])
        self.blocks[3].weight = nn.Parameter(fused[2 * WIDTH :].t())
        self.register_buffer("odd", torch.arange(7, dtype=torch.uint8))


def addresses(model):
    return [tensor.data_ptr() for tensor in model.state_dict().values()]


def same_state(a, b):
    pairs = zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    return all(same_bits(x.cpu(), y.cpu()) for x, y in pairs)


def test_three_cycles_are_exact_and_keep_aliases(gpu):
    reference = seeded(Aliased)
    model = tensorweir.offload(seeded(Aliased))
    reference.to(gpu.device)
    parameters, on_host, base = list(model.parameters()), addresses(model), gpu.used()
    for _ in range(3):
        with tensorweir.stage(model, "cuda") as staged:
            assert staged is model and not set(addresses(model)) & set(on_host)
            assert all(each.device == gpu.device for each in model.state_dict().values())
            assert model.blocks[1].weight is model.blocks[0].weight
            assert model.blocks[3].weight.data_ptr() - model.blocks[2].weight.data_ptr() == BLOCK
            assert 4 * BLOCK < gpu.used() - base < 5 * BLOCK
            assert agree(gpu, reference, model)
        assert addresses(model) == on_host and gpu.used() == base
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert same_state(model, reference)


def test_only_edits_are_copied_back(gpu):
    reference, model = seeded(build), tensorweir.offload(seeded(build))
    host = [block.weight.detach() for block in model.blocks]

    def edit(each):
        each.blocks[1].weight.data[5, 5] = 3  # which no version counter sees
        each.blocks[2].weight.data.neg_()
        each.blocks[3].weight.data[[0, 1]] = each.blocks[3].weight.data[[1, 0]]
        each.blocks[4].weight.data = each.blocks[4].weight.data * 2

    with pytest.raises(KeyError), tensorweir.stage(model, "cuda"):
        edit(model)
        host[0][0, 0] = 9  # a copy back would undo this
        raise KeyError
    edit(reference)
    reference.blocks[0].weight.data[0, 0] = 9
    assert all(each.is_cpu for each in model.parameters())
    assert same_state(model, reference)
    assert model.blocks[2].weight.data_ptr() == host[2].data_ptr()


@pytest.mark.device
def test_what_cannot_be_staged_is_left_as_it_was(simulated, tmp_path):
    with (
        pytest.raises(ValueError, match=r"use model\.to"),
        tensorweir.stage(toy_on(simulated, tmp_path, device="cpu")[1], "cuda"),
    ):
        pass
    model = tensorweir.offload(seeded(build))
    on_host = addresses(model)
    simulated.leave_free(TOTAL // 2)
    with (
        pytest.raises(tensorweir.BudgetError, match=f"{TOTAL} bytes") as raised,
        tensorweir.stage(model, "cuda"),
    ):
        pass
    assert raised.value and simulated.allocated == 0
    with pytest.raises(tensorweir.BudgetError):
        tensorweir.offload(model, device="cuda", device_budget=BLOCK // 2)
    assert addresses(model) == on_host


def test_offload_streams_to_a_gpu_that_is_named(gpu):
    reference = seeded(build)
    model = tensorweir.offload(copy.deepcopy(reference), device="cuda", device_budget=7 * BLOCK)
    assert model.blocks[0].weight.device == gpu.device
    assert agree(gpu, reference.to(gpu.device), model)
    assert (DEPTH - 5) * BLOCK < copied_by_pass(gpu, model) < (DEPTH - 2) * BLOCK
    stats = tensorweir.stats(model)
    assert stats.ram == 0 and stats.device <= 7 * BLOCK
    for each in (model, reference):
        each.blocks[0].weight.data.mul_(2)
    assert agree(gpu, reference, model)


@pytest.mark.parametrize("resident", [0, None], ids=["streamed", "fits"])
def test_offload_keeps_aliases_on_the_gpu(gpu, resident):
    model = tensorweir.offload(seeded(Aliased), device="cuda", resident=resident)
    assert model.blocks[1].weight is model.blocks[0].weight
    assert agree(gpu, seeded(Aliased).to(gpu.device), model)
