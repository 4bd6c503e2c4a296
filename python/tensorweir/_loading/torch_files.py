"""Checkpoints that torch.save wrote. No pickled code runs, and no weight is read."""

import collections
import contextlib
import io
import json
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import torch

from tensorweir import _core
from tensorweir._dtypes import name_of
from tensorweir._errors import CheckpointError, UnsupportedError
from tensorweir._loading import pickles
from tensorweir._loading.hub import PYTORCH_NAMES, named_weights
from tensorweir._loading.pickles import Foreign, Stored
from tensorweir._messages import warn_once
from tensorweir._options import Options
from tensorweir._upstream import objects
from tensorweir._weights.tensor import StreamedTensor

_MAX_PICKLE_BYTES = 100_000_000
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_COUNT_BYTES = 8  # before each storage, in the format that preceded zip
_ALIGNMENT, _LEAST_EXTRA = 64, 4  # torch.save pads the extra field to align each storage
_ZIP = b"PK\3\4"

Extents = dict[str, tuple[int, int]]  # the offset and the bytes of each storage, by its key
Locate = Callable[[zipfile.ZipInfo], int]  # gives the offset of an entry's bytes


def _refusal(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(_core.escape(f"{path}: {cause}"))


def _warn(path: Path, text: str) -> None:
    warn_once(f"{path}: {text}")


def _is_torch_file(path: Path) -> bool:
    """By its first bytes, as names mislead. A safetensors header's length may start as either."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(9)
            return start.startswith((_ZIP, pickle.PROTO)) and start[8:] not in b"{ \t\r\n"
    return False


def _file_in(folder: Path, variant: str | None) -> Path | None:
    infix = f".{variant}" if variant else ""
    preferred = [f"model{infix}.safetensors", f"diffusion_pytorch_model{infix}.safetensors"]
    preferred += [f"*.safetensors.index{infix}.json", f"*.safetensors{infix}.index.json"]
    if any(any(folder.glob(name)) for name in (*preferred, "*model_index.json")):
        return None
    if named_weights(folder / "config.json"):
        return None
    for pattern in PYTORCH_NAMES:
        if found := _only(folder, pattern.replace("@", infix)):
            return found
    if any(folder.glob("*.safetensors*")) or any(folder.glob("*.gguf")):
        return None
    return _only(folder, *(f"*{infix}.{end}" for end in ("pt", "pth", "ckpt")))


def _only(folder: Path, *patterns: str) -> Path | None:
    matches = (file for pattern in patterns for file in folder.glob(pattern))
    found = sorted(file for file in matches if not file.name.startswith("."))
    if len(found) > 1:
        cause = f"it holds several checkpoints, such as {found[0].name} and {found[1].name}"
        raise _refusal(folder, f"{cause}. Name the file to open")
    return found[0] if found else None


@dataclass(frozen=True)
class Files:
    paths: list[Path]
    homes: dict[str, Path] = field(default_factory=dict)  # where an index places each tensor


def files_of(path: Path, variant: str | None = None) -> Files | None:
    """The files that a path stands for, or None if it is a checkpoint of another format."""
    if path.is_dir():
        file = _file_in(path, variant)
        return files_of(file) or Files([file]) if file else None
    if ".bin." not in path.name or path.suffix != ".json":
        return Files([path]) if _is_torch_file(path) else None
    try:
        places = json.loads(path.read_bytes())["weight_map"].items()
        shards = {name: Path(shard) for name, shard in places}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it is not a shard index ({error}). Correct it, or download it again"
        raise _refusal(path, cause) from error
    for shard in set(shards.values()):
        if shard.is_absolute() or ".." in shard.parts:
            raise _refusal(path, f"the shard {shard} leads out of its folder. Correct the index")
    homes = {name: path.parent / shard for name, shard in shards.items()}
    return Files(sorted(set(homes.values())), homes) if homes else None


def _read_zip(file: BinaryIO, locate: Locate) -> tuple[Any, Extents]:
    archive = zipfile.ZipFile(file)
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "data.pkl" not in entries:
        raise ValueError("it is a zip archive that torch.save did not write")
    if entries["data.pkl"].file_size > _MAX_PICKLE_BYTES:
        raise ValueError(f"its pickle is past the limit of {_MAX_PICKLE_BYTES:,} bytes")
    if "byteorder" in entries and archive.open(entries["byteorder"]).read(6) != b"little":
        raise ValueError("it is big-endian")
    pickled = io.BytesIO(archive.read(entries["data.pkl"]))
    contents, sizes = pickles.load(pickled, _MAX_PICKLE_BYTES)
    storages = {key: entries[f"data/{key}"] for key in sizes}
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in storages.values()):
        raise ValueError("its tensors are compressed")
    return contents, {key: (locate(entry), entry.file_size) for key, entry in storages.items()}


def _read_pickles(file: BinaryIO) -> tuple[Any, Extents]:
    if pickles.load(file, _MAX_PICKLE_BYTES)[0] != torch.serialization.MAGIC_NUMBER:
        raise ValueError("it is a pickle that torch.save did not write")
    _protocol, _system, (contents, sizes), (keys, _) = (
        pickles.load(file, _MAX_PICKLE_BYTES) for _ in range(4)
    )
    offset, extents = file.tell(), {}
    for key in keys:
        extents[key] = offset + _COUNT_BYTES, sizes[key]
        offset = sum(extents[key])
    return contents, {key: extents[key] for key in sizes}


def _read(path: Path, file: BinaryIO, locate: Locate) -> tuple[dict[Any, Any], Extents]:
    start = file.read(len(_ZIP))
    file.seek(0)
    if not start.startswith((_ZIP, pickle.PROTO)):
        _core.Checkpoint.open(path)  # knows Git LFS pointers, web pages and the like
        raise _refusal(path, "it is not PyTorch's format, as its name says. Name the file itself")
    try:
        contents, extents = _read_zip(file, locate) if start == _ZIP else _read_pickles(file)
    except (zipfile.BadZipFile, EOFError) as error:
        raise _refusal(path, f"it is truncated or damaged ({error}). Download it again") from error
    except (CheckpointError, OSError):
        raise
    except Exception as error:
        remedy = "Load it where you trust it, and save its tensors alone as safetensors"
        raise _refusal(path, f"it cannot be read as plain tensors: {error}. {remedy}") from error
    return _state_dict_in(contents, path), extents


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        remedy = "Download it" if isinstance(error, FileNotFoundError) else "Check the path"
        raise _refusal(path, f"{error.strerror}. {remedy}") from error


def outline(remote: BinaryIO, copy: BinaryIO) -> dict[str, tuple[int, int]]:
    """Reads all of `remote` that is not weights, and gives each tensor's offset and bytes.

    A zip archive's local headers would cost a request each, so `copy` gets those that torch.save
    would have written. It must not be used for the weights' values.
    """
    made = {}

    def locate(entry: zipfile.ZipInfo) -> int:
        name = len(entry.filename.encode())
        end = entry.header_offset + _LOCAL_HEADER.size + name
        extra = _LEAST_EXTRA + -(end + _LEAST_EXTRA) % _ALIGNMENT
        made[entry.header_offset] = _LOCAL_HEADER.pack(name, extra)
        return end + extra

    tensors, extents = _read(Path(copy.name), remote, locate)
    for offset, header in made.items():
        copy.seek(offset + len(_ZIP))
        copy.write(header[len(_ZIP) :])
    return {
        str(name): (extents[each.key][0] + each.offset * size, each.span * size)
        for name, each in tensors.items()
        if isinstance(each, Stored) and (size := each.dtype.itemsize)
    }


def _is_tensor(value: Any) -> bool:
    """Sparse and quantised tensors, and subclasses, are `Foreign`."""
    return isinstance(value, Stored) or (
        isinstance(value, Foreign) and value.origin.startswith(("torch._", "torch.Tensor"))
    )


def _has_tensors(value: Any) -> bool:
    return isinstance(value, dict) and any(map(_is_tensor, value.values()))


def _leads_to_tensors(value: Any) -> bool:
    return _is_tensor(value) or isinstance(value, dict)


def _outweighs(inner: dict[Any, Any], outer: dict[Any, Any]) -> bool:
    """Beside the weights may lie a loss, a step count or a random generator's state."""
    ours, theirs = (
        [getattr(each, "span", 1) for each in side.values() if _is_tensor(each)]
        for side in (inner, outer)
    )
    return len(ours) > sum(span > 1 for span in theirs) or sum(ours) > sum(theirs)


def _state_dict_in(contents: Any, path: Path) -> dict[Any, Any]:
    """Training checkpoints keep the weights under a key, beside counters and optimisers."""
    seen = set()
    while isinstance(contents, dict) and id(contents) not in seen:
        seen.add(id(contents))
        inner = contents.get("state_dict", contents.get("model"))
        if not (isinstance(inner, dict) and any(map(_leads_to_tensors, inner.values()))):
            nested = [key for key, value in contents.items() if _has_tensors(value)]
            keys = [key for key in nested if not str(key).endswith("_extra_state")]
            if _has_tensors(contents) and not any(_outweighs(contents[k], contents) for k in keys):
                for key in keys[:1]:
                    _warn(path, f'the tensors under "{key}" are left out, for those beside it')
                return contents
            if len(keys) > 1:
                cause = f"it holds several dicts of tensors ({', '.join(map(str, keys))})"
                raise _refusal(path, f"{cause}. Save the one that you want alone")
            inner = contents[keys[0]] if keys else inner
        contents = inner
    found = f", but a {contents.origin}" if isinstance(contents, Foreign) else ""
    raise _refusal(path, f"it holds no dict of plain tensors{found}. Save the model's state_dict()")


class _Shard:
    """One file's state dict."""

    def __init__(self, path: Path) -> None:
        def locate(entry: zipfile.ZipInfo) -> int:
            file.seek(entry.header_offset)
            lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            return file.tell() + sum(lengths)

        self.path = path
        with _opened(path) as file:
            self.contents, self._extents = _read(path, file, locate)

    def entry(self, name: str, tensor: Any) -> tuple[Any, ...]:
        """As `Checkpoint.describe` takes it. A strided tensor is described by its span."""
        if not isinstance(tensor, Stored):
            cause = f"{name} is not a plain tensor, but made by {tensor.origin}"
            raise UnsupportedError(_core.escape(f"{self.path}: {cause}. Save it as a dense tensor"))
        try:
            offset, size = self._extents[tensor.key]
            dtype, start = name_of(tensor.dtype), tensor.offset * tensor.dtype.itemsize
            if tensor.span and start + tensor.span * tensor.dtype.itemsize > size:
                raise ValueError("it reaches past its stored bytes. Save it again")
            shape = tensor.shape if tensor.is_contiguous else (tensor.span,)
        except (CheckpointError, KeyError, ValueError, RuntimeError, TypeError) as error:
            raise _refusal(self.path, f"{name}: {error}") from None
        return self.path, name, dtype, shape, offset + min(start, size)

    def value(self, value: Any) -> Any:
        """A module's extra state or the like, with the tensors in it read."""
        if isinstance(value, Foreign) or (isinstance(value, type) and issubclass(value, Foreign)):
            raise pickle.UnpicklingError(value.origin)
        if isinstance(value, dict):
            return type(value)((key, self.value(each)) for key, each in value.items())
        if type(value) in (list, tuple):
            return type(value)(map(self.value, value))
        if not isinstance(value, Stored):
            return value
        described = _core.Checkpoint.describe(self.path, [self.entry("a nested tensor", value)])
        (recipe,) = described.recipes(layout="none").values()
        flat = torch.empty(value.span, dtype=value.dtype)
        recipe.read(0, len(flat), flat.data_ptr())
        return flat.as_strided(value.shape, value.strides)


def _chosen(files: Files) -> Iterator[tuple[_Shard, dict[str, Any]]]:
    """Each shard's contents, less the old copies of what the index places in another."""
    shards = {path: _Shard(path) for path in files.paths}
    replaced: list[tuple[str, Path]] = []
    for path, shard in shards.items():
        contents = {}
        for name, value in shard.contents.items():
            home = files.homes.get(name, path)
            if home != path and name in shards[home].contents:
                replaced.append((name, path))
            else:
                contents[str(name)] = value
        yield shard, contents
    for name, path in replaced[:1]:
        text = f'the index replaces {len(replaced)} of the shards\' tensors, such as "{name}"'
        _warn(path, f"{text}, whose old copy here is ignored")


def _recipes(files: Files, chosen: Any, **rules: Any) -> tuple[dict[str, _core.Recipe], Any]:
    """All shards as one checkpoint, since the parts of a join may lie in several. Also gives the
    strided tensors, whose recipes are their spans."""
    described, strided = [], {}
    for shard, contents in chosen:
        for name, tensor in contents.items():
            if not _is_tensor(tensor):
                continue
            described.append(shard.entry(name, tensor))
            if not tensor.is_contiguous:
                strided[name] = tensor
                if rules.get("mapping") or rules.get("split"):
                    cause = f"{name} is not stored densely. Save it as a contiguous tensor"
                    raise _refusal(shard.path, cause)
    return _core.Checkpoint.describe(files.paths[0], described).recipes(**rules), strided


def recipes_in(files: Files, **rules: Any) -> dict[str, _core.Recipe]:
    recipes, strided = _recipes(files, _chosen(files), **rules)
    for name, tensor in strided.items():
        recipes[name] = recipes[name].view(tensor.shape, tensor.strides, 0)
    return recipes


def tensors_in(files: Files, options: Options, rules: str | None) -> dict[str, Any]:
    """A state dict, with its extra state and its modules' versions."""
    chosen = list(_chosen(files))
    recipes, strided = _recipes(files, chosen, mapping=rules, layout=options.layout)
    tensors: dict[str, Any] = collections.OrderedDict(
        (name, StreamedTensor.of(recipe, options, name)) for name, recipe in recipes.items()
    )
    if not zipfile.is_zipfile(files.paths[0]):  # torch.load cannot map it, and so allocates
        for tensor in tensors.values():
            tensor._weight.align()
    for name, tensor in strided.items():
        tensors[name] = tensors[name].as_strided(tensor.shape, tensor.strides)
    for shard, contents in chosen:
        for name, value in contents.items():
            try:
                if not _is_tensor(value):
                    tensors[name] = shard.value(value)
            except (pickle.UnpicklingError, RecursionError) as error:
                if name.endswith("_extra_state"):
                    _warn(shard.path, f"{name} is left out, as it needs pickled code ({error})")
    if not rules:
        objects.copy_module_versions(chosen[0][0].contents, tensors)
    return tensors
