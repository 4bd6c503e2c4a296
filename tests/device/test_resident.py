"""Which weights stay on the GPU, and when they give way."""

import itertools
import types

import pytest
import torch
from support.gpus import RealGpu
from support.messages import warnings_logged
from support.models import Toy, same_bits, seeded
from support.on_gpu import BLOCK, MIB, TOTAL, WIDTH, agree, copied_by_pass, inputs, toy_on
from torch import nn

import tensorweir
from tensorweir._options import Options
from tensorweir._runtime.bind import bind


def residents(model):
    """The large weights that are ordinary parameters."""
    return [
        name
        for name, weight in model.named_parameters()
        if type(weight) is nn.Parameter and weight.nbytes > MIB
    ]


def with_activation(gpu, model, rows):
    """Has the pass take a block's worth of memory for each row past four. Returns such a pass."""
    model.blocks[5].register_forward_hook(
        lambda _, __, y: (gpu.activation(y, (len(y) - 4) * BLOCK), y)[1]
    )
    return torch.ones(4 + rows, WIDTH, device=gpu.device)


@torch.no_grad()
def agree_on(x, reference, model):
    return same_bits(model(x), reference(x))


class TwoLists(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH))
        self.first = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))

    def forward(self, x):
        return nn.Sequential(self.embed, *self.first, *self.layers)(x)


@pytest.mark.parametrize(
    ("resident", "expected"),
    [
        (0, []),
        (3, ["first.0", "first.1", "layers.0"]),
        (r"layers\.[35]\.", ["layers.3", "layers.5"]),
    ],
)
def test_resident_selects_blocks(gpu, tmp_path, resident, expected):
    reference, model = toy_on(gpu, tmp_path, TwoLists, resident=resident, device_budget=None)
    assert agree(gpu, reference, model)
    assert residents(model) == [f"{name}.weight" for name in expected]
    assert tensorweir.stats(model).device <= (len(expected) + 3) * BLOCK + MIB
    assert copied_by_pass(gpu, model) == pytest.approx((8 - len(expected)) * BLOCK, rel=0.1)


def test_a_resident_setting_that_cannot_be_meant(gpu, tmp_path):
    with warnings_logged(r"selects no weight; their names are like blocks\.6"):
        toy_on(gpu, tmp_path, resident="layers")
    with pytest.raises(ValueError, match="no number and no regex"):
        toy_on(gpu, tmp_path, resident="blocks(")


def test_residents_are_spread_evenly_and_have_no_host_copy(gpu, tmp_path):
    reference, model = toy_on(gpu, tmp_path, device_budget=9 * BLOCK + MIB, host_mode="pinned")
    assert agree(gpu, reference, model)
    kept = [int(name.split(".")[1]) for name in residents(model)]
    assert len(kept) == 5 and max(b - a for a, b in itertools.pairwise(kept)) <= 3
    stats = tensorweir.stats(model)
    assert stats.ram == 7 * BLOCK
    assert stats.pinned == stats.ram + stats.window


@pytest.mark.device
def test_residents_give_way_when_the_allocator_runs_short(simulated, tmp_path):
    reference, model = toy_on(simulated, tmp_path, free=15 * BLOCK + 2 * MIB, device_budget=None)
    x = with_activation(simulated, model, 15)
    assert agree(simulated, reference, model)
    held = dict(model.named_parameters())
    before = len(residents(model))
    assert before >= 7
    assert agree_on(x[:11], reference, model)
    assert 3 <= len(residents(model)) < before
    with pytest.raises(torch.OutOfMemoryError):
        agree_on(x, reference, model)
    assert agree(simulated, reference, model)
    assert not residents(model)
    for name, weight in model.named_parameters():
        assert weight is held[name] and same_bits(weight, reference.get_parameter(name))
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.device
def test_a_model_that_just_fits_is_copied_once_and_can_give_way(simulated, tmp_path):
    reference, model = toy_on(simulated, tmp_path, free=int(TOTAL / 0.74), device_budget=None)
    assert copied_by_pass(simulated, model) == 0
    assert tensorweir.stats(model).bytes_copied == TOTAL
    assert agree_on(with_activation(simulated, model, 7), reference, model)
    assert copied_by_pass(simulated, model) > 0


@pytest.mark.gpu
@pytest.mark.device
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no CUDA GPU")
def test_residents_give_way_to_pytorchs_own_allocator(tmp_path):
    """The weights are large enough to be blocks of their own, which it can give back."""
    large = 64 * MIB
    with RealGpu() as gpu:
        x = torch.ones(1, 4096, device=gpu.device)
        reference, model = toy_on(gpu, tmp_path, lambda: Toy(4096, 24), device="cpu")
        expected = reference.requires_grad_(False)(x)
        del reference
        gpu.leave_free(24 * large)
        bind(model.requires_grad_(False), Options.take({"device": "cuda"}), again=True)
        assert same_bits(model(x), expected)
        before = len(residents(model))
        model.blocks[5].register_forward_hook(lambda _, __, y: (gpu.allocate(12 * large), y)[1])
        assert model(x.repeat(2, 1)).isfinite().all()
        assert same_bits(model(x), expected)
        assert 0 < len(residents(model)) < before


@pytest.fixture
def crowded(simulated, tmp_path):
    """Most of the model is resident."""
    return toy_on(simulated, tmp_path, free=15 * BLOCK + 2 * MIB, device_budget=None)


@pytest.mark.device
def test_a_steady_pass_has_no_mode_and_no_wait(simulated, crowded):
    _, model = crowded
    modes = []
    stack = torch.overrides._get_current_function_mode_stack
    model.blocks[3].register_forward_hook(lambda *_: modes.append(len(stack())))
    x = inputs(simulated)
    with torch.no_grad():
        model(x)
        waits = simulated.waits.total()
        model(x), model(x[:2])
    assert modes == [1, 0, 0] and simulated.waits.total() == waits


@pytest.mark.device
def test_a_steady_pass_that_runs_short_works_when_it_is_called_again(simulated, crowded):
    reference, model = crowded
    assert agree(simulated, reference, model)
    model.blocks[5].register_forward_hook(
        lambda _, __, y: (simulated.activation(y, 7 * BLOCK), y)[1]
    )
    with pytest.raises(torch.OutOfMemoryError, match="Call it again"):
        agree(simulated, reference, model)
    assert agree(simulated, reference, model)


@pytest.mark.device
def test_edits_to_residents_last_when_they_give_way(simulated, crowded):
    reference, model = crowded
    names = residents(model)
    copied = tensorweir.stats(model).bytes_copied
    for each in crowded:
        first, second, third = (each.get_parameter(name) for name in names[:3])
        first.data[5, 7] = 3  # which no version counter sees
        second.data[[0, 1]] = second.data[[1, 0]]
        third.data = third.data * 2
    del first, second, third
    assert tensorweir.stats(model).bytes_copied == copied
    with pytest.raises(torch.OutOfMemoryError):
        agree_on(with_activation(simulated, model, 15), reference, model)
    assert residents(model) == [names[2]]
    assert tensorweir.stats(model).backed == 2 * BLOCK
    assert agree(simulated, reference, model)


@pytest.mark.device
def test_a_resident_that_is_viewed_stays(simulated, crowded):
    reference, model = crowded
    name = residents(model)[0]
    views = [each.get_parameter(name).detach()[3] for each in crowded]
    with pytest.raises(torch.OutOfMemoryError):
        agree_on(with_activation(simulated, model, 15), reference, model)
    assert residents(model) == [name]
    for view in views:
        view.zero_()
    assert agree(simulated, reference, model)


@pytest.mark.device
def test_an_edit_between_steps_uploads_no_resident_again(simulated, crowded):
    reference, model = crowded
    assert agree(simulated, reference, model)
    before = {name: model.get_parameter(name).data_ptr() for name in residents(model)}
    streamed = next(n for n in range(12) if f"blocks.{n}.weight" not in before)
    copied = tensorweir.stats(model).bytes_copied
    for each in crowded:
        each.blocks[streamed].weight.data.mul_(2)
    assert agree(simulated, reference, model)
    assert before == {name: model.get_parameter(name).data_ptr() for name in residents(model)}
    assert tensorweir.stats(model).bytes_copied - copied < (12 - len(before) + 8) * BLOCK


@pytest.mark.device
def test_a_captured_model_keeps_its_addresses(simulated, tmp_path):
    reference, model = toy_on(simulated, tmp_path, free=int(TOTAL / 0.74), device_budget=None)
    x = inputs(simulated)
    with torch.no_grad():
        model(x)
        simulated.capturing = True
        output = model(x)
        simulated.capturing = False
        assert same_bits(output, reference(x))
    with pytest.raises(torch.OutOfMemoryError):
        agree_on(with_activation(simulated, model, 7), reference, model)
    assert len(residents(model)) == 12


@pytest.mark.device
def test_weights_give_way_before_a_convolution_lacks_its_workspace(simulated, tmp_path):
    def build():
        model = Toy(WIDTH, 12)
        model.decode = nn.Conv2d(4, 4, 3, padding=1)
        return model

    _, model = toy_on(simulated, tmp_path, build, free=int(TOTAL / 0.74), device_budget=None)
    assert len(residents(model)) == 12
    with torch.no_grad():
        model.decode(torch.ones(1, 4, 400, 400, device=simulated.device))
    assert simulated.other_engines == 0 and len(residents(model)) < 12


def test_a_first_pass_under_a_transform(gpu, tmp_path):
    models, x = toy_on(gpu, tmp_path), inputs(gpu, torch.bfloat16)
    for model in models:
        model.to(torch.bfloat16)
    slopes = (torch.func.grad(lambda x, model=model: model(x).sum())(x) for model in models)
    assert same_bits(*(slope.detach() for slope in slopes))
    assert agree(gpu, *models, torch.bfloat16)


def test_ctrl_c_leaves_the_model_usable(gpu, tmp_path):
    reference, model = toy_on(gpu, tmp_path)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.blocks[4].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        agree(gpu, reference, model)
    assert agree(gpu, reference, model)
    assert not torch.overrides._get_current_function_mode_stack()


def test_components_take_turns(gpu, tmp_path):
    parts = {}
    for name in ("encoder", "denoiser"):
        (tmp_path / name).mkdir()
        parts[name] = toy_on(gpu, tmp_path / name, device="cpu")
    pipeline = types.SimpleNamespace(components={name: pair[1] for name, pair in parts.items()})
    base = gpu.used()
    gpu.reset_peak()
    bind(pipeline, Options.take({"device": "cuda", "device_budget": 9 * BLOCK}), again=True)
    for name in ("encoder", "denoiser", "denoiser", "encoder"):
        assert agree(gpu, *parts[name])
        counts = {other: len(residents(model)) for other, (_, model) in parts.items()}
        assert counts.pop(name) >= 4 and not any(counts.values())
    pipeline.components["encoder"].to("cpu")
    assert agree(gpu, *parts["denoiser"])
    pipeline.components["encoder"].to(gpu.device)
    assert agree(gpu, *parts["encoder"])
    assert not residents(pipeline.components["denoiser"])
    assert gpu.peak_since_reset() - base <= 9 * BLOCK + 2 * MIB


def test_plan_foretells_what_is_resident(gpu, tmp_path):
    toy_on(gpu, tmp_path, device="cpu")
    assert tensorweir.plan(tmp_path, device="cuda").device == TOTAL
    assert tensorweir.plan(tmp_path, device="cuda", resident=2).device // BLOCK == 2
    assert tensorweir.plan(tmp_path, device="cpu").device == 0


def test_a_pipeline_runs_on_its_execution_device(gpu, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    from support.architectures import helios_call, helios_parts

    diffusers.HeliosPipeline(**helios_parts()).save_pretrained(tmp_path)
    reference = diffusers.HeliosPipeline.from_pretrained(tmp_path).to(gpu.device)
    pipeline = tensorweir.load(tmp_path, device="cuda", resident=1)
    assert pipeline._execution_device.type == pipeline.device.type == gpu.device.type
    expected = reference(**helios_call()).frames
    assert same_bits(pipeline(**helios_call()).frames, expected)
    assert same_bits(pipeline.to("cpu").to(gpu.device)(**helios_call()).frames, expected)


def test_a_language_model_generates(gpu, tmp_path):
    import transformers

    sizes = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 2048}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=3, num_attention_heads=4)
    seeded(lambda: transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path)
    reference = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype="bfloat16")
    model = tensorweir.load(tmp_path, dtype="bfloat16", device="cuda", device_budget="7MiB")
    call = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ids = torch.tensor([[5, 9, 2]], device=gpu.device)
    outputs = [each.generate(ids, **call).logits for each in (model, reference.to(gpu.device))]
    assert all(map(same_bits, *outputs))
    assert tensorweir.stats(model).device <= 7 * MIB
