"""Turns wrappers into plain tensors and back. The object that the user holds stays the same."""

import contextlib
import weakref
from collections.abc import Iterable

import torch

from tensorweir._errors import BudgetError
from tensorweir._runtime.digest import digest
from tensorweir._upstream import objects, private
from tensorweir._weights import subclasses
from tensorweir._weights.members import holdings_of
from tensorweir._weights.running import changes
from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import Weight, flat_on

Users = dict[Weight, list[torch.Tensor]]


def weight_of(tensor: torch.Tensor) -> Weight | None:
    """Of a wrapper, or of a plain tensor that can give way."""
    if isinstance(tensor, StreamedTensor):
        return tensor._weight
    if type(tensor) in subclasses.plain_classes and tensor.layout == torch.strided:
        return vars(tensor.untyped_storage()).get("weight")
    return None


def users_in(roots: Iterable[torch.nn.Module], *, on_host: bool = False) -> Users:
    """Plain tensors in RAM count only `on_host`: to all else they are ordinary tensors."""
    tensors = {id(each.local): each.local for root in roots for each in holdings_of(root)}
    users: Users = {}
    for tensor in tensors.values():
        weight = weight_of(tensor)
        if weight and (on_host or weight.link or isinstance(tensor, StreamedTensor)):
            users.setdefault(weight, []).append(tensor)
    return users


def _is_in_graph(tensor: torch.Tensor) -> bool:
    """Its gradient would go to the form that it had."""
    return tensor.requires_grad and private.tensor_users(tensor) > 1


def make_plain(tensors: list[torch.Tensor], values: torch.Tensor) -> bool:
    """False if some must stay wrappers."""
    wrappers = [tensor for tensor in tensors if isinstance(tensor, StreamedTensor)]
    changes.count += 1
    with torch.inference_mode(False):
        for tensor in wrappers:
            if not _is_in_graph(tensor):
                plain = tensor.view_of(values).detach()
                objects.become(tensor, tensor.dressed(plain.requires_grad_(tensor.requires_grad)))
    return not any(isinstance(tensor, StreamedTensor) for tensor in wrappers)


def make_plain_for_now(weight: Weight, tensors: list[torch.Tensor], values: torch.Tensor) -> None:
    """The tensors own the memory, and it keeps the weight, so replacing them frees both."""
    storage = values.untyped_storage()
    weight.digest = digest(storage).cpu()
    weight.plain, weight.resident = weakref.ref(storage), None
    vars(storage)["weight"] = weight
    if not (tensors and make_plain(tensors, values)):
        weight.stay(values)


def can_give_way(weight: Weight, tensors: list[torch.Tensor]) -> bool:
    """Not while a view, a graph or a state dict shares the memory, which would not come free."""
    storage = weight.plain_storage
    if storage is None:
        return not weight.for_good
    if storage.device.type == "cpu" and storage.is_shared():  # with another process
        return False
    plain = [tensor for tensor in tensors if not isinstance(tensor, StreamedTensor)]
    return private.storage_users(private.storage_id(storage)) == len(plain) + 1 and all(
        private.tensor_users(tensor) == 1 for tensor in plain
    )


def give_way(weight: Weight, tensors: list[torch.Tensor]) -> None:
    """Frees a weight that can give way, once the device is idle. An edit goes to a spill file."""
    changes.count += 1
    storage = weight.plain_storage
    if storage is not None:
        is_edited = True
        with contextlib.suppress(torch.OutOfMemoryError):
            assert weight.digest is not None
            is_edited = not torch.equal(digest(storage).cpu(), weight.digest)
        try:
            if is_edited:
                weight.overwrite(flat_on(storage, weight.dtype))
        except BudgetError:  # there is no disk for it
            weight.stay(flat_on(storage, weight.dtype))
            return
        for tensor in tensors:
            if not isinstance(tensor, StreamedTensor):
                wrapper = StreamedTensor.standing_for(tensor, weight)
                objects.become(tensor, subclasses.recast(wrapper, type(tensor)))
        if not all(isinstance(tensor, StreamedTensor) for tensor in tensors):
            weight.stay(flat_on(storage, weight.dtype))
            return
        vars(storage).clear()
    weight.resident = weight.plain = weight.digest = None
