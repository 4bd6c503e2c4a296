"""Keeps SGLang's host weights in memory that the kernel can take back.

SGLang's own code still maps, shards, dequantises and offloads. A weight that it uses as stored
stays on the checkpoint's mapping, which ranks share; one that it makes goes to a spill file.
"""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import tensorweir
from tensorweir._limits import describe_limit
from tensorweir._messages import say
from tensorweir.adapters._backing import FileBacked, back, back_weights
from tensorweir.adapters.sglang import RUNTIME, apply_hooks

Original = Callable[..., Any]

_OFFLOAD = "managers.memory_managers.layerwise_offload"


@dataclass
class _Load:
    """The component that is loading."""

    loader: Any
    name: str
    server_args: Any
    resident: set[int] | None = None  # ids of parameters; set while a transformer's weights load


_load: ContextVar[_Load | None] = ContextVar("load", default=None)


def _module(name: str) -> Any:
    return importlib.import_module(f"{RUNTIME}.{name}")


def _bind(original: Original, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a call, all by name."""
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments


@functools.cache
def _hook_runtime() -> None:
    hooks: dict[str, Any] = {
        "loader.weight_utils.safetensors_weights_iterator": _map_checkpoint,
        "loader.utils.hf_to_custom_state_dict": _join_on_lookup,
        "loader.fsdp_load.load_model_from_full_model_state_dict": _load_transformer,
        "loader.fsdp_load._make_param_like": _place_weight,
        "loader.component_loaders.component_loader.ComponentLoader._load_native_with_context": (
            _refuse_fallback
        ),
    }
    manager = f"{_OFFLOAD}.LayerwiseOffloadManager"
    if hasattr(_module(_OFFLOAD).LayerwiseOffloadManager, "_plan_layer_hosting"):
        hooks[f"{manager}._plan_layer_hosting"] = _keep_layers_mapped
        hooks[f"{manager}._initialize_layer_weights"] = _store_layers
    else:
        hooks[f"{manager}._initialize"] = _store_layers
    if hasattr(_module(_OFFLOAD), "_DirectReader"):
        hooks[f"{_OFFLOAD}._DirectReader.locate"] = _locate_named_files
    if hasattr(_module("loader.fsdp_load"), "rank_local_checkpoint"):
        # These read all of a rank's slices into RAM. None sends SGLang down its ordinary path.
        for kind in ("tp", "fsdp"):
            target = f"loader.rank_local_checkpoint.try_load_rank_local_{kind}_state_dict"
            hooks[target] = lambda *args, **kwargs: None
    apply_hooks({f"{RUNTIME}.{target}": hook for target, hook in hooks.items()})


def load_component(original: Original, *args: Any, **kwargs: Any) -> Any:
    _hook_runtime()
    call = _bind(original, args, kwargs)
    load = _Load(call["self"], call["component_name"], call["server_args"])
    token = _load.set(load)
    try:
        with FileBacked():
            result = original(*args, **kwargs)
    finally:
        _load.reset(token)
    if isinstance(result[0], torch.nn.Module):
        back_weights(result[0])
        say(f"SGLang's {load.name} keeps its host weights in files. Limit: {describe_limit()}")
    return result


def _refuse_fallback(original: Original, *args: Any, **kwargs: Any) -> Any:
    """SGLang answers a failed load with `from_pretrained`, which would hide a full disk."""
    if isinstance(error := sys.exc_info()[1], tensorweir.Error):
        raise error
    return original(*args, **kwargs)


def _map_checkpoint(original: Original, *args: Any, **kwargs: Any) -> Any:
    """The other readers copy each tensor into RAM, and their callers keep them all."""
    call = _bind(original, args, kwargs)
    plan = call["weight_load_plan"]
    if torch.device(plan.checkpoint_load_device).type == "cpu" if plan else call["to_cpu"]:
        call["use_runai_model_streamer"] = False
    return original(**call)


def _load_transformer(original: Original, *args: Any, **kwargs: Any) -> Any:
    load = _load.get()
    if load is None:
        return original(*args, **kwargs)
    call = _bind(original, args, kwargs)
    if "host_spill" in call:
        call["host_spill"] = None  # it would be a second copy on disk
    for_host = call["cpu_offload"] or torch.device(call["checkpoint_load_device"]).type == "cpu"
    load.resident = _resident_weights(call["model"], load) if for_host else set()
    if load.resident:
        # Or SGLang would end the load by moving the whole model to the host.
        load.loader._native_load_manages_placement = True
    try:
        return original(**call)
    finally:
        load.resident = None


def _resident_weights(model: Any, load: _Load) -> set[int]:
    """The parameters of the layers that layerwise offload will keep on the device."""
    settings = load.server_args
    if not getattr(model, "layerwise_offload_dit_group_enabled", False):
        return set()
    policy = None
    if hasattr(settings, "layerwise_tuning_for"):
        _, share, policy, lifetime = settings.layerwise_tuning_for(load.name, dit_group=True)
        if lifetime != "permanent":  # such layers go to the device anew for each request
            return set()
    else:
        share = settings.dit_layerwise_resident_layers
    if share <= 0:
        return set()
    resident: set[int] = set()
    for name, layers in model.named_modules():
        if name in model.layer_names and isinstance(layers, torch.nn.ModuleList) and layers:
            total = len(layers)
            count = max(1, round(share * total)) if share < 1 else min(total, int(share))
            streamed: Any = range(count, total)
            if policy:
                streamed = _module(_OFFLOAD).compute_streamed_layers(
                    num_layers=total, resident_layers=count, policy=policy
                )
            for index in set(range(total)).difference(streamed):
                resident.update(map(id, layers[index].parameters()))
    return resident


def _place_weight(original: Original, parameter: torch.Tensor, tensor: torch.Tensor) -> Any:
    """Every weight of a transformer passes through here as soon as it has been made."""
    load = _load.get()
    sharded = hasattr(parameter, "device_mesh")  # FSDP places its own
    if load and load.resident and id(parameter) in load.resident and not sharded:
        tensor = tensor.to(_module("distributed").get_local_torch_device())
    return original(parameter, back(tensor))


class _Joins(TorchFunctionMode):
    """Answers `torch.cat` of host tensors with a meta tensor, and remembers the call."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[torch.Tensor, Callable[[], torch.Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.cat or "out" in kwargs or not all(part.is_cpu for part in args[0]):
            return func(*args, **kwargs)
        result = func([part.to("meta") for part in args[0]], *args[1:], **kwargs)
        self.calls[result] = functools.partial(func, *args, **kwargs)
        return result


class _ConvertedWeights(Mapping[str, torch.Tensor]):
    """SGLang's converted dict, in which a fused weight exists only while its reader keeps it."""

    def __init__(self, weights: dict[str, torch.Tensor], joins: _Joins) -> None:
        self._weights, self._joins = weights, joins.calls

    def __getitem__(self, name: str) -> torch.Tensor:
        weight = self._weights[name]
        return self._joins[weight]() if weight.is_meta else weight

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


def _join_on_lookup(original: Original, source: Any, *args: Any, **kwargs: Any) -> Any:
    load = _load.get()
    if load is None or load.resident is None:
        return original(source, *args, **kwargs)
    # A model's `preprocess_loaded_state_dict` runs here, and may make tensors of its own.
    pairs = source.items() if isinstance(source, dict) else source
    stored = [(name, back(tensor)) for name, tensor in pairs]
    with _Joins() as joins:
        weights, origins = original(iter(stored), *args, **kwargs)
    return _ConvertedWeights(weights, joins), origins


def _keep_layers_mapped(original: Original, manager: Any, layers: dict[int, Any]) -> Any:
    """SGLang's own plan pins what it sees free, and ranks that start together see the same."""
    return dict.fromkeys(layers, "mapped"), 0


def _locate_named_files(original: Original, reader: Any, tensor: torch.Tensor) -> Any:
    """SGLang reopens a mapped file by its path, and one failure ends direct reads for all layers.

    A spill file has no path. None has SGLang copy that tensor from its mapping.
    """
    located = original(reader, tensor)
    if located is None or os.path.isfile(located[0]):
        return located
    # SGLang leaves this out while direct reads are on, and the copy would fault page by page.
    _module(_OFFLOAD).populate_mapped_source([tensor])
    return None


def _store_layers(original: Original, *args: Any, **kwargs: Any) -> Any:
    with FileBacked(unpin=True):
        return original(*args, **kwargs)
