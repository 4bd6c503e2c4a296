"""Finds the tensors that a quantisation library keeps outside a module's tables.

They are in a subclass's attributes, or in some object that the module or its parameter has.
"""

import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from tensorweir._upstream import objects, private
from tensorweir._weights.tensor import StreamedTensor

Holder = tuple[dict[str, Any], str, torch.Tensor]

_DEPTH = 3  # as in `weight.quant_state.state2.absmax`
_ORDINARY = (type(None), torch.Tensor, torch.nn.Parameter, StreamedTensor)
_OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))

# The modules that a library has quantised, each with its `keeping.Keeper`.
watched: MutableMapping[torch.nn.Module, Any] = weakref.WeakKeyDictionary()


def is_foreign(tensor: Any) -> bool:
    """True for a library's class. A DTensor is none: its local part stands for it."""
    return type(tensor) not in _ORDINARY and objects.local_part(tensor) is tensor


def parts_of(module: torch.nn.Module) -> Iterator[tuple[str, Holder]]:
    """Each with its path from the module."""
    members = [*private.parameters(module).items(), *private.buffers(module).items()]
    foreign = [(key, tensor) for key, tensor in members if is_foreign(tensor)]
    if foreign or (members and module in watched):
        seen = {id(tensor) for _, tensor in members}
        for key, tensor in foreign:
            yield from _walk(vars(tensor), f"{key}.", seen, _DEPTH)
        yield from _walk(vars(module), "", seen, _DEPTH)


def _walk(
    table: dict[str, Any], path: str, seen: set[int], depth: int
) -> Iterator[tuple[str, Holder]]:
    for key, value in list(table.items()):
        if isinstance(value, torch.Tensor):
            yield path + key, (table, key, value)
        elif key in _OF_ANY_MODULE or callable(value) or _is_ours(value):
            continue
        if depth > 1 and id(value) not in seen and type(value).__dictoffset__:
            seen.add(id(value))
            yield from _walk(vars(value), f"{path}{key}.", seen, depth - 1)


def _is_ours(value: Any) -> bool:
    return type(value).__module__.startswith("tensorweir.")
