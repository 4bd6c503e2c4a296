"""What merging an adapter into a checkpoint needs beyond the frameworks' public calls."""

import re
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from tensorweir._upstream.lookup import find

_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
}


def under_stored_names(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The state dict that `save_pretrained` starts from. Tied weights are one object."""
    state = model.state_dict(keep_vars=True)
    if not hasattr(model, "base_model_prefix"):
        return state
    with torch.no_grad():
        return find("transformers.core_model_loading:revert_weight_conversion")(model, state)


def lora_loader(model: torch.nn.Module) -> Any:
    """Stands for a pipeline that has only this denoiser, since pipelines know the dialects.

    diffusers has no table from a model to its pipelines, and importing them all is slow.
    """
    diffusers = import_module("diffusers")
    holds = re.compile(rf"\b(unet|transformer): [^\n=]*\b{type(model).__name__}\b")
    found: Counter[tuple[str, str]] = Counter()
    for file in sorted(Path(diffusers.__path__[0], "pipelines").rglob("pipeline_*.py")):
        text = file.read_text(encoding="utf-8")
        if role := holds.search(text):
            bases = " ".join(re.findall(r"^class \w+\(([^)]*)\)", text, re.MULTILINE))
            found.update((mixin, role[1]) for mixin in re.findall(r"\w+LoraLoaderMixin", bases))
    if not found:
        raise ValueError(
            "it has no adapter_config.json beside it for peft, and no pipeline of diffusers loads "
            "adapters into this class"
        )
    (mixin, role_name), _ = found.most_common(1)[0]
    if getattr(model.config, "addition_embed_type", None) == "text_time":  # one class serves both
        mixin = "StableDiffusionXLLoraLoaderMixin"
    loader = find(f"diffusers.loaders:{mixin}")()
    vars(loader).update(dict.fromkeys((*loader._lora_loadable_modules, "hf_device_map")))
    vars(loader).update({role_name: model, "components": {role_name: model}})
    return loader


def forget_adapters(model: Any) -> None:
    vars(model).pop("peft_config", None)
    model._hf_peft_config_loaded = False


def split_fused_projections(model: Any) -> None:
    """To load some LoKr adapters, diffusers adds fused copies of the attention's weights."""
    for module in list(model.modules()):
        for name, parts in _FUSED.items() if getattr(module, "fused_projections", False) else ():
            if not (hasattr(module, name) and hasattr(module, parts[0])):
                continue
            for kind, fused in getattr(module, name).named_parameters():
                targets = [getattr(getattr(module, part), kind) for part in parts]
                pieces = fused.split([len(target) for target in targets])
                for target, piece in zip(targets, pieces, strict=True):
                    target.copy_(piece)
            delattr(module, name)
            module.fused_projections = any(hasattr(module, other) for other in _FUSED)
