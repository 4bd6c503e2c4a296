"""Quantisation libraries' own layers and kernels, on streamed bytes."""

import contextlib
import copy
import io
import json

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import quantised as q
from support.architectures import IDS
from support.auto import patched
from support.models import STREAMED, is_streamed, same_bits, seeded

import tensorweir
from tensorweir._loading import quantised
from tensorweir._weights.members import holdings_of
from tensorweir._weights.tensor import StreamedTensor

Llama = transformers.LlamaForCausalLM
Wan = diffusers.WanTransformer3DModel
BF16 = torch.bfloat16
LARGE = 32 << 10


def torchao(name, framework=transformers):
    from torchao import quantization

    return framework.TorchAoConfig(getattr(quantization, name)())


def four_bits(**options):
    return transformers.BitsAndBytesConfig(load_in_4bit=True, **options)


CONFIGS = {
    "nf4": lambda: four_bits(bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "fp4": lambda: four_bits(bnb_4bit_compute_dtype=BF16),
    "int8": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "torchao int8": lambda: torchao("Int8WeightOnlyConfig"),
    "torchao int8 products": lambda: torchao("Int8DynamicActivationInt8WeightConfig"),
    "torchao fp8": lambda: torchao("Float8WeightOnlyConfig"),
    "quanto int8": lambda: transformers.QuantoConfig("int8"),
}
SAVED = ["nf4", "int8", "torchao int8"]


def llama(width=256, inner=512):
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=2,
        num_attention_heads=4,
        architectures=["LlamaForCausalLM"],
    )
    return seeded(lambda: transformers.AutoModelForCausalLM.from_config(config, dtype=BF16))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    llama().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def saved(plain, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("saved") for name in SAVED}
    for name, folder in folders.items():
        model = Llama.from_pretrained(plain, quantization_config=CONFIGS[name]())
        model.save_pretrained(folder)
    return folders


@pytest.fixture(autouse=True)
def _stream(monkeypatch):
    monkeypatch.setenv("TENSORWEIR_HOST_MODE", "stream")


def in_ram(model):
    """The large tensors of the decoder's layers that no file backs."""
    found = []
    for each in holdings_of(model.get_decoder().layers):
        tensor = each.local
        if isinstance(tensor, StreamedTensor):
            is_backed = tensor._weight.held is None or tensor._weight.spill
        else:
            is_backed = hasattr(tensor, "__tensor_flatten__")
        if tensor.nbytes >= LARGE and not is_backed:
            found.append(each.name)
    return found


def assert_same_passes(model, reference):
    """A first pass may repack the weights, and a later one gets them as a group."""
    for mode in (torch.no_grad, torch.no_grad, torch.no_grad, torch.enable_grad):
        with mode():
            assert same_bits(model(IDS).logits, reference(IDS).logits)
    ours, theirs = (each.model.layers[0].mlp.up_proj for each in (model, reference))
    assert type(ours) is type(theirs)
    assert isinstance(ours.weight, type(theirs.weight))


def said(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("tensorweir:")]


@pytest.mark.parametrize("name", CONFIGS)
def test_quantising_while_loading(name, plain):
    reference = Llama.from_pretrained(plain, quantization_config=CONFIGS[name]())
    model = tensorweir.load(plain, quantization_config=CONFIGS[name](), **STREAMED)
    assert not in_ram(model)
    stats = tensorweir.stats(model)
    count = 2 * (4 * 256 * 256 + 3 * 256 * 512)
    assert stats.bytes_written == stats.backed == (count // 2 if "4" in name else count)
    assert_same_passes(model, reference)
    assert not in_ram(model)


@pytest.mark.parametrize("name", SAVED)
def test_a_library_s_checkpoint_streams_as_stored(name, saved):
    reference, model = Llama.from_pretrained(saved[name]), tensorweir.load(saved[name], **STREAMED)
    with torch.no_grad():  # bitsandbytes repacks for some CPUs, unless it trains
        for _ in range(3):
            before = tensorweir.stats(model).bytes_read
            assert same_bits(model.train()(IDS).logits, reference.train()(IDS).logits)
    stats = tensorweir.stats(model)
    assert stats.bytes_written == 0
    assert (stats.bytes_read - before) / (saved[name] / "model.safetensors").stat().st_size > 0.6
    assert_same_passes(model.eval(), reference.eval())
    assert not in_ram(model)


@pytest.mark.parametrize("name", SAVED)
def test_a_model_that_fits_has_the_library_s_own_tensors(name, saved):
    reference = Llama.from_pretrained(saved[name])
    model = tensorweir.load(saved[name], device="cpu", host_mode="auto", spill_dir=False)
    assert not [each.name for each in holdings_of(model) if isinstance(each.local, StreamedTensor)]
    assert list(map(type, model.parameters())) == list(map(type, reference.parameters()))
    assert_same_passes(model, reference)


@pytest.mark.parametrize("name", SAVED)
def test_under_auto(name, plain, saved):
    reference = Llama.from_pretrained(saved[name])
    with patched():
        made = Llama.from_pretrained(plain, quantization_config=CONFIGS[name](), device_map="auto")
        stored = Llama.from_pretrained(saved[name])
        with torch.inference_mode():
            for model in (made, stored, made, stored):
                assert same_bits(model(IDS).logits, reference(IDS).logits)
                assert not in_ram(model)


@pytest.mark.parametrize("name", SAVED)
def test_saving_and_copying(name, plain, saved, tmp_path):
    model = tensorweir.load(plain, quantization_config=CONFIGS[name](), **STREAMED)
    model.save_pretrained(tmp_path)
    ours, theirs = (each / "model.safetensors" for each in (tmp_path, saved[name]))
    ours, theirs = load_file(ours), load_file(theirs)
    assert ours.keys() == theirs.keys()
    assert all(same_bits(ours[key], theirs[key]) for key in theirs)
    assert_same_passes(copy.deepcopy(model), Llama.from_pretrained(saved[name]))


def test_a_pickled_weight_is_the_library_s(saved):
    model = tensorweir.load(saved["int8"], **STREAMED)
    weight, file = model.model.layers[0].mlp.up_proj.weight, io.BytesIO()
    torch.save(weight, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert same_bits(loaded, weight)
    assert same_bits(loaded.SCB, weight.SCB)


@pytest.mark.parametrize("name", ["nf4", "int8"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_qlora(name, checkpointing, saved):
    def train(model):
        model = peft.prepare_model_for_kbit_training(model, checkpointing)
        settings = peft.LoraConfig(r=4, target_modules="all-linear")
        model = seeded(lambda: peft.get_peft_model(model, settings)).train()
        trained = [each for each in model.parameters() if each.requires_grad]
        optimiser = torch.optim.SGD(trained, lr=0.1)
        for _ in range(2):
            optimiser.zero_grad()
            model(IDS, labels=IDS).loss.backward()
            optimiser.step()
        return trained

    model = tensorweir.load(saved[name], **STREAMED)
    pairs = zip(train(model), train(Llama.from_pretrained(saved[name])), strict=True)
    assert all(same_bits(*pair) and pair[0].any() for pair in pairs)
    assert is_streamed(model.model.layers[0].mlp.up_proj.base_layer.weight)
    assert tensorweir.stats(model).bytes_written == 0


def test_a_block_is_lent_real_memory_of_the_library_s_class(saved):
    model, seen = tensorweir.load(saved["nf4"], **STREAMED).train(), []
    layer = model.model.layers[0].mlp.up_proj

    def look(module, _):
        weight = module.weight
        seen.append((isinstance(weight, StreamedTensor), type(weight).__name__, weight.quant_type))

    layer.register_forward_pre_hook(look)
    with torch.no_grad():
        model(IDS), model(IDS)
    assert seen == [(False, "Params4bit", "nf4")] * 2
    assert is_streamed(layer.weight)


def test_weights_with_a_file_each(tmp_path):
    llama(inner=4608).save_pretrained(tmp_path)
    reference = Llama.from_pretrained(tmp_path, quantization_config=CONFIGS["int8"]())
    model = tensorweir.load(tmp_path, quantization_config=CONFIGS["int8"](), **STREAMED)
    assert_same_passes(model, reference)
    assert tensorweir.stats(model).bytes_written == 2 * (4 * 256 * 256 + 3 * 256 * 4608)


def test_quantising_after_loading(plain):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, reference = tensorweir.load(plain, **STREAMED), Llama.from_pretrained(plain)
    for each in (model, reference):
        quantize_(each, Int8WeightOnlyConfig())
    assert_same_passes(model, reference)
    assert not in_ram(model)


def test_quantising_needs_a_spill_folder(plain):
    with pytest.raises(tensorweir.BudgetError, match=r"Quantising while loading.*spill_dir"):
        tensorweir.load(plain, quantization_config=CONFIGS["nf4"](), spill_dir=False)


@pytest.mark.parametrize("preset", ["W4A16", "W8A8"])
def test_compressed_tensors(preset, tmp_path, capsys):
    q.compress(llama(), preset, tmp_path)
    reference = Llama.from_pretrained(tmp_path)
    with patched():
        models = [Llama.from_pretrained(tmp_path)]
        assert_same_passes(models[0], reference)
    # `load` dequantises W8A8 itself, unless it is asked for the library.
    asked = (
        {} if preset == "W4A16" else {"quantization_config": reference.config.quantization_config}
    )
    models.append(tensorweir.load(tmp_path, **copy.deepcopy(asked), **STREAMED))
    assert_same_passes(models[1], reference)
    assert not any(map(in_ram, models))
    assert not any("dequantised" in line for line in said(capsys))


@pytest.mark.parametrize(
    "fields",
    [
        *({"format": each} for each in (*quantised._FORMATS, "pack-quantized", "marlin-24")),
        {"config_groups": {"group_0": {"format": "pack-quantized"}}},
        {"sparsity_config": {"format": "sparse-bitmask"}},
        {"transform_config": {"config_groups": {}}},
    ],
)
def test_a_library_is_woken_for_the_configs_that_we_refuse(fields, tmp_path):
    config = {"quant_method": "compressed-tensors", **fields}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    codes = torch.zeros(4, 4, dtype=torch.float8_e4m3fn)
    save_file({"a.weight": codes, "a.weight_scale": torch.ones(1)}, tmp_path / "model.safetensors")
    can_read = quantised._method_of(config) in quantised._METHODS
    with contextlib.nullcontext() if can_read else pytest.raises(tensorweir.CheckpointError):
        assert [name for name, _ in tensorweir.stream(tmp_path)] == ["a.weight"]


def test_auto_dequantises_only_where_the_library_cannot_run(tmp_path, capsys):
    reference = llama()
    stored, values, found = q.quantise_linears(
        reference.state_dict(), "modelopt fp8 tensor", BF16, lambda name: "proj" in name
    )
    reference.load_state_dict(values)
    reference.config.quantization_config = found
    reference.config.save_pretrained(q.write_layers(tmp_path, stored))
    with patched(), torch.no_grad():
        assert same_bits(Llama.from_pretrained(tmp_path)(IDS).logits, reference(IDS).logits)
    assert "is dequantised, since the kernels of modelopt cannot run here" in said(capsys)[0]


def wan():
    sizes = {"num_attention_heads": 2, "ffn_dim": 512, "num_layers": 2, "text_dim": 256}
    return seeded(lambda: Wan(**sizes))


def assert_same_video(model, reference):
    noise = torch.Generator().manual_seed(1)
    latents, text = (torch.randn(size, generator=noise) for size in ((1, 16, 1, 4, 4), (1, 3, 256)))
    inputs = latents, torch.tensor([7]), text
    for mode in (torch.no_grad, torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert same_bits(model(*inputs).sample, reference(*inputs).sample)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_diffusers_gguf(kind, tmp_path):
    source = wan()
    source.save_config(tmp_path)
    stored = {
        name: (kind, q.gguf_blocks(kind, each))
        if "ffn" in name and each.dim() == 2
        else each.numpy()
        for name, each in source.state_dict().items()
    }
    file = str(q.write_gguf(tmp_path / "wan.gguf", stored, "wan"))

    def options():
        asked = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float)
        return {"config": str(tmp_path), "quantization_config": asked}

    reference = Wan.from_single_file(file, **options())
    with patched():
        models = [Wan.from_single_file(file, **options())]
        assert_same_video(models[0], reference)
    models.append(tensorweir.load(file, Wan, **options(), **STREAMED))
    assert_same_video(models[1], reference)
    for model in models:
        weight = model.blocks[0].ffn.net[2].weight
        assert is_streamed(weight)
        assert (weight.dtype, weight.quant_type.name) == (torch.uint8, kind)
        assert tensorweir.stats(model).bytes_written == 0


def test_diffusers_quantises_while_loading(tmp_path):
    wan().save_pretrained(tmp_path)
    asked = torchao("Int8WeightOnlyConfig", diffusers)
    reference = Wan.from_pretrained(tmp_path, quantization_config=asked, dtype=torch.float)
    model = tensorweir.load(tmp_path, quantization_config=asked, dtype=torch.float, **STREAMED)
    assert model.blocks[0].ffn.net[2].weight.qdata._weight.spill
    assert_same_video(model, reference)
