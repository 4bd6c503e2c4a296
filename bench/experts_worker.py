"""One answer of a mixture of experts, in a process of its own. Prints what it measured as JSON.

python -m bench.experts_worker TOOL CHECKPOINT IMPLEMENTATION TOKENS PROMPT
"""

import hashlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.worker import bytes_read


def main(tool: str, folder: Path, implementation: str, tokens: int, prompt: str) -> None:
    options: dict[str, Any] = {"dtype": torch.bfloat16, "experts_implementation": implementation}
    if tool == "tensorweir":
        import tensorweir

        model = tensorweir.load(folder, device="cpu", **options)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    # Random weights have no tokenizer, and would repeat one token if they chose the likeliest.
    is_trained = (folder / "tokenizer.json").exists()
    encode = transformers.AutoTokenizer.from_pretrained(folder).encode if is_trained else str.encode
    marks, digest = [], hashlib.sha256()

    def mark(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        marks.append((time.perf_counter(), bytes_read()))
        digest.update(scores.numpy().tobytes())
        return scores

    torch.manual_seed(0)
    inputs, before = torch.tensor([list(encode(prompt))]), bytes_read()
    lengths = {"min_new_tokens": tokens + 1, "max_new_tokens": tokens + 1}
    model.generate(inputs, do_sample=not is_trained, logits_processor=[mark], **lengths)
    result = {
        "seconds": (marks[-1][0] - marks[0][0]) / tokens,
        "read": (marks[-1][1] - marks[0][1]) / tokens,
        "prompt_read": marks[0][1] - before,
        "digest": digest.hexdigest(),
        "hit_rate": tensorweir.stats(model).hit_rate if tool == "tensorweir" else None,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]), sys.argv[5])
