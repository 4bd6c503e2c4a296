"""Turns hub names and PyTorch's files into checkpoints that the command can open."""

import json
from pathlib import Path
from typing import Any

import torch

from tensorweir._command import folders, hub
from tensorweir._command.request import Request
from tensorweir._loading import torch_files
from tensorweir._loading.hub import is_name as is_hub_name
from tensorweir._options import Options

_ADAPTER_FILES = ("adapter_model.bin", "pytorch_lora_weights.bin")


def _restate_model(
    files: torch_files.Files, to: Path, variant: str | None, values: bool
) -> dict[str, str]:
    """Returns the file that each new one stands for."""
    paths = files.paths
    kept = (stem for stem in ("diffusion_pytorch_model", "adapter_model") if stem in paths[0].name)
    stem = next(kept, "model")
    as_stored = Options.take({"device": "cpu", "layout": "none"})
    shards: dict[Path, dict[str, torch.Tensor]] = {}
    for key, tensor in torch_files.tensors_in(files, as_stored, None).items():
        if isinstance(tensor, torch.Tensor):
            shards.setdefault(files.homes.get(key, paths[0]), {})[key] = tensor
    made: dict[str, str] = {}
    homes: dict[str, str] = {}
    for number, (file, tensors) in enumerate(shards.items()):
        name = folders.file_name(f"{stem}-{number}" if len(shards) > 1 else stem, variant)
        folders.write(tensors, to / name, values=values)
        made[str(to / name)] = str(file)
        homes |= dict.fromkeys(tensors, name)
    if len(shards) > 1:
        index = ".".join(filter(None, (f"{stem}.safetensors.index", variant, "json")))
        (to / index).write_text(json.dumps({"weight_map": homes}))
    return made


def _restated(path: Path, request: Request, *, values: bool) -> tuple[Path, dict[str, str]]:
    """`path` itself, unless some of its weights are in PyTorch's format."""
    root = path if path.is_dir() else path.parent
    pickled = {
        model: files
        for model in folders.models_in(path).values()
        if (files := torch_files.files_of(model, folders.variant_in(model, request)))
    }
    if not pickled:
        return path, {}
    mirror = request.new_folder()
    folders.link_all_but_weights(root, mirror)
    made: dict[str, str] = {}
    for model, files in pickled.items():
        to = folders.open_up(root, mirror, model if model.is_dir() else root)
        made |= _restate_model(files, to, folders.variant_in(model, request), values)
    if path.is_dir():
        return mirror, made
    return next(mirror.glob("*.index*.json"), Path(next(iter(made)))), made


def describe(request: Request) -> dict[str, Any]:
    path, files = Path(request.source), {}
    if is_hub_name(request.source) and "verify" in request.given:
        path = hub.download(request.source, request.variant, only_cached=True)
    elif is_hub_name(request.source):
        path = hub.headers(request.source, request.new_folder(), request.variant)
        for file in path.rglob("*"):
            files[str(file)] = str(request.source / file.relative_to(path))
    path, made = _restated(path, request, values=False)
    files |= {new: files.get(old, old) for new, old in made.items()}
    return {"source": str(path), "files": files}


def _local(name: str, variant: str | None) -> Path:
    return hub.download(name, variant) if is_hub_name(name) else Path(name)


def _restated_adapter(name: str, request: Request) -> str:
    path = _local(name, None)
    if path.is_dir() and not any(path.glob("*.safetensors")):
        path = next((path / file for file in _ADAPTER_FILES if (path / file).exists()), path)
    restated = _restated(path, request, values=True)[0]
    return name if restated == Path(name) else str(restated)


def restate(request: Request) -> dict[str, Any]:
    adapters = [[_restated_adapter(name, request), strength] for name, strength in request.adapters]
    path = _restated(_local(request.source, request.variant), request, values=True)[0]
    source = request.source if path == Path(request.source) else str(path)
    return {"source": source, "adapters": adapters, "restated": True}
