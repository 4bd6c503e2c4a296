"""The calls with which programs place their models. Each takes the function that it replaces."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import Module

from tensorweir._errors import ArgumentError
from tensorweir._loading.device_maps import device_in
from tensorweir._options import Options
from tensorweir._upstream import objects, private
from tensorweir._weights.members import modules_of
from tensorweir.auto._placement import can_place, is_host, is_waiting, note_move, place

Original = Callable[..., Any]

# The window holds three weights; the rest is for the small ones of all components.
_WEIGHTS_BESIDE_A_COMPONENT = 4


def _on(device: Any, **settings: Any) -> Options:
    return Options.take({"device": device, **settings})


def _place_waiting(model: Any, device: torch.device) -> None:
    """A model that has a plan follows `.to` by itself."""
    if not is_host(device) and device.type != "meta":
        waiting = {name: each for name, each in modules_of(model).items() if is_waiting(each)}
        place(waiting, ".to()", _on(device))


def module_to(original: Original, module: Module, *args: Any, **kwargs: Any) -> Any:
    device, dtype, _, order = private.parse_to(*args, **kwargs)
    if device is not None:
        note_move(module, device)
        if is_waiting(module):
            # Converting first lets the plan see the final sizes.
            original(module, dtype=dtype, **({"memory_format": order} if order else {}))
            _place_waiting(module, device)
    return original(module, *args, **kwargs)


def module_cuda(original: Original, module: Module, device: Any = None) -> Any:
    if not is_waiting(module):
        return original(module, device)
    return module.to(torch.device("cuda", device) if isinstance(device, int) else device or "cuda")


def pipeline_to(original: Original, pipeline: Any, *args: Any, **kwargs: Any) -> Any:
    """Plans all components at once, where the pipeline would move one after another."""
    given = [*args, kwargs.get("device"), kwargs.get("dtype")]
    dtype = next((each for each in given if isinstance(each, torch.dtype)), None)
    device = next((each for each in given if isinstance(each, str | int | torch.device)), None)
    if device is not None:
        if dtype:
            original(pipeline, dtype=dtype, silence_dtype_warnings=True)
        _place_waiting(pipeline, torch.device(device))
    return original(pipeline, *args, **kwargs)


def _gpu(gpu_id: int | None, device: Any) -> torch.device:
    chosen = _on(device).device
    if gpu_id is not None and chosen.index is not None:
        raise ArgumentError(f"gpu_id is {gpu_id} and device is {chosen}: pass only one index")
    return chosen if gpu_id is None or chosen.type == "cpu" else torch.device(chosen.type, gpu_id)


def _place_all(holder: Any, call: str, options: Options) -> bool:
    """False if the call must run after all, for a component that no plan can take."""
    modules = modules_of(holder)
    if all(can_place(module, options) for module in modules.values()):
        place(modules, call, options)
        return True
    return False


def _room_for_one_of(components: Iterable[Module]) -> int:
    sizes = [[each.nbytes for each in module.parameters()] or [0] for module in components] or [[0]]
    return max(map(sum, sizes)) + _WEIGHTS_BESIDE_A_COMPONENT * max(map(max, sizes))


def model_cpu_offload(
    original: Original, pipeline: Any, gpu_id: int | None = None, device: Any = None
) -> None:
    options = _on(_gpu(gpu_id, device))
    if options.device_budget is None and not is_host(options.device):
        # The program needs the rest of the GPU for its activations.
        room = _room_for_one_of(modules_of(pipeline).values())
        options = dataclasses.replace(options, device_budget=room)
    if not _place_all(pipeline, "enable_model_cpu_offload", options):
        original(pipeline, gpu_id=gpu_id, device=device)  # reaches ours through `.to`


def sequential_cpu_offload(
    original: Original, pipeline: Any, gpu_id: int | None = None, device: Any = None
) -> None:
    options = _on(_gpu(gpu_id, device), resident=0)
    if not _place_all(pipeline, "enable_sequential_cpu_offload", options):
        original(pipeline, gpu_id=gpu_id, device=device)  # reaches ours through `cpu_offload`


def auto_cpu_offload(
    original: Original, manager: Any, device: Any = None, *args: Any, **kwargs: Any
) -> None:
    """The manager of a modular pipeline calls this again for each component that it is given."""
    options = _on(device)
    if _place_all(manager, "enable_auto_cpu_offload", options):
        objects.mark_offloading(manager, options.device)
    else:
        original(manager, device, *args, **kwargs)


def pipeline_group_offload(
    original: Original, pipeline: Any, onload_device: Any, *args: Any, **kwargs: Any
) -> None:
    excluded = kwargs.get("exclude_modules") or ()
    excluded = [excluded] if isinstance(excluded, str) else excluded
    modules = {name: each for name, each in modules_of(pipeline).items() if name not in excluded}
    place(modules, "enable_group_offload", _on(onload_device, resident=0))
    original(pipeline, onload_device, *args, **kwargs)  # for the other components


def group_offload(
    original: Original, module: Module, onload_device: Any, *args: Any, **kwargs: Any
) -> None:
    if place({"": module}, "enable_group_offload", _on(onload_device, resident=0)):
        original(module, onload_device, *args, **kwargs)


def cpu_offload(
    original: Original, model: Module, execution_device: Any = None, *args: Any, **kwargs: Any
) -> Module:
    device = "cpu" if execution_device is None else execution_device
    if place({"": model}, "cpu_offload", _on(device, resident=0)):
        return original(model, execution_device, *args, **kwargs)
    return model


def dispatch_model(
    original: Original, model: Module, device_map: Any, *args: Any, **kwargs: Any
) -> Module:
    if place({"": model}, "dispatch_model", _on(device_in(device_map))):
        return original(model, device_map, *args, **kwargs)
    return model
