"""vllm-omni's diffusion loader and offloaders, on `stream` and file-backed host weights."""

import contextlib
import functools
import importlib
import os
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

import tensorweir
from tensorweir._limits import describe_limit
from tensorweir._messages import say
from tensorweir.adapters._backing import FileBacked, back_weights
from tensorweir.adapters._stored import stored_tensors
from tensorweir.adapters._upstream import check_version, require

Original = Callable[..., Any]

KNOWN = ("0.30.0",)
_LOADER = "model_loader.diffusers_loader"

# The modules that model-level offload has on the device now.
_staged: MutableMapping[torch.nn.Module, contextlib.ExitStack] = weakref.WeakKeyDictionary()


def plugin() -> None:
    """The entry point in `vllm_omni.general_plugins`, which vllm-omni runs unasked."""
    if os.environ.get("TENSORWEIR_VLLM_OMNI", "").strip().lower() not in ("", "0", "false", "off"):
        install()


@functools.cache
def install() -> None:
    import vllm_omni

    check_version("vllm-omni", vllm_omni.__version__, KNOWN)
    _wrap(_LOADER, "safetensors_weights_iterator", _stream)
    _wrap(_LOADER, "multi_thread_safetensors_weights_iterator", _stream)
    _wrap(_LOADER, "DiffusersPipelineLoader.load_model", _load_model)
    _wrap("offloader.layerwise_backend", "LayerwiseOffloadHook.initialize_hook", _store)
    _wrap("offloader.module_residency", "PinnedModuleStager.__init__", _store)
    _wrap(
        "offloader.distributed_layerwise_backend",
        "DistributedLayerwiseOffloadHook._shard_and_pin",
        _store,
    )
    _wrap("offloader.sequential_backend", "SequentialOffloadHook._move_params", _move)


def _wrap(module: str, path: str, hook: Original) -> None:
    owner: Any = importlib.import_module(f"vllm_omni.diffusion.{module}")
    *parents, name = path.split(".")
    for parent in parents:
        require("vllm-omni", owner, parent)
        owner = getattr(owner, parent)
    require("vllm-omni", owner, name)
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    static = isinstance(vars(owner).get(name), staticmethod)
    setattr(owner, name, staticmethod(wrapper) if static else wrapper)


def _stream(original: Original, files: list[str], *args: Any, **kwargs: Any) -> Any:
    if "torchao" in (*args, *kwargs.values()):  # that strategy assembles tensors of its own
        say("vllm-omni reads this torchao checkpoint itself")
        return original(files, *args, **kwargs)
    return stored_tensors(files)


def _load_model(original: Original, *args: Any, **kwargs: Any) -> Any:
    say(f"streaming into vllm-omni, with host weights in files. Limit: {describe_limit()}")
    with FileBacked():
        model = original(*args, **kwargs)
    back_weights(model)
    return model


def _store(original: Original, *args: Any, **kwargs: Any) -> Any:
    with FileBacked(unpin=True):
        return original(*args, **kwargs)


def _move(
    original: Original, module: torch.nn.Module, device: torch.device, **options: Any
) -> bool:
    """Model-level offload would copy a module back to RAM after each use. `stage` needs no copy."""
    if device.type == "cpu":
        if (stage := _staged.pop(module, None)) is not None:
            stage.close()
        return _store(original, module, device, **options) or stage is not None
    if module in _staged:
        return False
    if all(weight.is_cpu for weight in module.parameters()):
        stage = contextlib.ExitStack()
        stage.enter_context(tensorweir.stage(module, device))
        _staged[module] = stage
        return True
    return original(module, device, **options)
