"""Bytes read a pass, and its time, as the file shrinks: `python -m bench.quantised`.

One token goes through sixteen 4096 x 4096 layers in bf16. Nothing is kept, so every pass reads the
whole file.
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch

import tensorweir
from bench.runs import FOLDER
from tests.support import quantised
from tests.support.limits import MIB, evict

WIDTH, DEPTH, PASSES = 4096, 16, 10
LAYOUTS = ("bf16", "comfy e4m3", "comfy int8 channel", "Q8_0", "comfy nvfp4", "Q4_0")


def _write(layout: str, folder: Path) -> Path:
    torch.manual_seed(0)
    weight = torch.randn(WIDTH, WIDTH) / WIDTH**0.5
    if layout in quantised.GGUF_TYPES:
        blocks = layout, quantised.gguf_blocks(layout, weight)
        return quantised.write_gguf(
            folder / "a.gguf", {f"{i}.weight": blocks for i in range(DEPTH)}
        )
    plain = layout == "bf16"
    layer = (
        quantised.unscaled(torch.bfloat16, weight) if plain else quantised.LAYOUTS[layout](weight)
    )
    tensors = {key: each.clone() for i in range(DEPTH) for key, each in layer.named(i).items()}
    return quantised.write_layers(folder, tensors) / "model.safetensors"


@torch.no_grad()
def _measure(file: Path) -> tuple[float, float, float]:
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, False) for _ in range(DEPTH)))
    evict(file)
    options = {"host_mode": "stream", "host_budget": "256MiB", "device": "cpu"}
    tensorweir.attach(model.bfloat16(), file, **options)
    token = torch.ones(1, WIDTH, dtype=torch.bfloat16)
    for _ in range(3):
        model(token)
    before, seconds = tensorweir.stats(model).bytes_read, []
    cpu_before = time.process_time()
    for _ in range(PASSES):
        start = time.perf_counter()
        model(token)
        seconds.append(time.perf_counter() - start)
    cpu = (time.process_time() - cpu_before) / PASSES
    return (tensorweir.stats(model).bytes_read - before) / PASSES, statistics.median(seconds), cpu


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    print("| layout | file, MiB | read a pass, MiB | pass, ms | CPU time, ms |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for layout in LAYOUTS:
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            file = _write(layout, Path(scratch))
            size, (read, seconds, cpu) = file.stat().st_size, _measure(file)
        cells = (f"{each:.0f}" for each in (size / MIB, read / MIB, 1000 * seconds, 1000 * cpu))
        print(f"| {layout} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
