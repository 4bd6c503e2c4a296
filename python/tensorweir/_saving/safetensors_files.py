"""Has safetensors write streamed tensors a chunk at a time, with no copy in a spill file."""

import json
from collections.abc import Iterator
from importlib import import_module, util
from pathlib import Path
from typing import Any

import torch

from tensorweir._dtypes import name_of
from tensorweir._errors import UnsupportedError
from tensorweir._saving import folders, in_use
from tensorweir._upstream import patches, private
from tensorweir._weights import edit
from tensorweir._weights.tensor import StreamedTensor

Tensors = dict[str, torch.Tensor]


class _Flattened(dict[str, Any]):
    """Passes from safetensors' first step to its second. If `streams`, it has no addresses."""

    tensors: Tensors
    streams: bool


def header_of(tensors: Tensors, metadata: dict[str, str] | None) -> tuple[bytes, list[str]]:
    """The header, and the names in file order: widest types first, so that all are aligned."""
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    entries: dict[str, Any] = {}
    if metadata is not None:
        if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
            raise TypeError("metadata must map strings to strings")
        entries["__metadata__"] = metadata
    end = 0
    for name in names:
        tensor = tensors[name]
        offsets = [end, end := end + tensor.nbytes]
        entries[name] = {
            "dtype": name_of(tensor.dtype),
            "shape": list(tensor.shape),
            "data_offsets": offsets,
        }
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, names


def contents_of(tensors: Tensors, header: bytes, names: list[str]) -> Iterator[memoryview]:
    yield memoryview(header)
    for name in names:
        for chunk in edit.chunks(tensors[name]):
            yield chunk.numpy().data


def _can_write(tensors: Tensors) -> bool:
    try:
        return all(edit.is_dense(each) and name_of(each.dtype) for each in tensors.values())
    except UnsupportedError:
        return False


def _to_file(original: Any) -> Any:
    def write(flattened: Any, filename: Any, metadata: dict[str, str] | None = None) -> None:
        if not isinstance(flattened, _Flattened):
            in_use.spare(filename)  # before 0.8, safetensors cuts the file
            return original(flattened, filename, metadata=metadata)
        tensors = flattened.tensors
        if not (flattened.streams or (folders.is_at_stake(filename) and _can_write(tensors))):
            return original(flattened, filename, metadata=metadata)
        header, names = header_of(tensors, metadata)
        size = len(header) + sum(tensor.nbytes for tensor in tensors.values())
        with folders.writing(Path(filename), size) as file:
            for chunk in contents_of(tensors, header, names):
                file.write(chunk)

    return write


def _to_bytes(original: Any) -> Any:
    def join(flattened: Any, metadata: dict[str, str] | None = None) -> bytes:
        if not (isinstance(flattened, _Flattened) and flattened.streams):
            return original(flattened, metadata=metadata)
        return b"".join(contents_of(flattened.tensors, *header_of(flattened.tensors, metadata)))

    return join


def _unless_streamed(flatten: Any) -> Any:
    def route(tensors: Any, *args: Any) -> _Flattened:
        values = tensors.values() if isinstance(tensors, dict) else ()
        streams = any(isinstance(tensor, StreamedTensor) for tensor in values)
        for tensor in values:
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and private.has_storage(tensor):
                in_use.check_source(tensor.untyped_storage())
        addressed = tensors
        if streams:
            private.check_for_save(tensors)
            addressed = {name: each for name, each in tensors.items() if not each.is_contiguous()}
        flattened = _Flattened(flatten(addressed, *args))
        flattened.tensors, flattened.streams = tensors, streams
        return flattened

    return route


def install() -> None:
    """Replaces the steps of `save_file` and `save`, since programs hold those two by name."""
    if util.find_spec("safetensors"):
        import_module("safetensors")
    patches.install("write_file", _to_file)
    patches.install("write_bytes", _to_bytes)
    patches.install("flatten_for_save", _unless_streamed, otherwise="saving spills each weight")
