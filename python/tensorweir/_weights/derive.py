"""Copies, casts and joins of streamed tensors as new recipes, with nothing read.

Each function returns None where no recipe can express the result.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import torch

from tensorweir import _core
from tensorweir._dtypes import name_of
from tensorweir._errors import ArgumentError, BudgetError, UnsupportedError
from tensorweir._limits import is_half_full, trim_heap
from tensorweir._upstream import private
from tensorweir._weights.ordinary import OwnOptions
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
        trim_heap()
    return result


def computed_from(result: torch.Tensor, source: Weight) -> torch.Tensor:
    """An operator's result. One as large as its weight may be a copy that the program keeps.

    Where the program loaded the weight itself, a spilled result is a wrapper. So what is computed
    from it comes here too, as the sum in `0.5 * a + 0.5 * b` must.
    """
    if source.engine and (thread.call or private.backward_task() >= 0):
        return result
    is_like = result.numel() == source.count and result.nbytes == result.untyped_storage().nbytes()
    wraps = isinstance(source.options, OwnOptions) and not thread.call
    if source.engine is None and not (is_like and wraps):
        return kept(result, source)
    is_large = is_like and result.nbytes > SMALL_BYTES and result.is_cpu
    if not is_large or thread.is_quantising or result.requires_grad:
        return result
    # A running model's prefetch buffer may fill half of the memory, and its results rarely last.
    limit, available, _ = _core.limits()
    if available >= limit / (4 if source.engine else 2):
        return result
    weight = Weight(None, source.options, source.name)
    try:
        weight.adopt(result)
    except BudgetError:
        if source.engine is None:
            raise
        return result
    trim_heap()
    return _wrap(weight, result, result.device) if wraps else result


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
