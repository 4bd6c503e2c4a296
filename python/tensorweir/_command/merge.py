"""Lets peft and diffusers merge adapters into a streamed model, and writes what has changed."""

import os
import shutil
from importlib import util
from pathlib import Path
from typing import Any

import torch

import tensorweir
from tensorweir._command import folders
from tensorweir._command.adapters import Adapter
from tensorweir._command.request import Request
from tensorweir._errors import BudgetError, CheckpointError, Error
from tensorweir._messages import say
from tensorweir._upstream import merging
from tensorweir._weights import derive, edit
from tensorweir._weights.members import modules_of

Tensors = dict[str, torch.Tensor]


def _is_cast_of(tensor: torch.Tensor, stored: torch.Tensor) -> bool:
    if tensor.shape != stored.shape or not (tensor.is_contiguous() and stored.is_contiguous()):
        return False
    pairs = zip(edit.chunks(tensor), edit.chunks(stored, tensor.dtype), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def _as_stored(model: torch.nn.Module, stored: Tensors, is_cast: bool, is_rebuilt: bool) -> Tensors:
    """The model's weights, in the names and the dtypes of its checkpoint as far as they go."""
    with derive.lazily():
        named = merging.under_stored_names(model)
    # Tied weights stay stored once. Once ties have changed, a loader is trusted with none.
    known = {id(tensor) for name, tensor in named.items() if name in stored}
    keeps_ties = not is_rebuilt and all(id(tensor) in known for tensor in named.values())
    result = {
        name: tensor.detach() for name, tensor in named.items() if name in stored or not keeps_ties
    }
    for name, before in stored.items():
        now = result.get(name)
        if now is not None and now.dtype != before.dtype and not is_cast:
            result[name] = before if _is_cast_of(now, before) else now
    # Those that the class does not load stay, unless they may be here under new names.
    new_shapes = {tensor.shape for name, tensor in result.items() if name not in stored}
    for name in stored.keys() - result.keys():
        if stored[name].shape not in new_shapes:
            result[name] = stored[name]
    return result


def _save_config(model: Any, to: Path) -> None:
    (to / "config.json").unlink(missing_ok=True)  # which is a link into the source
    if hasattr(model, "save_config"):
        model.save_config(to)
    else:
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(to)


def _settings(model: Any) -> Any:
    return model.config.to_dict() if hasattr(model.config, "to_dict") else dict(model.config)


def _write_model(
    name: str, model: Any, first: Any, folder: Path, to: Path, request: Request
) -> None:
    """`first` is its settings before the merge, and `folder` has its checkpoint."""
    is_rebuilt = _settings(model) != first
    stored = folders.stored_in(folder, request)
    tensors = _as_stored(model, stored, request.dtype(name) is not None, is_rebuilt)
    stem = "diffusion_pytorch_model" if hasattr(model, "save_config") else "model"
    folders.write(tensors, to / folders.file_name(stem, request.variant))
    config = (to / "config.json").read_text()
    if is_rebuilt or "quantization_config" in config or type(model).__name__ not in config:
        _save_config(model, to)


def _write_over(changed: dict[str, Any], first: dict[str, Any], request: Request) -> Path:
    """A folder of links into the source, but for the changed models."""
    source, mirror = Path(request.source), request.new_folder()
    folders.link_all_but_weights(source, mirror)
    for name, folder in folders.models_in(source).items():
        if name in changed:
            to = folders.open_up(source, mirror, folder)
            _write_model(name, changed[name], first[name], folder, to, request)
    return mirror


def _load(request: Request, adapters: list[Adapter]) -> Any:
    source = Path(request.source)
    keywords = request.keywords() | {"host_mode": "stream"}
    keywords["spill_dir"] = os.environ.get("TENSORWEIR_SPILL_DIR") or request.new_folder()
    keywords["dtype"] = folders.dtypes_for(folders.models_in(source), request)
    if source.is_file():
        keywords["config"] = request.given["config"]
    elif not folders.is_pipeline(source):
        keywords |= adapters[0].class_keywords()
        keywords["trust_remote_code"] = False
    return tensorweir.load(source, **keywords)


def _check(request: Request) -> None:
    """What would otherwise come out only after the merge, or less clearly."""
    if not util.find_spec("peft"):
        raise Error(f"{request.refusal}. With peft it may merge: pip install peft")
    destination = Path(request.destination or "")
    if request.destination and destination.exists():
        visible = destination.is_file() or any(destination.glob("[!.]*"))
        if visible:
            raise Error(
                f"{destination}: it already exists, and convert overwrites nothing. Name a new or "
                "empty folder"
            )


def merge(request: Request) -> dict[str, Any]:
    _check(request)
    adapters = [Adapter(Path(name), strength, request) for name, strength in request.adapters]
    loaded = _load(request, adapters)
    first = {name: _settings(model) for name, model in modules_of(loaded).items()}
    changed: dict[str, Any] = {}
    for adapter in adapters:
        try:
            with torch.no_grad():
                changed |= adapter.merge_into(loaded)
        except BudgetError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            raise CheckpointError(
                f"{adapter.file}: it does not merge into {type(loaded).__name__}: {cause:.400}. "
                "Check that the adapter is for this model"
            ) from error
    if Path(request.source).is_dir():
        result = _write_over(changed, first, request)
    else:
        say(f"the result is a folder in {type(loaded).__name__}'s own names, not in the file's")
        loaded.save_pretrained(result := request.new_folder(), variant=request.variant)
    for file in (file for adapter in adapters for file in adapter.new_tokenizer):
        (result / file.name).unlink(missing_ok=True)
        shutil.copyfile(file, result / file.name)
    return {"source": str(result), "adapters": [], "restated": True}
