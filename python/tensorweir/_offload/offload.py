"""Moves the weights of a built model into spill files."""

import weakref
from collections import Counter
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from tensorweir import _core
from tensorweir._errors import ArgumentError, BudgetError
from tensorweir._limits import trim_heap
from tensorweir._offload.storages import Extent, extents, rebind
from tensorweir._options import Options, refuse_unknown
from tensorweir._runtime.bind import bind
from tensorweir._weights.members import members_of, modules_of
from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import SMALL_BYTES, STEP_BYTES, Weight

Model = TypeVar("Model")

# A weight keeps its address modulo this, since some BLAS results depend on it.
_ALIGNMENT = 64
# A weight of this size gets a file of its own, whose space returns when the weight is replaced.
# Smaller ones share a file, since a process can have only about 65,000 mappings.
_OWN_FILE_BYTES = 16 << 20
_PROBE_BYTES = 4096


@dataclass(frozen=True)
class Home:
    """Where an extent lies in a spill file."""

    spill: _core.Spill
    offset: int
    bytes: int
    written: int


# With each home, the storage's address: `share_memory_` moves a storage elsewhere.
_HOMES: MutableMapping[torch.UntypedStorage, tuple[Home, int]] = weakref.WeakKeyDictionary()


def offload(model: Model, **options: Any) -> Model:
    """Moves the parameters and buffers of a module or a pipeline into spill files.

    They stay the same objects: plain, writable CPU tensors with their ties, views and strides.
    Those on the meta device become zeros, for a loader to fill. Those that are in spill files
    already have their edits written out. If the disk is too small, `BudgetError` is raised before
    anything has moved. Only if `device` names a GPU are the weights then streamed to it.
    """
    streams = options.get("device") is not None
    settings = Options.take(options)
    refuse_unknown("offload", options)
    if not modules_of(model):
        raise ArgumentError(
            f"offload() takes a torch.nn.Module or a pipeline, and {type(model).__name__} holds "
            "no module in `components`"
        )
    moving: list[Extent] = []
    empty: list[Extent] = []
    for extent in extents(model):
        if home := home_of(extent):
            home.spill.flush(home.offset, home.bytes)
        else:
            (moving if extent.bytes else empty).append(extent)
    _move_all(moving, _reserve(moving, settings))
    for extent in empty:
        for storage in extent.storages:
            rebind(storage, torch.UntypedStorage(0, device="cpu"))
    if streams and settings.device.type != "cpu":
        _stream_to_device(model, settings)
    return model


def _stream_to_device(model: Any, options: Options) -> None:
    """Swaps the large tensors of an offloaded model for streamed ones on the same files."""
    members = [
        member for name, root in modules_of(model).items() for member in members_of(root, name)
    ]
    before = [member.tensor for member in members]
    streamed: dict[int, torch.Tensor] = {}
    for extent in extents(model):
        home = home_of(extent)
        if home is None or extent.bytes <= SMALL_BYTES:
            continue
        weight = Weight(None, options, "")
        weight.count, weight.spill = home.bytes, home.spill
        weight.home = bytes_in(home.spill, home.offset, home.bytes)
        for storage in extent.storages:
            for tensor in storage.tensors:
                offset = (storage.address - extent.address) // tensor.itemsize
                geometry = tensor.shape, tensor.stride(), offset + tensor.storage_offset()
                twin: torch.Tensor = StreamedTensor(weight, *geometry, tensor.dtype, tensor.device)
                if isinstance(tensor, torch.nn.Parameter):
                    twin = torch.nn.Parameter(twin, tensor.requires_grad)
                vars(twin).update(vars(tensor))
                streamed[id(tensor)] = twin
    try:
        for member in members:
            member.table[member.key] = streamed.get(id(member.tensor), member.tensor)
        bind(model, options, again=True)
    except BaseException:
        for member, tensor in zip(members, before, strict=True):
            member.table[member.key] = tensor
        raise


def offloaded(model: Any) -> Counter[str]:
    """What `offload` adds to a model's `stats`."""
    homes = set(filter(None, map(home_of, extents(model))))
    return Counter(
        backed=sum(home.bytes for home in homes), bytes_written=sum(home.written for home in homes)
    )


def home_of(extent: Extent) -> Home | None:
    for storage in extent.storages:
        home, address = _HOMES.get(storage.tensors[0].untyped_storage(), (None, 0))
        if home and address == storage.address:
            return home
    return None


def _reserve(moving: list[Extent], options: Options) -> list[tuple[_core.Spill, int]]:
    """A file and an offset for each extent."""
    sizes = [0]  # the shared file comes first
    spots = []
    for extent in moving:
        if extent.bytes >= _OWN_FILE_BYTES:
            sizes.append(0)
        file = len(sizes) - 1 if extent.bytes >= _OWN_FILE_BYTES else 0
        offset = sizes[file] + (extent.address - sizes[file]) % _ALIGNMENT
        spots.append((file, offset))
        sizes[file] = offset + extent.bytes
    spills = {}
    try:
        for file, size in enumerate(sizes):
            if size:
                spills[file] = options.spill(size, "Offloading")
    except BudgetError as error:
        spills.clear()  # or the traceback would keep the disk full
        total = sum(sizes)
        raise BudgetError(
            f"cannot offload {_core.format_size(total)} ({total} bytes) of weights, so none has "
            f"moved. {error}"
        ) from None
    return [(spills[file], offset) for file, offset in spots]


def _move_all(moving: list[Extent], spots: list[tuple[_core.Spill, int]]) -> None:
    unflushed: set[_core.Spill] = set()
    pending = 0

    def settle() -> None:
        """Makes the copies reclaimable, and returns the originals, which glibc would keep."""
        nonlocal pending
        while unflushed:
            spill = unflushed.pop()
            spill.flush(0, spill.bytes)
        trim_heap()
        pending = 0

    def copy(extent: Extent, spill: _core.Spill, offset: int) -> int:
        nonlocal pending
        written = 0
        for start, values in extent.parts():
            target = bytes_in(spill, offset + start, len(values))
            for to, step in zip(target.split(STEP_BYTES), values.split(STEP_BYTES), strict=True):
                # The file is zeros already, and so is memory from `torch.empty` that is untouched.
                if step[:_PROBE_BYTES].max() or step.max():
                    to.copy_(step)
                    unflushed.add(spill)
                    written += len(step)
                    pending += len(step)
                if pending >= STEP_BYTES:
                    settle()
        return written

    for extent, (spill, offset) in zip(moving, spots, strict=True):
        written = 0 if extent.device.type == "meta" else copy(extent, spill, offset)
        home = Home(spill, offset, extent.bytes, written)
        for storage in extent.storages:
            start = offset + storage.address - extent.address
            to = bytes_in(spill, start, storage.bytes).untyped_storage()
            rebind(storage, to)
            _HOMES[to] = home, to.data_ptr()
    settle()


def bytes_in(spill: _core.Spill, offset: int, size: int) -> torch.Tensor:
    return torch.frombuffer(spill, dtype=torch.uint8, offset=offset, count=size)
