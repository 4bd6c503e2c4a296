"""Gives compiled modules all their weights as plain tensors, for the length of each call.

That happens outside the compiled frame, so the compiler sees the same ordinary module in every
block and on every pass, and `fullgraph=True` holds.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensorweir import _core
from tensorweir._core import Table
from tensorweir._errors import BudgetError, Error
from tensorweir._runtime import forms, pressure
from tensorweir._runtime.blocks import Block, block_of
from tensorweir._runtime.call import Call
from tensorweir._upstream import objects, patches, private
from tensorweir._weights import parts, slices
from tensorweir._weights.running import new_lock, thread
from tensorweir._weights.tensor import StreamedTensor

Holder = tuple[dict[str, Any], str, StreamedTensor]

# Set by tensorweir.auto, whose models get their plan at their first call.
before_lending: Callable[[torch.nn.Module], None] | None = None

_REMEDY = (
    "Compile its repeated blocks instead, or smaller parts: model.compile_repeated_blocks(), or "
    "block.compile() for each"
)


def _holders_in(table: dict[str, Any], keys: Any) -> Iterator[Holder]:
    """Where streamed tensors are, also inside DTensors and other subclasses."""
    for key in keys:
        tensor = table.get(key)
        if isinstance(tensor, StreamedTensor):
            yield table, key, tensor
        elif tensor is not None and hasattr(tensor, "__tensor_flatten__"):
            yield from _holders_in(vars(tensor), tensor.__tensor_flatten__()[0])


def _holders(root: torch.nn.Module) -> Iterator[Holder]:
    for module in root.modules():
        for table in (private.parameters(module), private.buffers(module)):
            if isinstance(table, dict):
                yield from _holders_in(table, table)
        if module in parts.watched:
            for _, (table, key, tensor) in parts.parts_of(module):
                if isinstance(tensor, StreamedTensor):
                    yield table, key, tensor


def _is_ours(root: torch.nn.Module) -> bool:
    blocks = (block_of(module) is not None for module in root.modules())
    return any(blocks) or any(_holders(root)) or bool(forms.users_in([root]))


@contextlib.contextmanager
def _ordinary(root: torch.nn.Module) -> Iterator[None]:
    """Takes our tables and blocks off the modules, for the compiler not to trace them."""
    with contextlib.ExitStack() as undo:
        for module in root.modules():
            if isinstance(private.parameters(module), Table):
                undo.callback(objects.set_tables, module, Table)
                objects.set_tables(module, dict)
            if isinstance(block := private.own_call(module), Block):
                undo.callback(objects.set_own_call, module, block)
                objects.set_own_call(module, None)
        yield


def _run_plain(
    module: torch.nn.Module, compiled: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    with _ordinary(module), pressure.unwatched(), contextlib.ExitStack() as lent:
        holders = list(_holders(module))
        tensors = list({id(tensor): tensor for _, _, tensor in holders}.values())
        try:
            views = lent.enter_context(thread.call.lending_all(tensors))
        except BudgetError as error:
            size = _core.format_size(sum(tensor.nbytes for tensor in tensors))
            raise BudgetError(
                f"The compiled {type(module).__name__} needs its {size} of streamed weights in "
                f"memory at once. {_REMEDY}. ({error})"
            ) from None
        try:
            for table, key, tensor in holders:
                table[key] = views[id(tensor)]
                slices.note_whole_read(tensor._weight)
            return compiled(*args, **kwargs)
        finally:
            for table, key, tensor in holders:
                if table.get(key) is views[id(tensor)]:
                    table[key] = tensor


def _lending(compiled: Callable[..., Any], module: torch.nn.Module) -> Callable[..., Any]:
    if hasattr(compiled, "lends_weights"):
        return compiled
    lock = new_lock()  # the views are in the module for all threads to see

    def run(args: Any, kwargs: Any) -> Any:
        call = Call(learns=False, component=thread.call and thread.call.component)
        with lock:
            return call.run(_run_plain, (module, compiled, args, kwargs), {}, module.training)

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return compiled(*args, **kwargs)
        if before_lending:
            before_lending(module)
        block = block_of(module)
        if block is None or (thread.call and thread.call.component is block.component):
            return run(args, kwargs)
        return block.enter(functools.partial(run, args, kwargs), args, kwargs)

    vars(call)["lends_weights"] = True
    objects.keep_from_compiler(call)
    return call


def _explaining(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function does not say which weights it uses, so its graph breaks at the first."""

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return compiled(*args, **kwargs)
        except private.GraphBreak as error:
            if not any(word in str(error) for word in ("StreamedTensor", "(Table)", "'Table'")):
                raise
            raise Error(
                f"A function that calls a streamed model is not one graph. {_REMEDY}"
            ) from error

    return call


def _compiling(original: Any) -> Any:
    objects.keep_from_compiler(StreamedTensor.__torch_dispatch__)

    @functools.wraps(original)
    def compile(model: Any = None, **options: Any) -> Any:
        compiled = original(model, **options)
        module = getattr(model, "__self__", model)
        if model is None or compiled is model:
            return compiled
        if not isinstance(module, torch.nn.Module):
            is_strict = options.get("fullgraph") and inspect.isfunction(model)
            return _explaining(compiled) if is_strict else compiled
        if not _is_ours(module):
            return compiled
        if objects.is_compiled_module(compiled):
            compiled.forward = _lending(compiled.forward, module)
            return compiled
        return _lending(compiled, module)

    return compile


def _unless_streamed(original: Any) -> Any:
    """transformers compiles a whole model by itself for a static cache, unless it is offloaded."""

    @functools.wraps(original)
    def decide(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        return not any(_holders(model)) and original(model, *args, **kwargs)

    return decide


def install() -> None:
    """`Module.compile` goes through `torch.compile` too."""
    patches.install("compile", _compiling)
    patches.install("compile_for_generate", _unless_streamed, otherwise="pass disable_compile=True")


def adopt(root: torch.nn.Module) -> None:
    """Serves the parts that were compiled before they had weights."""
    for module in root.modules():
        if objects.is_compiled_module(module) and _is_ours(module):
            module.forward = _lending(module.forward, objects.uncompiled(module))
        elif (compiled := private.own_call(module)) and _is_ours(module):
            objects.set_own_call(module, _lending(compiled, module))
