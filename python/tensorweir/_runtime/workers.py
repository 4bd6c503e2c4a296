"""Sends weights to another process as their recipes, where PyTorch would use shared memory.

The files go as descriptors, so they may have been renamed or deleted. The worker plans for itself.
"""

import functools
import os
import weakref
from collections.abc import Callable
from multiprocessing import context, reduction
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tensorweir import _core
from tensorweir._dtypes import dtype_named
from tensorweir._errors import Error
from tensorweir._options import Options
from tensorweir._runtime import blocks
from tensorweir._runtime.engine import Engine
from tensorweir._saving.drafts import Draft
from tensorweir._upstream import objects, patches, private
from tensorweir._weights import edit
from tensorweir._weights.computed import Computed
from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import ORIGIN, SMALL_BYTES, Weight, flat_on

_UNSHARED = "_tensorweir_unshared"  # in the `__dict__` of a tensor that was to be shared
_alone = object()  # the mark that such tensors get, until another process may have them

# What the picklers at work hold, which send an object once however often it is met.
_sending: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def _once(key: Any, make: Callable[[], Any]) -> Any:
    return _sending.get(key) or _sending.setdefault(key, make())


class _Descriptor:
    """`owner` keeps it open."""

    def __init__(self, fd: int, owner: Any) -> None:
        self.fd, self.owner = fd, owner

    def __reduce__(self) -> Any:
        if launcher := context.get_spawning_popen():  # it passes descriptors on after the pickle
            vars(launcher).setdefault("tensorweir_files", []).append(self.owner)
        return _received, (reduction.DupFd(self.fd),)


def _received(handle: Any) -> _Descriptor:
    descriptor = _Descriptor(handle.detach(), None)
    weakref.finalize(descriptor, os.close, descriptor.fd)
    return descriptor


class _Recipes:
    """Arrives as a list. Recipes that travel together share their files afterwards too."""

    def __init__(self, recipes: list[_core.Recipe]) -> None:
        self.numbers = {recipe: number for number, recipe in enumerate(dict.fromkeys(recipes))}

    def __reduce__(self) -> Any:
        recipes = list(self.numbers)
        data, fds = _core.export_recipes(recipes)
        files = [_once(fd, functools.partial(_Descriptor, fd, recipes)) for fd in fds]
        return _import, (data, files, len(recipes))


def _import(data: bytes, files: list[_Descriptor], count: int) -> list[_core.Recipe]:
    return _core.import_recipes(data, [file.fd for file in files], count)


def _end_solitude() -> None:
    global _alone
    _alone = object()


def _sent(recipe: _core.Recipe, engine: Engine | None) -> tuple[_Recipes, int]:
    batch = _once(("recipes", engine), lambda: _Recipes(engine.recipes() if engine else []))
    batch = batch if recipe in batch.numbers else _Recipes([recipe])
    return batch, batch.numbers[recipe]


class _Edits:
    """A nameless file of edited weights, since a spill file has no descriptor."""

    def __init__(self, options: Options) -> None:
        assert options.spill_dir
        self.file = Draft(options.spill_dir / "edits").__enter__()
        weakref.finalize(self, self.file.__exit__)
        self.size = 0

    def add(self, values: torch.Tensor) -> int:
        start = self.size
        self.size += sum(self.file.write(chunk.numpy()) for chunk in edit.chunks(values))
        self.file.flush()
        return start

    def __reduce__(self) -> Any:
        return _received_as_is, (_Descriptor(self.file.fileno(), self),)


def _received_as_is(descriptor: _Descriptor) -> _Descriptor:
    return descriptor


def _reduce_weight(weight: Weight) -> Any:
    values = weight.read() if weight.is_computed else weight.held
    source: tuple[str, Any, int]
    if values is None and weight.recipe:
        source = "recipe", *_sent(weight.recipe, weight.engine)
    elif values is not None and weight.bytes > SMALL_BYTES and weight.options.spill_dir:
        weight.options.spill_dir.mkdir(parents=True, exist_ok=True)
        key = "edits", weight.options, context.get_spawning_popen()
        edits = _once(key, lambda: _Edits(weight.options))
        source = "file", edits, edits.add(values)
    else:
        source = "values", weight.read_range(0, weight.count).to("cpu", copy=True), 0
    state = {name: getattr(weight, name) for name in ("dtype", "count", "flags", "order")}
    return _weight, (weight.engine, weight.options, weight.name, state, *source)


def _weight(
    engine: Engine | None,
    options: Options,
    name: str,
    state: dict[str, Any],
    kind: str,
    source: Any,
    where: int,
) -> Weight:
    weight = Weight(source[where] if kind == "recipe" else None, options, name)
    vars(weight).update(state)
    if engine:
        weight.link = engine.link
        engine.add(weight)
    if kind == "values":
        weight.share(source.to(engine.device) if engine else source)
    elif kind == "file":
        with open(f"/proc/self/fd/{source.fd}", "rb") as file:
            file.seek(where)

            def fill(part: torch.Tensor, _: int) -> None:
                if file.readinto(part.view(torch.uint8).numpy().data) != part.nbytes:
                    raise Error(f"the edits to {_core.escape(name)} did not arrive whole")

            weight.hold(fill)
    return weight


def _reduce_tensor(tensor: StreamedTensor) -> Any:
    _end_solitude()
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device
    return _tensor, (tensor._weight, geometry, tensor.requires_grad, vars(tensor))


def _tensor(weight: Weight, geometry: Any, requires_grad: bool, state: Any) -> StreamedTensor:
    tensor = StreamedTensor(weight, *geometry)
    tensor.requires_grad = requires_grad
    vars(tensor).update(state)
    return tensor


def _is_as_stored(storage: torch.UntypedStorage, recipe: _core.Recipe, options: Options) -> bool:
    """Writes to a mapping leave no other trace."""
    stored = StreamedTensor.of(recipe, options, "")
    return storage.nbytes() == recipe.bytes and edit.holds_already(
        stored, flat_on(storage, dtype_named(recipe.dtype))
    )


def _reducing_storages(original: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(storage: torch.UntypedStorage) -> Any:
        engine, recipe = vars(storage).get(ORIGIN, (None, None))
        if engine:
            _end_solitude()
        if engine and not storage.is_shared() and _is_as_stored(storage, recipe, engine.options):
            return _storage, (engine, *_sent(recipe, engine))
        return original(storage)

    return reduce


def _storage(engine: Engine, recipes: list[_core.Recipe], number: int) -> torch.UntypedStorage:
    return engine.map(recipes[number])


def _block(module: Any, component: blocks.Component, learns: bool | None) -> blocks.Block:
    block = blocks.Block(module, component, learns=learns)
    component.engine.roots.add(module)
    objects.set_own_call(module, block)
    return block


def _reduce_block(block: blocks.Block) -> Any:
    module = block.module()
    return (type(None), ()) if module is None else (_block, (module, block.component, block.learns))


def _sharing(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def share(tensor: torch.Tensor) -> torch.Tensor:
        is_ours = isinstance(tensor, StreamedTensor) or (
            private.has_storage(tensor)
            and tensor.nbytes > SMALL_BYTES
            and ORIGIN in vars(tensor.untyped_storage())
        )
        if not is_ours:
            return original(tensor)
        _refuse_training()
        vars(tensor).setdefault(_UNSHARED, _alone)
        return tensor

    return share


@functools.cache
def _refuse_training() -> None:
    def check(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        weights = (each for group in optimiser.param_groups for each in group["params"])
        marks = (vars(each).get(_UNSHARED, _alone) for each in weights if each.grad is not None)
        if any(mark is not _alone for mark in marks):
            raise Error(
                "share_memory() leaves tensorweir's weights in their checkpoint, so other "
                "processes would not see this step. Load the model that they are to train "
                "together without tensorweir"
            )

    os.register_at_fork(before=_end_solitude)
    register_optimizer_step_pre_hook(check)


@functools.cache
def install(new_engine: Callable[[Options], Engine]) -> None:
    """The worker calls `new_engine`."""
    register = reduction.ForkingPickler.register
    register(StreamedTensor, _reduce_tensor)
    register(Weight, _reduce_weight)
    register(Computed, _reduce_weight)
    register(Engine, lambda engine: (new_engine, (engine.options,)))
    register(blocks.Block, _reduce_block)
    register(blocks.Table, lambda table: (blocks.Table, (), None, None, iter(table.items())))
    register(torch.UntypedStorage, _reducing_storages(private.reduce_storage))
    patches.install("share_memory", _sharing)
