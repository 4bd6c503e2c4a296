"""`load`, `attach`, `stream` and `convert` on quantised folders."""

import json
import subprocess
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import quantised as q
from support.architectures import IDS
from support.command import COMMAND
from support.gguf_models import write_model
from support.models import STREAMED, Toy, is_streamed, on_meta, same_bits, seeded

import tensorweir

BF16 = torch.bfloat16
SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def llama():
    config = transformers.LlamaConfig(**SIZES, architectures=["LlamaForCausalLM"])
    return seeded(lambda: transformers.AutoModelForCausalLM.from_config(config, dtype=BF16))


def assert_same_model(model, reference):
    expected = reference.state_dict()
    assert model.state_dict().keys() == expected.keys()
    for name, tensor in model.state_dict().items():
        assert same_bits(tensor, expected[name]), name
    with torch.no_grad():
        assert same_bits(model(IDS).logits, reference(IDS).logits)


def compress(preset, folder, **saving):
    """Returns a model with the library's dequantised weights."""
    reference, source = llama(), q.compress(llama(), preset, folder, **saving)
    assert not reference.load_state_dict(source.state_dict(), strict=False).missing_keys
    return reference


@pytest.mark.parametrize("preset", ["FP8", "FP8_BLOCK", "W8A8", "NVFP4", "MXFP4A16"])
def test_sharded_folder_from_compressed_tensors(preset, tmp_path):
    reference = compress(preset, tmp_path, max_shard_size="20KB")
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) > 4
    model, report = tensorweir.load(tmp_path, output_loading_info=True, **STREAMED)
    assert not any(report.values())
    assert not hasattr(model.config, "quantization_config")
    assert type(model.model.layers[0].mlp.up_proj) is torch.nn.Linear
    assert_same_model(model, reference)


@pytest.mark.parametrize("method", ["awq", "gptq", "unheard-of"])
def test_a_method_with_no_library_here_is_refused_by_name(method, tmp_path):
    model = llama()
    model.config.quantization_config = {"quant_method": method, "bits": 4}
    model.save_pretrained(tmp_path)
    with pytest.raises(tensorweir.CheckpointError, match=f'method "{method}".*cannot run here'):
        tensorweir.load(tmp_path)


@pytest.mark.parametrize("recipe", ["FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG"])
def test_folder_exported_by_modelopt(recipe, tmp_path):
    tensors = q.modelopt_tensors()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from modelopt.torch import export, quantization

        model = quantization.quantize(llama(), getattr(quantization, recipe), lambda m: m(IDS))
        export.export_hf_checkpoint(model, export_dir=tmp_path)
    stored, reference = load_file(tmp_path / "model.safetensors"), llama()
    for name, weight in reference.state_dict().items():
        if f"{name}_scale" in stored:
            kind = tensors.NVFP4QTensor if "NVFP4" in recipe else tensors.FP8QTensor
            more = {"double_scale": stored.get(f"{name}_scale_2"), "block_sizes": {-1: 16}}
            values = kind(weight.shape, BF16, stored[name]).dequantize(
                scale=stored[f"{name}_scale"], **(more if "NVFP4" in recipe else {})
            )
            assert not torch.equal(values, weight)
            weight.copy_(values)
    assert_same_model(tensorweir.load(tmp_path, **STREAMED), reference)


def test_gpt_oss_experts_in_mxfp4(tmp_path):
    config = transformers.GptOssConfig(**SIZES, num_local_experts=2, num_experts_per_tok=1)
    reference = seeded(lambda: transformers.AutoModelForCausalLM.from_config(config, dtype=BF16))
    q.save_experts_in_mxfp4(reference, tmp_path)
    assert_same_model(tensorweir.load(tmp_path, **STREAMED), reference)


MOE = {"num_experts": 4, "num_experts_per_tok": 2}
GGUF_MODELS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES),
    "gpt2": lambda: transformers.GPT2Config(vocab_size=96, n_embd=64, n_layer=2, n_head=2),
    "qwen3moe": lambda: transformers.Qwen3MoeConfig(**SIZES, **MOE),
    "lfm2": lambda: transformers.Lfm2Config(
        **SIZES, layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False
    ),
}


@pytest.mark.parametrize("architecture", GGUF_MODELS)
def test_gguf_equals_transformers_own_load(architecture, tmp_path):
    auto = transformers.AutoModelForCausalLM
    source = seeded(lambda: auto.from_config(GGUF_MODELS[architecture]()))
    file = write_model(tmp_path / "model.gguf", architecture, source, "Q8_0")
    # For lfm2, transformers rounds the scales to a narrower dtype, which gguf does not.
    dtype = torch.float if architecture == "lfm2" else BF16
    plain = transformers.GgufConfig(dequantize=True)
    reference = auto.from_pretrained(
        tmp_path, gguf_file=file.name, dtype=dtype, quantization_config=plain, use_kernels=False
    )
    for name, weight in reference.state_dict().items():
        torch.testing.assert_close(weight.float(), source.state_dict()[name], atol=2e-3, rtol=0.01)
    for path, more in [(file, {}), (tmp_path, {}), (tmp_path, {"gguf_file": file.name})]:
        model = tensorweir.load(path, dtype=dtype, **more, **STREAMED)
        assert_same_model(model, reference)
        assert tensorweir.stats(model).bytes_written == 0


def test_attach_and_stream(tmp_path):
    reference = seeded(lambda: Toy(1024, 3)).half()
    stored, values, _ = q.quantise_linears(reference.state_dict(), "comfy nvfp4", torch.half)
    reference.load_state_dict(values)
    q.write_layers(tmp_path, stored)
    model = tensorweir.attach(on_meta(lambda: Toy(1024, 3).half()), tmp_path, **STREAMED)
    assert is_streamed(model.blocks[0].weight)
    x = torch.randn(2, 1024).half()
    assert same_bits(model(x), reference(x))
    mapping = {r"blocks\.(\d)\.bias": ""} | {f"blocks.{i}.weight": ("w", i, 3) for i in range(3)}
    split = {"split": {"w": 1}, "rank": 1, "world_size": 2}
    ((_, joined),) = tensorweir.stream(tmp_path, mapping, torch.half, **split)
    assert same_bits(joined, torch.cat([block.weight[:, 512:] for block in reference.blocks]))
    assert dict(tensorweir.stream(tmp_path, layout="none")).keys() == stored.keys()


def test_convert_gives_a_plain_model(tmp_path):
    reference = compress("NVFP4", tmp_path / "in")
    command = [COMMAND, "convert", tmp_path / "in", tmp_path / "out", "--dtype", "bf16"]
    subprocess.run(command, check=True, capture_output=True)
    assert "quantization" not in (tmp_path / "out/config.json").read_text()
    assert_same_model(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "out"), reference)
