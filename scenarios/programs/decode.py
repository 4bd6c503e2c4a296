"""Loads a full-size language model with tensorweir, and decodes a few tokens."""

import json
import sys

import torch

import tensorweir
from scenarios.models import TOKENS

NEW_TOKENS = 3

if __name__ == "__main__":
    model = tensorweir.load(sys.argv[1], dtype=torch.bfloat16, device="cpu", spill_dir=False)
    reads = []

    def note(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        reads.append(tensorweir.stats(model).bytes_read)
        return scores

    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    model.generate(TOKENS, do_sample=False, logits_processor=[note], **lengths)
    print(json.dumps({"read": reads[-1] - reads[-2]}))
