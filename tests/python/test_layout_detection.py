"""A layout is found from the file's own markers, or refused by name: never run unscaled."""

import json
import struct

import numpy as np
import pytest
import torch
from support import quantised as q
from support import recipes
from support.command import as_json, tensorweir
from support.models import same_bits

from tensorweir import CheckpointError, Error, _core

torch.manual_seed(0)
WEIGHT = torch.randn(256, 256) / 100
FP8, INT8 = torch.randn(192, 256).to(q.E4M3), torch.randint(-127, 127, (192, 256), dtype=torch.int8)
SCALE = torch.tensor(0.001)


def read(path, layout=None):
    return {name: recipes.read(r.cast("F32")) for name, r in recipes.recipes(path, layout).items()}


def only(path, layout=None):
    (values,) = read(path, layout).values()
    return values


@pytest.mark.parametrize(
    "key", ["weight_scale", "scale_weight", "weight_scale_inv", "qscale_weight"]
)
def test_a_scale_is_applied_under_each_of_its_names(key, tmp_path):
    tensors = {"a.weight": FP8, f"a.{key}": SCALE, "a.input_scale": SCALE.clone()}
    assert same_bits(only(q.write_layers(tmp_path, tensors)), FP8.float() * SCALE)


SCALED = {"a.weight": FP8, "a.weight_scale": SCALE}
NIBBLES = torch.zeros(192, 128, dtype=torch.uint8)
REFUSED = {
    "a.scale": {"a.weight": FP8},
    "a.weight_scales": {"a.weight": FP8},
    "a.weight._scale": {"a.weight._data._data": NIBBLES},
    "a.qscale_weight": {"a.weight": WEIGHT},
    "a.weight.absmax": {"a.weight": NIBBLES},
    "a.SCB": {"a.weight": INT8},
    "a.up_scale": {"a.up": FP8},
    "a.scales": {"a.blocks": NIBBLES},
    "a.qweight": {},
    "b.weight_scale": {"a.weight": FP8},
    "a.weight_scale": {"a.weight": WEIGHT},
    "a.scale_weight": {"a.weight": WEIGHT},
    "a.weight_scale_inv": {"a.weight": FP8.view(torch.float8_e4m3fnuz)},
    "a.pre_quant_scale": SCALED,
    "a.weight_scale_2": SCALED,
    "a.weight_zero_point": SCALED,
    "a.weight_g_idx": SCALED,
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_scale_that_nothing_uses_is_named(name, tmp_path):
    tensors = REFUSED[name] | {name: torch.tensor(0.5)}
    with pytest.raises(CheckpointError, match=f'model.safetensors: "{name}".*layout `none`'):
        read(q.write_layers(tmp_path, tensors))
    assert _core.Checkpoint.open(tmp_path).recipes(layout="none").keys() == tensors.keys()


@pytest.mark.parametrize(
    ("tensors", "config"),
    [
        ({"a.weight": INT8}, None),
        ({"a.weight._data": FP8}, None),
        ({"a.weight": FP8}, {"quant_method": "fp8"}),
        ({"a.weight": FP8, "a.comfy_quant": q.marker(format="float8_e4m3fn")}, None),
    ],
)
def test_codes_without_their_scale_are_refused(tensors, config, tmp_path):
    with pytest.raises(CheckpointError, match=r'"a\.weight.*" is quantised .* but has no scale'):
        read(q.write_layers(tmp_path, tensors, config))


def test_ordinary_weights_named_scale_are_left_alone(tmp_path):
    tensors = {"a.weight": FP8, "a.norm.scale": FP8[0].clone(), "b.weight": WEIGHT}
    tensors |= {"b.scale": SCALE, "b.input_scale": SCALE.clone(), "scale_shift_table": WEIGHT + 1}
    assert read(q.write_layers(tmp_path, tensors)).keys() == tensors.keys()


@pytest.mark.parametrize(
    ("marker", "complaint"),
    [
        (q.marker(format="convrot_w4a4"), 'format "convrot_w4a4"'),
        (q.marker(format="nvfp4"), 'I8 in ComfyUI\'s format "nvfp4"'),
        (q.marker(format="int8_tensorwise", convrot=True, convrot_groupsize=32), "ConvRot"),
        (q.marker(format="int8_tensorwise", convrot=True, convrot_groupsize=1024), "ConvRot"),
        (q.marker(format="int8_tensorwise", convrot="yes"), "ConvRot"),
        (q.marker(format="int8_tensorwise")[:-1], "a.comfy_quant is not a JSON object"),
    ],
)
def test_markers_that_are_not_understood(marker, complaint, tmp_path):
    tensors = {"a.weight": INT8, "a.weight_scale": SCALE, "a.comfy_quant": marker}
    with pytest.raises(CheckpointError, match=complaint):
        read(q.write_layers(tmp_path, tensors))


@pytest.mark.parametrize("layer", ["a", "model.diffusion_model.a"])
def test_the_metadata_overrides_a_marker(layer, tmp_path):
    rotated = q.comfy_convrot(WEIGHT, 64)
    tensors = rotated.named(layer) | {f"{layer}.comfy_quant": q.marker(format="int8_tensorwise")}
    fields = {"format": "int8_tensorwise", "params": {"convrot": True, "convrot_groupsize": 64}}
    metadata = {"_quantization_metadata": json.dumps({"layers": {"a": fields}})}
    values = only(q.write_layers(tmp_path, tensors, metadata=metadata))
    torch.testing.assert_close(values, rotated.dequantise(torch.float))
    del tensors[f"{layer}.comfy_quant"]
    metadata = {"_quantization_metadata": json.dumps({"layers": {"other": fields}})}
    with pytest.raises(CheckpointError, match="may be rotated"):
        read(q.write_layers(tmp_path, tensors, metadata=metadata))


@pytest.mark.parametrize("layout", ["comfy", "modelopt"])
def test_nvfp4_without_markers_needs_its_layout_stated(layout, tmp_path):
    layer = q.LAYOUTS[f"{layout} nvfp4"](WEIGHT)
    layer.tensors.pop("comfy_quant", None)
    q.write_layers(tmp_path, layer.named("a"))
    with pytest.raises(CheckpointError, match=r'"a\.weight" is NVFP4.*`layout`'):
        read(tmp_path)
    assert same_bits(only(tmp_path, f" {layout.upper()}\n"), layer.dequantise(torch.float))
    assert tensorweir("plan", tmp_path).returncode == 1
    assert as_json("plan", tmp_path, "--layout", layout, "--dtype", "bf16")["weights"] == 2 * 256**2


@pytest.mark.parametrize("layout", ["comfy", "modelopt"])
def test_mxfp8_without_markers_needs_its_layout_stated(layout, tmp_path):
    layer = q.LAYOUTS[f"{layout} mxfp8"](WEIGHT)
    layer.tensors.pop("comfy_quant", None)
    with pytest.raises(CheckpointError, match=r'"a\.weight" is MXFP8.*`layout`'):
        read(q.write_layers(tmp_path, layer.named("a")))
    assert same_bits(only(tmp_path, layout), layer.dequantise(torch.float))


@pytest.mark.parametrize("config", [None, {"quant_method": "fp8", "weight_block_size": [128, 128]}])
def test_one_model_mixes_blocks_under_the_name_scale(config, tmp_path):
    layers = {"a": q.transformers_fp8(WEIGHT, (1, 32), "ue8m0"), "b": q.transformers_fp4(WEIGHT)}
    tensors = {"norm.weight": WEIGHT[0], "norm.scale": SCALE}
    for name, layer in layers.items():
        tensors[f"{name}.weight"], tensors[f"{name}.scale"] = layer.tensors.values()
    tensors["b.weight"] = tensors["b.weight"].view(torch.float4_e2m1fn_x2)
    found = read(q.write_layers(tmp_path, tensors | {"a.qscale_act": SCALE + 1}, config))
    assert list(found) == ["a.weight", "b.weight", "norm.scale", "norm.weight"]
    for name, layer in layers.items():
        assert same_bits(found[f"{name}.weight"], layer.dequantise(torch.float))


def test_mxfp4_under_plain_names_needs_its_layout_stated(tmp_path):
    layer = q.modelopt_mxfp4(WEIGHT)
    with pytest.raises(CheckpointError, match="in any known layout"):
        read(q.write_layers(tmp_path, layer.named("a")))
    assert same_bits(only(tmp_path, "modelopt"), layer.dequantise(torch.float))


def test_modelopts_older_config_file(tmp_path):
    layer = q.modelopt_nvfp4(WEIGHT)
    q.write_layers(tmp_path, layer.named("a"))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert same_bits(only(tmp_path), layer.dequantise(torch.float))


@pytest.mark.parametrize("swizzled", [False, True])
def test_modelopts_export_for_comfyui_is_ambiguous(swizzled, tmp_path):
    layer = q.modelopt_nvfp4(WEIGHT)
    from modelopt.torch.export.unified_export_hf import _postprocess_safetensors

    q.write_layers(tmp_path, layer.named("a"), layer.config)
    options = {"enable_swizzle_layout": swizzled, "enable_layerwise_quant_metadata": True}
    _postprocess_safetensors(tmp_path, None, hf_quant_config=layer.config, **options)
    with pytest.raises(CheckpointError, match="modelopt-swizzled"):
        read(tmp_path)
    values = only(tmp_path, "modelopt-swizzled" if swizzled else "modelopt")
    assert same_bits(values, layer.dequantise(torch.float))


def test_a_grid_that_fits_two_block_sizes(tmp_path):
    scales = torch.rand(2, 2)
    q.write_layers(tmp_path, {"a.weight": FP8, "a.weight_scale": scales})
    with pytest.raises(CheckpointError, match="not clear which blocks"):
        read(tmp_path)
    for rows in (96, 128):
        expected = FP8.float() * scales.repeat_interleave(rows, 0).repeat_interleave(128, 1)[:192]
        assert same_bits(only(tmp_path, f"transformers:{rows}x128"), expected)
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    text = json.dumps({"limit": float("inf"), "text_config": config}, indent=1)
    (tmp_path / "config.json").write_text("\ufeff" + text.replace("\n", "\r\n"))
    assert same_bits(only(tmp_path), expected)
    with pytest.raises(CheckpointError, match="not clear which blocks"):
        read(tmp_path, "transformers:64x64")


@pytest.mark.parametrize("shape", [(256,), (0,), (2, 2, 2), (193, 1)])
def test_scales_of_the_wrong_shape(shape, tmp_path):
    with pytest.raises(CheckpointError, match=r'"a\.weight_scale"'):
        read(q.write_layers(tmp_path, {"a.weight": FP8, "a.weight_scale": torch.ones(shape)}))


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"quant_method": "gptq"}, 'config.json: the quantisation method "gptq"'),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_configs_that_are_not_supported(config, complaint, tmp_path):
    with pytest.raises(CheckpointError, match=complaint):
        read(q.write_layers(tmp_path, SCALED, config))


@pytest.mark.parametrize("layout", ["fp8", "comfy:", "comfy:12", "comfy:0x4", "comfy x", ":1x1"])
def test_a_mistyped_layout_lists_the_choices(layout, tmp_path):
    with pytest.raises(Error, match=r"is not a layout\. Give comfy, "):
        read(q.write_layers(tmp_path, SCALED), layout)


def gguf_file(folder, prepare=None, kind="Q8_0"):
    blocks = np.zeros((2, 292), np.uint8) if kind == "Q8_K" else q.gguf_blocks(kind, WEIGHT[:2])
    tensors = {"half": np.ones((2, 3), np.float16), "w": (kind, blocks)}
    return q.write_gguf(folder / "a.gguf", tensors, prepare=prepare)


def test_gguf_headers(tmp_path):
    def prepare(writer):
        writer.add_custom_alignment(4096)
        writer.add_token_list(["token"] * 20_000)
        writer.add_array("numbers", [1.5, 2.5])
        writer.add_array("comfy.gguf.orig_shape.w", [4, 2, 64])

    gguf_file(tmp_path, prepare)
    expected = q.gguf_values("Q8_0", q.gguf_blocks("Q8_0", WEIGHT[:2]))
    assert same_bits(read(tmp_path)["w"], expected.view(4, 2, 64))
    listed = [(t["name"], t["dtype"], t["shape"]) for t in as_json("inspect", tmp_path)["tensors"]]
    assert listed == [("half", "F16", [2, 3]), ("w", "Q8_0", [4, 2, 64])]


def test_a_gguf_file_cut_anywhere_is_truncated(tmp_path):
    file = gguf_file(tmp_path)
    whole = file.read_bytes()
    for size in range(4, len(whole)):
        file.write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match=r"a\.gguf: the file is truncated") as raised:
            _core.Checkpoint.open(file)
    assert "1 bytes are missing" in str(raised.value)


@pytest.mark.parametrize(
    ("prepare", "kind", "complaint"),
    [
        (None, "Q8_K", r'"w" has GGUF type 15 \(Q8_K\)'),
        (lambda w: w.add_uint16("split.count", 3), "Q8_0", "part 1 of 3"),
        (lambda w: w.add_uint32("general.alignment", 24), "Q8_0", "alignment"),
        (lambda w: w.add_array("comfy.gguf.orig_shape.w", [3, 256]), "Q8_0", "no valid shape"),
    ],
)
def test_gguf_files_that_are_refused(prepare, kind, complaint, tmp_path):
    with pytest.raises(CheckpointError, match=complaint):
        read(gguf_file(tmp_path, prepare, kind))


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [((1, 0, 0), "version is 1"), ((3, 1 << 40, 0), "tensors"), ((3, 0, 1 << 40), "keys")],
)
def test_gguf_limits(fields, complaint, tmp_path):
    (tmp_path / "a.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", *fields))
    with pytest.raises(CheckpointError, match=complaint):
        read(tmp_path)
