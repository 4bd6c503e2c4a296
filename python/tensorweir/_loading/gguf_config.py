"""The config of a GGUF file from llama.cpp: transformers' reading of it, with what that misses.

transformers sees only the first part of a split file, and ignores settings that change the result.
"""

import json
from pathlib import Path
from typing import Any

import torch

from tensorweir import _core
from tensorweir._errors import CheckpointError
from tensorweir._loading.checkpoint import open_checked
from tensorweir._loading.gguf import processor_for

_ALWAYS_TIED = ("bloom", "falcon")
_WIDTHS = {
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_ROPE_KEYS = {
    "factor": ("factor", float),
    "original_context_length": ("original_max_position_embeddings", int),
    "yarn_beta_fast": ("beta_fast", float),
    "yarn_beta_slow": ("beta_slow", float),
}
# Llama 3's scaling is stored only as its result, a divisor for each frequency.
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def asks_for_config(file: Path, cause: str) -> CheckpointError:
    remedy = "Pass config, a folder or a hub name with the model's config.json"
    return CheckpointError(_core.escape(f"{file}: {cause}. {remedy}"))


def config_of(file: Path) -> Any:
    import transformers

    checkpoint = open_checked(file)
    metadata, recipes = json.loads(checkpoint.metadata()), checkpoint.recipes()
    settings = {key.partition(".")[2]: value for key, value in metadata.items()}
    try:
        fields, _ = transformers.PretrainedConfig.get_config_dict(file.parent, gguf_file=file.name)
    except (LookupError, TypeError, ValueError) as error:
        # This refuses a file that no config would help.
        processor_for(file, metadata.get("general.architecture", ""))
        raise asks_for_config(file, f"transformers makes no config of it ({error})") from error
    if "output.weight" in recipes and fields["model_type"] not in _ALWAYS_TIED:
        fields["tie_word_embeddings"] = False
    if fields["model_type"] in ("qwen2_moe", "qwen3_moe"):
        fields |= {name: int(settings[key]) for key, name in _WIDTHS.items() if key in settings}
    if fields["model_type"] in ("t5", "umt5"):
        _correct_t5(fields, settings, recipes)
    if scaling := _rope_scaling(file, settings, recipes):
        fields["rope_scaling"] = fields.pop("rope_parameters", {}) | scaling
    return transformers.AutoConfig.for_model(**fields)


def _correct_t5(fields: dict[str, Any], settings: dict[str, str], names: Any) -> None:
    """As llama.cpp does, this takes a gate to mean GELU, and none to mean ReLU."""
    del fields["is_gated_act"]
    fields["feed_forward_proj"] = "gated-gelu" if "enc.blk.0.ffn_gate.weight" in names else "relu"
    if "decoder_block_count" in settings:
        fields["num_decoder_layers"] = int(settings["decoder_block_count"])
    if "enc.blk.1.attn_rel_b.weight" in names:  # only UMT5 has a bias in every layer
        fields["model_type"] = "umt5"
        if fields.get("architectures"):
            fields["architectures"] = ["UMT5EncoderModel"]


def _rope_scaling(
    file: Path, settings: dict[str, str], recipes: dict[str, _core.Recipe]
) -> dict[str, Any]:
    kind = settings.get("rope.scaling.type", "none")
    if "rope_factors_long.weight" in recipes or kind not in ("none", "linear", "yarn"):
        raise asks_for_config(file, "it scales its positions in a way that it does not fully state")
    if kind != "none":
        scaling: dict[str, Any] = {"rope_type": kind}
        for key, (name, convert) in _ROPE_KEYS.items():
            if f"rope.scaling.{key}" in settings:
                scaling[name] = convert(settings[f"rope.scaling.{key}"])
        return scaling
    if settings.get("architecture") not in ("llama", "deci") or "rope_freqs.weight" not in recipes:
        return {}
    recipe = recipes["rope_freqs.weight"].cast("F32")
    stored = torch.empty(recipe.shape, device="cpu", dtype=torch.float32).flatten()
    recipe.read(0, len(stored), stored.data_ptr())
    factor = stored.max().item()
    expected = _llama3_divisors(float(settings.get("rope.freq_base", 10000)), len(stored), factor)
    if not torch.allclose(stored, expected, rtol=1e-4):
        raise asks_for_config(file, "its rope_freqs are not those of Llama 3")
    return {"rope_type": "llama3", "factor": factor, **_LLAMA3}


def _llama3_divisors(base: float, count: int, factor: float) -> torch.Tensor:
    low, high, context = _LLAMA3.values()
    exponents = torch.arange(count, device="cpu", dtype=torch.float64) / count
    turns = context / (2 * torch.pi * base**exponents)
    unscaled = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 / ((1 - unscaled) / factor + unscaled)).float()
