"""What one use of a weight costs on a GPU: in each stored form, against a plain parameter."""

import argparse
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy
import torch
from safetensors.torch import save_file
from torch import nn

import tensorweir
from bench.gpu import TARGET, Gpu, chosen_gpu
from bench.gpu_models import DTYPE
from tensorweir import _core
from tensorweir._options import Options
from tensorweir._runtime import cuda, widen

PASSES = 9
RESIDENT = "bf16, resident"


def build(settings: argparse.Namespace, device: torch.device | str) -> nn.Module:
    shape = settings.width, settings.width
    layers = (nn.Linear(*shape, False, device, DTYPE) for _ in range(settings.depth))
    model = nn.Sequential(*layers).requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(std=settings.width**-0.5)  # values that die away would cost less power
    return model


def write_gguf(path: Path, kind: str, plain: nn.Module) -> None:
    """Random codes, small enough that every scale among them is finite."""
    import gguf

    layout = gguf.GGMLQuantizationType[kind]
    values, size = gguf.GGML_QUANT_SIZES[layout]
    writer = gguf.GGUFWriter(path, "flux")
    for name, weight in plain.named_parameters():
        shape = weight.shape[0], weight.shape[1] // values * size
        codes = numpy.random.default_rng(0).integers(0, 16, shape, dtype=numpy.uint8)
        writer.add_tensor(name, codes, raw_dtype=layout)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def forms(plain: nn.Module, folder: Path) -> Iterator[tuple[str, Path, int | None]]:
    """Names, files and device budgets. A quantised file gets too little to be kept widened."""
    state, path = plain.state_dict(), folder / "model.safetensors"
    widened = sum(each.nbytes for each in state.values())
    save_file(state, path)
    yield RESIDENT, path, None
    yield "bf16, nearly all resident", path, widened * 199 // 200
    for name in list(state):
        state[name] = (state[name] * 100).to(torch.float8_e4m3fn)
        state[f"{name}_scale"] = torch.tensor(0.01)
    save_file(state, path := folder / "fp8.safetensors")
    del state
    yield "FP8", path, widened * 9 // 10
    for kind in ("Q8_0", "Q4_K", "Q6_K") if importlib.util.find_spec("gguf") else ():
        write_gguf(path := folder / f"{kind}.gguf", kind, plain)
        yield kind, path, widened * 9 // 10


@torch.no_grad()
def medians(models: list[nn.Module], x: torch.Tensor) -> list[float]:
    """Seconds a pass. The models take turns, so that a change of clock speed meets them alike."""
    seconds: list[list[float]] = [[] for _ in models]
    for _ in range(2 + PASSES):
        for model, own in zip(models, seconds, strict=True):
            start = time.perf_counter()
            model(x)[0, 0].item()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[2:]) for own in seconds]


def share_of_bandwidth(gpu: Gpu, path: Path) -> float | None:
    """The bytes a second that the widening kernel reads and writes, over those of a plain copy.

    Both go through all of the file's weights, so that the GPU's cache does not serve them.
    """
    recipes = [each.cast("BF16") for each in _core.Checkpoint.open(path).recipes().values()]
    packed = widen.pack(recipes[0])
    form = packed and widen.prepare(recipes[0], cuda.Cuda(gpu.device), Options.take({}))
    if not packed or not form:
        return None
    raws = torch.randint(16, (len(recipes), packed.bytes), dtype=torch.uint8, device=gpu.device)
    copy, wide = raws.new_empty(2, len(recipes), recipes[0].bytes)
    addresses = [(raw.data_ptr(), to.data_ptr()) for raw, to in zip(raws, wide, strict=True)]
    stream = form.gpu.stream()

    def widen_all() -> None:
        for raw, to in addresses:
            form.widener.run(raw, to, stream)

    widening = min(gpu.timed(widen_all)[0] for _ in range(PASSES))
    copying = min(gpu.timed(copy.copy_, wide)[0] for _ in range(PASSES))
    return (raws.nbytes + wide.nbytes) / widening / (2 * wide.nbytes / copying)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--depth", type=int, default=48)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4096])
    parser.add_argument("--folder", default="build")
    parser.add_argument("--simulate", action="store_true", help="only try the benchmark's code")
    settings = parser.parse_args()
    with (
        chosen_gpu(settings.simulate) as gpu,
        tempfile.TemporaryDirectory(prefix="bench-gpu-", dir=settings.folder) as folder,
    ):
        print(f"One {settings.width} x {settings.width} Linear, on {gpu.name}")
        print(f"{'':27}{'tokens':>7}{'µs':>9}{'plain µs':>10}{'ratio':>8}{'MiB copied':>12}")
        plain = build(settings, gpu.device)
        for name, path, budget in forms(plain, Path(folder)):
            empty = build(settings, "meta")
            model = tensorweir.attach(empty, path, dtype=DTYPE, device="cuda", device_budget=budget)
            for tokens in settings.tokens:
                x = torch.randn(tokens, settings.width, device=gpu.device, dtype=DTYPE)
                model(x)
                before = tensorweir.stats(model).bytes_copied
                ours, usual = (each / settings.depth * 1e6 for each in medians([model, plain], x))
                copied = (tensorweir.stats(model).bytes_copied - before) // (2 + PASSES) >> 20
                target = f"  (target {TARGET})" * (name == RESIDENT)
                cells = f"{tokens:7}{ours:9.0f}{usual:10.0f}{ours / usual:8.2f}{copied:12}"
                print(f"{name:27}{cells}{target}", flush=True)
            if share := share_of_bandwidth(gpu, path):
                print(f"{name:27}widens at {share:.0%} of a copy's bandwidth (target 70%)")


if __name__ == "__main__":
    main()
