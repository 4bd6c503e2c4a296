"""Lets a framework's own loader run, on tensors that have not been read.

Its casts, renames, joins and ties then need no imitation: they become recipes.
"""

import contextlib
import dataclasses
import functools
import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from importlib import util
from pathlib import Path
from typing import Any

import torch

from tensorweir import _core
from tensorweir._dtypes import name_of
from tensorweir._errors import CheckpointError, Error
from tensorweir._loading import gguf, quantised
from tensorweir._loading.checkpoint import open_checked, tensors_in
from tensorweir._options import Options
from tensorweir._upstream import patches
from tensorweir._weights.running import new_lock, thread

Keywords = Mapping[str, Any]

# from_pretrained changes PyTorch's defaults, so two at once are unsafe in any case.
_loading = new_lock()
_local = threading.local()


class _Slice:
    """Stands for safetensors' PySafeSlice."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._tensor[index]

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        return name_of(self._tensor.dtype)


class _File(contextlib.AbstractContextManager["_File"]):
    """Stands for safetensors' safe_open."""

    def __init__(self, path: str, tensors: dict[str, torch.Tensor]) -> None:
        self._path, self._tensors = path, tensors

    def __exit__(self, *_: object) -> None:
        pass

    def keys(self) -> list[str]:
        return sorted(self._tensors)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._tensors[name]

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._tensors[name])

    def metadata(self) -> dict[str, str]:
        return json.loads(open_checked(self._path).metadata())


@contextlib.contextmanager
def _tidied(index: Path) -> Iterator[str]:
    """The index, or a copy without the BOM or with the `metadata` that frameworks trip over."""
    text = index.read_bytes()
    try:
        contents = dict(json.loads(text))
    except (ValueError, TypeError) as error:
        cause = f"{index}: it is not a shard index ({error}). Correct it, or download it again"
        raise CheckpointError(_core.escape(cause)) from error
    if text.startswith(b"{") and isinstance(contents.get("metadata"), dict):
        yield str(index)
        return
    with tempfile.NamedTemporaryFile("w", prefix="tensorweir-", suffix=".json") as copy:
        json.dump(contents | {"metadata": contents.get("metadata") or {}}, copy)
        copy.flush()
        yield copy.name


class Loader:
    """Our versions of the functions through which frameworks read files."""

    def __init__(self, options: Options, choice: quantised.Choice, keywords: Keywords) -> None:
        self._builds_in_ram = keywords.get("low_cpu_mem_usage") is False
        self.options = options
        self.choice = choice
        self.files: list[str] = []
        self.error: Error | None = None  # the first, since some loaders only log theirs
        self.filling: dict[str, Any] = {}  # overrides how diffusers fills a model from one file
        self._shards: dict[Path, dict[str, Any]] = {}

    def _read(self, path: Any) -> dict[str, Any]:
        if not self.choice.is_raw:
            return tensors_in(path, self.options)
        if Path(path).suffix == ".gguf":
            return gguf.packed_tensors(path, self.options)
        return tensors_in(path, dataclasses.replace(self.options, layout="none"))

    def tensors(self, path: Any) -> dict[str, Any]:
        self.files.append(os.fspath(path))
        shard = self._shards.get(Path(path))
        return self._read(path) if shard is None else dict(shard)

    def safe_open(self, _original: Any, filename: Any, *_: Any, **__: Any) -> _File:
        return _File(filename, self.tensors(filename))

    def load_state_dict(self, _original: Any, checkpoint_file: Any, *_: Any, **__: Any) -> Any:
        return (
            checkpoint_file if isinstance(checkpoint_file, dict) else self.tensors(checkpoint_file)
        )

    def shard_files(self, original: Any, source: Any, index: Any, *args: Any, **kwargs: Any) -> Any:
        """Opens all shards as one, since a weight's scales may lie in another.

        That comes first where it can, before the framework words a fault less well.
        """
        local = os.path.isdir(source)
        tensors = self._read(index) if local else None
        with _tidied(Path(index)) as tidy:
            files, metadata = original(source, tidy, *args, **kwargs)
        tensors = self._read(index) if tensors is None else tensors
        homes = quantised.dealt_to_shards(tensors, metadata["weight_map"])
        shards: dict[str, dict[str, Any]] = {Path(file).name: {} for file in files}
        for name, home in homes.items():
            shards[Path(home).name][name] = tensors[name]
        self._shards |= {Path(file): shards[Path(file).name] for file in files}
        return files, metadata | {"weight_map": homes, "all_checkpoint_keys": list(homes)}

    def build_empty(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """`low_cpu_mem_usage=False` asks diffusers for layers that the checkpoint may not fill.

        It initialises none, so those that are replaced never take memory.
        """
        return contextlib.nullcontext() if self._builds_in_ram else original(*args, **kwargs)

    def never(self, *_: Any) -> bool:
        return False


# By their roles in `patches.LOADING`.
_OURS: dict[str, Callable[..., Any]] = {
    "safe_open": Loader.safe_open,
    "read_file": Loader.load_state_dict,
    "list_shards": Loader.shard_files,
    "reads_files_whole": Loader.never,
    "choose_quantiser": quantised.transformers_quantiser,
    "start_quantiser": quantised.start,
    "end_quantiser": quantised.end,
    "build_empty": Loader.build_empty,
    "read_config": quantised.diffusers_config,
    "fill_model": quantised.fill_unpadded,
    "read_gguf": gguf.checkpoint,
    "read_gguf_header": gguf.header,
    "read_gguf_tensors": gguf.state_dict,
    "unpack_gguf": gguf.without_unpacking,
}


def _routed(ours: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `ours` in a thread that is loading, and `original` in any other."""

    @functools.wraps(original, updated=())
    def route(*args: Any, **kwargs: Any) -> Any:
        loader = getattr(_local, "loader", None)
        if loader is None:
            return original(*args, **kwargs)
        try:
            return ours(loader, original, *args, **kwargs)
        except Error as error:
            loader.error = loader.error or error
            raise

    return route


def is_loading() -> bool:
    """True in a thread that is inside `lazy_tensors`."""
    return getattr(_local, "loader", None) is not None


def _frameworks() -> set[str]:
    """A pipeline imports transformers only as it loads, which would be too late to reach it."""
    if "diffusers" in sys.modules:
        return {"safetensors", "diffusers", *filter(util.find_spec, ["accelerate", "transformers"])}
    return {"safetensors", "transformers"} if "transformers" in sys.modules else set()


@contextlib.contextmanager
def lazy_tensors(
    options: Options, choice: quantised.Choice, keywords: Keywords
) -> Iterator[Loader]:
    """In the block, checkpoints that this thread loads through a framework stay unread.

    `keywords` are those that the user gave for `from_pretrained`.
    """
    loader = Loader(options, choice, keywords)
    wraps: dict[str, patches.Wrap] = {"loads_in_threads": lambda _: False}
    wraps |= {role: functools.partial(_routed, ours) for role, ours in _OURS.items()}
    with _loading, patches.loading(wraps, _frameworks()), contextlib.ExitStack() as undo:
        undo.callback(setattr, _local, "loader", getattr(_local, "loader", None))
        undo.callback(setattr, thread, "is_quantising", thread.is_quantising)
        _local.loader = loader
        try:
            yield loader
        except Exception:
            if loader.error is None:
                raise
        if loader.error:
            raise loader.error
