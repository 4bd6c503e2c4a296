"""A local stand-in for a hub repository: its configs, and sparse files with its headers.

Files that the hub's cache already has are linked, so a full cache needs no network.
"""

import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from tensorweir import _core
from tensorweir._errors import CheckpointError
from tensorweir._loading import hub, torch_files

_CONFIG_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".py")
_PROCESSOR_CONFIGS = ("tokenizer_config.json", "processor_config.json")
_MAX_HEADER_BYTES = 100_000_000
_REQUEST_BYTES = 64 << 10
# A loader looks at these values: to tell whether two tables are tied, or to find a layout.
_SAMPLED = re.compile(r"(shared|embed_tokens|wte|word_embeddings|lm_head)\.weight$|comfy_quant$")
_SAMPLE_BYTES = 1024

Places = dict[str, tuple[int, int]]  # the offset and the bytes of each tensor


class _Mirror(io.RawIOBase):
    """Reads a file on the hub, and leaves what it has read at the same place in `copy`."""

    def __init__(self, repository: hub.Repository, file: str, copy: BinaryIO) -> None:
        self._repository, self._file, self._copy = repository, file, copy
        self.size = repository.sizes[file]
        self._fetched: list[range] = []

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._copy.seek(offset + self.size * (whence == io.SEEK_END), whence % io.SEEK_END)

    def fetch(self, offset: int, size: int) -> bytes:
        size = min(size, self.size - offset)
        data = self._repository.read(self._file, offset, size) if size > 0 else b""
        self._copy.seek(offset)
        self._copy.write(data)
        self._copy.flush()
        self._fetched.append(range(offset, offset + size))
        return data

    def sample(self, offset: int, size: int) -> None:
        """Leaves a tensor's first bytes and none that came by chance, so that twins stay equal."""
        for span in self._fetched:
            self._copy.seek(start := max(span.start, offset))
            self._copy.write(bytes(max(min(span.stop, offset + size) - start, 0)))
        self.fetch(offset, min(size, _SAMPLE_BYTES))

    def readinto(self, buffer: Any) -> int:
        data = self.fetch(self._copy.tell(), len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _safetensors_header(mirror: _Mirror, copy: BinaryIO) -> Places:
    start = mirror.fetch(0, 512)  # enough to say what it is instead
    length = int.from_bytes(start[:8], "little")
    header = mirror.fetch(8, length) if length <= _MAX_HEADER_BYTES else b""
    copy.truncate(mirror.size)
    _core.Checkpoint.open(copy.name)  # names any fault in the header
    entries = json.loads(header).items()
    spans = {name: entry["data_offsets"] for name, entry in entries if name != "__metadata__"}
    return {name: (8 + length + begin, end - begin) for name, (begin, end) in spans.items()}


def _gguf_header(mirror: _Mirror, copy: BinaryIO) -> Places:
    """Only parsing it tells where it ends."""
    while copy.tell() < mirror.size:
        mirror.fetch(copy.tell(), max(copy.tell(), _REQUEST_BYTES))
        try:
            _core.Checkpoint.open(copy.name)
            break
        except CheckpointError as error:
            if not str(error).startswith(f"{copy.name}: the file is truncated inside its header"):
                break
    return {}


def _torch_header(mirror: _Mirror, copy: BinaryIO) -> Places:
    return torch_files.outline(io.BufferedReader(mirror, _REQUEST_BYTES), copy)


def _write_headers(repository: hub.Repository, file: str, to: Path) -> None:
    readers = {".safetensors": _safetensors_header, ".gguf": _gguf_header}
    with to.open("wb") as copy:
        mirror = _Mirror(repository, file, copy)
        for name, (offset, size) in readers.get(to.suffix, _torch_header)(mirror, copy).items():
            if _SAMPLED.search(name):
                mirror.sample(offset, size)
        copy.truncate(mirror.size)


def _copy(repository: hub.Repository, file: str, root: Path) -> None:
    if file.startswith("/") or ".." in PurePosixPath(file).parts:
        raise repository.refuse(f"{file} leaves its folder")
    to = root / file
    to.parent.mkdir(parents=True, exist_ok=True)
    if to.exists():
        return
    if file.endswith(_CONFIG_SUFFIXES):
        to.write_bytes(repository.download(file).read_bytes())
    elif cached := repository.cached(file):
        to.symlink_to(cached.absolute())
    else:
        _write_headers(repository, file, to)


def _files_in(repository: hub.Repository, keywords: dict[str, Any], is_model: bool) -> list[str]:
    folder = keywords.get("subfolder") or ""
    names = repository.names_in(folder)
    configs = [name for name in names if name.endswith(_CONFIG_SUFFIXES) and ".index." not in name]
    files = [str(PurePosixPath(folder, name)) for name in configs]
    if keywords.get("gguf_file"):
        return files + repository.with_parts(str(PurePosixPath(folder, keywords["gguf_file"])))
    if set(names) & set(hub.PIPELINE_INDEXES):
        return files
    safetensors = keywords.get("use_safetensors") is not False
    # A pipeline's components that lack the variant use their plain files.
    weights = repository.weights_in(folder, keywords.get("variant"), safetensors)
    weights = weights or repository.weights_in(folder, None, safetensors)
    is_processor = any(name.endswith(_PROCESSOR_CONFIGS) for name in names)
    if not weights and (is_model or ("config.json" in names and not is_processor)):
        raise repository.lacks_weights(folder, keywords.get("variant"))
    return files + weights


class _StandIns:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._repositories: dict[tuple[str, Any], tuple[hub.Repository, Path]] = {}
        self._done: set[Path] = set()

    def make(self, name: str, keywords: dict[str, Any], is_model: bool = False) -> Path:
        """Fills in the subfolder that `keywords` name, and gives the repository's root."""
        root = self._scratch / str(len(self._repositories)) / name.replace("/", "--")
        repository, root = self._repositories.setdefault(
            (name, keywords.get("revision")), (hub.Repository(name, keywords), root)
        )
        folder = keywords.get("subfolder") or ""
        if root / folder in self._done:
            return root
        self._done.add(root / folder)
        files = _files_in(repository, keywords, is_model)
        root.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda file: _copy(repository, file, root), files))
        for file in files:
            if PurePosixPath(file).name in hub.PIPELINE_INDEXES:
                self._add_components(name, root / file, keywords)
        return root

    def _add_components(self, name: str, index: Path, keywords: dict[str, Any]) -> None:
        try:
            components = dict(json.loads(index.read_bytes()))
        except (ValueError, TypeError):
            return  # loading says what is wrong with it
        for component, entry in components.items():
            if not isinstance(entry, list) or component in keywords:
                continue
            spec = entry[2] if len(entry) == 3 and isinstance(entry[2], dict) else {}
            keys = [key for key in ("pretrained_model_name_or_path", "repo") if spec.get(key)]
            for key in keys:
                if hub.is_name(spec[key]):
                    where = {each: spec.get(each) for each in ("revision", "subfolder")}
                    where["variant"] = keywords.get("variant") or spec.get("variant")
                    spec[key] = str(self.make(spec[key], keywords | where))
            if not keys:
                folder = PurePosixPath(keywords.get("subfolder") or "", component)
                self.make(name, keywords | {"subfolder": str(folder)})
        index.write_text(json.dumps(components))


def stand_in(name: str, scratch: Path, keywords: dict[str, Any]) -> Path:
    """Makes the stand-in beneath `scratch`, and likewise for the repositories that it names."""
    return _StandIns(scratch).make(name, keywords, is_model=True)
