"""Puts operators on weights off, as formulas, where their results would have to be kept."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, enable_reentrant_dispatch

from tensorweir._upstream import private
from tensorweir._weights import computed, derive, edit
from tensorweir._weights import formula as formulas
from tensorweir._weights.formula import Formula, Step, View
from tensorweir._weights.running import thread
from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import flat_on

aten = torch.ops.aten

_SET_DATA: Any = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_COPY = "copy_in_formulas"  # in the `__dict__` of a small tensor's storage


def is_unheld(tensor: Any) -> bool:
    """True for a wrapper whose values are a recipe's or a formula's."""
    if not isinstance(tensor, StreamedTensor) or tensor.dtype != tensor._weight.dtype:
        return False
    weight = tensor._weight
    return bool(weight.count and (weight.is_computed or weight.recipe) and weight.held is None)


def _meta(arg: Any) -> Any:
    if isinstance(arg, list):
        return list(map(_meta, arg))
    if isinstance(arg, StreamedTensor):
        return arg.geometry()
    if isinstance(arg, torch.Tensor) and arg.dim():
        return torch.empty_strided(arg.shape, arg.stride(), dtype=arg.dtype, device="meta")
    return arg


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """An adapter may be trained or swapped later. Its merge and its unmerge share one copy."""
    tensor = tensor.borrow() if isinstance(tensor, StreamedTensor) else tensor
    with torch.inference_mode(False):
        copy, tags = tensor.detach().clone(), vars(tensor.untyped_storage())
        former = tags.get(_COPY, lambda: None)()
        if former is not None and _form(former) == _form(copy):
            old, new = (flat_on(each.untyped_storage(), torch.uint8) for each in (former, copy))
            if torch.equal(old, new):
                return former
    tags[_COPY] = weakref.ref(copy)
    return copy


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _view(tensor: StreamedTensor) -> View:
    return View(computed.formula_of(tensor._weight), tensor.geometry())


def _operand(arg: Any) -> Any:
    if isinstance(arg, list):
        return list(map(_operand, arg))
    if is_unheld(arg):
        return _view(arg)
    return _copy_of(arg) if isinstance(arg, torch.Tensor) else arg


def _is_copy(source: Any, like: torch.Tensor) -> bool:
    return isinstance(source, View) and _form(source.like) == _form(like) and source.is_all


def _is_lossless(narrow: torch.dtype, wide: torch.dtype) -> bool:
    if not (narrow.is_floating_point and wide.is_floating_point):
        return False
    a, b = torch.finfo(narrow), torch.finfo(wide)
    return b.eps <= a.eps and b.max >= a.max and b.smallest_normal <= a.smallest_normal


def _simplest(step: Step) -> Formula:
    """Drops a copy, and a cast that undoes a widening, as layerwise casting does in each pass."""
    if step.name not in formulas.COPIES:
        return step
    source = step.args[1 if step.is_edit else 0]
    if step.is_edit and not step.args[0].is_all:
        return step
    like = step.args[0].like if step.is_edit else step.like
    if _is_copy(source, like):
        return source.of
    before = source.of if isinstance(source, View) else None
    if isinstance(before, Step) and before.func is private.cast and "device" not in before.kwargs:
        is_whole = _is_copy(source, before.like) and _is_copy(before.args[0], like)
        if is_whole and _is_lossless(like.dtype, before.like.dtype):
            return before.args[0].of
    return step


def _wrapped(formula: Formula, like: torch.Tensor, role: StreamedTensor) -> StreamedTensor:
    weight = computed.made_of(formula, role._weight, like.dtype, like.numel())
    return StreamedTensor(weight, like.shape, like.stride(), 0, like.dtype, role.device)


def copied(tensor: StreamedTensor, like: torch.Tensor) -> StreamedTensor:
    """`like` gives the copy's dtype and dense strides."""
    # With no memory format, the evaluation lays the result out as `like`.
    step = Step(private.cast, (_view(tensor),), {"dtype": like.dtype}, like, tensor.device, ())
    return _wrapped(_simplest(step), like, tensor)


def converted(tensor: StreamedTensor, like: torch.Tensor) -> StreamedTensor | None:
    """A copy that takes no memory: a recipe, or else a formula where it replaces a weight."""
    weight, replaces = tensor._weight, thread.converting is not None
    if replaces and isinstance(weight, computed.Computed):
        weight.let_grow()
    is_in_pass = weight.engine and weight.engine.threads
    is_spilled = weight.spill and tensor.dtype == weight.dtype
    # A new recipe would need a new plan, and a spilled weight a new file, in each pass.
    if replaces and is_in_pass and (is_unheld(tensor) or is_spilled):
        return copied(tensor, like)
    made = derive.copied(tensor, like)
    if made is None and is_unheld(tensor) and (replaces or weight.is_computed):
        return copied(tensor, like)
    return made


def own_copy(tensor: StreamedTensor) -> StreamedTensor:
    like = torch.empty_like(tensor.geometry())
    made = derive.copied(tensor, like)
    return copied(tensor, like) if made is None else made


def _is_repeatable(func: Any) -> bool:
    return (
        formulas.name_of(func) in formulas.PRODUCTS | formulas.COPIES | {"cat"}
        or (torch.Tag.pointwise in func.tags and torch.Tag.nondeterministic_seeded not in func.tags)
    ) and len(private.schema(func).returns) == 1


def _put_off(func: Any, args: Any, kwargs: dict[str, Any], role: StreamedTensor) -> Any:
    """None unless the result is larger than the tensors that its formula would have to keep."""
    flat = (each for arg in args for each in (arg if isinstance(arg, list) else [arg]))
    tensors = [each for each in flat if isinstance(each, torch.Tensor)]
    kwargs = dict(kwargs)
    is_edit = private.schema(func).is_mutable
    if (
        (kwargs.pop("device", None) or role.device) != role.device
        or kwargs.pop("pin_memory", None)
        or any(isinstance(each, torch.Tensor) for each in kwargs.values())
        or not all(_is_operand(each, role.device) for each in tensors)
        or (is_edit and not is_unheld(args[0]))
    ):
        return None
    like = func(*map(_meta, args), **kwargs)
    kept = sum(each.nbytes for each in tensors if not is_unheld(each))
    if not (like.is_meta and like.nbytes > kept and formulas.shows_all(like)):
        return None
    step = Step(func, tuple(map(_operand, args)), kwargs, like, role.device, formulas.precision())
    if is_edit:
        computed.give(args[0]._weight, _simplest(step))
        return args[0]
    return _wrapped(_simplest(step), like, role)


def _is_operand(tensor: torch.Tensor, device: torch.device) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter, StreamedTensor)
        and tensor.layout == torch.strided
        and (tensor.device == device or (tensor.is_cpu and not tensor.dim()))
    )


def _record(
    mode: Any, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
) -> Any:
    kwargs, key = kwargs or {}, private.DispatchKey.CompositeImplicitAutograd
    if private.has_kernel(func.name(), key):  # these arrive in inference mode
        with mode, enable_reentrant_dispatch():
            return private.kernel_for_key(func)(key, *args, **kwargs)
    result = None
    if func is aten.cat.default:
        result = derive.joined(args[0], args[1] if len(args) > 1 else 0)
    if result is None and _is_repeatable(func):
        result = _put_off(func, args, kwargs, mode.role)
    if result is not None:
        return result
    if func is aten.copy_.default and is_unheld(args[1]):
        mode.filled.append(args[:2])
        args = args[0], edit.read(args[1])
    return func(*args, **kwargs)


@functools.cache
def _mode() -> Any:
    return type("Recording", (private.DispatchMode,), {"__torch_dispatch__": _record})


class _Assigning(TorchFunctionMode):
    """Some adapters assign a cast of themselves to their `.data`, which takes no wrapper."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA and is_unheld(args[1]) and not isinstance(args[0], StreamedTensor):
            args = args[0], edit.read(args[1])
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def recording(role: StreamedTensor) -> Iterator[list[tuple[torch.Tensor, StreamedTensor]]]:
    """In the block, what is made of weights, or for them, takes no memory, and has `role`'s role.

    Gives the tensors with memory of their own into which wrappers are copied, and those wrappers.
    """
    with _mode()() as mode, _Assigning():
        mode.role, mode.filled = role, []
        yield mode.filled
