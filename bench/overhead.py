"""The calling thread's time for a pass whose kernels take none, against plain parameters.

python -m bench.overhead

The model has 32 blocks of seven 640 x 640 layers, and the input has no rows. With a GPU, or the
simulated one, the weights are also resident there, in a plan that can give way and in one that
cannot. The two models take turns, so that noise falls on both.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

import tensorweir
from bench.runs import FOLDER

WIDTH, BLOCKS, LAYERS = 640, 32, 7
SIZE = 4 * WIDTH * WIDTH * BLOCKS * LAYERS


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


def build() -> nn.Module:
    return nn.Sequential(*(Block() for _ in range(BLOCKS)))


def write(model: nn.Module, path: Path) -> None:
    """With the data on a multiple of 16 bytes, so that `attach` uses fp32 weights as stored."""
    for padding in ("", "8 bytes."):
        save_file(model.state_dict(), path, {"padding": padding})
        with path.open("rb") as file:
            if int.from_bytes(file.read(8), "little") % 16 == 8:
                return


@torch.no_grad()
def compare(label: str, plain: nn.Module, path: Path, **options: Any) -> None:
    with torch.device("meta"):
        empty = build()
    ours = tensorweir.attach(empty, path, **options)
    x = torch.empty(0, WIDTH, device=next(plain.parameters()).device)

    def seconds(model: nn.Module) -> float:
        start = time.thread_time()
        model(x)
        return time.thread_time() - start

    pairs = [(seconds(plain), seconds(ours)) for _ in range(110)][10:]
    low, ratio, high = statistics.quantiles((b / a for a, b in pairs), n=4)
    base, extra = (
        statistics.median(each) / (BLOCKS * LAYERS) * 1e6
        for each in ([a for a, _ in pairs], [b - a for a, b in pairs])
    )
    print(
        f"| {label} | {ratio:.2f} ({low:.2f}-{high:.2f}) | {base:.1f} | {extra:+.1f} |", flush=True
    )


def main(simulate: bool) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    print("| weights | times plain (quartiles) | plain, µs a weight | ours, µs more |")
    print("| --- | --- | ---: | ---: |")
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder, contextlib.ExitStack() as gpu:
        plain, path = build(), Path(folder, "model.safetensors")
        write(plain, path)
        compare("on the CPU, where they fit", plain, path, device="cpu")
        compare('on the CPU, `host_mode="mmap"`', plain, path, device="cpu", host_mode="mmap")
        if simulate:
            sys.path.append("tests")
            from support.simulated import SimulatedGpu

            device = gpu.enter_context(SimulatedGpu(memory=4 * SIZE)).device
        else:
            device = torch.device("cuda")
        plain.to(device)
        compare("resident for good", plain, path, device="cuda")
        free = torch.cuda.mem_get_info()[0] if not simulate else 3 * SIZE
        ballast = torch.empty(free - int(SIZE / 0.74), dtype=torch.uint8, device=device)
        compare("resident until they must give way", plain, path, device="cuda")
        del ballast


if __name__ == "__main__":
    main(not torch.cuda.is_available())
