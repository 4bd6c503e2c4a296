"""The class that a checkpoint's own config names."""

import importlib
import json
from pathlib import Path
from typing import Any

from tensorweir import _core
from tensorweir._errors import CheckpointError, Error
from tensorweir._loading import hub
from tensorweir._loading.checkpoint import Source

_CONFIGS = (*hub.PIPELINE_INDEXES, "config.json")


def _find(source: Source, name: str, keywords: dict[str, Any]) -> Path | None:
    subfolder = keywords.get("subfolder") or ""
    if not hub.is_name(source):
        path = Path(source, subfolder, name)
        return path if path.exists() else None
    from huggingface_hub import errors, hf_hub_download

    where = hub.keywords_in(keywords)
    try:
        return Path(hf_hub_download(str(source), name, subfolder=subfolder, **where))
    except errors.EntryNotFoundError as error:
        # The hub's refusal arrives as a file that is not in the cache, which others may yet be.
        if name == _CONFIGS[-1] and isinstance(error, errors.LocalEntryNotFoundError):
            raise hub.refusal(source, error) from error
        return None
    except (OSError, ValueError, errors.HfHubHTTPError) as error:
        raise hub.refusal(source, error) from error


def _refusal(path: Source, cause: str) -> CheckpointError:
    return CheckpointError(_core.escape(f"{path}: {cause}"))


def _framework(name: str, path: Path) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise Error(
            _core.escape(f"{path} needs {name}: pip install 'tensorweir[{name}]'")
        ) from error


def _named_by(path: Path, config: dict[str, Any]) -> Any:
    name = config.get("_class_name")
    if path.name != "config.json":
        diffusers = _framework("diffusers", path)
        named = getattr(diffusers, name, None) if isinstance(name, str) else None
        modular = path.name == "modular_model_index.json" or is_modular(named)
        return diffusers.ModularPipeline if modular else diffusers.DiffusionPipeline
    if name:
        framework = _framework("diffusers", path)
    else:
        framework = _framework("transformers", path)
        name = (config.get("architectures") or ["AutoModel"])[0]
        for automatic, remote in (config.get("auto_map") or {}).items():
            if not hasattr(framework, name) and str(remote).endswith(f".{name}"):
                name = automatic
    if not hasattr(framework, str(name)):
        version = f"{framework.__name__} {framework.__version__}"
        raise _refusal(path, f"{version} has no class {name}. Upgrade it, or pass the class as cls")
    return getattr(framework, name)


def is_modular(cls: Any) -> bool:
    return hasattr(cls, "load_components")


def has_config(source: Source, keywords: dict[str, Any]) -> bool:
    return any(_find(source, name, keywords) for name in _CONFIGS)


def class_of(source: Source, keywords: dict[str, Any]) -> Any:
    for name in _CONFIGS:
        if path := _find(source, name, keywords):
            try:
                config = dict(json.loads(path.read_bytes()))
            except (OSError, ValueError, TypeError) as error:
                raise _refusal(path, f"it is not a config ({error}). Correct it") from error
            return _named_by(path, config)
    remedy = "Check the name, or pass cls; for a repository of GGUF files, pass gguf_file"
    raise _refusal(source, f"found none of {', '.join(_CONFIGS)}. {remedy}")
