"""Runs a formula on the CPU some rows at a time, where that gives the same bits.

A tile's intermediate results stay in the CPU's cache, and take no memory to speak of.
"""

import functools
import math
from typing import Any

import torch

from tensorweir._weights import formula as formulas
from tensorweir._weights.formula import Formula, Run, Step, Stored, View, like_of
from tensorweir._weights.weight import allocate

_COUNT = 1 << 19  # elements
_ROW_MULTIPLE = 16  # keeps every tile as aligned as the first
_ARITHMETIC = {"add", "sub", "mul", "div"}


def _is_exact(step: Step) -> bool:
    """True if each element is rounded once, and so alike in any part."""
    is_arithmetic = step.name in _ARITHMETIC and len(step.args) == 2 and not step.kwargs
    return is_arithmetic or step.name in formulas.COPIES


def _has_rows(step: Step, position: int) -> bool:
    """False for an argument that every tile uses whole."""
    shape: Any = getattr(like_of(step.args[position]), "shape", ())
    if step.name == "mm":
        return position == 0
    return len(shape) == step.like.dim() and shape[0] == len(step.like)


@functools.cache
def _multiplies_alike(rows: int, _settings: object, *operands: Any) -> bool:
    """BLAS does not promise it. Its order of sums depends on shapes, and not on values."""
    generator = torch.Generator().manual_seed(0)
    left, right = (
        torch.empty_strided(shape, strides, dtype=dtype, device="cpu").normal_(generator=generator)
        for shape, strides, dtype in operands
    )
    pairs = zip(left.split(rows), left.mm(right).split(rows), strict=True)
    return all(torch.equal(part.mm(right), whole) for part, whole in pairs)


def _can_multiply(step: Step, rows: int) -> bool:
    likes = list(map(like_of, step.args))
    if step.name != "mm" or step.precision != formulas.precision():
        return False
    if not all(each.is_floating_point() and 0 not in each.stride() for each in likes):
        return False
    forms = ((each.shape, each.stride(), each.dtype) for each in likes)
    return _multiplies_alike(rows, (torch.get_num_threads(), step.precision), *forms)


def _can_tile(formula: Formula, rows: int, total: int) -> bool:
    if isinstance(formula, Stored):
        return True
    like = formula.like
    if like.dim() < 2 or len(like) != total or not like.is_contiguous():
        return False
    views = [
        arg
        for at, arg in enumerate(formula.args)
        if isinstance(arg, View) and _has_rows(formula, at)
    ]
    return (
        "device" not in formula.kwargs
        and all(each.like.is_contiguous() and each.is_all for each in views)
        and all(_can_tile(each.of, rows, total) for each in views)
        and (_is_exact(formula) or _can_multiply(formula, rows))
    )


class _Tiling:
    def __init__(self, run: Run, spare: list[torch.Tensor]) -> None:
        self._run, self._spare = run, spare
        self._whole = functools.cache(run.operand)

    def make(self, step: Step, rows: slice, into: torch.Tensor) -> None:
        taken: list[torch.Tensor] = []
        operands: list[Any] = []
        for at in range(len(step.args)):
            # Working in place spares the cache. One operand can, unless rows are mixed.
            is_free = step.name != "mm" and not any(each is into for each in operands)
            operands.append(self._operand(step, at, rows, into, taken, may_fill=is_free))
        if step.name in formulas.COPIES:
            into.copy_(operands[step.is_edit])
        else:
            getattr(torch, step.name)(*operands, out=into)
        self._spare += taken

    def _operand(
        self,
        step: Step,
        position: int,
        rows: slice,
        into: torch.Tensor,
        taken: list[torch.Tensor],
        *,
        may_fill: bool,
    ) -> Any:
        arg = step.args[position]
        if not isinstance(arg, View):
            return arg[rows] if _has_rows(step, position) else arg
        if not _has_rows(step, position):
            return self._whole(arg)
        if isinstance(arg.of, Stored):
            return self._whole(arg)[rows]
        shape = len(into), *arg.like.shape[1:]
        if not (may_fill and (into.dtype, into.shape) == (arg.like.dtype, shape)):
            size = math.prod(shape) * arg.like.itemsize
            taken.append(self._memory(size))
            into = taken[-1][:size].view(arg.like.dtype).view(shape)
        self.make(arg.of, rows, into.view(-1, *arg.of.like.shape[1:]))
        return into

    def _memory(self, size: int) -> torch.Tensor:
        try:
            memory = self._spare.pop()
        except IndexError:
            return allocate(size, torch.uint8)
        return memory if len(memory) >= size else allocate(size, torch.uint8)


def fill(into: torch.Tensor, formula: Formula, run: Run, spare: list[torch.Tensor]) -> None:
    """`spare` keeps the tiles' memory from call to call, since fresh pages cost the most."""
    if isinstance(formula, Step) and formula.like.dim():
        total, tiles = len(formula.like), math.ceil(len(into) / _COUNT)
        rows = math.ceil(total / tiles / _ROW_MULTIPLE) * _ROW_MULTIPLE
        if _can_tile(formula, rows, total):
            tiling, result = _Tiling(run, spare), into.view(formula.like.shape)
            for first in range(0, total, rows):
                part = slice(first, first + rows)
                tiling.make(formula, part, result[part])
            return
    run.values(formula, into)
