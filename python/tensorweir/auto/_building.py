"""Models that a program builds and fills itself. Each function takes the one that it replaces."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module, Parameter

from tensorweir import _core
from tensorweir._limits import is_half_full
from tensorweir._loading.device_maps import STRATEGIES
from tensorweir._runtime.engine import ORIGIN
from tensorweir._upstream import objects, private
from tensorweir._upstream.lookup import find
from tensorweir._weights import deferred, ordinary
from tensorweir._weights.members import Member, members_of
from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import Weight, flat_on
from tensorweir.auto import _loading, _placement, _scale

Original = Callable[..., Any]

_HERE = str(Path(__file__).parent)


def _is_large(tensor: Any) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.nbytes >= _scale.LEAST_BYTES
    )


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, Parameter) and not tensor.is_quantized


def _can_defer(tensor: torch.Tensor) -> bool:
    """True if PyTorch allocated its memory, and nothing else can see that memory go."""
    if not (_is_plain(tensor) and tensor.is_cpu and tensor.is_leaf) or tensor.is_complex():
        return False
    storage = tensor.untyped_storage()
    return (
        storage.resizable()
        and storage.nbytes() == tensor.nbytes
        and not (storage.is_shared() or vars(storage))
        and ordinary.is_alone(tensor)
    )


def _defer(tensor: torch.Tensor, name: str, *, is_empty: bool = False) -> None:
    """The same object becomes a wrapper, whose values a checkpoint can replace unread."""
    _placement.expect_weights()
    weight = deferred.Deferred(_scale.options(), name, tensor.dtype, tensor.numel())
    values = flat_on(tensor.untyped_storage(), tensor.dtype)
    objects.become(tensor, StreamedTensor.standing_for(tensor, weight))
    if is_empty:
        weight.blank()
    else:
        weight.keep(values)


def _report_overflow(weight: Weight, size: int) -> None:
    _scale.say_once(
        f"{weight.name} and other new parameters, {_core.format_size(size)} so far, are not "
        "streamed, and now go to spill files: their first values cannot be made again. Fill them "
        "with torch.nn.init, or build the model on the meta device and load it with assign=True",
        about=_scale.SPILLING,
    )


deferred.on_overflow = _report_overflow


def register_parameter(original: Original, module: Module, name: str, param: Any) -> None:
    original(module, name, param)
    if not _is_large(param):
        return
    _scale.note_parameter(name, param)
    full_name = f"{type(module).__name__}.{name}"
    if deferred.is_unmade(param):
        param._weight.name = full_name
    # accelerate's `init_empty_weights` and its like wrap this function, and drop the values.
    code = getattr(Module.register_parameter, "__code__", None)
    if isinstance(param, StreamedTensor) or not (code and code.co_filename.startswith(_HERE)):
        return
    if not param.is_cpu or hasattr(param, "__tensor_flatten__"):
        return
    if _can_defer(param) and _scale.is_past_allowance(param.nbytes):
        _defer(param, full_name)
    elif not private.has_dispatch(param) and param.untyped_storage().resizable():
        _scale.leave(param)
        if (size := _scale.bytes_left()) > _core.limits()[1]:
            _scale.say_once(
                f"{full_name} and other parameters, {_core.format_size(size)} "
                "so far, are not streamed, and may not fit: they are of a subclass, or share their "
                "memory. Build the model on the meta device, and load it with assign=True",
                about="building",
            )


def register_buffer(
    original: Original, module: Module, name: str, tensor: Any, *args: Any, **kwargs: Any
) -> None:
    """Frozen layers keep weights in buffers. Others are caches, so all stay while they fit."""
    original(module, name, tensor, *args, **kwargs)
    if _is_large(tensor) and name not in private.unsaved_buffers(module) and _can_defer(tensor):
        _scale.note_parameter(name, tensor)
        if is_half_full() and _placement.is_building():
            _defer(tensor, f"{type(module).__name__}.{name}")


def parameter_data(original: Any) -> property:
    """PyTorch cannot give a plain parameter the `.data` of a weight that is still unread."""

    def assign(param: Parameter, value: torch.Tensor) -> None:
        if not isinstance(value, StreamedTensor) or value._weight.engine or param.is_meta:
            original.__set__(param, value)
            return
        if type(param) is Parameter:
            twin = value.viewed_like(value).requires_grad_(param.requires_grad)
            vars(twin).update(vars(param) | {objects.PARAMETER_MARK: True})
            objects.become(param, twin)
        if not isinstance(param, StreamedTensor):
            original.__set__(param, value.hold())

    return property(original.__get__, assign, doc=original.__doc__)


def truncated_normal(
    original: Original, tensor: torch.Tensor, *bounds: Any, generator: Any = None
) -> torch.Tensor:
    """It looks at what it has drawn, so all of it is one step."""

    def draw(view: torch.Tensor, generator: torch.Generator) -> None:
        original(view, *bounds, generator=generator)

    if deferred.draw_later(tensor, draw, generator):
        return tensor
    return original(tensor, *bounds, generator=generator)


def _large_in(module: Module) -> Iterator[Member]:
    return (member for member in members_of(module) if _is_large(member.tensor))


def to_empty(original: Original, module: Module, *, device: Any, recurse: bool = True) -> Module:
    large = [member.tensor for member in _large_in(module)]
    if not (
        recurse
        and device is not None
        and torch.device(device).type != "meta"
        and all(_is_plain(each) and each.is_meta for each in large)
        and large
        and _scale.is_past_allowance(sum(each.nbytes for each in large))
    ):
        return original(module, device=device, recurse=recurse)
    original(module, device="cpu")
    for member in _large_in(module):
        if member.is_saved and _can_defer(member.tensor):
            _defer(member.tensor, member.name, is_empty=True)
    return module if _placement.is_host(torch.device(device)) else module.to(device)


def _is_outside(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, StreamedTensor):
        weight = tensor._weight
        return not (weight.engine or deferred.is_unmade(tensor)) and weight.held is not None
    if _is_plain(tensor):
        return not (tensor.is_meta or vars(tensor.untyped_storage()).keys() & {ORIGIN, "weight"})
    return not tensor.is_meta


def _place_of(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() if _is_plain(tensor) else id(tensor)


def _finish(module: Module, loaded: Callable[[str], bool]) -> None:
    members = [each for each in _large_in(module) if loaded(each.name) and _is_outside(each.tensor)]
    once = {_place_of(member.tensor): member for member in members}  # some are tied
    outside = {member.name: member.tensor.nbytes for member in once.values()}
    if not _scale.was_reported(sum(outside.values())):
        _scale.report(
            type(module).__name__,
            outside,
            "they were computed or read into memory, or went to tensors that cannot be replaced",
            "Save them as the model's state_dict(), and load that file with assign=True",
        )
    _placement.wait_if_filled(module)


def load_state_dict(
    original: Original, module: Module, state_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    if not isinstance(state_dict, Mapping) or isinstance(module, torch.jit.ScriptModule):
        return original(module, state_dict, *args, **kwargs)
    ordinary.take_back()
    for member in _large_in(module):
        source = state_dict.get(member.name)
        is_unread = isinstance(source, StreamedTensor) and source._weight.engine is None
        if is_unread and _can_defer(member.tensor):
            _defer(member.tensor, member.name)
    result = original(module, state_dict, *args, **kwargs)
    _finish(module, state_dict.__contains__)
    return result


def load_model(original: Original, model: Module, *args: Any, **kwargs: Any) -> Any:
    """safetensors holds the model's state dict as it loads, which shares the parameters' memory."""
    for member in _large_in(model) if _is_large_model(model) else ():
        if _can_defer(member.tensor):
            _defer(member.tensor, member.name)
    return original(model, *args, **kwargs)


def to_script(original: Original, module: Any, *args: Any, **kwargs: Any) -> Any:
    """TorchScript cannot compile our hooks and blocks."""
    if isinstance(module, Module):
        _placement.withdraw(module, "TorchScript needs them in memory")
    return original(module, *args, **kwargs)


def export(original: Original, *args: Any, **kwargs: Any) -> Any:
    if isinstance(module := args[0] if args else kwargs.get("mod"), Module):
        _placement.plan_now(module)
    return original(*args, **kwargs)


def _is_large_model(model: Module) -> bool:
    return sum(member.tensor.nbytes for member in _large_in(model)) > _scale.allowance()


def load_and_dispatch(original: Original, *args: Any, **kwargs: Any) -> Module:
    """accelerate's own loader fills the model, but writes none of it to an offload folder."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    model, device_map = given["model"], given.get("device_map")
    if device_map is None or (isinstance(device_map, str) and device_map not in STRATEGIES):
        return original(*args, **kwargs)
    if not _is_large_model(model):
        return original(*args, **kwargs)
    passed = {key: given[key] for key in ("dtype", "strict") if key in given}
    load = find("accelerate.big_modeling:load_checkpoint_in_model")
    load(model, given["checkpoint"], device_map={"": "cpu"}, **passed)
    _finish(model, lambda _: True)
    model.hf_device_map = {"": _loading.follow_device_map(model, given)}
    return model
