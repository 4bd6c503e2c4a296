"""Weights that a program loaded or built itself, whose memory it may use as any tensor's.

An array or a plain tensor that shares one gets it in RAM. Once that is gone, a weight that was only
read goes back to its checkpoint.
"""

import weakref
from typing import Any

import torch

from tensorweir._limits import is_half_full
from tensorweir._options import Options
from tensorweir._upstream import private
from tensorweir._weights.running import changes, new_lock, thread
from tensorweir._weights.weight import STEP_BYTES, Weight, allocate, flat_on

_lock = new_lock()
_shared: weakref.WeakSet[Weight] = weakref.WeakSet()


class OwnOptions(Options):
    """Marks such a weight, and all that are made from it."""


def is_own(tensor: Any) -> bool:
    return isinstance(tensor._weight.options, OwnOptions)


def is_alone(tensor: torch.Tensor) -> bool:
    """True if no view, graph or array shares the tensor's memory."""
    users = private.storage_users(private.storage_id(tensor.untyped_storage()))
    return users <= 2 and private.tensor_users(tensor) == 1


def share(tensor: Any) -> torch.Tensor:
    """As `tensor.hold()`, for a caller that keeps the result for as long as it uses the memory."""
    weight = tensor._weight
    with _lock, torch.inference_mode(False):
        if weight not in _shared:
            take_back()
            is_roomy = not is_half_full(weight.bytes) or weight.options.spill_dir is None
            if weight.held is not None or weight.link or thread.call or not is_roomy:
                return tensor.hold()
            skew = weight._skew
            storage = allocate(skew + weight.bytes, torch.uint8).untyped_storage()
            values = flat_on(storage[skew:] if skew else storage, weight.dtype)
            weight.read_into(values, 0)
            weight.home = values
            weight._drop_copies()
            _shared.add(weight)
        return tensor.view_of(weight.hold())


def keep(weight: Weight) -> None:
    """For a weight whose address has been given out."""
    _shared.discard(weight)


def _is_as_stored(weight: Weight, values: torch.Tensor) -> bool:
    step = STEP_BYTES // 8
    for first in range(0, weight.count, step):
        ours = values[first : first + step]
        weight.read_into(stored := torch.empty_like(ours), first)
        if not torch.equal(ours.view(torch.uint8), stored.view(torch.uint8)):
            return False
    return True


def take_back() -> None:
    with _lock:
        for weight in list(_shared):
            if weight.home is not None and is_alone(weight.home):
                _shared.discard(weight)
                if weight.recipe and _is_as_stored(weight, weight.home):
                    weight.home = weight.spill = None
                    changes.count += 1
                    if weight.engine:
                        weight.engine.add(weight)
