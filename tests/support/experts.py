"""Small mixtures of experts, each with experts large enough to be read one by one."""

import torch
import transformers
from support.gguf_models import write_model
from support.models import seeded
from torch import nn

EXPERTS, PER_TOKEN, LAYERS, WIDTH = 32, 2, 2, 128
SIZES = {
    "vocab_size": 64,
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": PER_TOKEN,
}
EXPERT = 3 * 2 * WIDTH * WIDTH  # elements
TOKEN = LAYERS * PER_TOKEN * EXPERT
ALL = LAYERS * EXPERTS * EXPERT
PROMPT = list(range(64))


def language_model(kind, dtype=torch.bfloat16):
    """Qwen3Moe stores its experts one by one. GraniteMoe stacks them, and GptOss transposes too."""
    more = {"num_local_experts": EXPERTS}
    if kind == "Qwen3Moe":
        more = {"num_experts": EXPERTS, "moe_intermediate_size": 2 * WIDTH}
    config = getattr(transformers, f"{kind}Config")(**SIZES, **more)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def write_gguf(folder):
    """With its config, since transformers does not read the experts' width from the file."""
    model = seeded(lambda: language_model("Qwen3Moe", torch.float32))
    return write_model(folder / "model.gguf", "qwen3moe", model, "Q8_0"), model.config


@torch.no_grad()
def logits(model, *tokens):
    return model(torch.tensor([tokens], device=model.device)).logits


class Mixture(nn.Module):
    """Modules in a list, as models with code of their own have them."""

    top_k = PER_TOKEN

    def __init__(self, name):
        super().__init__()
        self.router, self.name = nn.Linear(WIDTH, EXPERTS, bias=False), name
        sizes = (WIDTH, 2 * WIDTH), (2 * WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH)
        experts = (
            nn.Sequential(*(nn.Linear(*size, bias=False) for size in sizes)) for _ in range(EXPERTS)
        )
        self.add_module(
            name, nn.ModuleList(nn.ModuleDict({"a": a, "b": b, "c": c}) for a, b, c in experts)
        )

    def forward(self, x):
        chosen, result = self.router(x).topk(self.top_k).indices, x.clone()
        for number in chosen.unique().tolist():
            rows, expert = (chosen == number).any(1), getattr(self, self.name)[number]
            result[rows] += expert["c"](expert["b"](expert["a"](x[rows])))
        return result


LISTED = 4 * 8 * WIDTH * WIDTH  # bytes of one expert of a Mixture


def mixtures(name):
    return nn.Sequential(*(Mixture(name) for _ in range(LAYERS)))
