"""Copies, casts and joins of streamed tensors as new recipes, with nothing read.

Each function returns None where no recipe can express the result.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import torch

from tensorweir import _core
from tensorweir._dtypes import name_of
from tensorweir._errors import ArgumentError, UnsupportedError
from tensorweir._limits import is_half_full
from tensorweir._weights.running import thread
from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import SMALL_BYTES, Weight

_lazy = ContextVar("lazy", default=False)


@contextlib.contextmanager
def lazily() -> Iterator[None]:
    """In the block, copies of planned weights become recipes too."""
    token = _lazy.set(True)
    try:
        yield
    finally:
        _lazy.reset(token)


def is_wanted(weight: Weight) -> bool:
    """True if what is made of this weight will be kept, as in loading, sharding and saving."""
    return weight.engine is None or _lazy.get()


def kept(result: torch.Tensor, source: Weight) -> torch.Tensor:
    """Spills a weight that was made in a way that no recipe can, once memory is half full."""
    is_large = result.nbytes > SMALL_BYTES and result.is_cpu
    if is_large and not thread.is_quantising and is_half_full():
        source.successor(None).adopt(result)
    return result


def _recipe(tensor: torch.Tensor, order: Sequence[int]) -> _core.Recipe:
    """The tensor's values, row-major with its dimensions in the given order."""
    if not isinstance(tensor, StreamedTensor):
        raise UnsupportedError
    weight = tensor._weight
    if weight.held is not None or not weight.recipe or weight.dtype != tensor.dtype:
        raise UnsupportedError
    shape = tuple(tensor.shape[d] for d in order)
    if list(order) == sorted(order) and tensor.is_whole():
        return weight.recipe
    return weight.recipe.view(
        shape, [tensor.stride(d) for d in order], int(tensor.storage_offset())
    )


def _wrap(weight: Weight, like: torch.Tensor, device: torch.device) -> StreamedTensor:
    return StreamedTensor(weight, like.shape, like.stride(), 0, like.dtype, device)


def narrowed(tensor: StreamedTensor, like: torch.Tensor | None = None) -> StreamedTensor | None:
    """`tensor` on a weight with no other elements. `like` gives its dtype and dense strides."""
    if like is None:
        like = torch.empty_like(tensor.geometry())
    order = list(range(like.dim()))
    if not like.is_contiguous():
        order.sort(key=like.stride, reverse=True)
    try:
        recipe = _recipe(tensor, order).cast(name_of(like.dtype))
    except UnsupportedError:
        return None
    return _wrap(tensor._weight.successor(recipe), like, tensor.device)


def copied(tensor: StreamedTensor, like: torch.Tensor) -> StreamedTensor | None:
    result = narrowed(tensor, like)
    if result is not None:
        result._weight.align()
    return result


def joined(parts: Sequence[torch.Tensor], dimension: int) -> StreamedTensor | None:
    first = parts[0]
    if not isinstance(first, StreamedTensor) or first.dim() == 0:
        return None
    try:
        recipes = [_recipe(part, range(part.dim())) for part in parts]
        recipe = _core.Recipe.join(recipes, dimension + first.dim() if dimension < 0 else dimension)
    except (UnsupportedError, ArgumentError):
        return None
    weight = first._weight.successor(recipe)
    weight.align()
    return _wrap(weight, torch.empty(recipe.shape, dtype=first.dtype, device="meta"), first.device)
