"""Helios-Distilled, MiniMax H3 and gpt-oss: real classes, at full size and reduced.

A twentieth keeps the depth and divides the widths by about the root of 20.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights


@dataclass(frozen=True)
class Component:
    class_name: str
    config: dict[str, Any]
    stored_as: torch.dtype
    runs_in: torch.dtype
    run: Callable[[Any], torch.Tensor]  # one pass on a tiny input

    def but(self, **config: Any) -> "Component":
        return Component(**vars(self) | {"config": self.config | config})

    def empty(self) -> Any:
        """The model with its parameters on the meta device."""
        with init_empty_weights():
            if hasattr(diffusers, self.class_name):
                return getattr(diffusers, self.class_name)(**self.config).eval()
            cls = getattr(transformers, self.class_name)
            return cls(cls.config_class(**self.config, architectures=[self.class_name])).eval()


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def _call(model: Any, *args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
    """With the inputs on the model's device."""
    moved = {name: each.to(model.device) for name, each in kwargs.items()}
    return model(*(each.to(model.device) for each in args), **moved)


TOKENS = torch.tensor([[5, 9, 2, 77, 31, 9]])


def run_helios(model: Any) -> torch.Tensor:
    video, text = noise(1, 16, 1, 4, 4), noise(1, 6, model.config.text_dim)
    frames = torch.zeros(1, 1, dtype=torch.long)
    return _call(model, video.bfloat16(), torch.tensor([500]), text.bfloat16(), frames).sample


def run_h3(model: Any, text: torch.Tensor | None = None) -> torch.Tensor:
    output = _call(
        model,
        hidden_states=noise(1, 4, model.proj_in.in_features),
        audio_hidden_states=noise(1, 2, model.audio_proj_in.in_features),
        encoder_hidden_states=noise(1, 6, model.config.text_dim) if text is None else text,
        timestep=torch.tensor([0.5]),
        timestep_indices=torch.zeros(12, dtype=torch.long),
        token_tags=torch.tensor([1] * 6 + [0] * 4 + [2] * 2),
        position_ids=torch.arange(36.0).view(12, 3),
        text_indices=torch.arange(6),
        video_indices=torch.arange(6, 10),
        audio_indices=torch.arange(10, 12),
    )
    return torch.cat([output.sample.flatten(), output.audio_sample.flatten()])


def run_qwen(model: Any) -> torch.Tensor:
    return model.model(input_ids=TOKENS.to(model.device), use_cache=False).last_hidden_state


def _run_umt5(model: Any) -> torch.Tensor:
    return _call(model, TOKENS).last_hidden_state


def _round_trip(*shape: int) -> Callable[[Any], torch.Tensor]:
    return lambda model: model.decode(model.encode(noise(*shape)).latent_dist.mode()).sample


def _qwen(
    vocabulary: int, width: int, inner: int, heads: int, shared_heads: int, **vision: int
) -> dict[str, Any]:
    text = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner}
    text |= {"num_hidden_layers": 64, "num_attention_heads": heads, "head_dim": 128}
    return {
        "text_config": text | {"num_key_value_heads": shared_heads},
        "vision_config": vision | {"out_hidden_size": width},
    }


_F32, _BF16 = torch.float32, torch.bfloat16
_UMT5 = {"vocab_size": 256384, "d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24}

HELIOS = {
    "text_encoder": Component("UMT5EncoderModel", _UMT5, _F32, _BF16, _run_umt5),
    "transformer": Component("HeliosTransformer3DModel", {}, _F32, _BF16, run_helios),
    "vae": Component("AutoencoderKLWan", {}, _F32, _F32, _round_trip(1, 3, 5, 32, 32)),
}
_QWEN = _qwen(151936, 5120, 25600, 64, 8)
H3 = {
    "text_encoder": Component("Qwen3VLForConditionalGeneration", _QWEN, _BF16, _BF16, run_qwen),
    "transformer": Component("MiniMaxH3Transformer3DModel", {}, _BF16, _BF16, run_h3),
    "vae": Component("AutoencoderKLMiniMaxH3", {}, _F32, _F32, _round_trip(1, 3, 22, 32, 32)),
    "audio_vae": Component("AutoencoderKLMiniMaxH3Audio", {}, _F32, _F32, _round_trip(1, 1, 1600)),
}

# gpt-oss-120b is the class's default: 117 billion parameters, with 4 of 128 experts in use.
_MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
GPT_OSS = {"model": Component("GptOssForCausalLM", _MXFP4, _BF16, _BF16, run_qwen)}

REDUCTION = 20
REDUCED_HELIOS = {
    "text_encoder": HELIOS["text_encoder"].but(
        vocab_size=57344, d_model=912, d_ff=2304, num_heads=14
    ),
    "transformer": HELIOS["transformer"].but(num_attention_heads=9, ffn_dim=3072, text_dim=912),
    "vae": HELIOS["vae"].but(base_dim=22),
}
REDUCED_H3 = {
    "text_encoder": H3["text_encoder"].but(
        **_qwen(33792, 1152, 5376, 14, 2, hidden_size=256, intermediate_size=960)
    ),
    "transformer": H3["transformer"].but(
        num_attention_heads=13,
        hidden_size=1200,
        ffn_dim=3200,
        text_dim=1152,
        time_embed_hidden_dim=1200,
        time_embed_dim=576,
    ),
}
