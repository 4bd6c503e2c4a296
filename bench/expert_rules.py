"""Rules for keeping experts, replayed on Granite's routing: `python -m bench.expert_rules`.

It records one answer to each prompt, and plays the answers one after another.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from bench.experts_files import GRANITE

PROMPTS = (
    "Why is the sky blue? Explain it.",
    "Write a Python function that merges two sorted lists.",
    "Erzähle mir eine Geschichte über einen Fuchs.",
    "Solve 3x + 7 = 22 step by step, and then 5y - 2 = 18.",
)
TOKENS = 64
SHARES = (0.1, 0.25, 0.5)

Trace = list[tuple[int, int]]  # a layer and an expert


def _record() -> tuple[Trace, int]:
    """The uses while decoding, and the number of experts."""
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    trace: Trace = []

    def note(layer: int, _: Any, args: tuple[torch.Tensor, ...]) -> None:
        if len(chosen := args[1]) == 1:
            trace.extend((layer, expert) for expert in sorted(chosen[0].tolist()))

    layers = model.model.layers
    for number, layer in enumerate(layers):
        layer.block_sparse_moe.experts.register_forward_pre_hook(partial(note, number))
    for prompt in PROMPTS:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        model.generate(**inputs, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
    return trace, len(layers) * model.config.num_local_experts


def _least_recent(trace: Trace, room: int, _: int) -> int:
    kept: OrderedDict[tuple[int, int], None] = OrderedDict()
    misses = 0
    for expert in trace:
        misses += expert not in kept
        kept[expert] = None
        kept.move_to_end(expert)
        if len(kept) > room:
            kept.popitem(last=False)
    return misses


def _least_used(half_life: float, trace: Trace, room: int, experts: int) -> int:
    """As src/engine/experts.c, but it searches all kept experts for the coldest."""
    counts: Any = Counter()
    kept: dict[tuple[int, int], None] = {}
    misses = 0
    for uses, expert in enumerate(trace, 1):
        counts[expert] += 1
        if uses % (half_life * experts) == 0:
            counts = Counter({each: count / 2 for each, count in counts.items()})
        if expert in kept:
            continue
        misses += 1
        if len(kept) == room:
            if counts[expert] <= counts[cold := min(kept, key=counts.__getitem__)] + 1:
                continue
            del kept[cold]
        kept[expert] = None
    return misses


RULES: dict[str, Callable[[Trace, int, int], int]] = {
    "least recently used": _least_recent,
    "least used, with counts that never fade": partial(_least_used, float("inf")),
    **{f"least used, with a half-life of {n}": partial(_least_used, n) for n in (16, 8, 4, 2, 1)},
}

if __name__ == "__main__":
    trace, experts = _record()
    print("| who goes |", " | ".join(f"misses, {share:.0%} kept" for share in SHARES), "|")
    print("| --- |" + " ---: |" * len(SHARES))
    for name, rule in RULES.items():
        misses = (rule(trace, round(share * experts), experts) / len(trace) for share in SHARES)
        print(f"| {name} |", " | ".join(f"{each:.1%}" for each in misses), "|")
