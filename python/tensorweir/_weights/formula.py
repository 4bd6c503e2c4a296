"""A weight's values as PyTorch operators on checkpoint bytes and small tensors.

A formula never changes. It runs the operators that were recorded, so it gives their bits.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorweir._errors import BudgetError
from tensorweir._upstream import private
from tensorweir._weights.weight import Weight

PRODUCTS = {"mm", "bmm", "addmm", "convolution"}
COPIES = {"clone", "copy", "_to_copy"}

Precision = tuple[str, ...]


def name_of(func: Any) -> str:
    """The same for an operator and its in-place form."""
    return str(func.overloadpacket).removeprefix("aten.").removesuffix("_")


def shows_all(view: torch.Tensor) -> bool:
    """True if a view of a meta tensor shows each element once."""
    is_dense = view.is_contiguous() or torch.empty_like(view).stride() == view.stride()
    return is_dense and view.nbytes == view.untyped_storage().nbytes()


def _switches() -> tuple[Any, ...]:
    backends: Any = torch.backends
    return backends.mkldnn.matmul, backends.mkldnn.conv, backends.cuda.matmul, backends.cudnn.conv


def precision() -> Precision:
    """Setting "none" later would not mean "ieee", but whatever a wider switch says by then."""
    return tuple(switch.fp32_precision.replace("none", "ieee") for switch in _switches())


def _restore(switch: Any, value: str) -> None:
    """If it followed a wider switch, it does so again."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != value:
        switch.fp32_precision = value


@contextlib.contextmanager
def _with_precision(wanted: Precision) -> Iterator[None]:
    """A script may turn TF32 on after it has fused an adapter."""
    with contextlib.ExitStack() as undo:
        for switch, now, then in zip(_switches(), precision(), wanted, strict=True):
            if now != then:
                undo.callback(_restore, switch, switch.fp32_precision)
                switch.fp32_precision = then
        yield


@dataclass(frozen=True, eq=False)
class Stored:
    """`weight` belongs to formulas alone, so nothing edits it."""

    weight: Weight
    size = 1
    products = ()

    def read(self) -> torch.Tensor:
        weight = self.weight
        if (values := weight.lasting) is not None:
            return values
        # Outside a pass, the window would have the engine plan again for each new weight.
        if weight.engine and (weight.entry or weight.engine.threads):
            with contextlib.suppress(BudgetError):
                return weight.engine.read(weight)
        values = weight.read_range(0, weight.count)
        return weight.link.upload(values) if weight.link else values


@dataclass(frozen=True, eq=False)
class View:
    """An operand. `like` is the same view of a meta tensor."""

    of: "Formula"
    like: torch.Tensor

    @functools.cached_property
    def is_all(self) -> bool:
        return shows_all(self.like)

    def on(self, flat: torch.Tensor) -> torch.Tensor:
        like = self.like
        offset = flat.storage_offset() + like.storage_offset()
        return flat.as_strided(like.shape, like.stride(), offset)


@dataclass(frozen=True, eq=False)
class Step:
    """One operator. `like` is its dense result, or for an edit all of what it edits."""

    func: Any
    args: tuple[Any, ...]  # a tensor among them is a private copy
    kwargs: dict[str, Any]
    like: torch.Tensor
    device: torch.device
    precision: Precision

    @functools.cached_property
    def name(self) -> str:
        return name_of(self.func)

    @functools.cached_property
    def is_edit(self) -> bool:
        return private.schema(self.func).is_mutable

    @functools.cached_property
    def operands(self) -> list[Any]:
        flat = (each for arg in self.args for each in (arg if isinstance(arg, list) else [arg]))
        return [each for each in flat if isinstance(each, (View, torch.Tensor))]

    @functools.cached_property
    def inputs(self) -> list["Formula"]:
        return [each.of for each in self.operands if isinstance(each, View)]

    @functools.cached_property
    def size(self) -> int:
        return 1 + sum(each.size for each in self.inputs)

    @functools.cached_property
    def products(self) -> tuple["Step", ...]:
        own = (self,) if self.name in PRODUCTS else ()
        return sum((each.products for each in self.inputs), own)

    @property
    def multiplications(self) -> int:
        """Of a product of matrices."""
        if not self.name.endswith("mm"):
            return 0
        return self.like.numel() * int(like_of(self.operands[-1]).shape[-2])


Formula = Stored | Step


def like_of(operand: Any) -> Any:
    return operand.like if isinstance(operand, View) else operand


def parts(formula: Formula) -> Iterator[Formula]:
    yield formula
    for each in formula.inputs if isinstance(formula, Step) else ():
        yield from parts(each)


def steps(formula: Formula) -> Iterator[Step]:
    return (each for each in parts(formula) if isinstance(each, Step))


def kept_bytes(*some: Formula) -> int:
    """Of their small tensors."""
    operands = (each for formula in some for step in steps(formula) for each in step.operands)
    return sum({id(each): each.nbytes for each in operands if not isinstance(each, View)}.values())


def rebuilt(formula: Formula, device: torch.device, move: Callable[[Weight], Weight]) -> Formula:
    """The same operators on another device."""

    @functools.cache
    def again(part: Formula) -> Formula:
        if isinstance(part, Stored):
            return Stored(move(part.weight))
        kwargs = {key: value for key, value in part.kwargs.items() if key != "device"}
        return replace(part, args=tuple(map(operand, part.args)), kwargs=kwargs, device=device)

    def operand(arg: Any) -> Any:
        if isinstance(arg, list):
            return list(map(operand, arg))
        if isinstance(arg, View):
            return View(again(arg.of), arg.like)
        return arg.to(device) if isinstance(arg, torch.Tensor) and arg.dim() else arg

    try:
        return again(formula)
    finally:
        again.cache_clear()  # the two functions are a cycle, which would keep the weights


class Run:
    """Reads each stored weight once."""

    def __init__(self) -> None:
        self._stored: dict[Stored, torch.Tensor] = {}

    def values(self, formula: Formula, into: torch.Tensor | None = None) -> torch.Tensor:
        """Flat. A stored weight's own must not be written to."""
        if isinstance(formula, Stored):
            if formula not in self._stored:
                self._stored[formula] = formula.read()
            result = self._stored[formula]
        elif formula.is_edit:
            return self._edit(formula, into)
        else:
            result = self._compute(formula)
        return result if into is None else into.copy_(result)

    def writable(self, formula: Formula, into: torch.Tensor | None = None) -> torch.Tensor:
        flat = self.values(formula, into)
        return flat.clone() if into is None and isinstance(formula, Stored) else flat

    def operand(self, arg: Any) -> Any:
        if isinstance(arg, View):
            return arg.on(self.values(arg.of))
        return list(map(self.operand, arg)) if isinstance(arg, list) else arg

    def _edit(self, step: Step, into: torch.Tensor | None) -> torch.Tensor:
        target, *others = step.args
        flat = self.writable(target.of, into)
        step.func(target.on(flat), *map(self.operand, others), **step.kwargs)
        return flat

    def _compute(self, step: Step) -> torch.Tensor:
        operands, like = list(map(self.operand, step.args)), step.like
        with _with_precision(step.precision) if step.name in PRODUCTS else contextlib.nullcontext():
            result = step.func(*operands, **step.kwargs)
        if result.stride() != like.stride():
            result = result.new_empty_strided(like.shape, like.stride()).copy_(result)
        return result.as_strided((like.numel(),), (1,))


@contextlib.contextmanager
def running() -> Iterator[Run]:
    """The caller's modes have no part in making a weight."""
    with torch.inference_mode(False), torch.no_grad(), private.no_autocast(), private.no_dispatch():
        yield Run()
