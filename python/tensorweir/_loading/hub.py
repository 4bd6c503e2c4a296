"""A hub repository: which of its files hold a model's weights, and why the hub refuses it."""

import fnmatch
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub

from tensorweir import _core
from tensorweir._errors import CheckpointError

KEYWORDS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
PIPELINE_INDEXES = ("model_index.json", "modular_model_index.json")

_FILE_ENDINGS = (".safetensors", ".sft", ".gguf", ".json", ".bin", ".pt", ".pth", ".ckpt")
_QUANTISATION_CONFIGS = ("config.json", "hf_quant_config.json")
_LOG_IN = "log in with `hf auth login`, set HF_TOKEN, or pass token="
_GGUF_PART = re.compile(r"-\d{5}(-of-(\d{5})\.gguf)$")
_SHARD = re.compile(r"-\d+-of-\d+[.\w]*\.safetensors$")

# In the order of src/catalog/model.c, with @ for a dot and the variant.
_SAFETENSORS = (
    "model@.safetensors",
    "model.safetensors.index@.json",
    "diffusion_pytorch_model.safetensors.index@.json",
    "diffusion_pytorch_model.safetensors@.index.json",
    "diffusion_pytorch_model@.safetensors",
)
# transformers prefers a whole file to an index, and diffusers the reverse.
PYTORCH_NAMES = (
    "pytorch_model@.bin",
    "pytorch_model.bin.index@.json",
    "diffusion_pytorch_model.bin.index@.json",
    "diffusion_pytorch_model.bin@.index.json",
    "diffusion_pytorch_model@.bin",
    "*pytorch_model.bin.index@.json",
    "*pytorch_model.bin@.index.json",
    "*pytorch_model@.bin",
)
_OTHERS = (
    ("*@.safetensors", "*.safetensors.index@.json", "*.safetensors@.index.json"),
    ("*.gguf",),
    ("*@.pt", "*@.pth", "*@.ckpt"),
)


def is_name(source: str | os.PathLike[str]) -> bool:
    return (
        isinstance(source, str)
        and not os.path.lexists(source)
        and source.count("/") <= 1
        and not source.startswith(("/", ".", "~"))
        and not source.endswith(_FILE_ENDINGS)
    )


def keywords_in(keywords: dict[str, Any]) -> dict[str, Any]:
    return {key: keywords[key] for key in KEYWORDS if keywords.get(key) is not None}


def named_weights(config: Path) -> str | None:
    """The file that a model's config has transformers load, in place of the usual one."""
    try:
        name = json.loads(config.read_bytes())["transformers_weights"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return name if isinstance(name, str) else None


def gguf_parts(name: str) -> list[str]:
    """The names of all parts of a split GGUF file, given that of any; else the name itself."""
    if not (match := _GGUF_PART.search(name)):
        return [name]
    return [f"{name[: match.start()]}-{n + 1:05}{match[1]}" for n in range(int(match[2]))] or [name]


def _part(name: str) -> Any:
    """The client's modules read the environment when they are imported, so that must wait."""
    return import_module(f"huggingface_hub.{name}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _status(error: BaseException) -> int:
    return error.response.status_code if isinstance(error, _part("errors").HfHubHTTPError) else 0


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _answer(error: Any, source: object) -> str:
    """The hub's reason and the remedy."""
    errors, status = _part("errors"), _status(error)
    words = " ".join((error.server_message or _first_line(error)).split()).rstrip(".")
    said = f'{status}, "{words}"'
    if isinstance(error, errors.GatedRepoError):
        page = f"{_part('constants').ENDPOINT}/{getattr(error, 'repo_id', None) or source}"
        return f"the repository is gated ({said}). Ask for access at {page}, and {_LOG_IN}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"no such file or folder, and the hub shows no such repository ({said}). Check the "
            f"name; if it is private, {_LOG_IN}"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the hub has no such revision ({said}). Pass a branch, a tag or a commit"
    if status in (401, 403):
        return f"the hub refuses access ({said}). With a token that may read it, {_LOG_IN}"
    if status == 429:
        return f"the hub limits the rate of requests ({said}). Wait, or {_LOG_IN}"
    return f"the hub does not give it ({said}). Check the name, or try again later"


def is_involved(error: BaseException) -> bool:
    """True if a framework's error comes from the hub's refusal, and not from an absent file."""
    return any(
        isinstance(each, _part("errors").LocalEntryNotFoundError)
        or (_status(each) and not isinstance(each, _part("errors").EntryNotFoundError))
        for each in _causes(error)
    )


def refusal(source: object, error: BaseException) -> CheckpointError:
    """Clients and frameworks wrap the hub's answer in words of their own; this digs it out."""
    causes = list(_causes(error))
    if answer := next(filter(_status, causes), None):
        cause = _answer(answer, source)
    elif isinstance(error, _part("errors").HFValidationError):
        cause = f"no such file or folder, and it is no hub name ({_first_line(error)})"
    elif isinstance(error, OSError) and error.filename:
        cause = f"{error}. Check the hub's cache folder, or pass another as cache_dir"
    else:
        cause = (
            "no such file or folder, the cache lacks it, and the hub does not give it "
            f"({_first_line(causes[-1]).partition('. ')[0]}). Check the name and the network, and "
            "that neither local_files_only nor HF_HUB_OFFLINE is set"
        )
    return CheckpointError(_core.escape(f"{source}: {cause}"))


class Repository:
    """The files on the hub; or, where the hub cannot be asked, those in its cache."""

    def __init__(self, name: str, keywords: dict[str, Any]) -> None:
        self.name = name
        self._keywords = keywords_in(keywords)
        self._access: dict[str, Any] = {key: keywords.get(key) for key in ("revision", "token")}
        self._commit: str | None = None
        self._failure: BaseException | None = None  # why only the cache is used

    def refuse(self, cause: str) -> CheckpointError:
        return CheckpointError(_core.escape(f"{self.name}: {cause}"))

    def _lacks(self, what: str, remedy: str) -> CheckpointError:
        if self._failure:
            return refusal(f"{self.name} ({what})", self._failure)
        return self.refuse(f"it has no {what}. {remedy}")

    def lacks_weights(self, folder: str, variant: str | None) -> CheckpointError:
        kind = f"weights of the variant {variant}" if variant else "weights"
        return self._lacks(f"{kind} in {folder or 'its root'}", "Check subfolder and variant")

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """Of each file, by its path."""
        if self._keywords.get("local_files_only"):
            self._failure = ConnectionError("local_files_only is set")
            return self._cached_sizes(self._failure)
        try:
            return self._remote_sizes()
        except _part("errors").RevisionNotFoundError as error:
            raise refusal(self.name, error) from error
        except Exception as error:  # the client's transport errors share no base across versions
            self._failure = error
            return self._cached_sizes(error)

    def _remote_sizes(self) -> dict[str, int]:
        # This fails at once with no network, where the listing would retry for half a minute.
        try:
            timeout = _part("constants").HF_HUB_ETAG_TIMEOUT
            self._commit = hub.model_info(self.name, timeout=timeout, **self._access).sha
        except _part("errors").HfHubHTTPError as error:
            if _status(error) != 429 and _status(error) < 500:
                raise
        tree = hub.list_repo_tree(self.name, recursive=True, **self._access)
        return {entry.path: entry.size for entry in tree if isinstance(entry, hub.RepoFile)}

    def _cached_sizes(self, failure: BaseException) -> dict[str, int]:
        self._keywords["local_files_only"] = True
        try:
            root = Path(hub.snapshot_download(self.name, allow_patterns=[], **self._keywords))
        except (OSError, ValueError):
            raise refusal(self.name, failure) from failure
        files = (path for path in root.rglob("*") if path.is_file())
        return {str(path.relative_to(root)): path.stat().st_size for path in files}

    def names_in(self, folder: str) -> list[str]:
        paths = map(PurePosixPath, self.sizes)
        inside = (path.name for path in paths if path.parent == PurePosixPath(folder))
        return sorted(name for name in inside if not name.startswith("."))

    def weights_in(self, folder: str, variant: str | None, safetensors: bool = True) -> list[str]:
        """What `from_pretrained` would choose, or else the folder's only checkpoint: an index and
        its shards, or a file and its other parts. None is no error."""
        names = self.names_in(folder)
        config = str(PurePosixPath(folder, "config.json"))
        if "config.json" in names and (named := named_weights(self.download(config))):
            return self.with_parts(str(PurePosixPath(folder, named)))

        def matching(patterns: Iterable[str], infix: str | None) -> list[str]:
            expanded = (pattern.replace("@", f".{infix}" if infix else "") for pattern in patterns)
            return [name for pattern in expanded for name in fnmatch.filter(names, pattern)]

        usual = (*_SAFETENSORS, *PYTORCH_NAMES) if safetensors else PYTORCH_NAMES
        found = matching(usual, variant)[:1]
        # Beside the model's own files, any other is an adapter or the like.
        has_own = not safetensors or matching(usual, "*") or matching(usual, None)
        for patterns in () if has_own else _OTHERS:
            whole = (name for name in matching(patterns, variant) if not _SHARD.search(name))
            found = found or sorted({gguf_parts(name)[0] for name in whole})
        if len(found) > 1:
            raise self.refuse(
                f"it holds several checkpoints, such as {found[0]} and {found[1]}. Name a GGUF "
                "file with gguf_file=; fetch any other with `hf download`, and pass its path"
            )
        return self.with_parts(str(PurePosixPath(folder, found[0]))) if found else []

    def with_parts(self, file: str) -> list[str]:
        files = gguf_parts(file)
        if file.endswith(".json"):
            try:
                shards = set(json.loads(self.download(file).read_bytes())["weight_map"].values())
                files += sorted(str(PurePosixPath(file).parent / shard) for shard in shards)
            except (ValueError, LookupError, TypeError, AttributeError):
                pass  # opening the index says what is wrong with it
        for each in files:
            if each not in self.sizes:
                raise self._lacks(f"file {each}", "Check the name and the revision")
        return files

    def cached(self, file: str) -> Path | None:
        revision = self._commit or self._access["revision"]
        found = hub.try_to_load_from_cache(
            self.name, file, cache_dir=self._keywords.get("cache_dir"), revision=revision
        )
        return Path(found) if isinstance(found, str) else None

    def download(self, file: str) -> Path:
        try:
            return Path(hub.hf_hub_download(self.name, file, **self._keywords))
        except Exception as error:
            raise refusal(self.name, error) from error

    def read(self, file: str, offset: int, size: int) -> bytes:
        url = hub.hf_hub_url(self.name, file, revision=self._access["revision"])
        headers = hub.utils.build_hf_headers(token=self._access["token"])
        headers["range"] = f"bytes={offset}-{offset + size - 1}"
        try:
            with hub.utils.http_stream_backoff("GET", url, headers=headers, timeout=60) as response:
                hub.utils.hf_raise_for_status(response)
                if response.status_code == 206:
                    return response.read()
        except Exception as error:
            raise refusal(self.name, error) from error
        raise self.refuse(f"the server sends {file} only whole. Download it, and pass the path")


def fetch(name: str, keywords: dict[str, Any]) -> Path:
    """Downloads one model's weights. Gives their folder, or the file that `gguf_file` names."""
    repository = Repository(name, keywords)
    folder, variant = keywords.get("subfolder") or "", keywords.get("variant")
    names = repository.names_in(folder)
    if keywords.get("gguf_file"):
        weights = repository.with_parts(str(PurePosixPath(folder, keywords["gguf_file"])))
    elif set(names) & set(PIPELINE_INDEXES):
        raise repository.refuse("it is a pipeline. Name one of its components with subfolder=")
    elif not (weights := repository.weights_in(folder, variant)):
        raise repository.lacks_weights(folder, variant)
    configs = [str(PurePosixPath(folder, each)) for each in _QUANTISATION_CONFIGS if each in names]
    with ThreadPoolExecutor(8) as pool:
        first, *_ = pool.map(repository.download, weights + configs)
    return first if keywords.get("gguf_file") else first.parent
