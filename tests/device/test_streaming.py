"""Weights that are streamed to a GPU give the bits of weights that are there whole."""

import contextlib
import copy
import gc
import threading
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.messages import warnings_logged
from support.models import attached, is_streamed, on_meta, same_bits, seeded
from support.on_gpu import (
    BLOCK,
    DEPTH,
    MIB,
    SLACK,
    TOTAL,
    WIDTH,
    agree,
    build,
    copied_by_pass,
    inputs,
    toy_on,
)
from torch import nn

import tensorweir
from tensorweir._runtime import engine, link


@pytest.mark.parametrize("side", [False, True], ids=["default stream", "side stream"])
@pytest.mark.parametrize("host_mode", ["auto", "pinned", "mmap", "stream"])
def test_three_cycles_are_exact_and_within_budget(gpu, tmp_path, host_mode, side):
    reference = seeded(build)
    save_file(reference.state_dict(), tmp_path / "model.safetensors")
    reference.to(gpu.device)
    base = gpu.used()
    gpu.reset_peak()
    for _ in range(3):
        model = tensorweir.attach(
            on_meta(build),
            tmp_path / "model.safetensors",
            device="cuda",
            host_mode=host_mode,
            device_budget=6 * BLOCK,
        )
        for block in model.blocks:
            block.register_forward_pre_hook(lambda *_: gpu.delay())
        assert model.blocks[0].weight.device == gpu.device
        with gpu.side_stream() if side else contextlib.nullcontext():
            assert agree(gpu, reference, model)
        assert agree(gpu, reference, model, order=[5, 0, 11, 11, 3])
        assert 0 < tensorweir.stats(model).device <= 6 * BLOCK
        del model, block
        assert gpu.used() == base
    assert gpu.peak_since_reset() - base <= 6 * BLOCK + SLACK


def test_two_buffers_are_never_refilled_under_a_kernel(gpu, tmp_path):
    reference, model = toy_on(gpu, tmp_path, device_budget=2 * BLOCK + MIB, resident=0)
    with torch.no_grad():
        expected = reference(inputs(gpu), order=[0, 1, 2])
        outputs = [model(inputs(gpu), order=[0, 1, 2]) for _ in range(100)]
    assert all(same_bits(output, expected) for output in outputs)


def test_a_model_that_fits_is_plain_and_copied_once(gpu, tmp_path):
    reference, model = attached(build, tmp_path, device="cuda")
    assert all(type(weight) is nn.Parameter for weight in model.parameters())
    assert not model._forward_pre_hooks
    assert agree(gpu, reference.to(gpu.device), model)
    stats = tensorweir.stats(model)
    assert (stats.bytes_copied, stats.device) == (TOTAL, TOTAL)
    assert stats.ram + stats.mapped + stats.window + stats.pinned == 0


@pytest.mark.parametrize(
    ("stored", "run"),
    [
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float16),
        (torch.float8_e4m3fn, torch.float16),
    ],
    ids=str,
)
@pytest.mark.parametrize("resident", [0, None], ids=["streamed", "fits"])
def test_the_smaller_form_crosses_the_bus(gpu, tmp_path, stored, run, resident):
    reference = seeded(build).to(stored)
    save_file(reference.state_dict(), tmp_path / "model.safetensors")
    model = tensorweir.attach(
        on_meta(build), tmp_path / "model.safetensors", dtype=run, device="cuda", resident=resident
    )
    assert agree(gpu, reference.to(run).to(gpu.device), model, run)
    smaller = TOTAL // 4 * min(stored.itemsize, run.itemsize)
    if resident is None:
        assert tensorweir.stats(model).bytes_copied == smaller
    else:
        assert copied_by_pass(gpu, model, run) == pytest.approx(smaller, rel=0.1)


def test_scaled_weights_stay_quantised_on_the_bus(gpu, tmp_path):
    state = seeded(build).state_dict()
    for name in [name for name in state if name.endswith("weight")]:
        state[f"{name}_scale"] = torch.tensor(0.001)
        state[name] = (state[name] * 1000).to(torch.float8_e4m3fn)
    path = tmp_path / "model.safetensors"
    save_file(state, path)
    reference = tensorweir.attach(on_meta(build), path, device="cpu", host_mode="pinned")
    model = tensorweir.attach(on_meta(build), path, device="cuda", device_budget=2 * BLOCK)
    assert agree(gpu, reference.to(gpu.device), model)
    assert 0 < copied_by_pass(gpu, model) < TOTAL / 4


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.other = nn.Embedding(2048, WIDTH), nn.Embedding(8192, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.parts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.head = nn.Linear(WIDTH, 2048, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.norm(self.table(ids) + self.other(ids) + self.other.weight[5])
        joined = torch.cat([part.weight for part in self.parts])  # more than the window holds
        return self.head(x), x @ joined.t(), self.other.weight.sum()


def test_tables_ties_buffers_and_wide_operators(gpu, tmp_path):
    reference, model = toy_on(gpu, tmp_path, Tied, device_budget=3 * BLOCK)
    assert model.head.weight is model.table.weight
    assert type(model.norm.running_mean) is torch.Tensor
    ids = torch.tensor([7, 2047, 7], device=gpu.device)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert all(map(same_bits, model(ids), reference(ids)))


def test_gradients_flow_through_streamed_weights(gpu, tmp_path):
    gradients = []
    for each in toy_on(gpu, tmp_path):
        x = inputs(gpu).requires_grad_()
        each.requires_grad_(False)(x).sum().backward()
        gradients.append(x.grad)
    assert same_bits(*gradients)


def test_edits_persist_within_the_budget(gpu, tmp_path):
    reference, model = toy_on(gpu, tmp_path)
    assert agree(gpu, reference, model)
    twin = copy.deepcopy(model)
    original = copy.deepcopy(reference)
    for each in (reference, model):
        with torch.no_grad():
            for block in each.blocks[:6]:
                block.weight.mul_(0.5)
                block.weight[3].add_(1)
            each.blocks[7].weight.data = each.blocks[7].weight.data * 2
            each.blocks[8].weight.copy_(torch.eye(WIDTH))
            each.blocks[9].bias.zero_()
    assert agree(gpu, reference, model)
    assert tensorweir.stats(model).backed == 8 * BLOCK
    assert tensorweir.stats(model).device <= 6 * BLOCK
    assert agree(gpu, original, twin)
    assert agree(gpu, reference, copy.deepcopy(model))
    save_file(model.state_dict(), tmp_path / "saved.safetensors")
    saved = load_file(tmp_path / "saved.safetensors")
    assert all(same_bits(saved[name], each.cpu()) for name, each in reference.state_dict().items())


def test_to_moves_a_model_and_reads_nothing(gpu, tmp_path):
    on_host, model = attached(build, tmp_path, device_budget=6 * BLOCK)
    reference = copy.deepcopy(on_host).to(gpu.device)
    weight, base = model.blocks[0].weight, gpu.used()
    for _ in range(3):
        model.to(gpu.device)
        assert weight is model.blocks[0].weight and weight.device == gpu.device
        assert is_streamed(weight) and gpu.used() <= base + SLACK
        assert agree(gpu, reference, model)
        assert agree(gpu, reference, model.to(gpu.device))
        assert copied_by_pass(gpu, model) < TOTAL - BLOCK
        model.to("cpu")
        assert is_streamed(weight) and weight.device == torch.device("cpu")
        assert gpu.used() == base
        with torch.no_grad():
            assert same_bits(model(inputs(gpu).cpu()), on_host(inputs(gpu).cpu()))
    model.to(gpu.device, torch.float16)
    assert is_streamed(weight) and agree(gpu, reference.half(), model, torch.float16)
    assert agree(gpu, reference.float(), model.float())


def test_compiled_blocks(gpu, tmp_path):
    reference, model = attached(build, tmp_path, device="cuda", device_budget=6 * BLOCK)
    graphs = []
    torch.compiler.reset()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, backend=backend, fullgraph=True)
    for _ in range(3):
        assert agree(gpu, reference.to(gpu.device), model)
    assert len(graphs) == 1


def test_two_threads_share_a_model(gpu, tmp_path):
    reference, model = toy_on(gpu, tmp_path)
    results = []

    def run():
        results.extend(agree(gpu, reference, model) for _ in range(3))

    threads = [threading.Thread(target=run) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 6


def test_other_devices_go_through_tensor_to(gpu, tmp_path):
    plain = link.Link(gpu.device)
    with mock.patch.object(engine, "link_for", return_value=plain):
        reference, model = toy_on(gpu, tmp_path, resident=2)
    assert [is_streamed(block.weight) for block in model.blocks] == [False] * 2 + [True] * 10
    assert agree(gpu, reference, model)
    assert tensorweir.stats(model).pinned == 0


def test_budgets_that_are_too_small_are_refused_first(gpu, tmp_path):
    with pytest.raises(tensorweir.BudgetError, match=r"GPU memory.* 5MiB or more"):
        toy_on(gpu, tmp_path, device_budget=BLOCK // 2)
    with pytest.raises(tensorweir.BudgetError, match="fewer weights must be resident"):
        toy_on(gpu, tmp_path, resident=DEPTH - 1)
    with pytest.raises(tensorweir.BudgetError, match='host_mode "pinned"'):
        toy_on(gpu, tmp_path, host_mode="pinned", host_budget=6 * BLOCK)
    with pytest.raises(tensorweir.Error, match=r"cuda:99, but PyTorch .* sees \d+ CUDA GPUs"):
        toy_on(gpu, tmp_path, device="cuda:99")


@pytest.mark.device
def test_a_refused_pin_gives_one_notice(simulated, tmp_path):
    simulated.configure(largest_pin=8 * MIB)
    with warnings_logged("refused to pin .* of host memory") as notices:
        reference, model = toy_on(simulated, tmp_path, host_mode="pinned", host_budget="256MiB")
        assert agree(simulated, reference, model)
    assert len(notices) == 1
    assert tensorweir.stats(model).pinned == 8 * MIB


@pytest.mark.device
def test_a_driver_failure_raises_and_leaks_nothing(simulated, tmp_path):
    gc.collect()
    handles = simulated.counts().handles
    reference, model = toy_on(simulated, tmp_path)
    assert agree(simulated, reference, model)
    simulated.configure(fail_call=20, fail_lasts=True)
    with pytest.raises(tensorweir.Error, match="CUDA driver"):
        agree(simulated, reference, model)
    del model, reference
    gc.collect()
    assert (simulated.counts().handles, simulated.allocated) == (handles, 0)


@pytest.mark.device
def test_memory_that_is_shared_with_the_host_has_one_budget(simulated, tmp_path):
    simulated.configure(integrated=True)
    options = {"host_mode": "auto", "device_budget": None, "host_budget": 8 * BLOCK}
    reference, model = toy_on(simulated, tmp_path, **options)
    assert agree(simulated, reference, model)
    stats = tensorweir.stats(model)
    assert 6 * BLOCK < simulated.peak - TOTAL + stats.window <= 8 * BLOCK
    assert stats.ram + stats.mapped == 0


class TiedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(2048, WIDTH), nn.Linear(WIDTH, 2048, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids))


def test_rows_of_a_tied_table_that_widens_on_the_device(gpu, tmp_path):
    reference, path = seeded(TiedHead).bfloat16(), tmp_path / "model.safetensors"
    save_file({"table.weight": reference.table.weight.detach()}, path)
    model = tensorweir.attach(
        on_meta(TiedHead), path, dtype=torch.float32, device="cuda", resident=0
    )
    assert is_streamed(model.table.weight)
    reference.to(gpu.device, torch.float32)
    with torch.no_grad():
        for rows in ([7, 2047, 7, 8, 0], []):
            ids = torch.tensor(rows, dtype=torch.int64, device=gpu.device)
            assert same_bits(model(ids), reference(ids))
