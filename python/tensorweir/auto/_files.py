"""`torch.load` and `safe_open`, which leave a model's weights unread and read all else as usual."""

import contextlib
import functools
import io
import mmap
import os
import sys
import threading
import zipfile
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from tensorweir import _core
from tensorweir._dtypes import dtype_named, name_of
from tensorweir._errors import Error
from tensorweir._loading import pickles
from tensorweir._loading.pickles import Foreign, Stored
from tensorweir._upstream import objects, private
from tensorweir._weights.tensor import StreamedTensor
from tensorweir.auto import _placement, _scale

Original = Callable[..., Any]

# Their models come through `from_pretrained`. Their other files are adapters and training state.
_FRAMEWORKS = ("diffusers", "peft", "transformers")
_READERS = ("safetensors", "tensorweir", "torch")
_MAX_PICKLE_BYTES = 16 << 20  # a state dict's has about 150 bytes a tensor
_MAP_NORESERVE = 0x4000  # or the kernel refuses a file that is larger than RAM


class _Reading(threading.local):
    path: str | None = None


_reading = _Reading()


def _is_for_a_framework() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _READERS:
            return package in _FRAMEWORKS
        frame = frame.f_back
    return False


def _path_of(source: Any) -> str | None:
    """Of a regular file, named or open."""
    with contextlib.suppress(OSError, TypeError, ValueError):
        if type(getattr(source, "raw", source)) is io.FileIO:  # as fsspec's is, for Lightning
            is_whole = source.tell() == 0
            if not (is_whole and os.path.samestat(os.fstat(source.fileno()), os.stat(source.name))):
                return None
            source = source.name
        if os.path.isfile(path := os.fsdecode(source)):
            return path
    return None


def _on(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor if device.type == "cpu" else tensor.to(device)


def torch_load(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Notes the file for `unpickle`, which `original` calls once it has made its checks."""
    source = args[0] if args else kwargs.get("f")
    is_shared = torch.serialization.get_default_mmap_options() == mmap.MAP_SHARED
    is_meta = str(args[1] if len(args) > 1 else kwargs.get("map_location")) == "meta"
    path = None if is_shared or is_meta or _is_for_a_framework() else _path_of(source)
    if isinstance(source, io.BytesIO) and not is_meta:
        size = len(source.getvalue())  # `getbuffer` would copy the bytes that it was made from
        _scale.report_file("torch.load", size, "they come from memory")
    elif path and isinstance(source, io.IOBase) and source.writable():
        _scale.report_file(path, os.path.getsize(path), "the file is open for writing")
        path = None
    elif path and not path.endswith(".safetensors"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if file.read(2) != b"PK":
                _scale.report_file(path, os.path.getsize(path), "it has the format of PyTorch 1.5")
    outer, _reading.path = _reading.path, path
    try:
        return original(*args, **kwargs)
    finally:
        _reading.path = outer


def script_load(original: Original, *args: Any, **kwargs: Any) -> Any:
    if path := _path_of(args[0] if args else kwargs.get("f")):
        _scale.report_file(path, os.path.getsize(path), "TorchScript needs them in memory")
    return original(*args, **kwargs)


def from_bytes(original: Original, data: bytes) -> Any:
    if not _is_for_a_framework():
        _scale.report_file("safetensors.torch.load", len(data), "they come from memory")
    return original(data)


def _containers(root: Any) -> Iterator[tuple[Any, bool]]:
    """Each dict, list and tuple, and whether it lies in an optimiser's state.

    A module counts as the dict of its attributes.
    """
    seen, waiting = set(), [(root, False)]
    while waiting:
        value, is_excluded = waiting.pop()
        if isinstance(value, torch.nn.Module):
            value = vars(value)
        elif isinstance(value, Foreign) and objects.tables_in(value.state):
            value = value.state
        if isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            yield value, is_excluded
            items = dict.items(value) if isinstance(value, dict) else enumerate(value)
            waiting += [
                (each, is_excluded or bool(isinstance(key, str) and _scale.NOT_WEIGHTS.search(key)))
                for key, each in items
                if isinstance(each, dict | list | tuple | torch.nn.Module | Foreign)
            ]


def _weights_in(contents: Any) -> dict[str, tuple[str, Stored]]:
    """By their storages' keys, those storages that nothing but weights use."""
    weights: dict[str, tuple[str, Stored]] = {}
    others = set()
    containers = list(_containers(contents))
    tables = {id(table) for each, _ in containers for table in objects.tables_in(each)}
    for container, is_excluded in containers:
        items = container.items() if isinstance(container, dict) else enumerate(container)
        tensors = {name: each for name, each in items if isinstance(each, Stored)}
        shapes = {name: each.shape for name, each in tensors.items() if isinstance(name, str)}
        is_state_dict = objects.has_module_versions(container) or id(container) in tables
        names = set(
            () if is_excluded else _scale.weights_among(shapes, is_state_dict=is_state_dict)
        )
        for name, tensor in tensors.items():
            if name in names:
                weights.setdefault(tensor.key, (name, tensor))
            else:
                others.add(tensor.key)
    return {key: each for key, each in weights.items() if key not in others}


class _Archive:
    """Gives PyTorch's unpickler its storages, as the mapping of `mmap=True` would.

    A weight's is a mapping that nothing reads, unless a pickled class does as it is rebuilt.
    """

    def __init__(self, path: str, reader: Any, mapping: Any, map_location: Any) -> None:
        self._reader, self._theirs = reader, mapping
        self._restore = private.restore_location(map_location)
        self._records: dict[int, str] = {}
        self._unread: dict[int, StreamedTensor] = {}  # by offset
        self._lent: dict[torch.UntypedStorage, StreamedTensor] = {}
        self.bytes = 0
        with zipfile.ZipFile(path) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
            raise ValueError("it is compressed")
        if "byteorder" in entries and reader.get_record("byteorder") != b"little":
            raise ValueError("it is big-endian")
        is_small = entries["data.pkl"].file_size <= _MAX_PICKLE_BYTES
        if not (is_small and _scale.may_name_weights(pickled := reader.get_record("data.pkl"))):
            raise ValueError("it holds no state dict")
        contents, sizes = pickles.load(io.BytesIO(pickled), _MAX_PICKLE_BYTES)
        offsets = {key: reader.get_record_offset(f"data/{key}") for key in sizes}
        self._records = {offset: f"data/{key}" for key, offset in offsets.items()}
        weights = {
            key: each
            for key, each in _weights_in(contents).items()
            if _scale.LEAST_BYTES <= sizes[key] == entries[f"data/{key}"].file_size
        }
        if not _scale.is_worth_streaming(path, sum(sizes[key] for key in weights)):
            raise ValueError("it holds no state dict")
        described = []
        for key, (_, tensor) in weights.items():
            count = sizes[key] // tensor.dtype.itemsize
            shape = tensor.shape if tensor.is_contiguous and tensor.span == count else (count,)
            described.append((path, key, name_of(tensor.dtype), shape, offsets[key]))
        recipes = _core.Checkpoint.describe(path, described).recipes(layout="none")
        options = _scale.options()
        for key, (name, _) in weights.items():
            unread = self._unread[offsets[key]] = StreamedTensor.of(recipes[key], options, name)
            self.bytes += sizes[key]
            if mapping is None:
                unread._weight.align()
        with open(path, "rb") as file:
            access = mmap.PROT_READ | mmap.PROT_WRITE
            self._file = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE, access)

    def __getitem__(self, extent: slice) -> torch.UntypedStorage:
        offset, size = extent.start, extent.stop - extent.start
        if offset in self._unread:
            values = torch.frombuffer(self._file, dtype=torch.uint8, offset=offset, count=size)
            self._lent[values.untyped_storage()] = self._unread[offset]
            return values.untyped_storage()
        if self._theirs is not None:
            return self._theirs[extent]
        name = self._records[offset]
        return self._reader.get_storage_from_record(name, size, torch.uint8).untyped_storage()

    def restore(self, storage: torch.UntypedStorage, location: str) -> Any:
        """Serves as `map_location`."""
        if storage not in self._lent:
            return self._restore(storage, location)
        device = self._restore(torch.UntypedStorage(0, device="cpu"), location).device
        self._lent[storage] = _on(self._lent[storage], device)  # type: ignore[assignment]
        return storage

    def substitute(self, result: Any) -> bool:
        """Makes streamed tensors of those on the mapping. False if some cannot be found."""
        users: dict[torch.UntypedStorage, dict[int, torch.Tensor]] = {s: {} for s in self._lent}
        for container, _ in _containers(result):
            for each in dict.values(container) if isinstance(container, dict) else container:
                if type(each) in (torch.Tensor, torch.nn.Parameter) and private.has_storage(each):
                    users.get(each.untyped_storage(), {})[id(each)] = each
        for storage, tensors in users.items():
            unread = self._lent[storage]
            if private.storage_users(private.storage_id(storage)) > len(tensors) + 1:
                return False
            for tensor in tensors.values():
                if type(unread) is not StreamedTensor:  # on the meta device
                    return False
                weight, device = unread._weight, unread.device
                objects.become(tensor, StreamedTensor.standing_for(tensor, weight, device))
                if type(tensor) is not StreamedTensor:
                    return False
        return True


def unpickle(original: Original, reader: Any, map_location: Any, *args: Any, **kwargs: Any) -> Any:
    path, _reading.path = _reading.path, None
    if path and (size := os.path.getsize(path)) > _scale.LEAST_BYTES:
        mapping = kwargs.get("overall_storage")
        try:
            archive = _Archive(path, reader, mapping, map_location)
        except Exception as error:  # PyTorch may know the file, or else words the fault
            _scale.report_file(path, size, str(error))
        else:
            _scale.report_file(path, size - archive.bytes, "they are not in its state dict")
            _placement.expect_weights()
            ours = kwargs | {"overall_storage": archive}
            try:
                result = original(reader, archive.restore, *args, **ours)
            except RuntimeError as error:
                if not str(error).startswith("Callable map_location"):
                    raise
                _scale.report_file(path, size, "some are of a tensor subclass")
            else:
                if archive.substitute(result):
                    return result
                _scale.report_file(path, size, "a pickled object shares their memory")
    return original(reader, map_location, *args, **kwargs)


class _Slice:
    def __init__(self, theirs: Any, tensor: Callable[[], torch.Tensor]) -> None:
        self._theirs, self._tensor = theirs, tensor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._tensor()[index]


class _File:
    """safetensors' own open file, but for the weights."""

    def __init__(self, theirs: Any, weights: dict[str, Callable[[], torch.Tensor]]) -> None:
        self.theirs, self._weights = theirs, weights

    def __getattr__(self, name: str) -> Any:
        return getattr(self.theirs, name)

    def __enter__(self) -> "_File":
        self.theirs.__enter__()
        return self

    def __exit__(self, *raised: object) -> None:
        self._weights = {}
        self.theirs.__exit__(*raised)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._weights[name]() if name in self._weights else self.theirs.get_tensor(name)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self.theirs.offset_keys()}

    def get_slice(self, name: str) -> Any:
        theirs = self.theirs.get_slice(name)
        return _Slice(theirs, self._weights[name]) if name in self._weights else theirs


def _recipes_of_weights(path: str, theirs: Any) -> dict[str, _core.Recipe]:
    parts = {name: theirs.get_slice(name) for name in theirs.offset_keys()}
    names = _scale.weights_among({name: part.get_shape() for name, part in parts.items()})
    stored = _core.Checkpoint.open(path).recipes(layout="none") if names else {}
    return {
        name: recipe
        for name in names
        if (recipe := stored.get(name))
        and recipe.bytes >= _scale.LEAST_BYTES
        and (recipe.dtype, list(recipe.shape)) == (parts[name].get_dtype(), parts[name].get_shape())
        and torch.Size(recipe.shape).numel() * dtype_named(recipe.dtype).itemsize == recipe.bytes
    }


def safe_open(
    original: Original, filename: Any, framework: str, device: Any = "cpu", **kwargs: Any
) -> Any:
    path = _path_of(filename)
    if path is None or framework not in ("pt", "torch", "pytorch") or _is_for_a_framework():
        return original(filename, framework, device, **kwargs)
    size, is_mapped = os.path.getsize(path), kwargs.get("backend", "mmap") == "mmap"
    if size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
        kwargs["backend"] = "pread"  # the kernel would refuse its private mapping
    theirs = original(filename, framework, device, **kwargs)
    try:
        recipes = _recipes_of_weights(path, theirs) if size > _scale.LEAST_BYTES else {}
    except Error as error:
        _scale.report_file(path, size, str(error))
        return theirs
    if not _scale.is_worth_streaming(path, sum(recipe.bytes for recipe in recipes.values())):
        return theirs
    _placement.expect_weights()
    options, target = _scale.options(), torch.device(device or "cpu")
    mapped: dict[str, StreamedTensor] = {}  # two tensors on one mapping see each other's edits

    def unread(name: str) -> torch.Tensor:
        tensor = StreamedTensor.of(recipes[name], options, name)
        if is_mapped:
            tensor = mapped.setdefault(name, tensor).viewed_like(tensor)
        else:
            tensor._weight.align()
        return _on(tensor, target)

    return _File(theirs, {name: functools.partial(unread, name) for name in recipes})
