"""What edits to the streamed video model cost: `python -m bench.edits`.

Two copies of the model take turns in one process under 1.5 GiB, and only one has the edit.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import tensorweir
from bench import workloads
from bench.runs import checkpoint
from tests.support.limits import GIB, MIB, run_capped

NAME, TOKENS, RANK, PASSES, CHANGES = "video-fp32", 256, 32, 5, 4
LAYERS = ("to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2")


def _adapter(model: Any) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, layer in model.named_modules():
        if name.endswith(LAYERS):
            tensors[f"{name}.lora_A.weight"] = torch.randn(RANK, layer.in_features) / 100
            tensors[f"{name}.lora_B.weight"] = torch.randn(layer.out_features, RANK) / 100
    return tensors


def _seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@torch.no_grad()
def _measure() -> None:
    options = {"device": "cpu", "host_mode": "stream", "host_budget": "256MiB"}
    plain, edited = (tensorweir.load(checkpoint(NAME), **options) for _ in range(2))
    passes = [workloads.one_pass(NAME, each, TOKENS) for each in (plain, edited)]

    def row(name: str, *steps: Callable[[], object]) -> None:
        seconds = sum(map(_seconds, steps))
        times = [[_seconds(each) for each in passes] for _ in range(1 + PASSES)][1:]
        ratio = statistics.median(ours / theirs for theirs, ours in times)
        written = tensorweir.stats(edited).bytes_written // MIB
        print(f"| {name} | {seconds:.2f} | {ratio:.2f} | {written} |", flush=True)

    print("| edit | the call, s | a pass, against one without | written so far, MiB |")
    print("| --- | ---: | ---: | ---: |")
    edited.load_lora_adapter(_adapter(edited), prefix=None)
    row("an adapter, not fused")
    row("fused", edited.fuse_lora)
    for change in range(CHANGES):
        row(f"change of strength {change + 1}", edited.unfuse_lora, lambda: edited.fuse_lora(0.9))


if __name__ == "__main__":
    if sys.argv[1:]:
        _measure()
    else:
        argv = [sys.executable, "-m", "bench.edits", "inside"]
        result = run_capped(3 * GIB // 2, argv, evict=[checkpoint(NAME)], timeout=1800)
        print(result.stdout, result.stderr if result.returncode else "", end="")
        sys.exit(result.returncode)
