"""A weight that is made from its formula for each use, such as one with a fused adapter."""

import contextlib
import mmap
import weakref
from collections.abc import Callable, Iterable
from typing import cast

import torch

from tensorweir import _core
from tensorweir._errors import BudgetError
from tensorweir._limits import is_half_full
from tensorweir._upstream import private
from tensorweir._weights import formula as formulas
from tensorweir._weights import tiles
from tensorweir._weights.formula import Formula, Step, Stored, View
from tensorweir._weights.weight import SMALL_BYTES, Weight

# By then, making a weight on the CPU takes about as long as writing it to a spill file.
_MOST_PRODUCTS = 8
_MOST_MULTIPLICATIONS = 512  # for each element, in one product
_MOST_KEPT = 1 / 4  # of the weight's size, in small tensors
_MOST_STEPS = 200  # a formula runs by recursion
_CPU = torch.device("cpu")


class _Scratch:
    """Keeps one result's memory for the next, which would spend longer on page faults than on
    arithmetic. It goes with the last computed weight."""

    def __init__(self) -> None:
        self.spare: dict[None, mmap.mmap] = {}  # whose `pop` gives it to one thread only
        self.tiles: list[torch.Tensor] = []
        self.in_pieces: tuple[Formula, torch.Tensor] | None = None  # that is being read so

    def take(self, weight: Weight, skew: int) -> torch.Tensor:
        size = skew + weight.bytes
        self.in_pieces = None
        memory = self.spare.pop(None, None)
        if memory is None or len(memory) < size:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        part = memoryview(memory)[skew:size]
        weakref.finalize(part, _give_back, weakref.ref(self), memory)
        return torch.frombuffer(part, dtype=weight.dtype)


def _give_back(owner: "weakref.ref[_Scratch]", memory: mmap.mmap) -> None:
    if scratch := owner():
        scratch.spare[None] = max(memory, scratch.spare.pop(None, memory), key=len)


_scratches: weakref.WeakValueDictionary[None, _Scratch] = weakref.WeakValueDictionary()


class Computed(Weight):
    """It has no recipe and no place in a plan; its `sources` do. An edit that gives it memory of
    its own makes it an ordinary weight again."""

    is_computed = True
    formula: Formula
    _scratch: _Scratch
    _skew = 0

    @property
    def sources(self) -> list[Weight]:
        stored = (each for each in formulas.parts(self.formula) if isinstance(each, Stored))
        return list({each.weight: None for each in stored if each.weight.link is self.link})

    def let_grow(self) -> None:
        """Before an edit that would add to the formula."""
        if self.formula.size > _MOST_STEPS:
            self.overwrite(self.read())

    def spill_if_costly(self) -> None:
        """Raises only if the formula keeps much, and memory is half full."""
        products = self.formula.products
        # All rows, or all experts, would be made for any one.
        most_products = 0 if self.flags & (_core.BY_ROW | _core.STACKED) else _MOST_PRODUCTS
        is_slow = len(products) > most_products or any(
            each.multiplications > _MOST_MULTIPLICATIONS * self.count for each in products
        )
        share = _MOST_KEPT if self.bytes > SMALL_BYTES else 1  # a small weight would go to RAM
        is_bulky = formulas.kept_bytes(self.formula) > share * self.bytes
        if is_bulky and (self.bytes <= SMALL_BYTES or (not self.link and is_half_full())):
            self.overwrite(self.read())
        elif (is_slow or is_bulky) and self.options.spill_dir:
            with contextlib.suppress(BudgetError):
                self.overwrite(self.read())

    def read(self) -> torch.Tensor:
        if self._draft is not None:
            return self._draft
        with formulas.running() as run:
            if self.link or not (self.bytes > SMALL_BYTES or self._skew):
                return run.writable(self.formula)
            values = self._scratch.take(self, self._skew)
            tiles.fill(values, self.formula, run, self._scratch.tiles)
            return values

    def read_range(self, first: int, count: int) -> torch.Tensor:
        formula, values = self._scratch.in_pieces or (None, None)
        if formula is not self.formula or values is None:
            values = self.read()
        self._scratch.in_pieces = (self.formula, values) if first + count < self.count else None
        part = values[first : first + count]
        return part if count == self.count else part.clone()

    def read_into(self, values: torch.Tensor, first: int) -> None:
        values.copy_(self.read_range(first, values.numel()))

    def twin(self) -> Weight:
        twin = made_of(self.formula, self, self.dtype, self.count)
        twin._skew = self._skew
        return twin

    def settle(self) -> None:
        """Where its sources have a lasting home, there is room for its values in their place."""
        if (sources := self.sources) and all(each.can_be_plain for each in sources):
            self._scratch.spare.clear()
            values = self.read()
            self._drop_copies()
            self.share(values)

    def copy_to(self, twin: Weight, copy_of: Callable[[Weight], Weight]) -> None:
        """Gives these values to a weight on another device, or under another engine."""
        here, there = (each.link.device if each.link else _CPU for each in (self, twin))
        formula = formulas.rebuilt(self.formula, there, copy_of)
        if here != there and any(s.name not in formulas.COPIES for s in formulas.steps(formula)):
            # Devices may round differently: CUDA divides by a number through its reciprocal.
            right = self.read().cpu()
            with formulas.running() as run:
                made = run.values(formula).cpu()
            if not torch.equal(right.view(torch.uint8), made.view(torch.uint8)):
                if self.options.spill_dir:
                    twin.overwrite(right)
                    return
                like = torch.empty_like(right, device="meta")
                operand = View(self.formula, like)
                formula = Step(private.cast, (operand,), {"device": there}, like, there, ())
        give(twin, formula)

    def _drop_copies(self) -> None:
        self.__class__ = Weight  # type: ignore[assignment]
        for name in ("formula", "_scratch", "_skew"):
            vars(self).pop(name, None)
        self._drop_copies()
        if self.engine and self.link and self.home is not None:
            self.engine.add(self)


def give(weight: Weight, formula: Formula) -> Computed:
    """Replaces the values of a weight that is not held."""
    skew, scratch = weight._skew, _scratches.setdefault(None, _Scratch())
    Weight._drop_copies(weight)
    made = cast(Computed, weight)
    # With no call from here on, Ctrl-C leaves the old values or the new.
    weight.__class__ = Computed
    made.formula, made._skew, made._scratch = formula, skew, scratch
    weight.recipe = weight.entry = None
    return made


def made_of(formula: Formula, role: Weight, dtype: torch.dtype, count: int) -> Computed:
    """A new weight, for which the engine need not plan again."""
    weight = Weight(None, role.options, role.name)
    weight.dtype, weight.count = dtype, count
    for name in ("flags", "order", "link", "engine", "checked_in", "is_written_unseen", "escapes"):
        setattr(weight, name, getattr(role, name))
    weight.align()
    if weight.engine:
        with weight.engine.lock:
            weight.engine.weights.add(weight)
    return give(weight, formula)


def formula_of(weight: Weight) -> Formula:
    """The weight's values as they are now. One that is held is copied."""
    if isinstance(weight, Computed):
        return weight.formula
    source = weight.twin()
    if weight.engine and weight.engine.threads and source.recipe and source.held is None:
        source.entry = weight.entry  # a running pass keeps its plan
    return Stored(source)


def host_bytes(weights: Iterable[Weight]) -> tuple[int, int]:
    """What the computed ones take in RAM: to make the largest, and for their small tensors."""
    computed = [each for each in weights if isinstance(each, Computed) and not each.link]
    largest = max((each.bytes for each in computed), default=0)
    return largest, formulas.kept_bytes(*(each.formula for each in computed))
