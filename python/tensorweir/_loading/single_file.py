"""Models whose weights are one file, with a config from elsewhere."""

import contextlib
import copy
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from tensorweir import _core
from tensorweir._errors import ArgumentError, CheckpointError, Error, UnsupportedError
from tensorweir._loading import gguf, gguf_config, hub, quantised, shapes
from tensorweir._loading.checkpoint import Source, local_path, open_checked, take_place
from tensorweir._loading.classes import class_of
from tensorweir._loading.intercept import Loader
from tensorweir._messages import warn
from tensorweir._upstream import private
from tensorweir._weights.running import thread

_LLAMA_CPP_EMBEDDING = "token_embd.weight"


def file_of(source: Source, keywords: dict[str, Any]) -> Path | None:
    """The one file of weights that `source` is, or the GGUF file that is all its folder has."""
    file = _any_part(source, keywords)
    if file is None or file.suffix != ".gguf":
        return file
    open_checked(file)  # before a framework meets a fault in it
    first = file.with_name(hub.gguf_parts(file.name)[0])  # the one with the settings
    return first if first.exists() else file


def _any_part(source: Source, keywords: dict[str, Any]) -> Path | None:
    path = Path(source)
    if path.is_file():
        return path
    if keywords.get("gguf_file"):
        return local_path(source, take_place(dict(keywords)))
    if not path.is_dir() or keywords.get("subfolder"):
        return None
    files = sorted(path.glob("[!.]*.gguf"))
    if not files or any(path.glob("*.safetensors")) or any(path.glob("*.bin")):
        return None
    if (path / "model_index.json").exists():
        return None
    open_checked(path)  # refuses several
    return files[0]


def _is_llama_cpp(file: Path) -> bool:
    return file.suffix == ".gguf" and _LLAMA_CPP_EMBEDDING in open_checked(file).recipes()


@contextlib.contextmanager
def _config_folder(file: Path, config: Any) -> Iterator[Any]:
    """Turns a dict or a JSON file into a folder, the one form that both frameworks take."""
    if isinstance(config, os.PathLike | str):
        if not hub.is_name(config) and not Path(config).expanduser().exists():
            raise CheckpointError(_core.escape(f"{config}: no such config. Check the path"))
        config = os.path.expanduser(config)
    if config is None and (file.parent / "config.json").exists() and not _is_llama_cpp(file):
        config = str(file.parent)
    if isinstance(config, str) and os.path.isfile(config):
        try:
            config = dict(json.loads(Path(config).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise CheckpointError(_core.escape(f"{config}: it is no config ({error})")) from error
    if not isinstance(config, Mapping):
        yield config
        return
    with tempfile.TemporaryDirectory(prefix="tensorweir-") as folder:
        Path(folder, "config.json").write_text(json.dumps(dict(config)))
        yield folder


def _no_config(file: Path) -> ArgumentError:
    return ArgumentError(
        _core.escape(
            f"{file}: a single file does not say which model it is. Pass config, a folder or a hub "
            "name with the model's config.json"
        )
    )


def class_for(file: Path, keywords: dict[str, Any]) -> Any:
    with _config_folder(file, keywords.get("config")) as config:
        if isinstance(config, str):
            return class_of(config, keywords)
    if config is None and not _is_llama_cpp(file):
        raise _no_config(file)
    import transformers

    config = config or gguf_config.config_of(file)
    if config.architectures:
        return getattr(transformers, config.architectures[0])
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def load(cls: Any, file: Path, loader: Loader, keywords: dict[str, Any]) -> Any:
    keywords = {key: value for key, value in keywords.items() if key != "gguf_file"}
    with _config_folder(file, keywords.pop("config", None)) as config:
        framework = _in_diffusers if hasattr(cls, "load_config") else _in_transformers
        try:
            return framework(cls, file, config, loader, keywords)
        except Error:
            raise
        except (LookupError, ValueError) as error:
            raise CheckpointError(
                _core.escape(
                    f"{file}: it does not load as {cls.__name__} ({error!r}). Check that the class "
                    "and the config suit this file"
                )
            ) from error


def _in_diffusers(
    cls: Any, file: Path, config: str | None, loader: Loader, keywords: dict[str, Any]
) -> Any:
    from diffusers import DiffusionPipeline

    asked = keywords.get("quantization_config")
    dtype = getattr(asked, "compute_dtype", None)  # only GGUF's has one
    cause = f"it has no quantiser for {cls.__name__} in one file"
    if asked and private.single_file_class(cls):
        loader.choice.is_raw = True
        try:
            return cls.from_single_file(str(file), config=config, **keywords)
        except (UnsupportedError, ValueError) as error:  # a type, or a shape of ComfyUI's
            if dtype is None:
                raise
            cause, loader.error, loader.choice.is_raw = str(error), None, False
            thread.is_quantising = False
    if dtype is not None:
        warn(f"{file} is dequantised, since diffusers cannot run it: {cause}")
        del keywords["quantization_config"]
        keywords.setdefault("dtype", dtype)
    if issubclass(cls, DiffusionPipeline) and not hasattr(cls, "from_single_file"):
        raise ArgumentError(
            f"{cls.__name__} cannot be loaded from one file. Load the file with its model's class, "
            "and pass the result to the pipeline as a component"
        )
    if file.suffix == ".gguf" and not issubclass(cls, DiffusionPipeline):
        # As with its GGUF quantiser. Given a dtype, from_single_file would end by casting all.
        kept = private.kept_in_fp32(cls)
        loader.filling = {"dtype": keywords.pop("dtype", None), "keep_in_fp32_modules": kept}
    if issubclass(cls, DiffusionPipeline) or private.single_file_class(cls):
        return cls.from_single_file(str(file), config=config, **keywords)
    if config is None:
        raise _no_config(file)
    return _under_own_names(cls, file, config, loader, keywords)


def _hub_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    """Takes out the keywords that say where the config is."""
    return {key: keywords.pop(key) for key in (*hub.KEYWORDS, "subfolder") if key in keywords}


def _under_own_names(
    cls: Any, file: Path, config: str, loader: Loader, keywords: dict[str, Any]
) -> Any:
    """For a class of diffusers that knows no other names for its weights."""
    from accelerate import init_empty_weights
    from diffusers.models.model_loading_utils import load_model_dict_into_meta

    dtype = keywords.pop("dtype", None)
    fields = cls.load_config(config, **_hub_keywords(keywords))
    with init_empty_weights():
        model = cls.from_config(fields, **keywords)
    quantised.fill_unpadded(
        loader,
        load_model_dict_into_meta,
        model,
        loader.tensors(file),
        dtype=dtype,
        keep_in_fp32_modules=private.kept_in_fp32(cls),
    )
    return model.eval()


def _in_transformers(
    cls: Any, file: Path, config: Any, loader: Loader, keywords: dict[str, Any]
) -> Any:
    from transformers import AutoConfig

    where = _hub_keywords(keywords)
    if isinstance(config, str):
        trust = keywords.get("trust_remote_code")
        config = AutoConfig.from_pretrained(config, trust_remote_code=trust, **where)
    is_guessed = config is None
    if is_guessed and not _is_llama_cpp(file):
        raise _no_config(file)
    config = gguf_config.config_of(file) if is_guessed else copy.deepcopy(config)
    for name in [name for name in keywords if name != "dtype" and hasattr(config, name)]:
        setattr(config, name, keywords.pop(name))
    if _is_llama_cpp(file):
        keywords["gguf_file"] = file.name
        return _complete(cls, file, file.parent, is_guessed, config=config, **keywords)
    if not issubclass(cls, torch.nn.Module):  # an automatic class
        cls = private.model_mapping(cls)[type(config)]
    tensors = loader.tensors(file)
    if file.suffix == ".gguf":
        with torch.device("meta"):
            tensors = shapes.restored(tensors, cls(copy.deepcopy(config)))
    return _complete(cls, file, None, False, config=config, state_dict=tensors, **keywords)


def _complete(cls: Any, file: Path, source: Path | None, is_guessed: bool, **keywords: Any) -> Any:
    """transformers would leave random values where a file has other names than its model."""
    wanted = keywords.pop("output_loading_info", False)
    model, report = cls.from_pretrained(source, output_loading_info=True, **keywords)
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(
            _core.escape(
                f"{file}: it lacks {len(missing)} of the weights of {type(model).__name__}, such "
                f"as {missing[0]}. Check that the class and the config suit this file"
            )
        )
    if is_guessed and (unused := gguf.left_over(report["unexpected_keys"])):
        raise gguf_config.asks_for_config(file, f"its own settings leave no place for {unused[0]}")
    return (model, report) if wanted else model
