"""Chooses who handles a quantised checkpoint: its own library, or our dequantisers.

A library gets the tensors as they are stored. Otherwise the framework's quantiser stays asleep.
The public functions replace the frameworks', as `intercept` lists them.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorweir import _core
from tensorweir._errors import UnsupportedError
from tensorweir._loading import shapes
from tensorweir._messages import warn
from tensorweir._runtime import keeping
from tensorweir._runtime.bind import refuse_empty
from tensorweir._weights.running import thread

# As in src/quant/scheme.c, which reads the config only later, and only beside quantised tensors.
_METHODS = ("modelopt", "compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4", "mxfp8", "quanto")
_FORMATS = (  # of compressed-tensors
    *("dense", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_PREFIX = "model.diffusion_model."


@dataclass
class Choice:
    """For one load."""

    prefers_libraries: bool = False  # also for what we can dequantise
    device: torch.device | None = None  # where the model is to run, if that is known
    refusals: dict[str, str] = field(default_factory=dict)  # why we cannot, by checkpoint
    # Of the model that is being loaded:
    is_raw: bool = False  # its library gets its tensors
    asleep: str | None = None  # its checkpoint, if we have kept a library from it


def _unknown_formats(fields: dict[str, Any]) -> list[str]:
    """What a config of compressed-tensors asks for that our dequantisers lack."""
    groups = fields.get("config_groups")
    groups = groups.values() if isinstance(groups, dict) else ()
    holders = fields, fields.get("sparsity_config"), *groups
    formats = {each.get("format") for each in holders if isinstance(each, dict)}
    unknown = sorted(each for each in formats if isinstance(each, str) and each not in _FORMATS)
    return unknown + (["transform_config"] if fields.get("transform_config") else [])


def _method_of(quantisation: Any) -> str:
    """With the variant, where it is one that only the library reads."""
    fields = quantisation if isinstance(quantisation, dict) else quantisation.to_dict()
    method = fields.get("quant_method") or ("modelopt" if "quant_algo" in fields else "")
    method = getattr(method, "value", method)
    if method == "compressed-tensors":
        return " ".join([method, *_unknown_formats(fields)])
    bits = fields.get("weights_dtype") or fields.get("weights")
    return f"quanto {bits}" if method == "quanto" and bits in ("int2", "int4") else str(method)


def _choose(loader: Any, stored: Any, source: str, wake: Callable[[], Any], prefers: bool) -> Any:
    """What `wake` returns, or None if we are to dequantise. It raises if its library cannot run."""
    choice = loader.choice
    choice.is_raw, choice.asleep = False, None
    if not stored or loader.options.layout:
        return None
    method = _method_of(stored)
    can_read = method in _METHODS and source not in choice.refusals
    if prefers or not can_read:
        try:
            result = wake()
        except Exception as error:  # libraries say so in every way
            cause = " ".join(str(error).split()).rstrip(".")
            if not can_read:
                ours = f'{source}: tensorweir does not dequantise the method "{method}"'
                raise UnsupportedError(
                    _core.escape(
                        f"{choice.refusals.get(source, ours)}. Its own library cannot run here "
                        f"({cause}). Install that, or use a checkpoint in FP8, INT8, NVFP4, MXFP4 "
                        "or GGUF"
                    )
                ) from error
            warn(f"{source} is dequantised, since the kernels of {method} cannot run here: {cause}")
        else:
            choice.is_raw = True
            return result
    choice.asleep = source
    return None


def _asks_for_plain(quantisation: Any) -> bool:
    return getattr(quantisation, "dequantize", False) or not getattr(
        quantisation, "run_compressed", True
    )


def transformers_quantiser(
    loader: Any, original: Any, config: Any, asked: Any, device_map: Any, *args: Any, **kwargs: Any
) -> Any:
    parts = config, config.get_text_config(decoder=True)
    stored = next(filter(None, (vars(part).get("quantization_config") for part in parts)), None)
    is_plain = _asks_for_plain(asked) or bool(kwargs.get("gguf_file"))
    # Left to itself, a quantiser may pack for another device's kernels.
    device = loader.choice.device if torch.cuda.is_available() else None
    place = device_map if device is None else {"": device}

    def wake() -> Any:
        result = original(config, asked, place, *args, **kwargs)
        if result[0] is None:
            raise LookupError("transformers has no quantiser for it")
        if _asks_for_plain(result[0].quantization_config) and not is_plain:
            raise LookupError("transformers finds no device or package for them")
        return result

    prefers = loader.choice.prefers_libraries and not is_plain
    if result := _choose(loader, stored, config.name_or_path or "config.json", wake, prefers):
        return result
    for part in parts:
        vars(part).pop("quantization_config", None)
    if stored or is_plain:
        asked = None
    if kwargs.get("gguf_file"):
        from transformers import GgufConfig

        return original(config, GgufConfig(dequantize=True), device_map, *args, **kwargs)
    return original(config, asked, device_map if asked is None else place, *args, **kwargs)


def diffusers_config(loader: Any, original: Any, cls: Any, path: Any, **kwargs: Any) -> Any:
    config = original(cls, path, **kwargs)
    stored = config.get("quantization_config")

    def wake() -> bool:
        from diffusers.quantizers import DiffusersAutoQuantizer

        quantiser = DiffusersAutoQuantizer.from_config(copy.deepcopy(stored), pre_quantized=True)
        quantiser.validate_environment(torch_dtype=None, device_map=None)
        return True

    if not _choose(loader, stored, str(path), wake, loader.choice.prefers_libraries):
        config.pop("quantization_config", None)
    return config


def start(loader: Any, original: Any, quantiser: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """From when a quantiser has put its layers in, what it makes goes to spill files."""
    result = original(quantiser, model, *args, **kwargs)
    if _asks_for_plain(quantiser.quantization_config) and not loader.choice.is_raw:
        return result
    if not quantiser.pre_quantized:  # now, since transformers would only log a later refusal
        loader.options.spill(1, "Quantising while loading")
    keeping.watch(model, loader.options)
    thread.is_quantising = True
    if create := getattr(quantiser, "create_quantized_param", None):
        # Those of diffusers write to a module's table, which no hook sees.
        def create_and_note(root: Any, value: Any, name: str, *args: Any, **kwargs: Any) -> Any:
            keeping.note_change(root.get_submodule(name.rpartition(".")[0]))
            return create(root, value, name, *args, **kwargs)

        quantiser.create_quantized_param = create_and_note
    return result


def end(loader: Any, original: Any, quantiser: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    vars(quantiser).pop("create_quantized_param", None)
    result = original(quantiser, model, *args, **kwargs)
    if thread.is_quantising:
        thread.is_quantising = False
        keeping.watch(model, loader.options)  # it may have put in more layers
        keeping.keep(model.modules())
    return result


def fill_unpadded(
    loader: Any, original: Any, model: Any, tensors: Any, *args: Any, **kwargs: Any
) -> Any:
    """Puts right the shapes and the prefix that ComfyUI's and ggml's tools leave."""
    if kwargs.get("hf_quantizer"):
        return original(model, tensors, *args, **kwargs)
    wanted = model.state_dict()
    tensors = tensors | {name.removeprefix(_PREFIX): each for name, each in tensors.items()}
    tensors = {name: each for name, each in tensors.items() if name in wanted}
    result = original(model, shapes.restored(tensors, model), *args, **kwargs | loader.filling)
    refuse_empty(model, loader.files[-1] if loader.files else "the checkpoint")
    return result


def dealt_to_shards(tensors: dict[str, Any], files: dict[str, str]) -> dict[str, str]:
    """The shard for each weight, given that of each stored tensor. Any would do for a scale."""
    some = next(iter(files.values()), "")
    return {name: files.get(name) or files.get(f"{name}_packed") or some for name in tensors}
