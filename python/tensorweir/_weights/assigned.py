"""A plain tensor that is assigned to a streamed one's `.data` shares its memory, as in PyTorch.

A large one moves to a spill file as soon as no other tensor would be left behind.
"""

import contextlib
import weakref

import torch

from tensorweir._errors import BudgetError
from tensorweir._limits import is_half_full
from tensorweir._upstream import private
from tensorweir._weights.running import new_lock
from tensorweir._weights.weight import SMALL_BYTES, Weight

_TAG = "assigned_to"  # in a storage's `__dict__`
_lock = new_lock()

waiting: weakref.WeakSet[Weight] = weakref.WeakSet()


def _can_move(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()
    if private.storage_users(private.storage_id(storage)) > 2 or private.tensor_users(tensor) > 1:
        return False
    if not tensor.is_cpu or storage.resizable():
        return not (tensor.is_cpu and storage.is_shared())
    # The memory may be an array's, or be nobody's, as after `torch.load`. Nothing tells which.
    return is_half_full() and not storage.is_shared()


def move_what_can() -> None:
    with _lock:
        for weight in list(waiting):
            values = weight.lasting
            if values is not None and _can_move(values):
                waiting.discard(weight)
                if not (weight.engine and weight.engine.is_captured):
                    with contextlib.suppress(BudgetError):  # its values are right where they are
                        weight.move_to_spill()


def keep_in_place(weight: Weight) -> None:
    with _lock:
        waiting.discard(weight)


def weight_on(tensor: torch.Tensor, former: Weight) -> Weight:
    """The weight that holds `tensor`'s storage. A new one succeeds `former`."""
    storage = tensor.untyped_storage()
    known: Weight | None = vars(storage).get(_TAG, lambda: None)()
    if known and known.lasting is not None and known.lasting.untyped_storage() is storage:
        return known
    if heir := former.heir(tensor):
        vars(storage)[_TAG] = weakref.ref(heir)
        return heir
    move_what_can()
    weight = former.successor(None)
    is_large = storage.nbytes() > SMALL_BYTES
    (weight.adopt if is_large and tensor.is_cpu and _can_move(tensor) else weight.share)(tensor)
    if is_large and not weight.spill and (tensor.is_cpu or weight.link):
        with _lock:
            waiting.add(weight)
    vars(tensor.untyped_storage())[_TAG] = weakref.ref(weight)
    return weight
