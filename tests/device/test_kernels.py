"""Streamed weights in compiled code, and in kernels that PyTorch's dispatcher never sees."""

import pytest
import torch
from support.gpu_models import assert_agree, assert_same, denoise, wan
from support.models import Toy
from support.on_gpu import BLOCK, SLACK, WIDTH, inputs, toy_on
from torch import nn

import tensorweir
from tensorweir._runtime import blocks


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


@pytest.fixture
def wans(saved):
    pytest.importorskip("diffusers")
    return lambda gpu, *dtype: saved(gpu, wan).pair(gpu, *dtype)


def test_compiled_blocks(gpu, wans):
    models = wans(gpu)
    for each in models:
        each.compile_repeated_blocks(fullgraph=True, backend=gpu.compiler)
    assert_agree(denoise, *models)


def test_compiled_blocks_with_cuda_graphs(real, wans):
    def run(model):
        torch.compiler.cudagraph_mark_step_begin()
        return denoise(model).clone()

    models = wans(real)
    for each in models:
        each.compile_repeated_blocks(mode="reduce-overhead")
    assert_agree(run, *models, passes=5)


def test_a_model_compiled_whole(gpu, wans):
    """This backend changes no bit, wherever the graph breaks."""
    reference, model = wans(gpu)
    model.compile(backend="eager")
    assert_agree(denoise, reference, model)


@torch.no_grad()
def test_a_model_compiled_whole_by_inductor(real, wans):
    reference, model = wans(real, torch.float32)
    expected, compiled = denoise(reference), torch.compile(model)
    for _ in range(3):
        torch.testing.assert_close(denoise(compiled), expected, rtol=1e-3, atol=1e-3)


def toy_of(kind):
    def build():
        toy = Toy(WIDTH, 0)
        toy.blocks.extend(kind(WIDTH, WIDTH) for _ in range(8))
        return toy.requires_grad_(False)

    return build


class Decaying(nn.Linear):
    def forward(self, x):
        self.weight.mul_(0.5)
        return super().forward(x)


@pytest.mark.parametrize("edited_before", [False, True])
@torch.no_grad()
def test_an_edit_in_a_compiled_block_lasts(gpu, tmp_path, edited_before):
    reference, model = toy_on(gpu, tmp_path, toy_of(Decaying))
    for block in (*reference.blocks, *model.blocks):
        block._forward_pre_hooks.clear()  # the delay, which cannot be compiled
        if edited_before:
            block.weight.neg_()
        block.compile(backend=gpu.compiler)
    for _ in range(3):
        assert_same(model(inputs(gpu)), reference(inputs(gpu)))
    for ours, expected in zip(model.blocks, reference.blocks, strict=True):
        assert_same(ours.weight, expected.weight)


@torch.no_grad()
def test_a_foreign_kernel_in_a_block(gpu, tmp_path):
    class Foreign(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, gpu.copy_by_address(self.weight), self.bias)

    base = gpu.used()
    reference, model = toy_on(gpu, tmp_path, toy_of(Foreign), device_budget=4 * BLOCK)
    for _ in range(3):
        assert_same(model(inputs(gpu)), reference(inputs(gpu)))
    del reference
    assert gpu.used() - base <= 4 * BLOCK + SLACK
    assert tensorweir.stats(model).bytes_written == 0


@torch.no_grad()
def test_a_triton_kernel_outside_any_block(gpu, tmp_path):
    # The simulated GPU has no Triton, so its stand-in for a launch is patched as Triton's is.
    launch = blocks.launching(lambda *_: gpu.copy_by_address)(None, None)
    copy = gpu.copy_by_address if gpu.is_real else launch
    if gpu.is_real:
        pytest.importorskip("triton")
    reference, model = toy_on(gpu, tmp_path, toy_of(nn.Linear), device_budget=4 * BLOCK)
    base = gpu.used() - tensorweir.stats(model).device
    for ours, expected in zip(model.blocks, reference.blocks, strict=True):
        assert_same(copy(ours.weight), expected.weight)
    assert gpu.used() - base <= 4 * BLOCK + SLACK
