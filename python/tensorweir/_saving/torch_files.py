"""Has `torch.save` write streamed weights one at a time, to a file that appears whole.

Each weight is pickled with a stand-in for its storage, and read when that storage is written.
"""

import contextlib
import errno
import functools
import mmap
import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from tensorweir import _core
from tensorweir._saving import folders, in_use
from tensorweir._upstream import patches, private
from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import Weight

_MAP_NORESERVE = 0x4000
_TAGGER_PRIORITY = 9  # before PyTorch's own
_DEVICE = "tensorweir_device"


def _is_path(target: Any) -> bool:
    return isinstance(target, (str, os.PathLike))


def replacing(target: Any, size: int = 0) -> contextlib.AbstractContextManager[Any]:
    """Stands for `open(target, "wb")`, and so follows links and respects a read-only file."""
    path = Path(target)
    if path.exists() and not (path.is_file() and os.access(path.resolve().parent, os.W_OK)):
        return path.open("wb")  # a pipe, say
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(target))
    return folders.writing(path.resolve() if path.is_symlink() else path, size)


def _values(weight: Weight) -> torch.Tensor:
    """PyTorch writes a storage in one piece, so one that RAM cannot hold takes a spill file."""
    _, available, _ = _core.limits()
    if weight.held is None and weight.recipe and weight.bytes > available // 2:
        return Weight(weight.recipe, weight.options, weight.name).hold()
    return weight.read_range(0, weight.count).cpu()


class _Archive(contextlib.ExitStack):
    """Stands for PyTorch's writer, which is opened only once the pickle shows what is saved."""

    def __init__(self, open_writer: Callable[[Any], Any], target: Any) -> None:
        super().__init__()
        self._open_writer, self._target = open_writer, target
        self._stand_ins: dict[Weight, torch.Tensor] = {}
        self._weights: dict[torch.UntypedStorage, Weight] = {}

    def reduce(self, tensor: StreamedTensor, protocol: int) -> Any:
        weight = tensor._weight
        if weight.can_be_plain or (weight.held is not None and tensor.is_cpu):
            return tensor.__reduce_ex__(protocol)
        if weight not in self._stand_ins:
            untouched = mmap.mmap(-1, weight.bytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            self._stand_ins[weight] = torch.frombuffer(untouched, dtype=weight.dtype)
            storage = self._stand_ins[weight].untyped_storage()
            setattr(storage, _DEVICE, str(tensor.device))
            self._weights[storage] = weight
        plain = tensor.view_of(self._stand_ins[weight]).requires_grad_(tensor.requires_grad)
        return tensor.dressed(plain).__reduce_ex__(protocol)

    @functools.cached_property
    def _writer(self) -> Any:
        target = self._target
        if _is_path(target) and (self._weights or folders.is_at_stake(target)):
            size = sum(weight.bytes for weight in self._stand_ins)
            target = self.enter_context(replacing(target, size))
        opener = self._open_writer(target)

        def close(error: Any, *details: Any) -> None:
            """After a failed write, PyTorch's complaint at the end would hide the cause."""
            with contextlib.suppress(*([Exception] if error else [])):
                opener.__exit__(error, *details)

        self.push(close)
        return opener.__enter__()

    def write_record(self, name: str, data: Any, size: int) -> None:
        if isinstance(data, torch.UntypedStorage) and data in self._weights:
            data = _values(self._weights[data]).untyped_storage()
        self._writer.write_record(name, data, size)

    def write_record_metadata(self, name: str, size: int) -> None:
        self._writer.write_record_metadata(name, size)


def _with_stand_ins(save: Callable[..., None]) -> Callable[..., None]:
    def route(value: Any, archive: Any, pickling: Any, protocol: int, *rest: Any) -> None:
        if not isinstance(archive, _Archive):
            return save(value, archive, pickling, protocol, *rest)
        # A class is freed only by a collection, so it must not keep the archive.
        archives = [archive]

        class Pickler(pickling.Pickler):
            def reducer_override(self, each: Any) -> Any:
                if isinstance(each, StreamedTensor):
                    return archives[0].reduce(each, protocol)
                if type(each) is torch.Tensor and private.has_storage(each):
                    in_use.check_source(each.untyped_storage())
                inherited = getattr(super(), "reducer_override", None)
                return inherited(each) if inherited else NotImplemented

        try:
            return save(value, archive, SimpleNamespace(Pickler=Pickler), protocol, *rest)
        finally:
            archives.clear()

    return route


def _opening(original: Callable[..., Any]) -> Callable[..., Any]:
    """For the format that preceded zip, whose writer takes each weight through a spill file."""

    def route(target: Any, mode: str) -> Any:
        is_ours = mode == "wb" and _is_path(target) and folders.is_at_stake(target)
        return replacing(target) if is_ours else original(target, mode)

    return route


@functools.cache
def install() -> None:
    torch.serialization.register_package(
        _TAGGER_PRIORITY, lambda storage: getattr(storage, _DEVICE, None), lambda *_: None
    )
    patches.install("write_archive", _with_stand_ins)
    patches.install("open_archive", lambda original: functools.partial(_Archive, original))
    patches.install("open_pickles", _opening)
