"""An adapter is merged into a model that streams to the GPU."""

import pytest
import torch
from diffusers.hooks import apply_layerwise_casting
from safetensors.torch import load_file, save_file
from support.adapting import with_peft
from support.models import attached, same_bits
from support.on_gpu import BLOCK, DEPTH, WIDTH, agree, build, copied_by_pass, toy_on

import tensorweir
from tensorweir._weights import formula


def test_merging_and_saving_leave_the_weights_on_the_host(gpu, tmp_path):
    reference, model = toy_on(gpu, tmp_path)
    adapted = [with_peft(each, r"blocks\.\d+") for each in (reference, model)]
    assert agree(gpu, reference, model)
    for step in ("merge_adapter", "unmerge_adapter", "merge_and_unload"):
        for each in adapted:
            getattr(each, step)()
        assert agree(gpu, reference, model)
    save_file(model.state_dict(), tmp_path / "saved.safetensors")
    saved = load_file(tmp_path / "saved.safetensors")
    assert all(same_bits(saved[name], each.cpu()) for name, each in reference.state_dict().items())
    now = tensorweir.stats(model)
    assert now.backed == 0 and 4 * BLOCK < now.device <= 6 * BLOCK
    assert copied_by_pass(gpu, model) < (DEPTH - 1) * BLOCK  # two are resident


@pytest.mark.parametrize("case", ["as it is", "rounds otherwise", "rounds otherwise, no disk"])
def test_a_model_that_was_merged_on_the_cpu_keeps_its_bits(gpu, case, tmp_path, monkeypatch):
    compute = formula.Run._compute

    def otherwise(run, step):
        is_changed = step.device.type != "cpu" and step.name in formula.PRODUCTS
        return compute(run, step) * (1.001 if is_changed else 1)

    if case != "as it is":
        monkeypatch.setattr(formula.Run, "_compute", otherwise)
    spill_dir = False if "no disk" in case else tmp_path
    pair = attached(build, tmp_path, spill_dir=spill_dir, device_budget=6 * BLOCK)
    reference, model = (
        with_peft(each, r"blocks\.\d+").merge_and_unload().to(gpu.device) for each in pair
    )
    assert agree(gpu, reference, model) and agree(gpu, reference, model)
    if case != "as it is" or not gpu.is_real:
        assert tensorweir.stats(model).backed == (case == "rounds otherwise") * DEPTH * BLOCK
    with torch.no_grad():
        x = torch.ones(WIDTH)
        assert same_bits(model.cpu()(x), reference.cpu()(x))


@torch.no_grad()
def test_layerwise_casting_writes_nothing(gpu, tmp_path):
    pair = reference, model = toy_on(gpu, tmp_path, spill_dir=False)
    assert agree(gpu, reference, model)
    for each in pair:
        apply_layerwise_casting(each, torch.float8_e4m3fn, torch.float32)
    assert all(agree(gpu, reference, model) for _ in range(3))
    assert tensorweir.stats(model).device <= 6 * BLOCK


def test_assigning_to_data_shares_memory_until_the_tensor_is_dropped(gpu, tmp_path):
    pair = reference, model = toy_on(gpu, tmp_path)
    kept = []
    for each in pair:
        kept.append(each.blocks[0].weight.data * 2)
        each.blocks[-1].weight.data = each.blocks[-2].weight.data = kept[-1]
    for _ in range(2):
        assert agree(gpu, reference, model)
        for each, shared in zip(pair, kept, strict=True):
            shared[3] += 0.5
            each.blocks[-1].weight.data.mul_(0.5)
    assert same_bits(*(shared.cpu() for shared in kept))
    del kept, shared
    assert agree(gpu, reference, model) and tensorweir.stats(model).backed == BLOCK
    for each in pair:
        each.blocks[-1].weight.data.mul_(3)
    assert agree(gpu, reference, model)


def test_torch_save_notes_the_device_and_leaves_the_weights_on_the_host(gpu, tmp_path):
    reference, model = toy_on(gpu, tmp_path)
    torch.save(model.state_dict(), tmp_path / "saved.pt")
    places = set()
    saved = torch.load(tmp_path / "saved.pt", lambda data, place: (places.add(place), data)[1])
    assert all(same_bits(saved[name], each.cpu()) for name, each in reference.state_dict().items())
    assert places == {str(model.blocks[0].weight.device)}
    now = tensorweir.stats(model)
    assert now.backed == 0 and now.device <= 6 * BLOCK
