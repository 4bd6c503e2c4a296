"""`from_pretrained` and `from_single_file` for a program that does not know of tensorweir."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from tensorweir import _core
from tensorweir._errors import CheckpointError, UnsupportedError
from tensorweir._loading import device_maps, load, quantised
from tensorweir._loading.checkpoint import Source
from tensorweir._loading.intercept import lazy_tensors
from tensorweir._messages import warn
from tensorweir._options import Options
from tensorweir._weights.members import members_of, modules_of, streamed_in
from tensorweir.auto import _placement


class UnreadableError(CheckpointError, OSError):
    """Programs catch the frameworks' OSError, to try another variant or folder."""


def load_model(original: Callable[..., Any], cls: type, *arguments: Any, **keywords: Any) -> Any:
    def as_usual(reason: str, files: Iterable[Source]) -> Any:
        size = sum(os.path.getsize(file) for file in set(files) if os.path.isfile(file))
        stored = f" ({_core.format_size(size)} as stored)" if size else ""
        warn(f"{cls.__name__}{stored} is loaded the usual way, and is not streamed: {reason}")
        return original(cls, *arguments, **keywords)

    if str(keywords.get("device_map")) == "meta" or keywords.get("device_map") == {"": "meta"}:
        return original(cls, *arguments, **keywords)
    if keywords.get("use_flashpack"):
        folders = (Path(each, keywords.get("subfolder") or "") for each in arguments[:1])
        return as_usual(load.NO_FLASHPACK, (each / "model.flashpack" for each in folders))
    passed = _without(keywords, *device_maps.KEYWORDS, *load.SUPERSEDED)
    device = passed.pop("device", None) if original.__name__ == "from_single_file" else None
    choice = _choice_for(original, keywords)
    try:
        with lazy_tensors(Options.take({"device": "cpu"}), choice, keywords) as loader:
            result = original(cls, *arguments, **passed)
    except UnsupportedError as error:
        return as_usual(str(error), loader.files)
    except CheckpointError as error:
        raise UnreadableError(str(error)) from None

    model = load.model_in(result)
    modules = modules_of(model).values()
    if empty := [
        member.name for each in modules for member in members_of(each) if member.tensor.is_meta
    ]:
        remedy = "If the program fills that in, pass low_cpu_mem_usage=False"
        return as_usual(f"the checkpoint lacks {empty[0]}. {remedy}", loader.files)
    if not (loader.files or any(True for each in modules for _ in streamed_in(each))):
        warn(f"{cls.__name__} is not streamed: its weights came from no file that tensorweir reads")
    for module in modules:
        _placement.wait(module)
    if keywords.get("device_map") is not None:
        model.hf_device_map = {"": follow_device_map(model, keywords)}
    elif device is not None:
        model.to(device)
    return result


def load_pipeline(original: Callable[..., Any], cls: type, *arguments: Any, **keywords: Any) -> Any:
    """The components come through `load_model`."""
    if keywords.get("device_map") is None:
        return original(cls, *arguments, **keywords)
    pipeline = original(cls, *arguments, **_without(keywords, *device_maps.KEYWORDS))
    follow_device_map(pipeline, keywords)
    return pipeline


def _choice_for(original: Callable[..., Any], keywords: dict[str, Any]) -> quantised.Choice:
    """A program gets the kernels that it would have had."""
    device_map = keywords.get("device_map")
    choice = quantised.Choice(
        True, None if device_map is None else device_maps.device_in(device_map)
    )
    if original.__name__ == "from_single_file":  # which reads the weights before any config
        choice.is_raw = bool(keywords.get("quantization_config"))
    return choice


def _without(keywords: dict[str, Any], *names: str) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if key not in names}


def follow_device_map(model: Any, keywords: dict[str, Any]) -> torch.device:
    options = Options.take(device_maps.options_in(keywords))
    device = options.device
    for other in _placement.place(modules_of(model), "device_map", options):
        other.to(device)
    return device
