"""One plain view of a streamed weight, from when a call gets it until nothing can tell it was."""

import functools
import gc
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from tensorweir import _core
from tensorweir._runtime import digest
from tensorweir._upstream import objects, patches, private
from tensorweir._weights import subclasses
from tensorweir._weights.running import thread
from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import flat_on

_DATA: Any = torch.Tensor.data
_GRAD: Any = torch.Tensor.grad
_LENT = "is_lent"  # in the `__dict__` of a storage whose memory will be reused
_WORTH_SLICING = 4 << 20  # bytes; a smaller weight costs less whole than a read for each row


def loan_of(view: Any) -> "Loan | None":
    if torch.compiler.is_dynamo_compiling():  # or it would compile again for each loan
        return None
    return thread.call and thread.call.find(lambda loan: loan.view is view)


def _exposing(method: Callable[..., Any]) -> Callable[..., Any]:
    def expose(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if loan := loan_of(self):
            loan.expose(sys._getframe(1))
        return method(self, *args, **kwargs)

    return expose


def _slicing(method: Callable[..., Any]) -> Callable[..., Any]:
    def take(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        part = method(self, *args, **kwargs)
        if (loan := loan_of(self)) and loan.is_checking:
            loan.sliced += part.numel()
        return part

    return take


def _on_wrapper(name: str) -> Callable[..., Any]:
    def forward(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        loan = loan_of(self)
        if loan is None:
            return getattr(super(LentTensor, self), name)(*args, **kwargs)
        return getattr(loan.tensor, name)(*args, **kwargs)

    return forward


def _get_grad(self: torch.Tensor) -> torch.Tensor | None:
    loan = loan_of(self)
    return _GRAD.__get__(loan.tensor if loan else self)


def _set_data(self: torch.Tensor, value: torch.Tensor) -> None:
    if loan := loan_of(self):
        if value is not self:
            loan.tensor.data = value
            if isinstance(self, StreamedTensor):  # as the loan's end has made it
                self.data = loan.tensor
    else:
        _DATA.__set__(self, value)


class LentTensor(torch.Tensor):
    """Plain to every operator. It only notes the uses that no version counter sees."""

    __torch_function__ = torch.nn.Parameter.__torch_function__
    # The real `.data` has a version counter of its own.
    data = property(_exposing(torch.Tensor.detach), _set_data)
    data_ptr = _exposing(torch.Tensor.data_ptr)
    untyped_storage = _exposing(torch.Tensor.untyped_storage)
    __dlpack__ = _exposing(torch.Tensor.__dlpack__)
    __getitem__ = _slicing(torch.Tensor.__getitem__)
    narrow = _slicing(torch.Tensor.narrow)
    select = _slicing(torch.Tensor.select)
    index_select = _slicing(torch.Tensor.index_select)
    __deepcopy__ = _on_wrapper("__deepcopy__")
    __reduce_ex__ = _on_wrapper("__reduce_ex__")
    requires_grad_ = _on_wrapper("requires_grad_")
    register_hook = _on_wrapper("register_hook")
    register_post_accumulate_grad_hook = _on_wrapper("register_post_accumulate_grad_hook")
    grad = property(_get_grad, _GRAD.__set__, _GRAD.__delete__)

    def __setattr__(self, name: str, value: Any) -> None:
        """The compiler could not read a `requires_grad` that is a property."""
        if name in ("grad", "requires_grad") and (loan := loan_of(self)):
            setattr(loan.tensor, name, value)
        else:
            object.__setattr__(self, name, value)


class LentParameter(LentTensor, torch.nn.Parameter):
    pass


class _Borrow(torch.autograd.Function):
    """Passes gradients to the weight. The graph would keep a leaf, and its memory with it."""

    @staticmethod
    def forward(_: Any, tensor: StreamedTensor, values: list[torch.Tensor]) -> torch.Tensor:
        return tensor.view_of(values.pop()).detach()

    @staticmethod
    def backward(_: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class Loan:
    """`values` are the weight's, flat: its lasting ones, or else on a storage of their own.

    The compiler's views are `exact`: ordinary parameters, which any thread may see.
    """

    view: Any

    def __init__(
        self, tensor: StreamedTensor, values: torch.Tensor, training: bool, *, exact: bool = False
    ) -> None:
        weight = tensor._weight
        self.tensor, self.storage, self.exact = tensor, values.untyped_storage(), exact
        self.is_lasting = weight.lasting is not None
        if not self.is_lasting:
            vars(self.storage)[_LENT] = True
        self.user: FrameType | None = None  # that took its address
        self.sliced = 0  # elements that were taken as slices, in the weight's first call
        self._mode = training, exact
        self._before: list[tuple[Any, torch.Tensor]] = []
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        kinds = (torch.Tensor, torch.nn.Parameter) if exact else (LentTensor, LentParameter)
        kind: type = kinds[is_parameter]
        if library := subclasses.library_class(tensor):
            kind = library if exact else subclasses.mixed(library, kind)
        with torch.inference_mode(False):
            # The view serves the whole call, whatever the grad mode is at this moment.
            if tensor.requires_grad and thread.call.has_graph:
                with torch.enable_grad():
                    view = _Borrow.apply(tensor, [values])
                view.__class__ = kind
            else:
                plain = tensor.view_of(values)
                view = private.make_subclass(kind, plain, tensor.requires_grad)
            if not self.is_lasting and weight.checked_in != self._mode:
                # An exact view hides its `.data`.
                take = digest.digest if exact else digest.row_sums
                self._before.append((take, take(self.storage)))
        view.__dict__ = tensor.attributes() if exact else vars(tensor)
        self.view, self._version = view, private.version(view)

    def expose(self, user: FrameType) -> None:
        """Its address is taken. In the weight's first call, that makes every byte count."""
        self.user = user if thread.call.is_single(self) else None
        if len(self._before) == 1:
            self._before.append((digest.digest, digest.digest(self.storage)))

    @property
    def is_checking(self) -> bool:
        return bool(self._before)

    def is_pinned(self) -> bool:
        """An address is good until the function that took it returns."""
        frame: FrameType | None = self.user and sys._getframe()
        while frame is not None and frame is not self.user:
            frame = frame.f_back
        self.user = frame
        return frame is not None

    def is_idle(self) -> bool:
        return not self.is_pinned() and (
            self.is_lasting or (sys.getrefcount(self.view) <= 2 and self._storage_users() <= 2)
        )

    def probes(self) -> list[tuple[Any, Any]]:
        """Functions, each with its argument, that answer otherwise after an edit or a new view."""
        storage = private.storage_id(self.storage)
        with torch.inference_mode(False):
            twin = self.view.detach()  # which shares the counter, and is quicker to ask
        return [(private.version, twin), (private.storage_users, storage)]

    def _storage_users(self) -> int:
        return private.storage_users(private.storage_id(self.storage))

    def is_written(self) -> bool:
        weight = self.tensor._weight
        if private.version(self.view) != self._version:
            return True
        if not all(torch.equal(take(self.storage), taken) for take, taken in self._before):
            weight.is_written_unseen = True
        return weight.is_written_unseen and not self.is_lasting

    def end(self, lease: _core.Lease | None = None, *, failed: bool = False) -> None:
        """Keeps an edit, and leaves nobody with memory that will be reused. It may be repeated.

        `lease` is the group's, where the storage does not keep one.
        """
        if self.view is None:
            return
        weight, self.user = self.tensor._weight, None
        if lease:
            vars(self.storage)["lease"] = lease
        data = None
        try:
            if self.is_written():
                self._keep_edit()
                data = self._new_data()
            elif 0 < 4 * self.sliced <= weight.count and weight.bytes >= _WORTH_SLICING:
                weight.engine.experts.use_slices(weight)
            weight.checked_in = self._mode if self._before else weight.checked_in
        finally:
            is_replaced = data is not None and not isinstance(data, StreamedTensor)
            if not (self.exact or is_replaced) and sys.getrefcount(self.view) > 2:
                self._wrap(self.view)
            self.view = None
            if not (self.is_lasting or self.exact) and self._storage_users() > 1:
                weight.escapes |= not failed
                for alias in _aliases(self.storage):
                    self._wrap(alias)
            del self.storage
        if data is not None:
            self.tensor.data = data

    def _new_data(self) -> torch.Tensor | None:
        """What the view has become, after an operator such as `set_` or `t_`."""
        view, tensor = self.view, self.tensor
        if torch.Tensor.untyped_storage(view) is not self.storage:
            return view.detach()
        layouts = {(each.shape, each.stride(), each.storage_offset()) for each in (view, tensor)}
        return tensor.viewed_like(view) if len(layouts) > 1 else None

    def _keep_edit(self) -> None:
        weight = self.tensor._weight
        if self.is_lasting:
            weight.flush()
            return
        entry = weight.entry
        try:
            weight.overwrite(flat_on(self.storage, weight.dtype))
        except BaseException:
            weight.resident = None
            if entry:
                entry[0].model.forget(entry[1])
            raise

    def _wrap(self, alias: torch.Tensor) -> None:
        """Makes a view that outlives the call a view of the wrapper."""
        tensor, call = self.tensor, thread.call
        try:
            thread.call = None  # or an operator on the wrapper would end this loan again
            with torch.inference_mode(False), torch.enable_grad():
                if alias.requires_grad and tensor.requires_grad and alias.dtype == tensor.dtype:
                    wrapper = tensor.as_strided(alias.shape, alias.stride(), alias.storage_offset())
                else:
                    wrapper = tensor.viewed_like(alias)
        finally:
            thread.call = call
        vars(wrapper).update(vars(alias))
        kind = subclasses.library_class(alias) if isinstance(alias, LentTensor) else type(alias)
        objects.become(alias, subclasses.recast(wrapper, kind))


def _aliases(storage: torch.UntypedStorage) -> list[torch.Tensor]:
    """The tensors on a storage that Python objects hold. Others, as in a DLPack capsule, keep it.

    Only a walk of the heap finds them, so their weight is left on its wrapper from then on.
    """
    found = [
        each
        for each in gc.get_objects()
        if type(each) in subclasses.plain_classes
        and private.has_storage(each)
        and each.untyped_storage() is storage
    ]
    # The collector sees no holder that is a running frame or is frozen, so count the references.
    # Two are ours, and C++ has one while it uses the tensor.
    return [
        found[at]
        for at in range(len(found))
        if sys.getrefcount(found[at]) > 2 + (private.tensor_users(found[at]) > 1)
    ]


def _copying(original: Callable[..., Any]) -> Callable[..., Any]:
    """An array keeps only an address, which a loan's end cannot change as it does a tensor."""

    @functools.wraps(original)
    def numpy(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        array = original(tensor, *args, **kwargs)
        base = getattr(array, "base", None)
        if isinstance(base, torch.Tensor) and _LENT in vars(torch.Tensor.untyped_storage(base)):
            array = array.copy(order="K")
            array.flags.writeable = False
        return array

    return numpy


def install() -> None:
    patches.install("to_numpy", _copying)
