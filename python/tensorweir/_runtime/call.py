"""One thread's call of one block: which weights it is lent, and when it gives them back."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tensorweir import _core
from tensorweir._errors import BudgetError
from tensorweir._runtime import experts
from tensorweir._runtime.loan import Loan
from tensorweir._upstream import objects, private
from tensorweir._weights.running import changes, thread
from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import Weight

_NO_VIEWS: dict[int, torch.Tensor] = {}
_BY_SLICE = _core.BY_ROW | _core.STACKED


def is_streaming(tensor: torch.Tensor) -> bool:
    """True if its values would come from the engine's window."""
    if not isinstance(tensor, StreamedTensor):
        return False
    weight = tensor._weight
    if not weight.engine or weight.resident is not None or weight.lasting is not None:
        return False
    return bool(weight.count and weight.engine.entry(weight))


class Group:
    """Weights that one call into C lends together. On the host its views serve call after call."""

    def __init__(self, tensors: Sequence[torch.Tensor], *, exact: bool = False) -> None:
        found: list[Any] = [tensor for tensor in tensors if is_streaming(tensor)]
        self.tensors = [each for each in found if each._weight.engine is found[0]._weight.engine]
        self.changes = changes.count
        self._indices = [tensor._weight.entry[1] for tensor in self.tensors]
        self._group = _core.Group(self._indices)
        self._exact = exact
        self.lease: _core.Lease | None = None
        self.loans: list[Loan] = []
        self.views = _NO_VIEWS  # by the id of their wrappers
        # While the views can serve again: what they were made for, and what shows that they were
        # written to, kept, or viewed by a tensor that is kept.
        self._addresses: tuple[int, ...] | None = None
        self._needs_grad = False
        self._untouched = _core.Readings([], [])

    def acquire(self, training: bool, has_graph: bool) -> bool:
        """False if the weights should be lent one by one."""
        entry = self.tensors and self.tensors[0]._weight.entry
        if not entry or self.changes != changes.count:
            return False
        try:
            lease = self.lease = entry[0].acquire(self._group, not self._exact)
        except BudgetError:
            return False
        if lease is None:
            return False
        if lease.addresses != self._addresses or (has_graph and self._needs_grad):
            self._make_views(entry[0], lease, training, has_graph)
        return True

    def _make_views(self, feed: Any, lease: _core.Lease, training: bool, has_graph: bool) -> None:
        self._forget_views()
        self.loans = [
            Loan(tensor, feed.values(tensor._weight, index, address), training, exact=self._exact)
            for tensor, index, address in zip(
                self.tensors, self._indices, lease.addresses, strict=True
            )
        ]
        self.views = {id(loan.tensor): loan.view for loan in self.loans}
        self._needs_grad = any(tensor.requires_grad for tensor in self.tensors)
        is_checking = any(loan.is_checking for loan in self.loans)
        if not (feed.link or self._exact or is_checking or (has_graph and self._needs_grad)):
            probes = [probe for loan in self.loans for probe in loan.probes()]
            self._untouched = _core.Readings(list(self.views.values()), probes)
            self._addresses = lease.addresses

    def _forget_views(self) -> None:
        self._addresses, self.views, self._untouched = None, _NO_VIEWS, _core.Readings([], [])

    def release(self, failed: bool) -> None:
        if self._addresses is None or not self._untouched.hold():
            self.end_loans(failed)
        self.lease = None

    def end_loans(self, failed: bool = False) -> None:
        self._forget_views()
        _end_all(self.loans, self.lease, failed)
        self.loans = []


def _end_all(loans: Sequence[Loan], lease: _core.Lease | None, failed: bool) -> None:
    with contextlib.ExitStack() as each_whatever_happens:
        for loan in loans:
            each_whatever_happens.callback(loan.end, lease, failed=failed)


class Call(_core.Views):
    """It is reused for the block's later calls, and learns from each which weights they need.

    A weight outside the group is lent alone, when the module first asks for it.
    """

    def __init__(self, *, learns: bool, component: Any = None) -> None:
        self._learns = learns
        self._learnt: list[torch.Tensor] = []
        self._is_first = True
        self._group = Group(())
        self._singles: dict[int, Loan] = {}  # by the id of their wrappers
        self._missed: dict[int, torch.Tensor] = {}
        self._training = False
        self.outer: Call | None = None
        self.component = component
        self.views, self.used = _NO_VIEWS, set()

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any, training: bool) -> Any:
        outer = self.outer = thread.call
        try:
            try:
                thread.call = self
                if outer is not None and outer._singles:
                    outer._release_idle(0)
                self._begin(training)
                if self.has_graph:
                    with saving_wrappers():
                        result = [function(*args, **kwargs)]
                else:
                    result = [function(*args, **kwargs)]
                if self._missed or len(self.used) != len(self._learnt):
                    self._learn()
            except BaseException:
                self._end(outer, True)
                raise
            self._end(outer, False)
        except BaseException:
            self._end(outer, True)  # again, since Ctrl-C may have hit the first
            raise
        return result.pop()

    def _begin(self, training: bool) -> None:
        self.has_graph = torch.is_grad_enabled()
        if private.is_autocasting():
            # It would keep a cast copy of every weight. Its exit restores the setting.
            torch.set_autocast_cache_enabled(False)
        if self._learnt:
            if self._group.changes != changes.count or training is not self._training:
                self._group = Group(list(filter(_is_groupable, self._learnt)))
            if self._group.acquire(training, self.has_graph):
                self.views = self._group.views
        self._training = training

    def _end(self, outer: "Call | None", failed: bool) -> None:
        thread.call, self.outer, self.views = outer, None, _NO_VIEWS
        self.used.clear()
        try:
            if self._group.lease is not None:
                self._group.release(failed)
        finally:
            if self._singles or self._missed:
                self._missed.clear()
                _end_all(list(self._singles.values()), None, failed)
                self._singles.clear()

    def _learn(self) -> None:
        self._is_first = False
        if not self._learns:
            return
        passed = [tensor for tensor in self._learnt if id(tensor) not in self.used]
        for tensor in passed:
            if isinstance(tensor, StreamedTensor):
                tensor._weight.is_routed = True
        wanted = {id(each): each for each in self._learnt if id(each) in self.used} | self._missed
        experts.learn_from_call(passed, wanted.values())
        learnt = [each for each in wanted.values() if _is_groupable(each)]
        if list(map(id, learnt)) != list(map(id, self._learnt)):
            self._learnt, self._group.changes = learnt, -1

    def lend(self, tensor: StreamedTensor) -> torch.Tensor:
        """A view, or the wrapper itself where that serves better or no room is left."""
        weight = tensor._weight
        if weight.escapes or weight.flags & _BY_SLICE or not (weight.engine and weight.count):
            return tensor
        if private.is_transforming():
            return tensor
        if private.is_autocasting():  # from within the block; a cast copy would keep the view
            torch.set_autocast_cache_enabled(False)
        loan = self._loan(tensor)
        return tensor if isinstance(loan, BudgetError) else loan.view

    def _loan(self, tensor: StreamedTensor) -> Loan | BudgetError:
        """A lack of room is returned. One that is raised is from an edit that could not last."""
        if loan := self._singles.get(id(tensor)):
            return loan
        if loan := self.find(lambda each: each.tensor is tensor, same_mode=True):
            return loan
        self._missed[id(tensor)] = tensor
        weight = tensor._weight
        # While there is room, a first call keeps all, as the later ones will.
        entry = self._is_first and self._learns and weight.entry
        for kept in (entry[0].window_bytes // 2 - weight.bytes, 0) if entry else (0,):
            self._release_idle(kept)
            try:
                values = _whole(weight)
            except BudgetError as error:
                refusal = BudgetError(str(error))
            else:
                loan = self._singles[id(tensor)] = Loan(tensor, values, self._training)
                return loan
        return refusal

    def _release_idle(self, kept: int) -> None:
        """Ends the oldest single loans that nothing uses, until at most `kept` bytes are left."""
        lent = sum(loan.tensor.nbytes for loan in self._singles.values())
        for identity, loan in list(self._singles.items()):
            if lent > kept and loan.is_idle():
                lent -= loan.tensor.nbytes
                self._end_single(identity)

    def _end_single(self, identity: int) -> None:
        try:
            self._singles[identity].end()
        finally:
            if self._singles[identity].view is None:  # or else Ctrl-C came, and the call ends it
                del self._singles[identity]

    def _chain(self) -> Iterator["Call"]:
        call: Call | None = self
        while call is not None:
            yield call
            call = call.outer

    def _loans(self) -> Iterator[Loan]:
        yield from self._singles.values()
        if self._group.lease is not None:
            yield from self._group.loans

    def find(self, matches: Callable[[Loan], bool], *, same_mode: bool = False) -> Loan | None:
        """Among the loans of this call and of those around it."""
        for call in self._chain():
            if not same_mode or call.has_graph == self.has_graph:
                for loan in call._loans():
                    if loan.view is not None and matches(loan):
                        return loan
        return None

    def wrapper_of(self, tensor: Any) -> Any:
        loan = self.find(lambda each: each.view is tensor and not each.exact)
        return loan.tensor if loan else tensor

    def is_single(self, loan: Loan) -> bool:
        return any(call._singles.get(id(loan.tensor)) is loan for call in self._chain())

    def address(self, tensor: StreamedTensor) -> int:
        loan = self._loan(tensor)
        if isinstance(loan, BudgetError):
            raise loan
        loan.expose(sys._getframe(2))
        return torch.Tensor.data_ptr(loan.view)

    def recall(self, weight: Weight, *, to_write: bool) -> None:
        for call in self._chain():
            loans = [loan for loan in call._loans() if loan.tensor._weight is weight]
            for loan in loans:
                if loan.view is not None and (to_write or loan.is_written()):
                    if call.is_single(loan):
                        call._end_single(id(loan.tensor))
                    else:
                        call.views = _NO_VIEWS
                        call._group.end_loans()

    def reclaim(self) -> bool:
        ended = False
        for call in self._chain():
            for identity, loan in list(call._singles.items()):
                if not loan.is_pinned():
                    call._end_single(identity)
                    ended = True
        return ended

    @contextlib.contextmanager
    def lending_all(self, tensors: Sequence[StreamedTensor]) -> Iterator[dict[int, torch.Tensor]]:
        """For the compiler: exact views of all at once, by the id of their wrappers."""
        self._group = group = Group(tensors, exact=True)
        views = dict(group.views if group.acquire(self._training, self.has_graph) else {})
        try:
            for tensor in tensors:
                if id(tensor) not in views:
                    loan = Loan(tensor, _whole(tensor._weight), self._training, exact=True)
                    self._singles[id(tensor)], views[id(tensor)] = loan, loan.view
            yield views
        finally:
            views.clear()  # or a traceback would keep the window


def _is_groupable(tensor: Any) -> bool:
    return is_streaming(tensor) and not (
        tensor._weight.is_routed
        or tensor._weight.escapes
        or tensor._weight.flags & (_BY_SLICE | _core.EXPERT)
    )


def _whole(weight: Weight) -> torch.Tensor:
    """`Weight.read` might spill a table, or end loans that are needed."""
    is_streamed = weight.engine and weight.count and weight.lasting is None
    return weight.engine.read(weight) if is_streamed else weight.read()


def saving_wrappers() -> Any:
    """Autograd hooks under which a graph keeps wrappers, and so no part of the window."""
    outer = private.saved_tensor_hooks(False)
    if outer and getattr(outer[0], "saves_wrappers", False):
        return contextlib.nullcontext()
    outer_pack, outer_unpack = outer or (torch.Tensor.detach, lambda saved: saved)

    def pack(tensor: torch.Tensor) -> Any:
        loan = None
        if thread.call and not private.has_dispatch(tensor) and private.has_storage(tensor):
            storage = torch.Tensor.untyped_storage(tensor)
            loan = thread.call.find(lambda each: each.storage is storage and not each.is_lasting)
        saved = outer_pack(loan.tensor.viewed_like(tensor) if loan else tensor)
        # With hooks, autograd no longer looks for edits to what it has saved.
        watched = loan.tensor if loan else None if outer else saved
        version = None if watched is None else private.version(watched)
        return saved, watched, version, loan and loan.exact

    def unpack(packed: Any) -> torch.Tensor:
        saved, watched, version, exact = packed
        if watched is not None and private.version(watched) != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(watched.shape)}"
            )
        tensor = outer_unpack(saved)
        is_lent = exact is not None and isinstance(tensor, StreamedTensor)
        if is_lent and (exact or not torch.is_grad_enabled()):
            return tensor.view_of(_whole(tensor._weight)).detach()
        return tensor

    vars(pack)["saves_wrappers"] = True
    objects.keep_from_compiler(pack)
    objects.keep_from_compiler(unpack)
    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
