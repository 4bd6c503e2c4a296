"""Fits a model's modules so that a running block gets plain views in the place of wrappers."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tensorweir import _core
from tensorweir._core import Table
from tensorweir._runtime import forms, keeping, pressure
from tensorweir._runtime.call import Call
from tensorweir._runtime.engine import Engine
from tensorweir._upstream import objects, patches, private
from tensorweir._weights import assigned
from tensorweir._weights.running import changes, thread
from tensorweir._weights.tensor import StreamedTensor

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_is_compiling = torch.compiler.is_dynamo_compiling
_MARK = "_tensorweir"
_core.set_up_lending(StreamedTensor, thread, torch.is_grad_enabled)


@dataclass(eq=False)
class Component:
    """Weights that run together, such as a pipeline's text encoder."""

    engine: Engine
    number: int


class Block:
    """Runs in the place of one module's call."""

    def __init__(self, module: nn.Module, component: Component, *, learns: bool | None) -> None:
        """A block that `learns` binds its weights as a group. With None, it lends nothing."""
        self.module = weakref.ref(module)
        self.component = component
        self.learns = learns
        self.has_tables = True  # or else all its weights are plain, for now
        self._idle: list[Call] = []
        self._history: pressure.History | None = None

    def __bool__(self) -> bool:
        return False  # or peft would take the module for a compiled one

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if _is_compiling():
            return private.call_with_hooks(module, *args, **kwargs)
        outer = thread.call
        if outer is not None and outer.component is self.component:
            if not self.has_tables:
                return private.call_with_hooks(module, *args, **kwargs)
            return self._run(module, args, kwargs)
        if private.is_fx_tracing() or torch.compiler.is_exporting():  # which is no pass
            return private.call_with_hooks(module, *args, **kwargs)
        return self.enter(functools.partial(self._run, module, args, kwargs), args, kwargs)

    def _run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        # A tracer would take a view for a constant, and a mode would see our own operators.
        if (
            self.learns is None
            or private.is_tracing()
            or private.is_transforming()
            or private.dispatch_modes()
        ):
            outer, thread.call = thread.call, None
            try:
                return private.call_with_hooks(module, *args, **kwargs)
            finally:
                thread.call = outer
        try:
            call = self._idle.pop()
        except IndexError:
            call = Call(learns=self.learns, component=self.component)
        try:
            return call.run(private.call_with_hooks.__get__(module), args, kwargs, module.training)
        finally:
            self._idle.append(call)

    def enter(self, run: Callable[[], Any], *inputs: Any) -> Any:
        """The outermost call in a component is a pass."""
        engine, number = self.component.engine, self.component.number
        if assigned.waiting:
            assigned.move_what_can()
        if engine.gpu and engine.gpu.cuda.is_capturing():
            engine.is_captured = True
            return run()
        ident = threading.get_ident()
        depth = engine.threads.count(ident)
        try:
            with engine.lock:
                engine.threads.append(ident)
            if private.is_transforming() or private.is_tracing():  # which would take our tensors
                return run()
            if engine.experts.has_news and not depth:
                engine.review_plan()
            if engine.gpu is None:
                self._review_host()
                return run()
            engine.begin(number, free := engine.free_memory())
            self._history = self._history or pressure.History(self.module() or nn.Module())
            return self._history.run(engine, number, free, run, inputs)
        finally:
            if engine.threads.count(ident) > depth:
                engine.threads.remove(ident)

    def _review_host(self) -> None:
        engine = self.component.engine
        engine.check_files()
        for root in list(engine.roots) if engine.review_copies() else ():
            block = block_of(root)
            fit(root, engine, block.component.number if block else self.component.number)

    def __reduce__(self) -> Any:
        return type(None), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Block | None":
        """It comes first in its module's state, and so can spare the GPU a second copy."""
        module = self.module()
        if module is None or id(module) not in memo or self.learns is None:
            return None
        engine, twin = self.component.engine, memo[id(module)]
        if id(self.component) not in memo:
            memo[id(self.component)] = self.component
            give_way(module)
            engine.roots.add(twin)
        block = type(self)(twin, self.component, learns=self.learns)
        objects.set_own_call(twin, block)
        return block


class QuantisedBlock(Block):
    """Its library may repack a weight in any call, as bitsandbytes does for the CPU's kernels."""

    def _run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        before = changes.count
        result = super()._run(module, args, kwargs)
        if changes.count != before and self.component.engine.link is None:
            keeping.keep(module.modules())
        if keeping.pending:
            keeping.keep(list(keeping.pending))
        return result


def block_of(module: nn.Module) -> Block | None:
    block = vars(module).get(_MARK)
    return block if block is not None and block.module() is module else None


def give_way(root: nn.Module) -> None:
    """Makes wrappers again of the plain tensors that can give way, before they are all copied."""
    for weight, tensors in forms.users_in([root]).items():
        is_resident = weight.engine and (weight.plain or weight.resident is not None)
        may_go = is_resident and not weight.flags & _core.IN_RAM and not weight.engine.is_captured
        if may_go and forms.can_give_way(weight, tensors):
            weight.engine.link.finish()
            forms.give_way(weight, tensors)
            weight.engine.is_stale = True
    fit_tables(root)


def _has_forward(module: nn.Module) -> bool:
    """In Python, where it can be lent weights."""
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return not is_scripted and type(module).forward is not nn.Module.forward


def _entry_points(module: nn.Module, depth: int = 0) -> Iterator[nn.Module]:
    """The entries of the outermost lists, and the root with its parts, as for `vae.decode`."""
    if depth <= 1:
        yield module
    for child in module.children():
        if isinstance(module, _LISTS) and _has_forward(child):
            yield child
        else:
            yield from _entry_points(child, depth + 1)


def _holds_wrappers(module: nn.Module) -> bool:
    tables = private.parameters(module), private.buffers(module)
    return all(isinstance(table, dict) for table in tables) and any(
        isinstance(tensor, StreamedTensor) for table in tables for tensor in table.values()
    )


def fit_tables(root: nn.Module) -> None:
    """Only modules that hold wrappers get tables, which the compiler cannot trace."""
    for module in root.modules():
        # Only the wrapper can read single rows, or serve one operator that runs many layers.
        wants = _holds_wrappers(module) and not isinstance(module, (nn.Embedding, nn.RNNBase))
        if wants != isinstance(private.parameters(module), Table):
            objects.set_tables(module, Table if wants else dict)
    for module in root.modules():
        if type(block := block_of(module)) is Block:
            block.has_tables = any(map(_holds_wrappers, module.modules()))


def _set_block(module: nn.Module, block: Block) -> None:
    if not private.own_call(module):  # `Module.compile` has its own way to the weights
        objects.set_own_call(module, block)
    object.__setattr__(module, "__dict__", {_MARK: None} | vars(module) | {_MARK: block})


def _replicating(original: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    """DataParallel copies a module's attributes, and the block among them runs the original."""

    @functools.wraps(original)
    def replicate(module: nn.Module) -> nn.Module:
        replica = original(module)
        if isinstance(private.own_call(replica), Block):
            objects.set_own_call(replica, None)
        return replica

    return replicate


def install() -> None:
    patches.install("replicate_module", _replicating)
    # A compiled function that falls back to Python reaches these.
    for function in (Block.__call__, Call.lend, Call.wrapper_of, Call.find, Call.address):
        objects.keep_from_compiler(function)


def fit(root: nn.Module, engine: Engine, number: int) -> None:
    """For a module whose weights `engine` serves, as its component of that number."""
    engine.roots.add(root)
    component = Component(engine, number)
    kind = QuantisedBlock if keeping.follow(root, engine) else Block
    users = forms.users_in([root])
    if not users:
        parts = () if isinstance(root, _LISTS) else root.children()
        for module in (root, *parts) if engine.has_host_tensors else ():
            _set_block(module, Block(module, component, learns=None))
        return
    engine.on_turn = fit_tables
    fit_tables(root)
    points = dict.fromkeys(_entry_points(root))
    for module in points:
        if _has_forward(module) and forms.users_in([module]):
            is_innermost = not any(
                part in points for part in module.modules() if part is not module
            )
            _set_block(module, kind(module, component, learns=is_innermost))


def launching(subscript: Callable[..., Any]) -> Callable[..., Any]:
    """For Triton's `kernel[grid]`: a launch is a block of its own, for the wrappers it gets."""

    def lend_and_launch(launch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def lent(value: Any) -> Any:
            return thread.call.lend(value) if isinstance(value, StreamedTensor) else value

        return launch(*map(lent, args), **{key: lent(value) for key, value in kwargs.items()})

    def run(launch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, StreamedTensor) for each in (*args, *kwargs.values())):
            return Call(learns=False).run(lend_and_launch, (launch, *args), kwargs, False)
        return launch(*args, **kwargs)

    return lambda kernel, grid: functools.partial(run, subscript(kernel, grid))
