"""Runs the libraries' methods that rewrite weights, such as peft's `merge`, under a recording."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from tensorweir._runtime import blocks
from tensorweir._upstream import objects, patches, private
from tensorweir._weights import deferred, edit, parts, recording
from tensorweir._weights.computed import Computed
from tensorweir._weights.members import members_of, streamed_in
from tensorweir._weights.running import changes, thread
from tensorweir._weights.tensor import StreamedTensor

_MARK = "is_recorded"


def _role_in(module: nn.Module) -> StreamedTensor | None:
    """The largest streamed weight. A quantisation library makes its own forms, which are kept."""
    tensors = [member.tensor for member in members_of(module)]
    if any(map(parts.is_foreign, tensors)) or any(map(parts.watched.get, module.modules())):
        return None
    unheld: list[Any] = list(filter(recording.is_unheld, tensors))
    return max(unheld, key=torch.numel, default=None)


def _stream_again(plain: torch.Tensor, source: StreamedTensor) -> None:
    """For a new parameter that was filled from streamed ones."""
    is_copy = (plain.shape, plain.dtype, plain.device) == (
        source.shape,
        source.dtype,
        source.device,
    )
    if not (is_copy and edit.is_dense(plain) and edit.is_dense(source)):
        return
    if not edit.holds_already(source, plain):
        return
    values = recording.own_copy(source)
    if isinstance(plain, StreamedTensor):
        plain.data = values
    elif deferred.is_alone(plain):
        objects.become(plain, StreamedTensor.standing_for(plain, values._weight))
        changes.count += 1


def _computed_in(module: nn.Module) -> Iterator[Computed]:
    weights = (tensor._weight for tensor in streamed_in(module))
    return (each for each in weights if isinstance(each, Computed))


def _recorded(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if private.dispatch_modes() or torch.compiler.is_compiling():
            return method(module, *args, **kwargs)
        call = thread.call
        if call is None:
            blocks.give_way(module)  # an edit to a resident weight would need a spill file later
        else:
            for tensor in streamed_in(module):
                call.recall(tensor._weight, to_write=True)
        for weight in _computed_in(module):
            weight.let_grow()  # an error in the method would leave peft's records wrong
        role = _role_in(module)
        if role is None:
            return method(module, *args, **kwargs)
        before = {member.name for member in members_of(module)}
        try:
            thread.call = None
            with recording.recording(role) as filled:
                result = method(module, *args, **kwargs)
        finally:
            thread.call = call
        new = {id(each.tensor) for each in members_of(module) if each.name not in before}
        for plain, source in filled:
            if id(plain) in new:
                _stream_again(plain, source)
        blocks.fit_tables(module)
        for weight in _computed_in(module):
            weight.spill_if_costly()
        return result

    vars(run)[_MARK] = True
    return run


def _adopt(kind: type) -> None:
    for owner in kind.__mro__:
        for name in patches.EDITORS.get(owner.__module__.partition(".")[0], ()):
            method = vars(owner).get(name)
            if method and not hasattr(method, _MARK):
                setattr(owner, name, _recorded(method))


@functools.cache
def install() -> None:
    """For the classes that exist, and for each later one when an instance gets its first child."""
    kinds = [nn.Module]
    for kind in kinds:
        _adopt(kind)
        kinds += type.__subclasses__(kind)
    nn.modules.module.register_module_module_registration_hook(
        lambda parent, _, __: _adopt(type(parent))
    )
