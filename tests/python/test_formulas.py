"""Fused adapters, layerwise casting and fused projections, with the bits of RAM and no spill."""

import contextlib
import copy
import gc
import io
import itertools
import os
import pickle
import weakref
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load, load_file, save
from support.adapting import with_peft, write_lora
from support.architectures import ARCHITECTURES
from support.auto import patched
from support.models import STREAMED, Toy, attached, is_streamed, same_bits, seeded
from torch import nn

import tensorweir
from tensorweir import _core
from tensorweir._weights import computed, formula, tiles

MIB = 1 << 20
X = torch.linspace(-1, 1, 3 * 1100).view(3, -1)
BLOCKS = r"blocks\.\d+"
FP8 = torch.float8_e4m3fn


def sample(*axes):
    """A third of all combinations, with every value of each axis."""
    step = 1 if os.environ.get("TENSORWEIR_WHOLE_SWEEP") else 3
    cases = itertools.product(*map(enumerate, axes))
    return [[each for _, each in case] for case in cases if sum(at for at, _ in case) % step == 0]


def toys(folder, dtype=torch.float32, depth=2, **options):
    """Each weight is made in three tiles, of which the last is short."""
    return attached(lambda: Toy(1100, depth).to(dtype), folder, **{"spill_dir": False} | options)


def agree(reference, model):
    x = X.to(reference.blocks[0].weight.dtype)
    with torch.no_grad():
        return all(same_bits(model(x), reference(x)) for _ in range(2))


def merged(pair):
    return [with_peft(each, BLOCKS).merge_and_unload() for each in pair]


def all_streamed(model):
    return all(is_streamed(block.weight) for block in model.blocks)


TUNERS = {
    "lora": (peft.LoraConfig, {"init_lora_weights": False, "lora_bias": True}),
    "dora": (peft.LoraConfig, {"init_lora_weights": False, "use_dora": True}),
    "loha": (peft.LoHaConfig, {"init_weights": False}),
    "lokr": (peft.LoKrConfig, {"init_weights": False}),
    "ia3": (peft.IA3Config, {"init_ia3_weights": False, "feedforward_modules": []}),
    "vera": (peft.VeraConfig, {"init_weights": False, "r": 8}),
}


WAYS = [
    (torch.float32, contextlib.nullcontext, False),
    (torch.float16, torch.inference_mode, False),
    (torch.bfloat16, torch.no_grad, True),
]


@pytest.mark.parametrize(("tuner", "way"), [*sample(list(TUNERS), WAYS), ("lora", WAYS[2])])
def test_adapters_are_merged_and_unmerged(tuner, way, tmp_path):
    dtype, mode, safe = way
    pair, (kind, options) = toys(tmp_path, dtype, depth=1), TUNERS[tuner]
    adapted = []
    for each in pair:
        torch.manual_seed(1)
        adapted.append(peft.get_peft_model(each, kind(target_modules=BLOCKS, **options)).eval())
        adapted[-1].add_adapter("other", kind(target_modules=BLOCKS, **options))
    for step in (
        lambda each: each.merge_adapter(["default", "other"], safe_merge=safe),
        lambda each: each.unmerge_adapter(),
        lambda each: each.merge_and_unload(safe_merge=safe),
    ):
        with mode():
            for each in adapted:
                step(each)
        assert agree(*pair) and all_streamed(pair[1])
    assert tensorweir.stats(pair[1]).backed == 0


def test_an_adapter_may_assign_a_cast_of_itself_to_its_data(tmp_path):
    pair = toys(tmp_path, torch.bfloat16, depth=1, spill_dir=tmp_path)
    for each in pair:
        torch.manual_seed(1)
        config = peft.OFTConfig(target_modules=BLOCKS, r=0, oft_block_size=20, init_weights=False)
        peft.get_peft_model(each, config, autocast_adapter_dtype=False).merge_and_unload()
    assert agree(*pair)


@pytest.mark.parametrize(
    ("shape", "config"),
    [
        ((600, 600), lambda: peft.VeraConfig(target_modules="0", init_weights=False)),
        ((520, 2600), lambda: peft.HRAConfig(target_modules="0", r=2, init_weights=False)),
    ],
    ids=["bulky", "slow"],
)
def test_a_costly_formula_goes_to_a_spill_file(shape, config, tmp_path):
    pair = attached(lambda: nn.Sequential(nn.Linear(*shape)), tmp_path, spill_dir=tmp_path)
    for each in pair:
        torch.manual_seed(1)
        peft.get_peft_model(each, config()).merge_and_unload()
    assert same_bits(*(each[0].weight for each in pair))
    now = tensorweir.stats(pair[1])
    assert now.backed == pair[0][0].weight.nbytes and now.ram < MIB / 8


def test_with_no_disk_bulky_formulas_are_refused_once_memory_is_half_full(tmp_path, monkeypatch):
    pair = toys(tmp_path)
    config = peft.VeraConfig(target_modules=BLOCKS, init_weights=False)
    for each in pair:
        torch.manual_seed(1)
        peft.get_peft_model(each, config).eval().blocks[0].merge()
    pair[0].blocks[1].merge()
    with monkeypatch.context() as patch, pytest.raises(tensorweir.BudgetError, match="spill_dir"):
        patch.setattr(_core, "limits", lambda: (1000 * MIB, 499 * MIB, "a test"))
        pair[1].blocks[1].merge()
    assert agree(*pair)


def test_ctrl_c_in_a_merge_leaves_the_weight_as_it_was(tmp_path, monkeypatch):
    pair = toys(tmp_path)
    layer = [with_peft(each, BLOCKS) for each in pair][1].blocks[0]
    delta = layer.get_delta_weight("default").detach()[:1]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(computed, "_Scratch", mock.Mock(side_effect=KeyboardInterrupt))
        patch.setattr(layer, "get_delta_weight", lambda _: delta)
        layer.merge()
    assert agree(*pair)


def test_a_product_keeps_its_precision_under_a_wider_switch():
    before = formula.precision()
    with torch.backends.flags(fp32_precision="tf32"), formula._with_precision(before):
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert formula.precision() == before


@torch.no_grad()
def test_casts_that_lose_bits_do_not_pile_up(tmp_path):
    from diffusers.hooks import apply_layerwise_casting

    reference, model = attached(lambda: Toy(64, 1).bfloat16(), tmp_path)
    x = X[:, :64].bfloat16()
    for each in (reference, model):
        apply_layerwise_casting(each, torch.float16, torch.bfloat16)
    for _ in range(120):
        assert same_bits(model(x), reference(x))
    assert not model.blocks[0].weight._weight.is_computed


def test_a_merged_weight_keeps_its_values_whatever_changes_later(tmp_path):
    pair = reference, model = toys(tmp_path)
    adapted = [with_peft(each, BLOCKS) for each in pair]
    for each in adapted:
        each.merge_adapter()
        for name, weight in each.named_parameters():
            if "lora" in name:
                weight.data.mul_(3)
    assert agree(*pair)
    with torch.autocast("cpu"):
        assert agree(*pair)
    expected = reference.blocks[0].weight.clone()
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        assert same_bits(model.blocks[0].weight.clone(), expected)
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"
    for each in adapted:
        with each.disable_adapter():  # which unmerges inside the pass
            each(X)
    assert agree(*pair) and all_streamed(model)


def test_a_merged_model_is_copied_cast_saved_sent_compiled_and_trained(tmp_path):
    reference, model = merged(toys(tmp_path))
    right, buffer = reference.state_dict(), io.BytesIO()
    torch.save(model.state_dict(), buffer)
    buffer.seek(0)
    for saved in (load(save(model.state_dict())), torch.load(buffer)):
        assert all(same_bits(saved[name], right[name]) for name in right)
    assert agree(reference, pickle.loads(ForkingPickler.dumps(model)))
    halves = [copy.deepcopy(each).half() for each in (reference, model)]
    assert agree(*halves) and all_streamed(halves[1])
    gradients = []
    for each in (reference, model):
        each.blocks[0].weight.requires_grad_()
        each(X).sum().backward()
        gradients.append(each.blocks[0].weight.grad)
        each.blocks[1] = torch.compile(each.blocks[1], backend="eager", fullgraph=True)
    assert same_bits(*gradients) and agree(reference, model) and all_streamed(model)


def test_an_edit_to_a_merged_weight_lasts_and_spares_its_copy(tmp_path):
    pair = merged(toys(tmp_path, spill_dir=tmp_path))
    copies = copy.deepcopy(pair)

    def halve(layer, _):
        layer.weight.mul_(0.5)

    for each in pair:
        each.blocks[0].weight.data[5] = 1
        each.blocks[1].register_forward_pre_hook(halve)
    assert agree(*pair) and agree(*copies)
    assert tensorweir.stats(pair[1]).backed == 2 * pair[1].blocks[0].weight.nbytes


@pytest.mark.parametrize("has_disk", [True, False])
def test_a_long_chain_of_edits_goes_to_spill_files_or_is_refused(has_disk, tmp_path):
    pair = reference, model = toys(tmp_path, spill_dir=has_disk and tmp_path)
    adapted = [with_peft(each, r"blocks\.0") for each in pair]
    for change in range(5):
        assert tensorweir.stats(model).backed == 0, change
        for each in adapted:
            each.merge_adapter()
            each.unmerge_adapter()
    assert agree(*pair) and all_streamed(model) != has_disk
    if not has_disk:
        small = sum(each.nbytes for each in reference.parameters() if each.requires_grad)
        assert tensorweir.stats(model).ram < model.blocks[0].weight.nbytes + 2 * small
        with pytest.raises(tensorweir.BudgetError, match="spill_dir"):
            for _ in range(100):
                for each in reversed(adapted):
                    (each.unmerge_adapter if each.blocks[0].merged else each.merge_adapter)()
        assert agree(*pair)


def test_a_merged_weight_is_made_with_no_second_tensor_of_its_size(tmp_path, monkeypatch):
    pair = merged(toys(tmp_path, torch.bfloat16))
    compute = formula.Run._compute

    def only_small(run, step):
        assert step.like.nbytes < MIB
        return compute(run, step)

    monkeypatch.setattr(formula.Run, "_compute", only_small)
    monkeypatch.setattr(tiles, "_multiplies_alike", lambda *_: True)
    ours, theirs = (each.blocks[0].weight.clone() for each in reversed(pair))
    torch.testing.assert_close(ours, theirs)
    monkeypatch.setattr(tiles, "_multiplies_alike", lambda *_: False)
    with pytest.raises(AssertionError):
        pair[1].blocks[0].weight.clone()


def test_the_budget_leaves_room_to_make_a_weight(tmp_path):
    _, model = attached(lambda: Toy(1100, 16), tmp_path, host_budget="32MiB", spill_dir=False)
    model = with_peft(model, BLOCKS).merge_and_unload()
    with torch.no_grad():
        model(X), model(X)
    now, adapter = tensorweir.stats(model), 16 * 2 * 4 * 1100 * 4
    assert now.ram > model.blocks[0].weight.nbytes
    assert now.window + now.ram + now.mapped <= 32 * MIB + adapter


def test_a_merged_model_is_freed_at_once(tmp_path):
    gc.disable()
    try:
        _, model = toys(tmp_path)
        model = with_peft(model, BLOCKS).merge_and_unload()
        model(X)
        gc.collect()  # peft's own wrappers
        engine = weakref.ref(model.blocks[0].weight._weight.engine)
        del model
        assert engine() is None
    finally:
        gc.enable()


@torch.no_grad()
@pytest.mark.parametrize("transposed", [False, True])
def test_convolutions_tables_and_transposed_layers(transposed, tmp_path):
    def build():
        from transformers.pytorch_utils import Conv1D

        linear = Conv1D(1100, 1100) if transposed else nn.Linear(1100, 1100)
        convolutions = nn.Conv2d(256, 256, 3), nn.Conv2d(1100, 1100, 1)
        return nn.Sequential(nn.Embedding(1000, 1100), linear, *convolutions)

    pair = attached(build, tmp_path, spill_dir=False)
    reference, model = (
        with_peft(each, r"\d", fan_in_fan_out=transposed).merge_and_unload() for each in pair
    )
    ids = torch.tensor([3, 999])
    assert same_bits(model[0](ids), reference[0](ids))
    for ours, theirs in zip(model, reference, strict=True):
        assert is_streamed(ours.weight) and same_bits(ours.weight, theirs.weight)


def _fuse_lora(model, folder):
    model.load_lora_adapter(load_file(folder / "lora.safetensors"), prefix="transformer")
    model.fuse_lora(lora_scale=0.5)
    model.unload_lora()


EDITS = {
    "lora": _fuse_lora,
    "qkv": lambda model, _: model.fuse_qkv_projections(),
    "fp8": lambda model, _: model.enable_layerwise_casting(FP8, torch.bfloat16),
}


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "way", "edits"),
    sample(
        ["wan", "flux", "unet"], ["load", "after a pass", "auto"], ["qkv", "fp8", "lora qkv fp8"]
    ),
)
def test_diffusers_edits(name, way, edits, tmp_path, monkeypatch):
    built, run = seeded(ARCHITECTURES[name].build), ARCHITECTURES[name].run
    built.save_pretrained(tmp_path)
    write_lora(tmp_path / "lora.safetensors", built, 0, rank=2)
    options = STREAMED | {"spill_dir": False}

    def script(load):
        model = load(tmp_path, dtype=torch.bfloat16)
        if way == "after a pass":
            run(model)
        for edit in edits.split():
            EDITS[edit](model, tmp_path)
        results = [run(model) for _ in range(2)]
        return model, results + list(model.state_dict().values())

    _, expected = script(type(built).from_pretrained)
    if way == "auto":
        monkeypatch.setenv("TENSORWEIR_HOST_MODE", "stream")
        with patched():
            model, results = script(type(built).from_pretrained)
    else:
        model, results = script(lambda *args, **kwargs: tensorweir.load(*args, **kwargs | options))
    assert all(same_bits(*pair) for pair in zip(results, expected, strict=True))
    fused = [each for key, each in model.named_parameters() if key.endswith("to_qkv.weight")]
    assert all(map(is_streamed, fused)) and bool(fused) == ("qkv" in edits)
    if "fp8" in edits:
        small = [each for each in model.parameters() if each.dtype == FP8 and each.dim() > 1]
        assert sum(map(is_streamed, small)) > len(small) / 2


@torch.no_grad()
@pytest.mark.parametrize("start", ["bf16", "stored as fp8", "edited"])
def test_layerwise_casting_neither_writes_nor_plans_in_later_passes(start, tmp_path):
    from diffusers.hooks import apply_layerwise_casting

    dtype = FP8 if start == "stored as fp8" else torch.bfloat16
    pair = reference, model = toys(tmp_path, dtype, spill_dir=start == "edited" and tmp_path)
    x = X.bfloat16()
    for each in pair:
        if start == "edited":
            each.blocks[1].weight.mul_(2)
        apply_layerwise_casting(each, FP8, torch.bfloat16)
        each(x)
    engine = model.blocks[0].weight._weight.engine
    feed, before = engine._feed, tensorweir.stats(model).bytes_written
    assert all(same_bits(model(x), reference(x)) for _ in range(3))
    assert tensorweir.stats(model).bytes_written == before and engine._feed is feed
    assert all(block.weight._weight.formula.size <= 2 for block in model.blocks)


@torch.no_grad()
def test_under_auto_a_merged_model_that_fits_is_plain(tmp_path):
    built, run = seeded(ARCHITECTURES["wan"].build), ARCHITECTURES["wan"].run
    built.save_pretrained(tmp_path)
    write_lora(tmp_path / "lora.safetensors", built, 0, rank=2)
    reference = type(built).from_pretrained(tmp_path)
    _fuse_lora(reference, tmp_path)
    with patched():
        model = type(built).from_pretrained(tmp_path)
        _fuse_lora(model, tmp_path)
        assert same_bits(run(model), run(reference))
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
