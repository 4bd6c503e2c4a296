"""The models of the GPU benchmark, with random weights: how each is written, loaded and called."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

import tensorweir

DTYPE = torch.bfloat16
HEAD = 128

Pass = Callable[[nn.Module, int], torch.Tensor]  # takes the model and the number of the pass


class Subject:
    """At full size, unless the settings give a width or a depth."""

    width: int
    depth: int
    tokens: tuple[int, ...]
    package = "torch"
    has_offload_peers = True

    def __init__(self, settings: argparse.Namespace, device: torch.device) -> None:
        self.folder, self.device = Path(settings.folder), device
        self.width = settings.width or self.width
        self.depth = settings.depth or self.depth
        self.tokens = tuple(settings.tokens or self.tokens)

    def shards(self) -> list[Path]:
        return sorted(self.folder.glob("*.safetensors"))

    def bytes(self) -> int:
        return sum(path.stat().st_size for path in self.shards())

    def noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(self.device, DTYPE)

    def write(self) -> None:
        raise NotImplementedError

    def usual(self, device: torch.device) -> nn.Module:
        raise NotImplementedError

    def ours(self, **options: Any) -> nn.Module:
        return tensorweir.load(self.folder, dtype=DTYPE, device="cuda", **options)

    def one_pass(self, tokens: int) -> Pass:
        raise NotImplementedError


class Block(nn.Module):
    """With a width of 5120, about one block of a 14B video transformer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, width * 27 // 10), nn.Linear(width * 27 // 10, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = functional.layer_norm(x, x.shape[-1:])
        heads = (f(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        x = x + self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(functional.layer_norm(x, x.shape[-1:]))))


class Stack(nn.Module):
    def __init__(self, blocks: list[Block]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            x = block(x)
        return x


class Blocks(Subject):
    """Needs no framework, and no GPU that holds it whole."""

    width, depth, tokens = 5120, 42, (8192,)

    def block(self, device: torch.device | str) -> Block:
        with torch.device(device):
            return Block(self.width).to(DTYPE).requires_grad_(False)

    def empty(self) -> Stack:
        return Stack([self.block("meta") for _ in range(self.depth)])

    def one_block_repeated(self) -> Stack:
        return Stack([self.block(self.device)] * self.depth)

    def write(self) -> None:
        index = {}
        for number in range(self.depth):
            name = f"model-{number + 1:05}-of-{self.depth:05}.safetensors"
            state = self.block(self.device).state_dict(prefix=f"blocks.{number}.")
            save_file(state, self.folder / name)
            index.update(dict.fromkeys(state, name))
        (self.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))

    def usual(self, device: torch.device) -> nn.Module:
        model = self.empty()
        for shard in self.shards():
            state = {name: each.to(device) for name, each in load_file(shard).items()}
            model.load_state_dict(state, strict=False, assign=True)
        return model

    def ours(self, **options: Any) -> nn.Module:
        return tensorweir.attach(self.empty(), self.folder, device="cuda", **options)

    def one_pass(self, tokens: int) -> Pass:
        x = self.noise(1, tokens, self.width)
        return lambda model, _: model(x)


class Pretrained(Subject):
    """A framework's class, which is made on the GPU since the host would take minutes."""

    class_name: str

    @property
    def cls(self) -> Any:
        return getattr(__import__(self.package), self.class_name)

    def build(self) -> Any:
        raise NotImplementedError

    def made(self) -> Any:
        torch.set_default_dtype(DTYPE)
        with self.device:
            return self.build()

    def write(self) -> None:
        self.made().save_pretrained(self.folder, max_shard_size="4GB")

    def usual(self, device: torch.device) -> nn.Module:
        placed = {"device_map": "cuda"} if device.type == "cuda" else {}
        return self.cls.from_pretrained(self.folder, dtype=DTYPE, **placed).to(device)


class Wan(Pretrained):
    """Wan 14B, with one latent frame and nine at 480p."""

    package, class_name = "diffusers", "WanTransformer3DModel"
    width, depth, tokens = 5120, 40, (1560, 14040)

    def build(self) -> Any:
        heads, inner = self.width // HEAD, self.width * 27 // 10
        return self.cls(num_attention_heads=heads, ffn_dim=inner, num_layers=self.depth)

    def one_pass(self, tokens: int) -> Pass:
        size = (1, 2, 2 * tokens) if tokens % 1560 else (tokens // 1560, 60, 104)
        video, text = self.noise(1, 16, *size), self.noise(1, min(tokens, 512), 4096)
        step = torch.tensor([3], device=self.device)
        return lambda model, _: model(video, step, text).sample


class WanFp8(Wan):
    """The same in FP8 with scales. The usual way widens it once, and offloading cannot read it."""

    has_offload_peers = False

    def write(self) -> None:
        model = self.made()
        state = model.state_dict()
        for name, weight in model.blocks.named_parameters("blocks"):
            if weight.dim() == 2:
                scale = state[f"{name}_scale"] = state[name].float().abs().max() / 448
                state[name] = (state[name].float() / scale).to(torch.float8_e4m3fn).cpu()
        model.save_config(self.folder)
        save_file(state, self.folder / "diffusion_pytorch_model.safetensors")

    def usual(self, device: torch.device) -> nn.Module:
        model, state = super().usual(device), load_file(self.shards()[0])
        for name, weight in model.named_parameters():
            if f"{name}_scale" in state:
                weight.data = state[name].to(device, DTYPE) * state[f"{name}_scale"].to(DTYPE)
        return model


class Flux(Pretrained):
    """Flux at 1024 x 1024. The depth counts its double blocks."""

    package, class_name = "diffusers", "FluxTransformer2DModel"
    width, depth, tokens = 3072, 19, (4096,)

    def build(self) -> Any:
        layers = {"num_layers": self.depth, "num_single_layers": 2 * self.depth}
        return self.cls(num_attention_heads=self.width // HEAD, **layers)

    def one_pass(self, tokens: int) -> Pass:
        words = min(tokens, 512)
        inputs = self.noise(1, tokens, 64), self.noise(1, words, 4096), self.noise(1, 768)
        more = {"img_ids": self.noise(tokens, 3), "txt_ids": self.noise(words, 3)}
        more["timestep"] = self.noise(1).abs()
        return lambda model, _: model(*inputs, **more).sample


class Llama(Pretrained):
    """Llama 3 8B."""

    package, class_name = "transformers", "LlamaForCausalLM"
    width, depth, tokens = 4096, 32, (1,)

    def sizes(self) -> dict[str, int]:
        return {
            "vocab_size": 128256 * self.width**2 // 4096**2,
            "intermediate_size": self.width * 7 // 2,
            "num_attention_heads": self.width // HEAD,
            "num_key_value_heads": max(self.width // 512, 1),
        }

    def build(self) -> Any:
        sizes = {"hidden_size": self.width, "num_hidden_layers": self.depth, **self.sizes()}
        return self.cls(self.cls.config_class(**sizes))

    def one_pass(self, tokens: int) -> Pass:
        # Other words at each pass, or a mixture would use the same experts again and again.
        ids = torch.arange(tokens, device=self.device)[None] % 256
        return lambda model, number: model(ids + number).logits


class Experts(Llama):
    """A third of the layers of Qwen3-30B-A3B."""

    class_name = "Qwen3MoeForCausalLM"
    width, depth = 2048, 16

    def sizes(self) -> dict[str, int]:
        return {
            "vocab_size": 151936 * self.width**2 // 2048**2,
            "head_dim": HEAD,
            "num_attention_heads": self.width // 64,
            "num_experts": self.width // 16,
            "moe_intermediate_size": self.width * 3 // 8,
        }


SUBJECTS: dict[str, type[Subject]] = {
    "blocks": Blocks,
    "llama": Llama,
    "moe": Experts,
    "flux": Flux,
    "wan": Wan,
    "wan-fp8": WanFp8,
}
