"""A tensor with a true shape, dtype and device, whose values are fetched for each operator."""

import copy
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import torch

from tensorweir import _core
from tensorweir._options import Options
from tensorweir._upstream import objects, private
from tensorweir._weights import assigned, callers, ordinary, slices
from tensorweir._weights.running import changes, thread
from tensorweir._weights.weight import Weight

_CPU = torch.device("cpu")
_DATA: Any = torch.Tensor.data
_REQUIRES_GRAD: Any = torch.Tensor.requires_grad


class StreamedTensor(torch.Tensor):
    """A view of a `Weight`.

    It has no `__torch_function__`, whose presence would turn modules off their fast paths, and so
    change their bits.
    """

    _weight: Weight
    __torch_function__ = torch.nn.Parameter.__torch_function__
    dispatch: ClassVar[Callable[..., Any]]  # set by dispatch.py

    def __new__(cls, source: Any, /, *geometry: Any, **keywords: Any) -> Any:
        if isinstance(source, Weight):
            return cls._wrapping(source, *geometry)
        # Libraries make a parameter like an old one as `type(old)(values, requires_grad=...)`.
        return torch.nn.Parameter(source, *geometry or [keywords.get("requires_grad", True)])

    @classmethod
    def _wrapping(
        cls,
        weight: Weight,
        shape: Sequence[int],
        strides: Sequence[int] | None,
        offset: Any,
        dtype: torch.dtype,
        device: torch.device,
    ) -> "StreamedTensor":
        if torch.is_inference_mode_enabled():
            # An inference tensor cannot become the view of a parameter.
            with torch.inference_mode(False):
                return cls(weight, shape, strides, offset, dtype, device)
        tensor = private.make_wrapper(cls, shape, strides, offset, dtype=dtype, device=device)
        private.refuse_address(tensor)  # or C++ would follow a null pointer
        tensor._weight = weight
        return tensor

    @classmethod
    def of(cls, recipe: _core.Recipe, options: Options, name: str) -> "StreamedTensor":
        weight = Weight(recipe, options, name)
        return cls(weight, recipe.shape, None, None, weight.dtype, _CPU)

    @classmethod
    def standing_for(
        cls, plain: torch.Tensor, weight: Weight, device: torch.device | None = None
    ) -> "StreamedTensor":
        """The reverse of `dressed`, for a tensor whose storage holds the weight's values."""
        geometry = plain.shape, plain.stride(), plain.storage_offset(), plain.dtype
        tensor = cls(weight, *geometry, device or plain.device)
        tensor.requires_grad = plain.requires_grad
        vars(tensor).update(vars(plain))
        if isinstance(plain, torch.nn.Parameter):
            vars(tensor)[objects.PARAMETER_MARK] = True
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.dispatch(func, args, kwargs or {})

    def is_whole(self) -> bool:
        """True if this is the recipe's result as it stands."""
        recipe = self._weight.recipe
        return (
            recipe is not None
            and self.shape == recipe.shape
            and self.dtype == self._weight.dtype
            and self.is_contiguous()
        )

    def geometry(self) -> torch.Tensor:
        """The same view of a meta tensor."""
        count = self._weight.bytes // self.dtype.itemsize
        return self.view_of(torch.empty(count, dtype=self.dtype, device="meta"))

    def viewed_like(self, view: torch.Tensor) -> "StreamedTensor":
        return StreamedTensor(
            self._weight, view.shape, view.stride(), view.storage_offset(), view.dtype, self.device
        )

    def view_of(self, flat: torch.Tensor) -> torch.Tensor:
        if flat.dtype != self.dtype:
            flat = flat.new_empty(0, dtype=self.dtype).set_(flat.untyped_storage())
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())

    def borrow(self) -> torch.Tensor:
        """The values as a plain tensor, which must not be written to, nor kept for long."""
        weight = self._weight
        if thread.call:
            thread.call.recall(weight, to_write=False)
        part = slices.borrow(self)
        return self.view_of(weight.read()) if part is None else part

    def hold(self) -> torch.Tensor:
        """The values as a plain tensor that shares all later edits with this one."""
        if thread.call:
            thread.call.recall(self._weight, to_write=True)
        assigned.keep_in_place(self._weight)
        ordinary.keep(self._weight)
        with torch.inference_mode(False):
            return self.view_of(self._weight.hold())

    @property
    def requires_grad(self) -> bool:
        return _REQUIRES_GRAD.__get__(self)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value != self.requires_grad and vars(self).get(objects.PARAMETER_MARK):
            if thread.call:
                thread.call.recall(self._weight, to_write=True)
            changes.count += 1
        _REQUIRES_GRAD.__set__(self, value)

    def requires_grad_(self, requires_grad: bool = True) -> "StreamedTensor":
        if requires_grad != self.requires_grad:
            self.requires_grad = requires_grad
        return self

    @property
    def data(self) -> torch.Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value is self or self._is_same_view(value):  # bitsandbytes assigns one in every call
            return
        if not isinstance(value, StreamedTensor):
            value = self._wrapped(value)
        if thread.call:
            thread.call.recall(self._weight, to_write=True)
        changes.count += 1
        _DATA.__set__(self, value)
        self._weight = value._weight

    def _is_same_view(self, other: torch.Tensor) -> bool:
        def form(each: torch.Tensor) -> tuple[Any, ...]:
            return each.shape, each.stride(), each.storage_offset(), each.dtype, each.device

        is_ours = isinstance(other, StreamedTensor) and other._weight is self._weight
        return is_ours and form(other) == form(self)

    def _wrapped(self, plain: torch.Tensor) -> "StreamedTensor":
        """The same view of the same memory."""
        if thread.call:
            storage = torch.Tensor.untyped_storage(plain)
            if loan := thread.call.find(lambda each: each.storage is storage):
                return loan.tensor.viewed_like(plain)
        weight = assigned.weight_on(plain, self._weight)
        geometry = plain.shape, plain.stride(), plain.storage_offset(), plain.dtype, plain.device
        return StreamedTensor(weight, *geometry)

    # Outside a block, whoever gets an address may keep it or write through it.
    def data_ptr(self) -> int:
        if not self._weight.can_be_plain and callers.finds_ties():
            return id(self._weight) + int(self.storage_offset()) * self.dtype.itemsize
        if thread.call and self._weight.engine and not self._weight.can_be_plain:
            return thread.call.address(self)
        return self.hold().data_ptr()

    def untyped_storage(self) -> Any:
        weight = self._weight
        if not weight.can_be_plain and callers.finds_ties():
            return SimpleNamespace(data_ptr=lambda: id(weight), nbytes=lambda: weight.bytes)
        return self.hold().untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self.hold().requires_grad_(self.requires_grad).__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dressed(self.hold()).__reduce_ex__(protocol)

    def numpy(self, *, force: bool = False) -> Any:
        if ordinary.is_own(self) and not self._weight.link:
            return ordinary.share(self).requires_grad_(self.requires_grad).numpy(force=force)
        values = self.borrow().clone().requires_grad_(self.requires_grad).numpy(force=force)
        # An edit to this copy would be lost, as it is from any tensor on a GPU.
        values.flags.writeable = ordinary.is_own(self)
        return values

    def _in_python(self, method: str, *args: Any) -> "StreamedTensor":
        """For the methods that call a function for each element, and not through the dispatcher."""
        plain = self.hold().requires_grad_(self.requires_grad)
        others = (each.borrow() if isinstance(each, StreamedTensor) else each for each in args)
        with self._weight.editing():
            getattr(plain, method)(*others)
        return self

    apply_ = functools.partialmethod(_in_python, "apply_")
    map_ = functools.partialmethod(_in_python, "map_")
    map2_ = functools.partialmethod(_in_python, "map2_")

    def tolist(self) -> Any:
        return self.borrow().tolist()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else super().__format__(spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if ordinary.is_own(self):
            return repr(self.dressed(self.borrow()))
        return (
            f"StreamedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"
        )

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        weight = self._weight
        if thread.call:
            thread.call.recall(weight, to_write=False)
        if id(weight) not in memo:
            memo[id(weight)] = weight.twin()
        twin = self.viewed_like(self).requires_grad_(self.requires_grad)
        memo[id(self)] = twin
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def dressed(self, plain: torch.Tensor) -> torch.Tensor:
        """`plain`, as a parameter if this is one, with this tensor's attributes."""
        if isinstance(self, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, self.requires_grad)
        vars(plain).update(self.attributes())
        return plain

    def attributes(self) -> dict[str, Any]:
        """Those that libraries and users have set."""
        ours = "_weight", objects.PARAMETER_MARK
        return {name: value for name, value in vars(self).items() if name not in ours}
