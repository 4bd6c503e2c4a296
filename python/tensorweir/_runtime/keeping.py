"""Moves the tensors that a quantisation library makes to spill files, a module at a time.

Libraries make them as they load, and some again in the first pass, to suit their kernels.
"""

import ctypes
import dataclasses
import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from tensorweir import _core
from tensorweir._limits import is_half_full, trim_heap
from tensorweir._options import Options
from tensorweir._runtime.link import link_for
from tensorweir._upstream import objects, private
from tensorweir._weights import assigned, forks, subclasses
from tensorweir._weights.members import own_members, own_tensors
from tensorweir._weights.parts import is_foreign, watched
from tensorweir._weights.running import new_lock
from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import SMALL_BYTES, Weight

# Scales are small, but a tenth of a model. They share files, since mappings are limited.
_LEAST_BYTES = 32 << 10
_SHARED_FILE_BYTES = 8 << 20
_ALIGNMENT = 64
_M_MMAP_THRESHOLD = -3

_libc = ctypes.CDLL(None)
_lock = new_lock()
pending: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # changed since they were last kept


class Keeper:
    """One model's."""

    def __init__(self, options: Options, engine: Any = None) -> None:
        self.options = options
        self.engine = engine  # none until the model has a plan
        self._shared: _core.Spill | None = None
        self._used = self._kept = 0

    def keep(self, module: nn.Module) -> None:
        if not any(member.is_saved for member in own_members(module)):
            return  # it has no weights, but perhaps a table of positions
        owners: dict[torch.UntypedStorage, Weight] = {}
        plain: dict[torch.UntypedStorage, list[torch.Tensor]] = {}
        for tensor in {id(each): each for each in own_tensors(module)}.values():
            if isinstance(tensor, StreamedTensor):
                weight = tensor._weight
                if weight.recipe is None and (values := weight.lasting) is not None:
                    owners[values.untyped_storage()] = weight
            elif _has_memory(tensor):
                plain.setdefault(tensor.untyped_storage(), []).append(tensor)
        for storage in owners | plain:
            if storage.nbytes() >= _LEAST_BYTES:
                self._move(storage, owners.get(storage), plain.get(storage, []))

    def _move(
        self, storage: torch.UntypedStorage, weight: Weight | None, tensors: list[torch.Tensor]
    ) -> None:
        if not (weight and weight.spill):
            users = [*tensors, weight.lasting] if weight else tensors
            if not (self._may_move(storage, weight) and _are_all(users, storage)):
                return
            spill, offset = self._room_for(storage.nbytes())
            weight = weight or self._weight_on(tensors[0])
            assigned.keep_in_place(weight)
            weight.move_into(spill, offset)
            if self.engine:
                self.engine.add(weight)
                self.engine.totals["bytes_written"] += weight.bytes
        if not weight.stays_wrapped:
            weight.stays_wrapped = True
            self._tend_heap(weight.bytes)
        for tensor in tensors:
            wrapper = StreamedTensor.standing_for(tensor, weight)
            objects.become(tensor, subclasses.recast(wrapper, type(tensor)))

    def _tend_heap(self, kept: int) -> None:
        """glibc would keep a library's large temporaries, and the engine tends only as it reads."""
        self._kept += kept
        if self._kept > _core.limits()[1] / 2:
            _libc.mallopt(_M_MMAP_THRESHOLD, SMALL_BYTES)
        trim_heap()

    def _may_move(self, storage: torch.UntypedStorage, weight: Weight | None) -> bool:
        if self.options.spill_dir is None and not is_half_full():
            return False
        if self.engine is None:
            return True
        # What the plan has made plain is on memory that PyTorch did not allocate, or is marked.
        is_new = storage.resizable() and not vars(storage).get("weight")
        return storage.device == self.engine.device and (weight is not None or is_new)

    def _weight_on(self, tensor: torch.Tensor) -> Weight:
        options = dataclasses.replace(self.options, device=tensor.device)
        weight = Weight(None, options, "a quantised weight")
        weight.link = self.engine.link if self.engine else link_for(options)
        weight.share(tensor)
        return weight

    def _room_for(self, size: int) -> tuple[_core.Spill, int]:
        if size > SMALL_BYTES:
            return self._new_file(size), 0
        if self._shared is None or self._used + size > _SHARED_FILE_BYTES:
            self._shared, self._used = self._new_file(_SHARED_FILE_BYTES), 0
        offset = self._used
        self._used += size + -size % _ALIGNMENT
        return self._shared, offset

    def _new_file(self, size: int) -> _core.Spill:
        spill = self.options.spill(size, "Holding what a quantisation library has made")
        forks.watch(spill)
        return spill


def _has_memory(tensor: torch.Tensor) -> bool:
    return not (
        private.has_dispatch(tensor)
        or nn.parameter.is_lazy(tensor)
        or tensor.layout != torch.strided
        or tensor.is_meta
        or tensor.is_quantized
    )


def _are_all(tensors: list[Any], storage: torch.UntypedStorage) -> bool:
    """False while another tensor or a graph uses the memory, which would be left behind."""
    if any(
        each.grad_fn or (each.requires_grad and private.tensor_users(each) > 1) for each in tensors
    ):
        return False
    bases = [base for each in tensors if (base := private.base(each)) is not None]
    known = {id(each) for each in (*tensors, *bases)}
    return private.storage_users(private.storage_id(storage)) <= len(known) + 1


def keep(modules: Iterable[nn.Module]) -> None:
    """Those of them that are watched."""
    with _lock, torch.inference_mode(False), torch.no_grad():
        for module in modules:
            pending.discard(module)
            if keeper := watched.get(module):
                keeper.keep(module)


def note_change(module: nn.Module) -> None:
    """The library has done with the modules that it changed before this one."""
    keep([each for each in pending if each is not module])
    pending.add(module)


def watch(root: nn.Module, options: Options) -> None:
    install()
    subclasses.install()
    watched.update(dict.fromkeys(root.modules(), Keeper(options)))


def follow(root: nn.Module, engine: Any) -> bool:
    """Has the new weights of a model's watched modules go to `engine`. False if it has none."""
    modules = [module for module in root.modules() if module in watched]
    watched.update(dict.fromkeys(modules, Keeper(engine.options, engine)))
    return bool(modules)


def _registering(module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
    if module not in watched and is_foreign(tensor):  # as from torchao's `quantize_`, after loading
        former = private.parameters(module).get(name)
        if isinstance(former, StreamedTensor):
            subclasses.install()
            weight = former._weight
            others = (watched[each] for each in pending if watched[each].engine is weight.engine)
            watched[module] = next(others, None) or Keeper(weight.options, weight.engine)
    if module in watched:
        note_change(module)


@functools.cache
def install() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_registering)
    nn.modules.module.register_module_buffer_registration_hook(_registering)
