"""A use of a slice reads that slice: one expert of a stack, or some rows of any other weight.

Each function returns None where the whole weight must be read after all.
"""

import math
from typing import Any

import torch

from tensorweir import _core
from tensorweir._weights.running import thread
from tensorweir._weights.weight import SMALL_BYTES, Weight, allocate, flat_on

_ALIGNMENT = 64  # of PyTorch's allocations


def _is_unedited(tensor: Any) -> bool:
    weight = getattr(tensor, "_weight", None)
    if not isinstance(weight, Weight) or weight.recipe is None or weight.dtype != tensor.dtype:
        return False
    return weight.held is None and weight.resident is None and not weight.is_being_edited


def _expert_size(tensor: Any) -> int:
    """In elements, if the tensor views a stack whose experts can be read alone; or else 0."""
    if not (_is_unedited(tensor) and tensor._weight.engine and tensor._weight.recipe.shape):
        return 0
    weight = tensor._weight
    return weight.count // weight.recipe.shape[0] if weight.flags & _core.STACKED else 0


def _extent(shape: Any, strides: Any) -> int:
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def borrow(tensor: Any) -> torch.Tensor | None:
    """The values of a view that covers a small part of its weight, with the view's strides."""
    weight, first = tensor._weight, int(tensor.storage_offset())
    extent = _extent(tensor.shape, tensor.stride())
    if 2 * extent > weight.count or not tensor.numel() or not _is_unedited(tensor):
        return None
    size = _expert_size(tensor)
    if size and first % size + extent <= size:
        weight.engine.expect(weight, [first // size])
        values = weight.engine.read_expert(weight, first // size)
        return values.as_strided(tensor.shape, tensor.stride(), first % size)
    # An ordinary weight may have been read ahead, so only a small part is worth its own read.
    is_ordinary = weight.engine and not weight.flags & (_core.BY_ROW | _core.STACKED)
    if is_ordinary and (4 * extent > weight.count or weight.bytes <= SMALL_BYTES):
        return None
    values = _read_run(weight, first, extent)
    return values.to(tensor.device).as_strided(tensor.shape, tensor.stride())


def _read_run(weight: Any, first: int, count: int) -> torch.Tensor:
    """It starts where it would in the whole, modulo 64: some BLAS results depend on that."""
    width = weight.count // weight.recipe.shape[0]
    has_rows = weight.engine and (weight.flags & _core.BY_ROW or not weight.link)
    if has_rows and width <= 2 * count:
        rows = torch.arange(first // width, math.ceil((first + count) / width), device="cpu")
        values = weight.read_rows(rows, width)[first % width :][:count]
    else:
        values = weight.read_range(first, count)
    start = 0 if weight.flags & _core.ALIGNED else weight.recipe.offset
    skew = (start + first * weight.dtype.itemsize) % _ALIGNMENT
    if not weight.plan_flags & _core.UNALIGNED or values.data_ptr() % _ALIGNMENT == skew:
        return values
    storage = allocate(skew + values.nbytes, torch.uint8).untyped_storage()
    return flat_on(storage[skew:], weight.dtype).copy_(values)


def _first_expert(tensor: Any) -> int | None:
    """The number of `tensor[0]`, if the entries of this tensor are consecutive, whole experts."""
    size = _expert_size(tensor)
    if not (size and tensor.dim() > 1 and tensor.numel() == size * tensor.shape[0]):
        return None
    first, rest = divmod(int(tensor.storage_offset()), size)
    is_dense = _extent(tensor.shape[1:], tensor.stride()[1:]) == size
    return first if is_dense and tensor.stride(0) == size and not rest else None


def _expert(stack: Any, number: int) -> torch.Tensor:
    values = stack._weight.engine.read_expert(stack._weight, number)
    return values.as_strided(stack.shape[1:], stack.stride()[1:])


def _is_index(value: Any) -> bool:
    return type(value) is torch.Tensor and value.dtype in (torch.int32, torch.int64)


def gather(table: Any, indices: Any, *, wraps: bool) -> torch.Tensor | None:
    """`table[indices]`. An index that is out of range is left for PyTorch to refuse."""
    if not (_is_index(indices) and _is_unedited(table) and table.dim() and table.numel()):
        return None
    weight, height, first = table._weight, table.shape[0], _first_expert(table)
    is_table = weight.engine and weight.flags & _core.BY_ROW and table.is_whole()
    if first is None and not is_table:
        return None
    numbers = indices.reshape(-1).tolist()
    if not all(-height * wraps <= number < height for number in numbers):
        return None
    places: dict[int, list[int]] = {}
    for place, number in enumerate(numbers):
        places.setdefault(number % height, []).append(place)
    wanted, shape = sorted(places), table.shape[1:]
    if first is None:
        rows = weight.read_rows(
            torch.tensor(wanted, dtype=torch.int64, device="cpu"), shape.numel()
        )
        order = torch.searchsorted(indices.new_tensor(wanted), indices.contiguous() % height)
        return rows.view(len(wanted), *shape).to(table.device)[order]
    result = torch.empty_strided(
        (len(numbers), *shape), table.stride(), dtype=table.dtype, device=table.device
    )
    weight.engine.expect(weight, [first + number for number in wanted])
    for number in wanted:
        values = _expert(table, first + number)
        for place in places[number]:
            result[place].copy_(values)
        del values
    return result.view(*indices.shape, *shape)


def multiply_groups(func: Any, rows: Any, stack: Any, ends: Any) -> torch.Tensor | None:
    """`grouped_mm`: expert `i` multiplies the rows up to `ends[i]`, so most are not needed."""
    first = _first_expert(stack)
    if first is None or type(rows) is not torch.Tensor or not _is_index(ends):
        return None
    if (rows.dim(), stack.dim(), ends.shape) != (2, 3, stack.shape[:1]):
        return None
    if stack.shape[2] * stack.itemsize % 16:  # PyTorch would pad the result's rows
        return None
    bounds = [0, *ends.tolist()]
    if bounds != sorted(bounds) or bounds[-1] > len(rows):
        return None
    wanted = [number for number in range(len(ends)) if bounds[number] < bounds[number + 1]]
    stack._weight.engine.expect(stack._weight, [first + number for number in wanted])
    result = rows.new_zeros(len(rows), stack.shape[2])
    for number in wanted:
        part = slice(bounds[number], bounds[number + 1])
        if rows.is_cpu:  # as the operator's own kernel does
            torch.mm(rows[part], _expert(stack, first + number), out=result[part])
        else:
            end = ends.new_full((1,), part.stop - part.start)
            result[part] = func(rows[part], _expert(stack, first + number)[None], end)
    return result


def note_whole_read(weight: Weight) -> None:
    """A block that reads all of a weight shows that it is not used by slices, as was thought."""
    if thread.call and (weight.flags & _core.STACKED or weight.is_sliced):
        weight.engine.experts.use_whole(weight)
