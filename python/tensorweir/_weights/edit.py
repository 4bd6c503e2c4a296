"""Reads, compares and replaces a weight's values a chunk at a time, outside the window."""

from collections.abc import Iterator

import torch

from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import STEP_BYTES

_CHUNK_BYTES = STEP_BYTES // 4


def _part(tensor: torch.Tensor, first: int, count: int) -> torch.Tensor:
    """Some elements of a contiguous tensor, on the CPU."""
    if isinstance(tensor, StreamedTensor):
        if tensor.dtype == tensor._weight.dtype:
            return tensor._weight.read_range(int(tensor.storage_offset()) + first, count).cpu()
        tensor = tensor.borrow()
    return tensor.detach().view(-1)[first : first + count].cpu()


def read(tensor: StreamedTensor) -> torch.Tensor:
    """A copy in RAM. Going through the window would make a new weight's engine plan again."""
    weight = tensor._weight
    return tensor.view_of(weight.read_range(0, weight.count)).to(tensor.device, copy=True)


def chunks(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> Iterator[torch.Tensor]:
    """The bytes of a contiguous tensor, cast to `dtype` if one is given."""
    dtype = dtype or tensor.dtype
    step = _CHUNK_BYTES // dtype.itemsize
    for first in range(0, tensor.numel(), step):
        values = _part(tensor, first, min(step, tensor.numel() - first)).to(dtype)
        yield values.as_strided(values.shape, (1,)).view(torch.uint8)


def is_dense(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter, StreamedTensor)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
    )


def holds_already(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    """True if copying the one dense tensor to the other would change no bit."""
    pairs = zip(chunks(tensor), chunks(values, tensor.dtype), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (
        isinstance(a, StreamedTensor)
        and isinstance(b, StreamedTensor)
        and a._weight is b._weight
        and (a.dtype, a.numel(), a.storage_offset()) == (b.dtype, b.numel(), b.storage_offset())
        and a.is_contiguous()
        and b.is_contiguous()
    )


def assign(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    """`tensor.copy_(values)` for an unedited weight, or False if this is no quicker way.

    Equal values leave the weight in its checkpoint. A whole weight's new values are written once.
    """
    if _is_same(tensor, values):  # as matmul's `out` is, whose `is_alias_of` cannot tell
        return True
    if not (
        isinstance(tensor, StreamedTensor)
        and tensor._weight.held is None
        and is_dense(tensor)
        and is_dense(values)
        and values.shape == tensor.shape
    ):
        return False
    if holds_already(tensor, values):
        return True
    if tensor.is_whole():
        tensor._weight.hold(lambda to, first: to.copy_(_part(values, first, to.numel())))
    return tensor.is_whole()
