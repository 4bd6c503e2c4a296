"""Takes a state dict through a module's loading hooks."""

import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from tensorweir._upstream import objects, private

_FAILURE = "Error(s) in loading state_dict"


def before_loading(module: torch.nn.Module, prepare: Callable[..., None]) -> Any:
    """Calls `prepare(module, state, prefix)` after the module's own hooks in `load_state_dict`,
    and has what it leaves assigned, not copied. Gives the hook's handle."""

    def hook(module: Any, state: Any, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
        metadata["assign_to_params_buffers"] = True
        prepare(module, state, prefix)

    return module.register_load_state_dict_pre_hook(hook)


def load_leniently(root: torch.nn.Module, state: dict[str, Any]) -> list[str]:
    """`root.load_state_dict(state, strict=False)`, which gives the errors that it would raise."""
    own = root.load_state_dict
    if getattr(own, "__func__", None) is torch.nn.Module.load_state_dict:
        return _load_by_prefix(root, state)
    # A class's own load_state_dict may take nothing but the state.
    lenient = {"strict": False} if len(inspect.signature(own).parameters) > 1 else {}
    try:
        own(state, **lenient)
    except RuntimeError as error:
        if not str(error).startswith(_FAILURE):
            raise
        return str(error).splitlines()[1:]
    return []


def _load_by_prefix(root: torch.nn.Module, state: dict[str, Any]) -> list[str]:
    """PyTorch searches all of a module's names for each child: 10 s for a list of 5,000."""
    versions = objects.module_versions(state)
    keys = private.IncompatibleKeys([], [])
    errors: list[str] = []

    def visit(module: torch.nn.Module, names: dict[str, Any], prefix: str) -> None:
        version = dict(versions.get(prefix[:-1], {}))
        private.load_own_state(module)(names, prefix, version, True, *keys, errors)
        below: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, value in names.items():
            child, dot, _ = name[len(prefix) :].partition(".")
            if dot and name.startswith(prefix):
                below[child][name] = value
        for child, submodule in private.children(module).items():
            if submodule is not None:
                visit(submodule, below[child], f"{prefix}{child}.")
        for hook in private.after_loading_hooks(module).values():
            hook(module, keys)

    copy = OrderedDict(state)
    objects.copy_module_versions(state, copy)
    visit(root, copy, "")
    return errors
