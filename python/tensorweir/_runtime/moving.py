"""Moves streamed tensors to another device, with nothing read: what `.to()` does to them."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from tensorweir._options import Options
from tensorweir._runtime import blocks, forms
from tensorweir._runtime.engine import Engine
from tensorweir._runtime.link import Link, link_for
from tensorweir._weights import dispatch
from tensorweir._weights.computed import Computed
from tensorweir._weights.members import streamed_in
from tensorweir._weights.running import thread
from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import Weight

# Where weights and engines have last gone, so that what was together stays together.
_twins: MutableMapping[Weight, weakref.ref[Weight]] = weakref.WeakKeyDictionary()
_successors: MutableMapping[Engine, weakref.ref[Engine]] = weakref.WeakKeyDictionary()


def _copy_of(weight: Weight, options: Options, link: Link | None) -> Weight:
    """The same values for use through `link`. A home on the host is shared."""
    twin = Weight(weight.recipe, options, weight.name)
    twin.dtype, twin.count = weight.dtype, weight.count
    twin.flags, twin.order, twin.link = weight.flags, weight.order, link
    twin.is_sliced, twin.is_used_whole = weight.is_sliced, weight.is_used_whole
    twin.chance = weight.chance
    if isinstance(weight, Computed):
        weight.copy_to(twin, lambda source: _copy_of(source, options, link))
    elif (held := weight.held) is not None and not held.is_cpu:
        twin.overwrite(held)
    else:
        twin.home, twin.spill = weight.home, weight.spill
    return twin


def _on(weight: Weight, tensor: StreamedTensor, device: torch.device) -> StreamedTensor:
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
    return StreamedTensor(weight, *geometry, device)


def served_by(engine: Engine, tensor: StreamedTensor) -> StreamedTensor:
    """The same view of the same values, on that engine's device."""
    weight = tensor._weight
    twin = _twins[weight]() if weight in _twins else None
    if twin is None or twin.engine is not engine:
        twin = _copy_of(weight, engine.options, engine.link)
        engine.add(twin)
        _twins[weight] = weakref.ref(twin)
    return _on(twin, tensor, engine.device)


def dismiss(engines: set[Engine | None]) -> None:
    """Frees what engines hold for weights that move. On a GPU, the rest are planned anew."""
    for engine in filter(None, engines):
        if engine.gpu or all(each in _twins or each.can_be_plain for each in engine.weights):
            engine.retire()


def _moved(tensor: StreamedTensor, device: torch.device) -> StreamedTensor:
    """For `module.to(device)`, whose new engine plans when the model is next used; or else for a
    framework that loads, shards or saves, whose copy has no plan."""
    weight, source = tensor._weight, tensor._weight.engine
    options = dataclasses.replace(weight.options, device=device)
    if source is None or thread.converting is None:
        link = link_for(options)
        twin = _copy_of(weight, options, link)
        twin.align()
        if twin.home is not None and thread.converting is None:
            twin = twin.twin()
        return _on(twin, tensor, device if link else torch.device("cpu"))  # never "cpu:0"
    engine = _successors[source]() if source in _successors else None
    if engine is None or engine.device != device:
        engine = Engine(options)
        # A part that comes back rejoins the others, under their one budget.
        _successors[source], _successors[engine] = weakref.ref(engine), weakref.ref(source)
    result = served_by(engine, tensor)
    result._weight.align()
    return result


def _changes_plain_tensors(root: torch.nn.Module, convert: Callable[..., Any]) -> bool:
    """Whether `convert` would copy a tensor that can give way, as it does an empty one like it."""
    kinds = {
        (tensor.dtype, tensor.device, tensor.dim())
        for tensors in forms.users_in([root]).values()
        for tensor in tensors
        if not isinstance(tensor, StreamedTensor)
    }
    probes = [torch.empty([0] * rank, dtype=dtype, device=device) for dtype, device, rank in kinds]
    return any(convert(probe) is not probe for probe in probes)


def converting(original: Callable[..., Any]) -> Callable[..., Any]:
    """For the method behind `Module.to`, `.half()` and the like, whose copies replace weights."""

    @functools.wraps(original)
    def apply(root: torch.nn.Module, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or thread.converting is not None:
            return original(root, fn, *args, **kwargs)
        before = {weight.engine for weight in forms.users_in([root])}
        if _changes_plain_tensors(root, fn):
            blocks.give_way(root)
        try:
            thread.converting = root
            return original(root, fn, *args, **kwargs)
        finally:
            thread.converting = None
            weights = (tensor._weight for tensor in streamed_in(root))
            if moved := next((each for each in weights if each.engine not in before), None):
                if moved.engine:
                    blocks.fit(root, moved.engine, moved.order[0])
                dismiss(before)

    return apply


dispatch.move = _moved
