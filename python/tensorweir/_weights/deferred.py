"""A new model's weight as the steps that initialise it, which a checkpoint will usually replace.

A random step runs at once, on scratch memory, so that its generator moves on as it would have. It
runs again, from the state that it began in, only if something asks for the values.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tensorweir import _core
from tensorweir._errors import BudgetError
from tensorweir._limits import trim_heap
from tensorweir._options import Options
from tensorweir._weights import derive
from tensorweir._weights.ordinary import is_alone
from tensorweir._weights.running import new_lock, thread
from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import SMALL_BYTES, Weight, allocate, flat_on

aten = torch.ops.aten
Step = Callable[[Any], torch.Tensor]  # from the flat values so far to the next
Draw = Callable[..., object]  # overwrites a tensor, given `generator`

_DRAWS = (aten.uniform_.default, aten.normal_.default)
_FILLS = (aten.zero_.default, aten.fill_.Scalar, aten.fill_.Tensor)
_ARITHMETIC = (aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, aten.sub.Tensor)
_COPIES = ("aten.clone.default", "aten._to_copy.default")
_DRAW_COUNT = 1 << 18  # elements at a time

_lock = new_lock()
_all: weakref.WeakSet["Deferred"] = weakref.WeakSet()
_in_ram: weakref.WeakKeyDictionary["Deferred", None] = weakref.WeakKeyDictionary()  # oldest first

# Is told of a weight that must leave RAM, and of the bytes of all that have values.
on_overflow: Callable[[Weight, int], None] = lambda _weight, _size: None  # noqa: E731


class Deferred(Weight):
    """To other code it is a weight with a home, which is made when that code first looks."""

    steps: tuple[Step, ...] = ()
    _home: torch.Tensor | None = None

    def __init__(self, options: Options, name: str, dtype: torch.dtype, count: int) -> None:
        super().__init__(None, options, name)
        self.dtype, self.count = dtype, count
        self.align()
        _all.add(self)

    @property
    def home(self) -> torch.Tensor | None:
        self._make()
        return self._home

    @home.setter
    def home(self, values: torch.Tensor | None) -> None:
        self._home, self.steps = values, ()

    @property
    def on_device(self) -> torch.Tensor | None:
        self._make()
        return super().on_device

    @property
    def can_be_plain(self) -> bool:
        return not self.steps and super().can_be_plain

    @property
    def is_replaceable(self) -> bool:
        """True if no plain tensor shares its memory."""
        home = self._home
        return bool(self.steps) or (home is not None and is_alone(home))

    def twin(self) -> Weight:
        twin = Deferred(self.options, self.name, self.dtype, self.count)
        twin.link, twin.steps = self.link, self.steps
        if not self.steps:
            twin.keep(self.read().clone())
        return twin

    def heir(self, tensor: torch.Tensor) -> Weight | None:
        storage = tensor.untyped_storage()
        if self.engine or self.link or not (tensor.is_cpu and storage.resizable()):
            return None
        values = flat_on(storage, tensor.dtype)
        heir = Deferred(self.options, self.name, tensor.dtype, len(values))
        heir.keep(values)
        return heir

    def blank(self, value: Any = 0) -> None:
        self.home = self.spill = None
        count, dtype = self.count, self.dtype
        self.steps = (lambda _: allocate(count, dtype).fill_(value),)

    def keep(self, values: torch.Tensor) -> None:
        """Takes flat values that are where the weight is used."""
        if self.link:
            self.stay(values)
        else:
            _make_room()
            self.home, _in_ram[self] = values, None

    def _make(self) -> None:
        with _lock, torch.inference_mode(False), torch.no_grad():
            if self.steps:
                values = functools.reduce(lambda flat, step: step(flat), self.steps, None)
                assert values is not None
                self.keep(values.to(self.link.device) if self.link else values)

    def forget_if_constant(self) -> None:
        """As after `torch.zeros`, or `torch.empty`, whose pages take no memory until written."""
        if self._home is not None and self.is_replaceable:
            rows = self._home.view(torch.uint8).view(-1, self.dtype.itemsize)
            parts = rows.split(_DRAW_COUNT)
            if all(torch.equal(part, rows[0].expand_as(part)) for part in parts):
                self.blank(self._home[0].clone())


def _make_room() -> None:
    """Keeps the values that no steps can make again to half of the memory that is left."""
    with _lock:
        held = [each for each in _in_ram if each._home is not None and not each.spill]
        _in_ram.clear()
        _in_ram.update(dict.fromkeys(held))
        total = sum(each.bytes for each in held)
        if total <= SMALL_BYTES:
            return
        trim_heap()
        excess = total - _core.limits()[1]
        for weight in held:
            if excess <= 0:
                return
            if weight.engine is None and weight.is_replaceable:
                excess -= weight.bytes
                weight.forget_if_constant()
                if not weight.steps:
                    on_overflow(weight, total)
                    with contextlib.suppress(BudgetError):  # its values are right where they are
                        weight.move_to_spill()


def is_unmade(tensor: torch.Tensor) -> bool:
    weight = tensor._weight if isinstance(tensor, StreamedTensor) else None
    return isinstance(weight, Deferred) and bool(weight.steps)


def is_any_unmade() -> bool:
    return any(each.steps for each in _all)


def _covers(tensor: StreamedTensor) -> bool:
    """True if it shows each of its weight's elements once."""
    weight, step = tensor._weight, 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != step:
            return False
        step *= size
    return (step, tensor.dtype, tensor.storage_offset()) == (weight.count, weight.dtype, 0)


def _on_view(tensor: StreamedTensor, edit: Callable[[torch.Tensor], object]) -> Step:
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()

    def step(flat: torch.Tensor) -> torch.Tensor:
        edit(flat.as_strided(*geometry))
        return flat

    return step


def _takes_steps(tensor: torch.Tensor, *, overwrites: bool) -> Deferred | None:
    """The weight, if an edit to this tensor can be put off."""
    weight = tensor._weight if isinstance(tensor, StreamedTensor) else None
    if not isinstance(weight, Deferred) or weight.engine or weight.dtype != tensor.dtype:
        return None
    assert isinstance(tensor, StreamedTensor)
    whole = overwrites and _covers(tensor) and weight.is_replaceable
    return weight if whole or weight.steps else None


def _add(tensor: Any, edit: Callable[[torch.Tensor], object], *, overwrites: bool) -> None:
    if overwrites and _covers(tensor):
        tensor._weight.blank()
    tensor._weight.steps += (_on_view(tensor, edit),)


def _in_parts(draw: Draw, count: int, dtype: torch.dtype, generator: torch.Generator) -> None:
    scratch = allocate(min(count, 2 * _DRAW_COUNT), dtype)
    while count:
        size = _DRAW_COUNT if count >= 2 * _DRAW_COUNT else count
        draw(scratch[:size], generator=generator)
        count -= size


@functools.cache
def _draws_alike_in_parts(func: Any, dtype: torch.dtype) -> bool:
    """PyTorch does not promise it."""
    count, whole, parts = 2 * _DRAW_COUNT + 5, torch.Generator(), torch.Generator()
    func(allocate(count, dtype), generator=whole)
    _in_parts(func, count, dtype, parts)
    return torch.equal(whole.get_state(), parts.get_state())


def draw_later(
    tensor: torch.Tensor, draw: Draw, generator: torch.Generator | None, operator: Any = None
) -> bool:
    """False if the caller must draw. An `operator` behind `draw` may let it need less memory."""
    if not (tensor.is_cpu and _takes_steps(tensor, overwrites=True)):
        return False
    generator = generator or torch.default_generator
    state, dtype = generator.get_state(), tensor.dtype
    if operator and tensor.is_contiguous() and _draws_alike_in_parts(operator, dtype):
        _in_parts(draw, tensor.numel(), dtype, generator)
    else:
        scratch = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="cpu")
        draw(scratch, generator=generator)
        del scratch
        trim_heap()

    def again(view: torch.Tensor) -> None:
        draw(view, generator=torch.Generator().set_state(state))

    _add(tensor, again, overwrites=True)
    return True


def _are_numbers(args: Any, kwargs: dict[str, Any]) -> bool:
    return not any(isinstance(each, torch.Tensor) for each in kwargs.values()) and all(
        type(each) is torch.Tensor and each.is_cpu and each.dim() == 0
        for each in args
        if isinstance(each, torch.Tensor)
    )


def _compute_later(func: Any, tensor: StreamedTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    """As `torch.randn(...) * scale`. A new weight, or NotImplemented."""
    weight = _takes_steps(tensor, overwrites=False)
    if not (weight and tensor.is_cpu and _covers(tensor) and tensor.is_contiguous()):
        return NotImplemented
    if not _are_numbers(args, kwargs):
        return NotImplemented
    args = [each.clone() if isinstance(each, torch.Tensor) else each for each in args]
    shape, dtype = tensor.shape, func(allocate(1, tensor.dtype).zero_(), *args, **kwargs).dtype
    result = Deferred(weight.options, weight.name, dtype, weight.count)
    result.steps = (*weight.steps, lambda flat: func(flat.view(shape), *args, **kwargs).view(-1))
    return StreamedTensor(result, shape, None, None, dtype, tensor.device)


def _edit_later(func: Any, tensor: StreamedTensor, args: Any, kwargs: dict[str, Any]) -> bool:
    """For an operator that changes each element by itself, and takes only numbers."""
    overwrites = func in _FILLS
    if not (
        overwrites or (torch.Tag.pointwise in func.tags and func.name().split(".")[0][-1] == "_")
    ):
        return False
    if not _are_numbers(args, kwargs):
        return False
    # A GPU may round in another way.
    if not ((overwrites or tensor.is_cpu) and _takes_steps(tensor, overwrites=overwrites)):
        return False
    args = [each.clone() if isinstance(each, torch.Tensor) else each for each in args]
    func(allocate(1, tensor.dtype).zero_(), *args, **kwargs)  # raises what the edit would
    _add(tensor, lambda view: func(view, *args, **kwargs), overwrites=overwrites)
    return True


def _copying(source: StreamedTensor, like: torch.Tensor) -> Step:
    geometry = source.shape, source.stride(), source.storage_offset()
    shape, strides, dtype = like.shape, like.stride(), like.dtype

    def step(flat: torch.Tensor) -> torch.Tensor:
        copy = allocate(shape.numel(), dtype)
        copy.as_strided(shape, strides).copy_(flat.as_strided(*geometry))
        return copy

    return step


def _copy(func: Any, tensor: StreamedTensor, kwargs: dict[str, Any], move: Any) -> Any:
    weight, device = tensor._weight, kwargs.get("device") or tensor.device
    is_blank = func is aten.empty_like.default
    if not isinstance(weight, Deferred) or device.type == "meta" or kwargs.get("pin_memory"):
        return NotImplemented
    if not _covers(tensor) or (thread.converting is None and (is_blank or not weight.steps)):
        return NotImplemented
    form = {key: kwargs[key] for key in ("dtype", "memory_format") if key in kwargs}
    like = torch.empty_like(tensor.geometry(), **form)
    role = weight
    if device != tensor.device:  # an empty weight's move tells the way to that device
        empty = StreamedTensor(weight.successor(None), (0,), None, None, torch.uint8, tensor.device)
        empty = move(empty, device)
        role, device = empty._weight, empty.device
    copy = Deferred(role.options, weight.name, like.dtype, weight.count)
    copy.link = role.link
    weight.forget_if_constant()
    if is_blank:
        copy.blank()
    elif weight.steps:
        copy.steps = (*weight.steps, _copying(tensor, like))
    else:
        values = func(tensor.borrow(), **kwargs)
        copy.keep(flat_on(values.untyped_storage(), like.dtype))
    return StreamedTensor(copy, like.shape, like.stride(), 0, like.dtype, device)


def _follow(tensor: StreamedTensor, source: torch.Tensor) -> bool:
    """`tensor.copy_(source)` with nothing read, as it takes the source's recipe or steps."""
    weight = tensor._weight
    if not (
        isinstance(source, StreamedTensor) and source.shape == tensor.shape and _covers(tensor)
    ):
        return False
    if not (weight.is_replaceable if isinstance(weight, Deferred) else weight.held is None):
        return False
    if isinstance(source._weight, Deferred) and (steps := source._weight.steps):
        if not isinstance(weight, Deferred) or source.dtype != source._weight.dtype:
            return False
        weight.blank()
        weight.steps = (*steps, _copying(source, tensor))
        return True
    made = None if weight._skew else derive.narrowed(source, tensor.geometry())
    if made is None:
        return False
    weight.__class__ = Weight
    vars(weight).update(recipe=made._weight.recipe, spill=None, _home=None, steps=())
    weight.align()
    return True


def handle(func: Any, args: Any, kwargs: dict[str, Any], move: Any) -> Any:
    """An operator whose first argument has no plan yet. NotImplemented if it must run as usual."""
    tensor, *others = args
    if func is aten.copy_.default:
        is_done = _follow(tensor, others[0])
    elif not isinstance(tensor._weight, Deferred):
        return NotImplemented
    elif str(func) in _COPIES or func is aten.empty_like.default:
        return _copy(func, tensor, kwargs, move)
    elif func in _ARITHMETIC:
        return _compute_later(func, tensor, others, kwargs)
    elif func in _DRAWS:

        def draw(view: torch.Tensor, generator: torch.Generator) -> None:
            func(view, *others, generator=generator)

        is_done = draw_later(tensor, draw, kwargs.get("generator"), func)
    else:
        is_done = _edit_later(func, tensor, others, kwargs)
    return tensor if is_done else NotImplemented
