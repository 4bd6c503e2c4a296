"""Weights quantised by each layout's own library, with that library's way back."""

import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from safetensors.torch import save_file

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@dataclass
class Quantised:
    tensors: dict[str, torch.Tensor]  # by their names in the layer; the codes come first
    dequantise: Callable[[torch.dtype], torch.Tensor]
    config: dict | None = None

    @property
    def codes(self):
        return next(iter(self.tensors.values()))

    def named(self, layer):
        return {f"{layer}.{name}": each.contiguous() for name, each in self.tensors.items()}


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def comfy(layout_name, fields, weight, **options):
    import dataclasses

    from comfy_kitchen import tensor

    layout = getattr(tensor, layout_name)
    codes, params = layout.quantize(weight, **options)
    stored = {f"weight{k}": v for k, v in layout.state_dict_tensors(codes, params).items()}
    return Quantised(
        stored | {"comfy_quant": marker(**fields)},
        lambda dtype: layout.dequantize(codes, dataclasses.replace(params, orig_dtype=dtype)),
    )


def comfy_convrot(weight, group=256):
    fields = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": group}
    options = {"per_channel": True, "convrot": True, "convrot_groupsize": group}
    return comfy("TensorWiseINT8Layout", fields, weight, **options)


def modelopt_tensors():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it lists the plug-ins that it could not load
        from modelopt.torch.quantization import qtensor
    return qtensor


def modelopt(kind, weight, axis=None, blocks=None):
    packed, scale = getattr(modelopt_tensors(), f"{kind}QTensor").quantize(
        weight, axis=axis, block_sizes=blocks
    )
    return Quantised(
        {"weight": packed._quantized_data, "weight_scale": scale},
        lambda dtype: packed.dequantize(dtype, scale=scale, block_sizes=blocks),
        {"quant_method": "modelopt", "quant_algo": kind},
    )


def modelopt_nvfp4(weight):
    packed, scale, overall = modelopt_tensors().NVFP4QTensor.quantize(weight, 16)
    return Quantised(
        {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": overall},
        lambda dtype: packed.dequantize(
            dtype, scale=scale, double_scale=overall, block_sizes={-1: 16}
        ),
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    )


def modelopt_mxfp4(weight):
    packed, scale = modelopt_tensors().MXFP4QTensor.quantize(weight, 32)
    return Quantised(
        {"weight": packed._quantized_data, "weight_scale": scale.view(len(weight), -1)},
        lambda dtype: packed.dequantize(dtype, scale=scale, block_sizes={-1: 32}),
        {"quant_method": "modelopt", "quant_algo": "MXFP4"},
    )


def modelopt_mxfp8(weight):
    packed, scale = modelopt_tensors().MXFP8QTensor.quantize(weight)
    return Quantised(
        {"weight": packed._quantized_data, "weight_scale": scale},
        lambda dtype: packed.dequantize(dtype, scale=scale),
        {"quant_method": "modelopt", "quant_algo": "MXFP8"},
    )


def quanto(kind, weight, scale_dtype=torch.bfloat16, axis=0):
    from optimum import quanto

    weight, kind = weight.to(scale_dtype), quanto.qtypes[kind]
    packed = quanto.quantize_weight(
        weight, kind, axis, quanto.AbsmaxOptimizer()(weight, kind, axis)
    )
    stored = {}
    packed.save_to_state_dict(stored, "weight.", keep_vars=False)
    stored |= {"input_scale": torch.ones(()), "output_scale": torch.ones(())}
    return Quantised(stored, lambda dtype: packed.dequantize().to(dtype))


def calibrate(module):
    """Sets the scales of a layer that compressed-tensors has prepared, from its weight's range."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight = module.quantization_scheme.weights, module.weight.data
    rows, columns = weight.shape
    block = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "block": args.block_structure,
    }.get(args.strategy, (1, args.group_size))
    pool = partial(torch.nn.functional.max_pool2d, kernel_size=block, ceil_mode=True)
    least, most = -pool(-weight[None])[0], pool(weight[None])[0]
    overall = getattr(module, "weight_global_scale", None)
    if overall is not None:
        overall.data.copy_(generate_gparam(weight.min(), weight.max()))
    scale, zero = calculate_qparams(least, most, args, overall)
    module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
    module.weight_zero_point.data.copy_(zero.view_as(module.weight_zero_point))


def compressed(weight, preset=None, scale_dtype=torch.bfloat16, **arguments):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor, compress_module

    scheme = (
        quantization.preset_name_to_scheme(preset, ["Linear"])
        if preset
        else quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    )
    module = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=scale_dtype)
    module.weight.data.copy_(weight)
    quantization.initialize_module_for_quantization(module, scheme)
    calibrate(module)
    compress_module(module, None if preset else "naive-quantized")
    state = module.state_dict()
    state = {key: state[key] for key in sorted(state, key=lambda key: "scale" in key)}
    compressor = BaseCompressor.get_value_from_registry(
        getattr(scheme.format, "value", scheme.format)
    )
    return Quantised(
        state,
        lambda dtype: compressor.decompress(state, scheme)["weight"].to(dtype),
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"group_0": json.loads(scheme.model_dump_json())},
        },
    )


def transformers_fp8(weight, block=(32, 128), scale_fmt="float"):
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantiser = SimpleNamespace(quantization_config=config)
    codes, scales = Fp8Quantize(quantiser).convert({"x.weight": weight}).values()
    return Quantised(
        {"weight": codes, "weight_scale_inv": scales},
        lambda dtype: Fp8Dequantize(quantiser)._dequantize_one(codes, scales, dtype),
        config.to_dict(),
    )


def _random_mxfp4(shape):
    """transformers writes MXFP4 only on a GPU. Any bytes are valid; 255 is no exponent."""
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 32, 16), dtype=torch.uint8)
    return codes, torch.randint(100, 140, codes.shape[:-1], dtype=torch.uint8)


def transformers_mxfp4(weight):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    codes, scales = _random_mxfp4((2, len(weight) // 2, weight.shape[1]))
    return Quantised(
        {"weight_blocks": codes, "weight_scales": scales},
        lambda dtype: convert_moe_packed_tensors(codes, scales).to(dtype),
        {"quant_method": "mxfp4"},
    )


def transformers_fp4(weight):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes, scales = _random_mxfp4(weight.shape)
    codes = codes.flatten(1).view(torch.int8)
    return Quantised(
        {"weight": codes, "weight_scale_inv": scales},
        lambda dtype: Fp8Dequantize(None)._dequantize_one(codes, scales, dtype),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
    )


def renamed(build, scale, weight):
    layer = build(weight)
    layer.tensors[scale] = layer.tensors.pop("weight_scale_inv")
    return layer


def unscaled(dtype, weight):
    codes = weight.to(dtype)
    return Quantised({"weight": codes}, codes.to)


_FP8, _INT8 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 8}
_COMFY_INT8 = partial(comfy, "TensorWiseINT8Layout", {"format": "int8_tensorwise"})
LAYOUTS = {
    "torch e4m3 unscaled": partial(unscaled, E4M3),
    "torch e5m2 unscaled": partial(unscaled, E5M2),
    "comfy e4m3": partial(comfy, "TensorCoreFP8Layout", {"format": "float8_e4m3fn"}),
    "comfy e5m2": partial(comfy, "TensorCoreFP8Layout", {"format": "float8_e5m2"}, dtype=E5M2),
    "comfy int8 tensor": _COMFY_INT8,
    "comfy int8 channel": partial(_COMFY_INT8, per_channel=True),
    "comfy convrot": comfy_convrot,
    "comfy nvfp4": partial(comfy, "TensorCoreNVFP4Layout", {"format": "nvfp4"}),
    "comfy mxfp8": partial(comfy, "TensorCoreMXFP8Layout", {"format": "mxfp8"}),
    "modelopt fp8 tensor": partial(modelopt, "FP8"),
    "modelopt fp8 channel": partial(modelopt, "FP8", axis=0),
    "modelopt fp8 block": partial(modelopt, "FP8", blocks={-1: 128, -2: 128}),
    "modelopt int8 channel": partial(modelopt, "INT8", axis=0),
    "modelopt nvfp4": modelopt_nvfp4,
    "modelopt mxfp4": modelopt_mxfp4,
    "modelopt mxfp8": modelopt_mxfp8,
    "compressed fp8 tensor": partial(compressed, preset="FP8"),
    "compressed fp8 channel": partial(compressed, preset="FP8_DYNAMIC", scale_dtype=torch.half),
    "compressed fp8 block": partial(
        compressed, scale_dtype=torch.float, strategy="block", block_structure=[96, 200], **_FP8
    ),
    "compressed int8 channel": partial(compressed, preset="W8A8"),
    "compressed int8 zero points": partial(
        compressed, strategy="group", group_size=64, symmetric=False, **_INT8
    ),
    "compressed nvfp4": partial(compressed, preset="NVFP4"),
    "compressed mxfp4": partial(compressed, preset="MXFP4A16"),
    "compressed mxfp8": partial(compressed, preset="MXFP8"),
    "quanto int8": partial(quanto, "qint8"),
    "quanto int8 columns": partial(quanto, "qint8", scale_dtype=torch.float, axis=-1),
    "quanto fp8": partial(quanto, "qfloat8_e4m3fn", scale_dtype=torch.half),
    "transformers fp8 block": transformers_fp8,
    "transformers fp8 e8m0": partial(transformers_fp8, scale_fmt="ue8m0"),
    "transformers fp8 scale": partial(
        renamed, partial(transformers_fp8, scale_fmt="ue8m0"), "scale"
    ),
    "transformers fp8 qscale": partial(renamed, transformers_fp8, "qscale_weight"),
    "transformers fp4 scale": partial(renamed, transformers_fp4, "scale"),
    "transformers fp4": transformers_fp4,
    "transformers mxfp4": transformers_mxfp4,
}


def write_layers(folder, tensors, config=None, metadata=None):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata)
    if config:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


GGUF_TYPES = [
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
    *("TQ1_0", "TQ2_0", "MXFP4", "NVFP4"),
]


def gguf_blocks(kind, weight):
    """gguf's own quantisation where it has one, else blocks that llama.cpp wrote, repeated."""
    import gguf

    from .llama_cpp import blocks_of

    kind = gguf.GGMLQuantizationType[kind]
    try:
        return gguf.quantize(weight.float().numpy(), kind)
    except NotImplementedError:
        shape = gguf.quant_shape_to_byte_shape(weight.shape, kind)
        return np.resize(blocks_of(kind.name), shape)


def gguf_values(kind, blocks):
    import gguf

    with np.errstate(invalid="ignore", over="ignore"):
        return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]))


def write_gguf(path, tensors, architecture="test", prepare=None, **options):
    """`tensors` maps names to arrays, or to pairs of a block type and its bytes."""
    import gguf

    writer = gguf.GGUFWriter(path, architecture, **options)
    if prepare:
        prepare(writer)
    for name, each in tensors.items():
        kind, array = each if isinstance(each, tuple) else (None, each)
        writer.add_tensor(name, array, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantise_linears(tensors, layout, dtype, chosen=lambda name: True):
    """A state dict with its matrices quantised, the same dequantised again, and the config."""
    stored, values, config = {}, {}, None
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.dim() == 2 and chosen(name):
            layer = LAYOUTS[layout](tensor)
            stored |= layer.named(name.removesuffix(".weight"))
            values[name] = layer.dequantise(dtype)[: len(tensor), : tensor.shape[1]].contiguous()
            config = layer.config
        else:
            stored[name] = values[name] = tensor.clone()
    return stored, values, config


def compress(model, preset, folder, **saving):
    """Saves as llm-compressor does, and leaves `model` with the library's dequantised weights."""
    from compressed_tensors import ModelCompressor, quantization

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model


def save_experts_in_mxfp4(model, folder):
    """As gpt-oss is stored. The model is left with the values that its checkpoint stands for."""
    model.config.quantization_config = {"quant_method": "mxfp4"}
    stored = model.state_dict()
    for name in [name for name in stored if name.endswith("_proj") and "experts" in name]:
        weight = stored.pop(name)
        layer = transformers_mxfp4(weight.transpose(1, 2).flatten(0, 1))
        layer.tensors["weight_scales"].clamp_(118, 122)
        for role, part in zip(("blocks", "scales"), layer.tensors.values(), strict=True):
            stored[f"{name}_{role}"] = part.view(len(weight), -1, *part.shape[2:])
        weight.copy_(layer.dequantise(torch.bfloat16).transpose(1, 2).reshape(weight.mT.shape).mT)
    model.save_pretrained(folder)
    save_file(stored, folder / "model.safetensors")
