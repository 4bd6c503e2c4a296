"""Puts our replacements in the place of the functions that `patches.AUTO` lists."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from tensorweir._messages import warn
from tensorweir._upstream import objects, patches
from tensorweir._upstream.lookup import MissingError, find
from tensorweir.auto import _building, _drawing, _files, _loading, _moving, _scale

Patch = Callable[..., Any]

_SGLANG = "sglang.multimodal_gen"

_OURS: dict[str, Patch] = {
    "load_model": _loading.load_model,
    "load_pipeline": _loading.load_pipeline,
    "torch_load": _files.torch_load,
    "unpickle": _files.unpickle,
    "script_load": _files.script_load,
    "from_bytes": _files.from_bytes,
    "open_safetensors": _files.safe_open,
    "register_parameter": _building.register_parameter,
    "register_buffer": _building.register_buffer,
    "parameter_data": _building.parameter_data,
    "truncated_normal": _building.truncated_normal,
    "to_empty": _building.to_empty,
    "load_state_dict": _building.load_state_dict,
    "fill_from_file": _building.load_model,
    "to_script": _building.to_script,
    "export": _building.export,
    "load_and_dispatch": _building.load_and_dispatch,
    "module_to": _moving.module_to,
    "module_cuda": _moving.module_cuda,
    "pipeline_to": _moving.pipeline_to,
    "model_cpu_offload": _moving.model_cpu_offload,
    "sequential_cpu_offload": _moving.sequential_cpu_offload,
    "pipeline_group_offload": _moving.pipeline_group_offload,
    "auto_cpu_offload": _moving.auto_cpu_offload,
    "group_offload": _moving.group_offload,
    "cpu_offload": _moving.cpu_offload,
    "dispatch_model": _moving.dispatch_model,
}

# These would put hooks on a streamed model that copy all its weights.
_OFFLOADING = (
    *("model_cpu_offload", "sequential_cpu_offload", "auto_cpu_offload", "cpu_offload"),
    *("pipeline_group_offload", "group_offload", "dispatch_model"),
)

_replaced: dict[str, Callable[[], None]] = {}  # with what undoes each
_kernels: list[torch.library.Library] = []


def catch_up(roles: Collection[str] = patches.AUTO, *, ended: ModuleType | None = None) -> None:
    """Patches the modules that have been imported, and the copies made of their functions.

    `ended` is one whose import has run, but is not yet marked as over.
    """
    if "register_parameter" in roles and not _kernels:
        _kernels.append(_drawing.install())
    replacements = {}
    for role in roles:
        for target in patches.AUTO[role]:
            module = sys.modules.get(target.partition(":")[0])
            if target in _replaced or not module:
                continue
            if module is not ended and objects.is_being_imported(module):
                continue
            try:
                original = find(target)
                _replaced[target] = patches.replace(target, functools.partial(_wrap, _OURS[role]))
            except MissingError as error:  # which must not fail the program's import
                _replaced[target] = lambda: None
                warn(f"{error}. Until then, what took its place works the usual way")
                continue
            if module is not ended and "." not in target.partition(":")[2]:
                replacements[id(original)] = find(target)
    _replace_copies(replacements)


def apply(module: ModuleType) -> None:
    """For a watched module whose import has just ended."""
    if module.__name__ == _SGLANG:
        import_module("tensorweir.adapters.sglang").install()
    catch_up(ended=module)


def follow_offloading() -> None:
    """For models from `load` and `attach`. Other models get the frameworks' own offloading."""
    catch_up(_OFFLOADING)


def _importers() -> list[tuple[str, Any]]:
    return list(sys.modules.items())


def _replace_copies(replacements: dict[int, Any]) -> None:
    for name, module in _importers() if replacements else ():
        if isinstance(module, ModuleType) and name.partition(".")[0] != "tensorweir":
            names = object.__getattribute__(module, "__dict__")  # which wakes no lazy module
            if replacements.keys().isdisjoint(map(id, names.values())):
                continue
            for key, value in list(names.items()):
                if id(value) in replacements:
                    names[key] = replacements[id(value)]


def _wrap(patch: Patch, original: Any) -> Any:
    if inspect.isdatadescriptor(original):
        return patch(original)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if _scale.is_left_alone():
            return original(*args, **kwargs)
        return patch(original, *args, **kwargs)

    return _as_class(replacement, original) if isinstance(original, type) else replacement


def _as_class(make: Patch, original: type) -> type:
    """Programs also name a class in annotations and in `isinstance`."""

    class Maker(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(getattr(value, "theirs", value), original)

    return Maker(original.__name__, (), {"__doc__": original.__doc__})
