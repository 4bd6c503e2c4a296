import os
from collections.abc import Callable
from typing import Any

import torch

from tensorweir import _core
from tensorweir._dtypes import dtype_for_model, take_dtype
from tensorweir._errors import ArgumentError, CheckpointError, Error, UnsupportedError
from tensorweir._loading import hub, quantised, single_file
from tensorweir._loading.checkpoint import Source
from tensorweir._loading.classes import class_of, is_modular
from tensorweir._loading.device_maps import translate
from tensorweir._loading.diagnose import explained
from tensorweir._loading.intercept import Loader, lazy_tensors
from tensorweir._messages import warn_once
from tensorweir._options import Options, warn_of_misspellings
from tensorweir._runtime.bind import bind, refuse_empty
from tensorweir._weights.members import members_of, modules_of

# These say how to read files, and each would have the framework read them whole.
SUPERSEDED = ("disable_mmap", "low_cpu_mem_usage", "offload_state_dict")
NO_FLASHPACK = (
    "tensorweir does not read FlashPack files. Save the model with save_pretrained, and leave out "
    "use_flashpack"
)


def load(source: Source, cls: Any = None, **options: Any) -> Any:
    """Returns what `cls.from_pretrained(source)` returns, with streamed weights.

    `source` is a path or a hub name. Without `cls`, the checkpoint's config names the class. The
    options are `dtype`, `device`, `host_budget`, `device_budget`, `host_mode`, `resident` and
    `spill_dir`; other keywords go to `from_pretrained`. A single file of weights needs `config`,
    and `layout` states a quantised layout that the files leave open. `quantization_config` asks for
    a quantisation library's own layers and kernels.
    """
    has_map = options.get("device_map") is not None
    translate(options)
    settings = Options.take(options)
    warn_of_misspellings(options)
    result = build(source, cls, settings, options)
    bind(model := model_in(result), settings)
    if has_map and isinstance(model, torch.nn.Module):
        vars(model)["hf_device_map"] = {"": settings.device}
    return result


def model_in(result: Any) -> Any:
    """With `output_loading_info`, from_pretrained returns a pair."""
    return result[0] if isinstance(result, tuple) else result


def build(source: Source, cls: Any, options: Options, keywords: dict[str, Any]) -> Any:
    """Runs the framework's loader. The result's weights are unread, and have no plan yet."""
    if not hub.is_name(source):
        source = os.path.expanduser(source)
        if not os.path.exists(source):
            raise CheckpointError(_core.escape(f"{source}: no such file or folder. Check the path"))
    given, keywords = keywords, _for_framework(keywords)
    file = single_file.file_of(source, keywords)
    cls = cls or (single_file.class_for(file, keywords) if file else class_of(source, keywords))
    if not hasattr(cls, "from_pretrained"):
        raise ArgumentError(
            f"{cls!r} has no from_pretrained. Build it on the meta device, and use attach"
        )
    if isinstance(keywords.get("dtype"), dict) and "Pipeline" not in _ancestry(cls):
        keywords["dtype"] = dtype_for_model(keywords["dtype"], keywords.get("subfolder"))

    def run(loader: Loader) -> Any:
        if file:
            return single_file.load(cls, file, loader, keywords)
        return _from_pretrained(cls, source, keywords)

    choice = quantised.Choice(bool(keywords.get("quantization_config")), options.device)
    try:
        result, loader = _with_libraries_if_needed(run, options, choice, given)
    except Error:
        raise
    except Exception as error:
        if found := explained(error, source, keywords):
            raise found from error
        raise
    _warn_of_stray_dtypes(result, keywords.get("dtype"))
    if not loader.files and _has_weights(model_in(result), passed=keywords):
        raise Error(
            f"{cls.__name__} read its weights in a way that tensorweir {_core.version()} does not "
            "know, so they were not streamed. Use attach, or upgrade tensorweir"
        )
    refuse_empty(model_in(result), source)
    return result


def _with_libraries_if_needed(
    run: Callable[[Loader], Any], options: Options, choice: quantised.Choice, given: dict[str, Any]
) -> tuple[Any, Loader]:
    """Only a checkpoint's tensors show for sure that we cannot dequantise it."""
    try:
        with lazy_tensors(options, choice, given) as loader:
            return run(loader), loader
    except UnsupportedError as error:
        if choice.asleep is None or choice.asleep in choice.refusals:
            raise
        choice.refusals[choice.asleep] = str(error).rpartition(". ")[0] or str(error)
    return _with_libraries_if_needed(run, options, choice, given)


def _for_framework(keywords: dict[str, Any]) -> dict[str, Any]:
    keywords = {key: value for key, value in keywords.items() if key not in SUPERSEDED}
    if keywords.pop("device_map", None) is not None:
        raise ArgumentError("tensorweir places the weights itself: pass device, not device_map")
    if keywords.get("use_flashpack"):
        raise UnsupportedError(NO_FLASHPACK)
    if (dtype := take_dtype(keywords)) is not None:
        keywords["dtype"] = dtype
    return keywords


def _ancestry(cls: Any) -> str:
    """Names, since the automatic classes share no base with what they return."""
    return " ".join(base.__name__ for base in getattr(cls, "__mro__", ()))


def _warn_of_stray_dtypes(result: Any, dtype: Any) -> None:
    if isinstance(dtype, dict) and hasattr(result, "components"):
        for name in sorted(dtype.keys() - {"default", *result.components}):
            known = ", ".join(modules_of(result))
            warn_once(f"dtype names {name!r}, which is none of {known}")


def _from_pretrained(cls: Any, source: Source, keywords: dict[str, Any]) -> Any:
    if not is_modular(cls):
        return cls.from_pretrained(os.fspath(source), **keywords)  # AutoModel takes no Path
    own = ("components_manager", "collection", "trust_remote_code", "workflow", *hub.KEYWORDS)
    pipeline = cls.from_pretrained(source, **{k: v for k, v in keywords.items() if k in own})
    passed = {name: keywords[name] for name in pipeline.component_names if name in keywords}
    pipeline.update_components(**passed)
    used_up = ("components_manager", "collection", "workflow", "revision", *passed)
    pipeline.load_components(**{k: v for k, v in keywords.items() if k not in used_up})
    _refuse_lost_components(pipeline, keywords)
    return pipeline


def _refuse_lost_components(pipeline: Any, keywords: dict[str, Any]) -> None:
    """load_components only logs a model whose files are missing."""
    for name in pipeline.null_component_names if "names" not in keywords else ():
        spec = pipeline.get_component_spec(name)
        source = spec.pretrained_model_name_or_path
        if source and name not in keywords and hasattr(spec.type_hint, "state_dict"):
            cause = OSError(f"the component {name} did not load; the warning above says why")
            where = {"subfolder": spec.subfolder, "variant": spec.variant}
            raise explained(cause, source, where) or cause


def _has_weights(model: Any, passed: dict[str, Any]) -> bool:
    loaded = (module for name, module in modules_of(model).items() if name not in passed)
    return any(next(members_of(module), None) for module in loaded)
