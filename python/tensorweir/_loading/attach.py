import contextlib
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from tensorweir import _core
from tensorweir._dtypes import take_one_dtype
from tensorweir._errors import ArgumentError, CheckpointError, UnsupportedError
from tensorweir._loading import shapes
from tensorweir._loading.checkpoint import Source, local_path, take_place, tensors_in
from tensorweir._messages import warn_once
from tensorweir._options import Options, refuse_unknown
from tensorweir._runtime.bind import bind
from tensorweir._upstream import objects, private, state_loading
from tensorweir._weights import edit, ranks, subclasses
from tensorweir._weights.members import Member, members_of
from tensorweir._weights.tensor import StreamedTensor

Module = TypeVar("Module", bound=torch.nn.Module)


def attach(
    module: Module, source: Source, mapping: Mapping[str, Any] | None = None, **options: Any
) -> Module:
    """Gives a module whose parameters are on the meta device its weights, streamed from `source`.

    The weights pass through `load_state_dict` and its hooks. Each takes its parameter's strides,
    and its dtype unless `dtype` is given. `mapping` is `{regex: name}` or
    `{regex: (name, index, total)}`. After an error the module has the tensors that it had.
    """
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(f"attach takes a built nn.Module, not {module!r}")
    place = take_place(options)
    dtype = take_one_dtype(options, place["subfolder"])
    settings = Options.take(options)
    refuse_unknown("attach", options)
    stored = tensors_in(local_path(source, place), settings, mapping, place["variant"])
    before = [(member, member.tensor) for member in members_of(module)]
    try:
        _substitute(module, stored, dtype, source)
        _refuse_unused(before, stored, source)
        del stored
        bind(module, settings)
    except BaseException:
        for member, tensor in before:
            member.table[member.key] = tensor
        raise
    _warn_of_empty_attributes(module)
    return module


def _refuse_unused(
    before: list[tuple[Member, torch.Tensor]], stored: dict[str, Any], source: Source
) -> None:
    """A module that was built with values would otherwise keep them all, in silence."""
    if before and all(each.tensor is old and each.name not in stored for each, old in before):
        raise CheckpointError(
            _core.escape(
                f"{source}: none of its names, such as {next(iter(stored), 'none')}, is one of the "
                f"module's, such as {before[0][0].name}. Pass a mapping"
            )
        )


def _holds_empty(value: Any) -> bool:
    values = value.values() if isinstance(value, dict) else value
    items = values if isinstance(value, dict | list | tuple) else [value]
    return any(isinstance(each, torch.Tensor) and each.is_meta for each in items)


def _warn_of_empty_attributes(root: torch.nn.Module) -> None:
    """Some operators, such as `add_`, silently ignore an operand on the meta device."""
    for path, module in root.named_modules():
        for key, value in vars(module).items():
            computed = any(f"{key}_{part}" in private.parameters(module) for part in ("v", "orig"))
            if _holds_empty(value) and not computed:
                warn_once(
                    f"{f'{path}.{key}'.lstrip('.')} is still on the meta device, as it is neither "
                    "a parameter nor a buffer. Give it its values, or build the module under "
                    "accelerate.init_empty_weights()"
                )
                return


def _substitute(
    module: torch.nn.Module, stored: dict[str, Any], dtype: torch.dtype | None, source: Source
) -> None:
    if any(member.name not in stored for member in members_of(module)) and hasattr(
        module, "tie_weights"
    ):
        module.tie_weights()  # type: ignore[operator]  # building on the meta device can break ties
    fitter = _Fitter(module, dtype, source)
    with contextlib.ExitStack() as hooks:
        for each in module.modules():
            if not isinstance(each, torch.jit.ScriptModule):
                hooks.enter_context(state_loading.before_loading(each, fitter.fit))
            elif any(tensor.is_meta for tensor in each.state_dict().values()):
                raise UnsupportedError(
                    "TorchScript needs its weights in memory. Build that part on the CPU, or "
                    "attach the Python module"
                )
        errors = state_loading.load_leniently(module, stored)
    if errors:
        raise CheckpointError(_core.escape(f"{source}: {' '.join(' '.join(errors).split())}"))
    missing = [member for member in members_of(module) if member.tensor.is_meta]
    for member in missing[:]:
        if member.key == "num_batches_tracked":  # only training uses it
            member.table[member.key] = torch.zeros_like(member.tensor, device="cpu")
            missing.remove(member)
    _refuse_missing(missing, stored, source)


class _Fitter:
    """Makes each stored tensor what a copy into its parameter would be, for that to be assigned."""

    def __init__(self, root: torch.nn.Module, dtype: torch.dtype | None, source: Source) -> None:
        self._root, self._dtype, self._source = root, dtype, source
        # By the id of a tensor that a module has or had: it, the first in its place, and the ties.
        self._places: dict[int, tuple[torch.Tensor, torch.Tensor, list[Member]]] = {}
        for member in members_of(root):
            tensor = member.tensor
            self._places.setdefault(id(tensor), (tensor, tensor, []))[2].append(member)

    def fit(self, module: torch.nn.Module, state: dict[str, Any], prefix: str) -> None:
        if isinstance(extra := state.get(f"{prefix}_extra_state"), StreamedTensor):
            state[f"{prefix}_extra_state"] = edit.read(extra)
        for key, now in (*private.parameters(module).items(), *private.buffers(module).items()):
            name = prefix + key
            stored = state.get(name)
            if now is None or not torch.is_tensor(stored) or key in private.unsaved_buffers(module):
                continue
            _, empty, ties = self._places.get(id(now), (now, now, []))
            dtype = _dtype_for(self._root, name, empty, self._dtype)
            tensor = state[name] = _fitted(stored, empty, dtype, f"{self._source}: {name}")
            self._places[id(tensor)] = tensor, empty, ties
            # Of tied names that are all stored, the last wins.
            for member in ties:
                member.table[member.key] = tensor


def _dtype_for(
    module: torch.nn.Module, name: str, empty: torch.Tensor, dtype: torch.dtype | None
) -> torch.dtype:
    if dtype is None or not empty.is_floating_point():
        return empty.dtype
    kept = objects.modules_kept_in_fp32(module, dtype)
    return torch.float32 if any(f".{part}." in f".{name}." for part in kept) else dtype


def _fitted(
    stored: torch.Tensor, empty: torch.Tensor, dtype: torch.dtype, label: str
) -> torch.Tensor:
    stored = shapes.restore(stored, empty.shape)
    if stored.shape != empty.shape:
        raise CheckpointError(
            _core.escape(
                f"{label} has the shape {list(stored.shape)}, but the module needs "
                f"{list(empty.shape)}. Check the module's config, or the mapping"
            )
        )
    tensor = _laid_out_like(stored.to(dtype), empty)
    if isinstance(tensor, StreamedTensor):
        tensor._weight.align()
    if ranks.is_distributed(empty):
        tensor = ranks.placed_like(tensor, empty)
    if isinstance(empty, torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, empty.requires_grad)
        if _has_own_class(empty) and isinstance(tensor, StreamedTensor):
            subclasses.install()
            subclasses.recast(tensor, type(empty))
    vars(tensor).update({**vars(empty), **vars(tensor)})
    return tensor


def _has_own_class(empty: torch.Tensor) -> bool:
    """A subclass of the program's own, whose methods the module may call."""
    is_other = isinstance(empty, StreamedTensor) or torch.nn.parameter.is_lazy(empty)
    return torch.nn.Parameter in type(empty).__mro__[1:] and not is_other


def _laid_out_like(tensor: torch.Tensor, empty: torch.Tensor) -> torch.Tensor:
    """Kernels are chosen by a weight's strides, such as those of channels_last."""
    if empty.is_contiguous() or ranks.is_distributed(empty):
        return tensor.contiguous()
    order = sorted(range(empty.dim()), key=empty.stride, reverse=True)
    return tensor.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])


def _refuse_missing(missing: list[Member], stored: dict[str, Any], source: Source) -> None:
    lacking = [member for member in missing if member.is_saved]
    if lacking and lacking[0].name in stored:
        raise UnsupportedError(
            _core.escape(
                f"{source}: the module's own loading code leaves {lacking[0].name} on the meta "
                "device. Have it call super()._load_from_state_dict, or assign the weight"
            )
        )
    if lacking:
        others = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
        example = f" (it has names such as {next(iter(stored))})" if stored else ""
        raise CheckpointError(
            _core.escape(
                f"{source}: it lacks {lacking[0].name}{others}{example}. Pass a mapping, or give "
                "such weights their values before attach"
            )
        )
    if missing:
        raise ArgumentError(
            f"The buffer {_core.escape(missing[0].name)} is on the meta device, and no checkpoint "
            "stores it. Build the module under accelerate.init_empty_weights(), which keeps "
            "buffers, or use tensorweir.load"
        )
