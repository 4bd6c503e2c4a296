"""Valid inputs for each target to start from. A NUL separates the files of one input."""

import json
import math
import struct

_BYTES = {"F32": 4, "BF16": 2, "I64": 8}


def joined(*parts):
    return b"\0".join(
        part if isinstance(part, bytes) else json.dumps(part, separators=",:").encode()
        for part in parts
    )


def safetensors(tensors, **metadata):
    """The header and the data. A tensor is `(dtype, *shape)`, or the JSON of a marker."""
    header, data = {"__metadata__": {k: json.dumps(v) for k, v in metadata.items()}}, b""
    for name, tensor in tensors.items():
        values = joined(tensor) if isinstance(tensor, dict) else None
        dtype, *shape = ("U8", len(values)) if values else tensor
        values = values or b"<" * (_BYTES.get(dtype, 1) * math.prod(shape))
        offsets = [len(data), len(data) + len(values)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += values
    return joined(header), data


def gguf(kind, size):
    def text(value):
        return struct.pack("<Q", len(value)) + value

    pairs = [
        text(b"general.alignment") + struct.pack("<II", 4, 32),
        text(b"general.architecture") + struct.pack("<I", 8) + text(b"m"),
        text(b"m.scale") + struct.pack("<If", 6, 0.5),
        text(b"split.count") + struct.pack("<IH", 2, 1),
        text(b"nested") + struct.pack("<IIQIQB", 9, 9, 1, 0, 1, 7),
        text(b"tokens") + struct.pack("<IIQ", 9, 8, 2) + text(b"a") + text(b"b"),
        text(b"comfy.gguf.orig_shape.w") + struct.pack("<IIQii", 9, 5, 2, 16, 16),
    ]
    head = b"GGUF" + struct.pack("<IQQ", 3, 1, len(pairs)) + b"".join(pairs)
    head += text(b"w") + struct.pack("<IQQIQ", 2, 256, 1, kind, 0)
    return head + bytes(-len(head) % 32) + b"<" * size


def quantised(tensors, config=None, **metadata):
    named = {f"a.{name}": tensor for name, tensor in tensors.items()}
    return joined(
        {"quantization_config": config} if config else {}, *safetensors(named, **metadata)
    )


def pair(module, down="lora_A.weight", up="lora_B.weight"):
    return {f"{module}.{down}": ("BF16", 1, 4), f"{module}.{up}": ("F32", 2, 1)}


_PLAIN = safetensors({"w": ("F32", 2, 3), "s": ("I64",), "e": ("BF16", 0)}, format="pt")
_NVFP4 = {"weight": ("U8", 2, 8), "weight_scale": ("F8_E4M3", 2, 1), "weight_scale_2": ("F32",)}
_PEFT = {"lora_alpha": 2, "use_rslora": True, "fan_in_fan_out": True, "alpha_pattern": {"q": 3}}
_MEMINFO = b"MemTotal: 8000000 kB\nMemFree: 1 kB\nMemAvailable: 4000000 kB\n"
_STAT = b"active_file 9\ninactive_file 9\nshmem 1\nhierarchical_memory_limit 900000\n"

SEEDS = {
    "file": [
        struct.pack("<Q", len(_PLAIN[0])) + b"".join(_PLAIN),
        b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n",
        *(gguf(kind, size) for kind, size in [(1, 512), (8, 272), (12, 144), (14, 210), (23, 136)]),
    ],
    "safetensors": [
        joined({}, *_PLAIN),
        quantised({"weight": ("F8_E4M3", 2, 8), "weight_scale": ("F32", 2, 1)}),
        quantised(
            {"weight": ("F8_E4M3", 3, 9), "weight_scale_inv": ("F32", 2, 3)},
            {"quant_method": "fp8", "weight_block_size": [2, 4]},
        ),
        quantised(
            {
                "weight": ("I8", 2, 8),
                "weight_scale": ("F32", 2, 1),
                "comfy_quant": {
                    "format": "int8_tensorwise",
                    "convrot": True,
                    "convrot_groupsize": 4,
                },
            }
        ),
        quantised({"weight._data": ("I8", 2, 8), "weight._scale": ("BF16", 2, 1)}),
        quantised({"weight": ("I8", 2, 16), "scale": ("F8_E8M0", 2, 1)}, {"quant_method": "fp8"}),
        quantised(
            {"weight": ("F8_E4M3", 2, 32), "weight_scale": ("U8", 128, 4)}
            | {"comfy_quant": {"format": "mxfp8"}}
        ),
        quantised(_NVFP4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
        quantised(
            _NVFP4 | {"weight_scale": ("F8_E4M3", 128, 4)},
            _quantization_metadata={"layers": {"a": {"format": "nvfp4"}}},
        ),
        quantised(
            {"weight_packed": ("U8", 2, 16), "weight_scale": ("U8", 2, 1)},
            {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"},
        ),
        quantised(
            {"w_blocks": ("U8", 2, 2, 1, 16), "w_scales": ("U8", 2, 2, 1)},
            {"quant_method": "mxfp4"},
        ),
    ],
    "index": [
        joined(
            {"metadata": {"total_size": 64}, "weight_map": {"q.weight": "vae/model.safetensors"}}
        ),
        joined({"_class_name": "P", "vae": ["diffusers", "V"], "none": [None, None]}),
        joined({"vae": [None, None, {"subfolder": "vae", "variant": "", "repo": "a/b"}]}),
    ],
    "rules": [
        joined({r"^q\.(\w+)\Z": [r"x.\1", 0, 2], r"k(?P<n>.*)": [r"x\g<n>", 1, 2]}, {"x": -1}),
        joined({r"[^[:a]{,2}\v?": r"$\\\.", "k": ""}),
    ],
    "adapter": [
        joined(_PEFT, *safetensors(pair("base_model.model.q"))),
        joined({}, *safetensors(pair("unet.k"), lora_adapter_metadata={"unet.lora_alpha": 2})),
        joined(
            {},
            *safetensors(
                pair("lora_unet_q", "lora_down.weight", "lora_up.weight")
                | {"lora_unet_q.alpha": ("I64",), "k.diff": ("F32", 2, 4)}
            ),
        ),
    ],
    "text": [
        b"1.5 GiB",
        b"46,000 MB",
        b"torch.bfloat16",
        "é\u202e\x1b".encode(),
        joined({"dtype": "float32", "t": {"quantization_config": {"a": ["}"]}, "b": 1}}),
    ],
    "host": [
        joined(_MEMINFO, own, mount, b"900000\n", b"max\n", b"50\n", _STAT, b"900000\n", b"50\n")
        for own, mount in [
            (b"0::/a\n", b"30 20 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw\n"),
            (b"4:memory:/x y/a\n", b"30 20 0:26 /x\\040y /cg rw - cgroup cgroup rw,memory\n"),
        ]
    ],
}
