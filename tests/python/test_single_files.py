"""Single files as people share them for ComfyUI and diffusers, against `from_single_file`."""

import json
import re

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import quantised as q
from support.architectures import HELIOS, IDS, T5, noise
from support.models import STREAMED, is_streamed, on_meta, same_bits, seeded

import tensorweir

BF16 = torch.bfloat16
Wan, Flux = diffusers.WanTransformer3DModel, diffusers.FluxTransformer2DModel
# The feed-forward width makes ComfyUI pad NVFP4.
WAN = {"num_attention_heads": 2, "ffn_dim": 2312, "num_layers": 2, "text_dim": 256}
WAN_NAMES = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "o",
    "to_": "",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "norm2": "norm3",
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    "proj_out": "head.head",
    "^": "model.diffusion_model.",
}


def wan_tensors():
    tensors = {}
    for name, tensor in seeded(lambda: Wan(**WAN)).state_dict().items():
        for ours, theirs in WAN_NAMES.items():
            name = re.sub(ours, theirs, name)
        tensors[name] = tensor.to(BF16)
    return tensors


@pytest.fixture
def config(tmp_path):
    on_meta(lambda: Wan(**WAN)).save_config(tmp_path / "repository/transformer")
    return {"config": str(tmp_path / "repository"), "subfolder": "transformer"}


def assert_same_weights(model, reference):
    ours, theirs = model.state_dict(), reference.state_dict()
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert same_bits(ours[name], theirs[name]), name
    assert tensorweir.stats(model).bytes_written == 0


@torch.no_grad()
def assert_same_wan(model, values, config, dtype=BF16, **more):
    reference = Wan.from_single_file(values, dtype=dtype, **config, **more)
    assert is_streamed(model.blocks[1].ffn.net[2].weight)
    assert_same_weights(model, reference)
    inputs = noise(model, 1, 16, 1, 4, 4), torch.tensor([7]), noise(model, 1, 3, 256)
    assert same_bits(model(*inputs).sample, reference(*inputs).sample)


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        (None, BF16),
        ("torch e4m3 unscaled", BF16),
        ("comfy e4m3", torch.half),
        ("comfy int8 channel", torch.half),
        ("comfy nvfp4", BF16),
        ("comfy mxfp8", BF16),
        ("quanto int8", BF16),
    ],
)
def test_wan(layout, dtype, config, tmp_path):
    def chosen(name):
        return layout and "blocks" in name

    stored, values, _ = q.quantise_linears(wan_tensors(), layout, dtype, chosen)
    save_file(stored, tmp_path / "wan.safetensors")
    model = tensorweir.load(tmp_path / "wan.safetensors", Wan, dtype=dtype, **config, **STREAMED)
    assert_same_wan(model, values, config, dtype)


def test_wan_in_comfys_older_scaled_fp8(config, tmp_path):
    stored, values, _ = q.quantise_linears(wan_tensors(), "comfy e4m3", BF16)
    stored = {
        name.replace("weight_scale", "scale_weight"): tensor
        for name, tensor in stored.items()
        if "comfy_quant" not in name
    }
    stored["model.diffusion_model.scaled_fp8"] = torch.zeros(2, dtype=q.E4M3)
    stored["model.diffusion_model.head.head.scale_input"] = torch.ones(())
    stored["model.diffusion_model.patch_embedding.scale_weight"] = torch.ones(1)
    save_file(stored, tmp_path / "wan.safetensors")
    model = tensorweir.load(tmp_path / "wan.safetensors", dtype=BF16, **config, **STREAMED)
    assert_same_wan(model, values, config)


def test_wan_in_gguf_with_any_form_of_config(config, tmp_path):
    values = {name: tensor.float() for name, tensor in wan_tensors().items()}
    stored = {name: tensor.numpy() for name, tensor in values.items()}
    shapes = {name: list(each.shape) for name, each in values.items() if "ffn.2.weight" in name}
    for name, shape in shapes.items():  # rows that are not whole blocks are stored reshaped
        stored[name] = "Q5_1", q.gguf_blocks("Q5_1", values[name].view(-1, 256))
        values[name] = q.gguf_values(*stored[name]).view(shape)

    for name in [name for name in values if "modulation" in name]:  # as llama-quantize leaves it
        stored[name] = stored[name][0]
    name = "model.diffusion_model.patch_embedding.weight"
    stored[name] = values[name].flatten(0, 1).numpy()

    def add_shapes(writer):
        for name, shape in shapes.items():
            writer.add_array(f"comfy.gguf.orig_shape.{name}", shape)

    file = q.write_gguf(tmp_path / "wan.gguf", stored, "wan", add_shapes)
    path = tmp_path / "repository/transformer/config.json"
    as_diffusers_asks = diffusers.GGUFQuantizationConfig(compute_dtype=BF16)
    for given in (path, path.parent, json.loads(path.read_text())):
        model = tensorweir.load(
            file, Wan, config=given, quantization_config=as_diffusers_asks, **STREAMED
        )
        assert model.scale_shift_table.dtype == torch.float
        assert_same_wan(model, dict(values), config, quantization_config=as_diffusers_asks)
    report = tensorweir.plan(file, dtype=BF16, host_mode="stream", **config)
    assert report.read_per_pass <= file.stat().st_size


def flux_shapes(width=3072):
    """diffusers' conversion knows only the real width."""
    linears = {"img_in": (1, 16), "txt_in": (1, 32), "final_layer.linear": (16, width)}
    linears |= {"time_in.in_layer": (1, 256), "vector_in.in_layer": (1, 32)}
    linears = {name: (width if n == 1 else n, k) for name, (n, k) in linears.items()}
    factors = {"time_in.out_layer": (1, 1), "vector_in.out_layer": (1, 1)}
    factors["final_layer.adaLN_modulation.1"] = 2, 1
    norms = ["single_blocks.0.norm"]
    for side in ("double_blocks.0.img", "double_blocks.0.txt"):
        factors |= {f"{side}_mod.lin": (6, 1), f"{side}_attn.qkv": (3, 1)}
        factors |= {f"{side}_attn.proj": (1, 1), f"{side}_mlp.0": (4, 1), f"{side}_mlp.2": (1, 4)}
        norms.append(f"{side}_attn.norm")
    for name, pair in {"modulation.lin": (3, 1), "linear1": (7, 1), "linear2": (1, 5)}.items():
        factors[f"single_blocks.0.{name}"] = pair
    linears |= {name: (n * width, k * width) for name, (n, k) in factors.items()}
    return linears, [f"{norm}.{role}_norm.scale" for norm in norms for role in ("query", "key")]


def test_flux_in_fp8_with_its_fused_projections(tmp_path):
    torch.manual_seed(0)
    linears, norms = flux_shapes()
    stored = {name: torch.randn(128).to(BF16) for name in norms}
    values = dict(stored)
    pattern = q.LAYOUTS["comfy e4m3"](torch.randn(1, 100_003))
    for name, (rows, columns) in linears.items():
        pair = pattern.codes.view(torch.uint8), pattern.dequantise(BF16)
        codes, values[f"{name}.weight"] = (
            each.repeat(1, rows * columns // 100_003 + 1)[0, : rows * columns].view(rows, columns)
            for each in pair
        )
        stored |= {key: each.clone() for key, each in pattern.named(name).items()}
        stored[f"{name}.weight"] = codes.view(q.E4M3)
        stored[f"{name}.bias"] = values[f"{name}.bias"] = torch.randn(rows).to(BF16)
    file = tmp_path / "flux.safetensors"
    save_file(stored, file)
    sizes = {"in_channels": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    on_meta(lambda: Flux(num_layers=1, num_single_layers=1, **sizes)).save_config(tmp_path)
    model = tensorweir.load(
        file, dtype=BF16, host_mode="stream", host_budget="512MiB", device="cpu"
    )
    file.unlink()
    assert is_streamed(model.single_transformer_blocks[0].attn.to_k.weight)
    assert is_streamed(model.norm_out.linear.weight)
    assert_same_weights(model, Flux.from_single_file(values, config=str(tmp_path), dtype=BF16))


def test_a_class_with_no_conversion_takes_its_own_names(tmp_path):
    sizes = {"num_attention_heads": 2, "num_layers": 1, "embedding_dim": 32}
    reference = seeded(lambda: diffusers.PriorTransformer(**sizes))
    stored, values, _ = q.quantise_linears(reference.state_dict(), "comfy e5m2", torch.float)
    reference.load_state_dict(values)
    save_file(stored, tmp_path / "prior.safetensors")
    model = tensorweir.load(
        tmp_path / "prior.safetensors", type(reference), config=reference.config, **STREAMED
    )
    assert_same_weights(model, reference)


def test_sharded_diffusers_folder_with_a_quantization_config(tmp_path):
    reference = seeded(lambda: diffusers.HeliosTransformer3DModel(**HELIOS))
    stored, values, found = q.quantise_linears(
        reference.state_dict(), "modelopt fp8 tensor", torch.float
    )
    reference.load_state_dict(values)
    files = {name: f"{int('weight_scale' in name)}.safetensors" for name in stored}
    for file in set(files.values()):
        save_file({name: stored[name] for name in files if files[name] == file}, tmp_path / file)
    index = tmp_path / "diffusion_pytorch_model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    fields = json.loads(reference.to_json_string()) | {"quantization_config": found}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    model, report = tensorweir.load(tmp_path, output_loading_info=True, **STREAMED)
    assert not any(report.values())
    assert "quantization_config" not in model.config
    assert_same_weights(model, reference)


@pytest.mark.parametrize("suffix", ["safetensors", "gguf"])
def test_text_encoder_under_its_own_names(suffix, tmp_path):
    reference = seeded(lambda: transformers.UMT5EncoderModel(transformers.UMT5Config(**T5)))
    reference.save_pretrained(tmp_path / "config")
    stored, values, _ = q.quantise_linears(dict(reference.named_parameters()), "comfy e4m3", BF16)
    file = tmp_path / f"umt5.{suffix}"
    if suffix == "gguf":
        q.write_gguf(file, {name: each.detach().float().numpy() for name, each in values.items()})
    else:
        save_file(stored | {"spiece_model": torch.zeros(9, dtype=torch.uint8)}, file)
    reference.to(BF16).load_state_dict(values, strict=False)
    with pytest.raises(tensorweir.Error, match="Pass config"):
        tensorweir.load(file, transformers.UMT5EncoderModel)
    model = tensorweir.load(file, config=tmp_path / "config", dtype=BF16, **STREAMED)
    assert same_bits(model(IDS)[0], reference(IDS)[0])
    with pytest.raises(tensorweir.CheckpointError, match=r"lacks .* such as decoder\."):
        tensorweir.load(file, transformers.UMT5Model, config=reference.config)
    with pytest.raises(tensorweir.CheckpointError, match="absent: no such config"):
        tensorweir.load(file, config=tmp_path / "absent")


def test_a_file_of_another_model_is_refused(config, tmp_path):
    tensors = {name: each for name, each in wan_tensors().items() if "blocks.1" not in name}
    save_file(tensors, tmp_path / "wan.safetensors")
    with pytest.raises(tensorweir.CheckpointError, match=r"lacks blocks\.1\."):
        tensorweir.load(tmp_path / "wan.safetensors", Wan, **config)
    with pytest.raises(tensorweir.CheckpointError, match="does not load as FluxTransformer2DModel"):
        tensorweir.load(tmp_path / "wan.safetensors", Flux, config={"num_layers": 1})
