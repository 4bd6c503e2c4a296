"""Has a model with plain weights whole on a device, for the length of a block."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from tensorweir import _core
from tensorweir._errors import ArgumentError, BudgetError
from tensorweir._offload.offload import Home, home_of
from tensorweir._offload.storages import Extent, extents, rebind
from tensorweir._options import Options
from tensorweir._runtime.link import Link, link_for
from tensorweir._weights.members import members_of, modules_of
from tensorweir._weights.tensor import StreamedTensor

Model = TypeVar("Model")

_CHUNK_BYTES = 8 << 20


@dataclass
class _Staged:
    extent: Extent
    home: Home | None
    host: list[torch.Tensor]  # each storage's bytes
    offsets: list[int]
    memory: torch.Tensor  # the extent on the device, padded to whole words


class _Checksums:
    """Finds edits on the device, since no counter sees those made by `.data` or by a kernel.

    A chunk's sum weighs each 32-bit word by a random 64-bit number, so that an edit goes unseen
    with a chance of at most 2^-32.
    """

    def __init__(self, staged: list[_Staged]) -> None:
        self._memories = [each.memory for each in staged]
        self._seed = torch.Generator().seed()
        self._before = self._take()

    def _take(self) -> torch.Tensor:
        first = self._memories[0]
        words = min(max(map(len, self._memories)), _CHUNK_BYTES) // 4
        generator = torch.Generator(first.device).manual_seed(self._seed)
        factors = first.new_empty(words, dtype=torch.int64)
        factors.random_(-(1 << 63), None, generator=generator)
        chunks = (c for memory in self._memories for c in memory.view(torch.int32).split(words))
        return torch.stack([(chunk * factors[: len(chunk)]).sum() for chunk in chunks])

    def edited(self) -> list[list[int]]:
        """For each extent, the offsets of the chunks that have changed."""
        changed = iter((self._take() != self._before).tolist())
        return [
            [at for at in range(0, len(memory), _CHUNK_BYTES) if next(changed)]
            for memory in self._memories
        ]


def _send(moving: list[Extent], link: Link) -> list[_Staged]:
    try:
        memories = [link.allocate(-(-extent.bytes // 4) * 4) for extent in moving]
    except torch.OutOfMemoryError as error:
        total = sum(extent.bytes for extent in moving)
        raise BudgetError(
            f"staging needs {_core.format_size(total)} ({total} bytes) on {link.device}, which "
            "has less free. Stream the model instead, with offload(model, device=...)"
        ) from error.with_traceback(None)
    staged = []
    for extent, memory in zip(moving, memories, strict=True):
        offsets, host = map(list, zip(*extent.parts(), strict=True))
        for offset, values in zip(offsets, host, strict=True):
            link.copy(memory[offset : offset + len(values)], values)
        staged.append(_Staged(extent, home_of(extent), host, offsets, memory))
    link.finish()
    return staged


def _write_back(staged: _Staged, chunks: list[int]) -> None:
    for at in chunks:
        for offset, values in zip(staged.offsets, staged.host, strict=True):
            first, end = max(at, offset), min(at + _CHUNK_BYTES, offset + len(values))
            if first < end:
                values[first - offset : end - offset].copy_(staged.memory[first:end])
        if home := staged.home:
            home.spill.flush(home.offset + at, min(_CHUNK_BYTES, home.bytes - at))


def _point_at_device(staged: _Staged) -> None:
    whole = staged.memory.untyped_storage()
    for storage, offset in zip(staged.extent.storages, staged.offsets, strict=True):
        rebind(storage, whole if storage.bytes == len(whole) else whole[offset:][: storage.bytes])


def _point_at_host(staged: _Staged) -> None:
    for storage, values in zip(staged.extent.storages, staged.host, strict=True):
        # One that was given other memory in the block keeps those values.
        storage.tensors = [
            each for each in storage.tensors if each.untyped_storage().data_ptr() == storage.address
        ]
        rebind(storage, values.untyped_storage())


def _tensors(model: Any) -> list[torch.Tensor]:
    return [member.local for root in modules_of(model).values() for member in members_of(root)]


@contextlib.contextmanager
def stage(model: Model, device: torch.device | str | int) -> Iterator[Model]:
    """Has a module or a pipeline on `device` inside the block, and on its host weights after it.

    Tensors stay the same objects, with their ties and views. Only what was edited is copied back.
    """
    link = link_for(Options.take({"device": device}))
    if link and any(isinstance(tensor, StreamedTensor) for tensor in _tensors(model)):
        raise ArgumentError(
            "stage() takes a model with plain weights, such as offload() leaves. This one streams "
            "its weights: use model.to(device)"
        )
    moving = [extent for extent in extents(model) if extent.device.type == "cpu"]
    if link is None or not moving:
        yield model
        return
    elsewhere = [tensor for tensor in _tensors(model) if not tensor.is_cpu]
    with torch.inference_mode(False):
        staged = _send(moving, link)
        checksums = _Checksums(staged)
    try:
        for each in staged:
            _point_at_device(each)
        yield model
    finally:
        # If this fails, the model stays on the device, and so keeps its edits.
        with torch.inference_mode(False):
            for each, chunks in zip(staged, checksums.edited(), strict=True):
                _write_back(each, chunks)
        for each in staged:
            _point_at_host(each)
        stay = set(map(id, elsewhere))
        for tensor in _tensors(model):
            if tensor.device == link.device and id(tensor) not in stay:
                tensor.data = tensor.data.cpu()
