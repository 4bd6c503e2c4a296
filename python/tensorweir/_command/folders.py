"""Reads a checkpoint's folders, and makes others that differ from them only in some weights."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tensorweir._command.request import Request
from tensorweir._loading.checkpoint import tensors_in
from tensorweir._saving import safetensors_files
from tensorweir._saving.folders import writing
from tensorweir._weights import derive

WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx")
_INDEXES = ("model_index.json", "modular_model_index.json")
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def is_weights(name: str) -> bool:
    """Or their index."""
    return any(suffix in WEIGHTS for suffix in Path(name).suffixes)


def is_pipeline(path: Path) -> bool:
    return any((path / name).exists() for name in _INDEXES)


def models_in(path: Path) -> dict[str, Path]:
    """A pipeline's components that have weights, or a lone model under the empty name."""
    if not is_pipeline(path):
        return {"": path}
    index = next(path / name for name in _INDEXES if (path / name).exists())
    models = {}
    for name, entry in json.loads(index.read_bytes()).items():
        spec = entry[2] if isinstance(entry, list) and len(entry) == 3 else {}
        folder = path / (spec.get("subfolder") or name)
        if folder.is_dir() and any(is_weights(file.name) for file in folder.iterdir()):
            models[name] = folder
    return models


def variant_in(model: Path, request: Request) -> str | None:
    """A pipeline's component that lacks the variant is read without."""
    variant = request.variant
    return variant if variant and any(model.glob(f"*.{variant}[.-]*")) else None


def stored_in(model: Path, request: Request) -> dict[str, torch.Tensor]:
    found = tensors_in(model, request.options(), variant=variant_in(model, request))
    return {name: each for name, each in found.items() if isinstance(each, torch.Tensor)}


def dtypes_for(models: Mapping[str, Path], request: Request) -> Any:
    """The `dtype` for `load`: as asked, or else the one that most of each model is stored in."""
    dtypes = {}
    for name, model in models.items():
        sizes = Counter({torch.float32: 0})
        for tensor in stored_in(model, request).values():
            sizes[tensor.dtype] += tensor.nbytes if tensor.dtype in _FLOATS else 0
        dtypes[name] = request.dtype(name) or sizes.most_common(1)[0][0]
    return dtypes.get("", dtypes)


def link_all_but_weights(folder: Path, to: Path) -> None:
    for entry in folder.iterdir():
        if not entry.name.startswith(".") and (entry.is_dir() or not is_weights(entry.name)):
            (to / entry.name).symlink_to(entry.absolute())


def open_up(root: Path, mirror: Path, model: Path) -> Path:
    """Makes a folder in a `mirror` of `root` real, and leaves it without weights."""
    for part in model.relative_to(root).parts:
        if part == "..":
            raise ValueError(f"the component in {model} lies outside its pipeline")
        root, mirror = root / part, mirror / part
        if mirror.is_symlink():
            mirror.unlink()
            mirror.mkdir()
            link_all_but_weights(root, mirror)
    return mirror


def write(tensors: Mapping[str, torch.Tensor], file: Path, *, values: bool = True) -> None:
    """A chunk at a time. Without `values` the file is sparse."""
    with derive.lazily():
        dense = {name: each.contiguous() for name, each in tensors.items()}
    header, names = safetensors_files.header_of(dense, None)
    size = len(header) + sum(tensor.nbytes for tensor in dense.values())
    if not values:
        file.write_bytes(header)
        os.truncate(file, size)
        return
    with writing(file, size) as output:
        for chunk in safetensors_files.contents_of(dense, header, names):
            output.write(chunk)


def file_name(stem: str, variant: str | None) -> str:
    return ".".join(filter(None, (stem, variant, "safetensors")))
