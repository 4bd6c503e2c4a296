"""Puts the streamed tensors of a model or a pipeline under one plan, on any device."""

import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from tensorweir import _core, _saving
from tensorweir._errors import CheckpointError
from tensorweir._messages import say
from tensorweir._options import Options
from tensorweir._runtime import (
    announce,
    blocks,
    compile,
    editors,
    experts,
    keeping,
    loan,
    moving,
    pressure,
    workers,
)
from tensorweir._runtime.engine import Engine
from tensorweir._upstream import patches
from tensorweir._weights import derive, dispatch, ranks, weight_norm
from tensorweir._weights.members import Member, Part, holdings_of, members_of, modules_of
from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import SMALL_BYTES, Weight

# For `stats`, which also counts the engines that have left only plain tensors behind.
ENGINES: MutableMapping[torch.nn.Module, Engine] = weakref.WeakKeyDictionary()

upper_features: list[Callable[[], None]] = []  # of the layers above, for `install_features`


def refuse_empty(model: Any, source: object) -> None:
    empty = [
        member.name
        for name, module in modules_of(model).items()
        for member in members_of(module, name)
        if member.tensor.is_meta
    ]
    if empty:
        others = f" and {len(empty) - 1} more" if len(empty) > 1 else ""
        raise CheckpointError(
            _core.escape(
                f"{source}: it lacks {empty[0]}{others}, which would be left empty. Check that "
                "the class and the config suit this checkpoint"
            )
        )


def gather(model: Any) -> list[Weight]:
    """Names and orders the weights that have no plan yet, each cut to what its tensor shows."""
    views: dict[Any, StreamedTensor] = {}
    users: dict[Weight, list[Member | Part]] = {}
    for component, (name, module) in enumerate(modules_of(model).items()):
        for member in holdings_of(module, name):
            tensor = member.local
            if not isinstance(tensor, StreamedTensor) or tensor._weight.engine:
                continue
            if not tensor.is_whole() and tensor._weight not in users:
                view = tensor._weight, tensor.shape, tensor.stride(), tensor.storage_offset()
                part = views.get(view)
                part = derive.narrowed(tensor) if part is None else part
                if part is not None:
                    tensor.data = views[view] = part
            weight = tensor._weight
            if weight not in users:
                weight.name, weight.order = member.name, (component, len(users))
            users.setdefault(weight, []).append(member)
    for weight, members in users.items():
        if weight.bytes <= SMALL_BYTES:
            # Operators such as batch_norm write to buffers without declaring it.
            if any(isinstance(member, Member) and member.is_buffer for member in members):
                weight.flags |= _core.IN_RAM
        elif all(map(_is_table, members)):
            weight.flags |= _core.BY_ROW
    experts.guess(users, modules_of(model))
    return list(users)


def _is_table(member: Member | Part) -> bool:
    """A library's packed table is not looked up by row."""
    is_ordinary = type(member.local) is StreamedTensor
    return (
        is_ordinary and isinstance(member, Member) and isinstance(member.module, torch.nn.Embedding)
    )


def install_features() -> None:
    patches.install("convert_module", moving.converting)
    patches.install("triton_launch", blocks.launching, otherwise="a kernel's weights stay resident")
    for feature in (dispatch, blocks, loan, compile, editors, keeping, ranks, _saving):
        feature.install()
    for install in upper_features:
        install()
    workers.install(_engine_for)


def _engine_for(options: Options) -> Engine:
    install_features()
    return Engine(options)


def bind(model: Any, options: Options, *, again: bool = False) -> None:
    """Moves every tensor to `options.device`, and plans for the streamed ones.

    Those that have a plan on that device keep it, unless `again` is set. If the plan does not fit,
    nothing has moved.
    """
    keeping.keep(list(keeping.pending))
    spilled = sum(weight.bytes for weight in gather(model) if weight.spill)
    engine = _engine_for(options)
    engine.totals["bytes_written"] += spilled
    modules = list(modules_of(model).values())
    moves, weights = _enrol(modules, engine, again)
    former = {tensor._weight.engine for tensor, _ in moves}
    moving.dismiss(former)
    if weights:
        total = sum(weight.bytes for weight in weights)
        say(announce.line(engine.prepare(), engine, total, spilled))
        engine.settle()
    for tensor, twin in moves:
        tensor.data = twin
    components = {weight.order[0] for weight in weights}
    engine.make_plain(modules)
    for number, module in enumerate(modules):
        if engine.link or again:
            _move_plain(module, engine.device)
        if number in components:
            ENGINES[module] = engine
            blocks.fit(module, engine, number)
        compile.adopt(module)
        weight_norm.adopt(module)
    if engine.gpu and not all(weight.can_be_plain for weight in weights):
        # Of several components, each gets its turn when it first runs.
        engine.begin(components.pop() if len(components) == 1 and not again else None, 0)


def _enrol(
    modules: list[torch.nn.Module], engine: Engine, again: bool
) -> tuple[list[tuple[StreamedTensor, StreamedTensor]], list[Weight]]:
    """Each tensor that is to move with its twin under `engine`, and the twins' weights in order."""
    moves: dict[int, tuple[StreamedTensor, StreamedTensor]] = {}
    weights: dict[Weight, None] = {}
    for number, module in enumerate(modules):
        if again or any(each.device != engine.device for each in module.parameters()):
            blocks.give_way(module)
        for member in holdings_of(module):
            tensor = member.local
            if not isinstance(tensor, StreamedTensor):
                continue
            weight = tensor._weight
            if weight.engine in (None, engine) and not (weight.link or engine.link):
                engine.add(weight)  # the loader's views of it stay right
            elif again or weight.engine is None or tensor.device != engine.device:
                moves[id(tensor)] = tensor, moving.served_by(engine, tensor)
                weight = moves[id(tensor)][1]._weight
            else:
                continue
            if weight not in weights:
                weight.order = number, len(weights)
                for each in weight.sources or [weight]:
                    each.order, each.flags, weights[each] = weight.order, weight.flags, None
    return list(moves.values()), list(weights)


def _move_plain(root: torch.nn.Module, device: torch.device) -> None:
    for tensor in [each.local for each in holdings_of(root)]:
        if isinstance(tensor, StreamedTensor) or tensor.is_meta or tensor.device == device:
            continue
        with torch.inference_mode(tensor.is_inference()):
            values = pressure.retrying(_on_device, tensor, device)
            if not hasattr(tensor, "__tensor_flatten__"):
                tensor.data = values
                continue
            # `.data` would leave a subclass's parts behind.
            if isinstance(tensor, torch.nn.Parameter):
                values = torch.nn.Parameter(values, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, values)


def _on_device(tensor: Any, device: torch.device) -> torch.Tensor:
    """A subclass whose streamed parts have moved is made anew: its `to` would find two devices."""
    if not _is_split(tensor):
        return tensor if tensor.device == device else tensor.data.to(device)
    names, context = tensor.__tensor_flatten__()
    parts = {name: _on_device(getattr(tensor, name), device) for name in names}
    return type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())


def _is_split(tensor: Any) -> bool:
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    parts = (getattr(tensor, name) for name in names)
    return any(part.device != tensor.device or _is_split(part) for part in parts)
