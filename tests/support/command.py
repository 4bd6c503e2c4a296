"""Runs the tensorweir command, and writes checkpoints for it without any framework."""

import json
import math
import os
import struct
import subprocess
import sys
from pathlib import Path

COMMAND = os.environ.get("TENSORWEIR_COMMAND") or str(Path(sys.executable).parent / "tensorweir")

# Markup, a title change, a screen wipe in both its encodings, and a right-to-left override.
HOSTILE = '<script>alert("x")</script>\x1b]0;title\x07\x1b[2J\x9b2J\u202e'

_ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "I64": 8, "U8": 1}


def tensorweir(*words, python=False, env=None, **options):
    """Only with `python` does the command find the package."""
    env = dict(os.environ if env is None else env) | ({} if python else {"TENSORWEIR_PYTHON": ""})
    return subprocess.run(
        [COMMAND, *map(str, words)], capture_output=True, text=True, timeout=300, env=env, **options
    )


def as_json(*words, status=0, **options):
    result = tensorweir(*words, "--json", **options)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def is_plain_text(text):
    return all(line.isprintable() for line in text.split("\n"))


def write_shard(path, tensors, sparse=True):
    """`tensors` is {name: (dtype, shape)}. Returns the bytes of data."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + _ITEM_BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + (b"" if sparse else b"\1" * end))
        file.truncate(8 + len(text) + end)
    return end


def blocks(count, dtype="F32", shape=(1024, 1024), first=0):
    return {f"blocks.{i}.weight": (dtype, shape) for i in range(first, first + count)}


def write_sharded(folder, shards, per_shard, dtype, shape):
    """A sparse model with an index. Returns the bytes of data."""
    files, total = {}, 0
    for shard in range(shards):
        name = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        tensors = blocks(per_shard, dtype, shape, first=shard * per_shard)
        total += write_shard(folder / name, tensors)
        files.update(dict.fromkeys(tensors, name))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return total


def write_pipeline(folder, components):
    """`components` is {name: tensors}."""
    for name, tensors in components.items():
        write_shard(folder / name / "diffusion_pytorch_model.safetensors", tensors)
    index = {name: ["diffusers", "Model"] for name in components}
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "Pipeline", **index}))
