"""Times models with random weights on a GPU: tensorweir beside the usual ways, and the limits.

Each way runs in a process of its own. docs/performance.md explains the columns.
"""

import argparse
import contextlib
import hashlib
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import tensorweir
from bench.disk import direct_rate
from bench.gpu_models import SUBJECTS, Blocks, Pass, Subject
from tests.support.limits import evict

TARGET = 1.05
PASSES = 3
WARM_PASSES = 2  # the second is the first in which tensorweir knows the order

WHOLE, MOVED, REPEATED = "all on the GPU", "loaded, then moved", "compute alone"
RESIDENT, MMAP = "tensorweir, resident", "tensorweir, mmap"
HALF, FROM_DISK = "tensorweir, half resident", "tensorweir, from disk"
OURS: dict[str, dict[str, Any]] = {
    RESIDENT: {},
    MMAP: {"host_mode": "mmap", "resident": 0},
    "tensorweir, pinned": {"host_mode": "pinned", "resident": 0},
    FROM_DISK: {"host_mode": "stream", "resident": 0},
    HALF: {"host_mode": "mmap"},
}
GROUPS = "group offload, streams"
GROUP_OFFLOADS: dict[str, dict[str, Any]] = {
    GROUPS: {"num_blocks_per_group": 1},
    "group offload, leaves": {"offload_type": "leaf_level"},
    "group offload, lean": {"num_blocks_per_group": 1, "low_cpu_mem_usage": True},
}

Result = dict[str, Any]


class Gpu(NamedTuple):
    name: str
    device: torch.device
    finish: Callable[[], None]

    @property
    def is_real(self) -> bool:
        return self.device.type == "cuda"

    def timed(self, work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
        start = time.perf_counter()
        result = work(*arguments)
        self.finish()
        return time.perf_counter() - start, result


@contextlib.contextmanager
def chosen_gpu(simulate: bool) -> Iterator[Gpu]:
    if not simulate:
        yield Gpu(torch.cuda.get_device_name(), torch.device("cuda", 0), torch.cuda.synchronize)
        return
    from tests.support.simulated import SimulatedGpu

    with SimulatedGpu(memory=4 << 30) as gpu:
        yield Gpu("THE SIMULATED GPU: no figure below is a GPU's", gpu.device, gpu.synchronize)


def options_of(way: str) -> dict[str, Any] | None:
    """For tensorweir, from a name or from text such as resident=0,host_mode=mmap."""
    if "=" not in way:
        return OURS.get(way)
    pairs = (each.split("=", 1) for each in way.split(","))
    return {key: int(value) if value.isdigit() else value for key, value in pairs}


def build(subject: Subject, gpu: Gpu, way: str) -> nn.Module:
    if (options := options_of(way)) is not None:
        budget = {"device_budget": subject.bytes() // 2} if way == HALF else {}
        return subject.ours(**options, **budget)
    if way == REPEATED and isinstance(subject, Blocks):
        return subject.one_block_repeated()
    if way == WHOLE:
        return subject.usual(gpu.device)
    model = subject.usual(torch.device("cpu"))
    if way == MOVED:
        return model.to(gpu.device)
    if way in GROUP_OFFLOADS:
        from diffusers.hooks import apply_group_offloading

        streams = {"use_stream": gpu.is_real, "record_stream": gpu.is_real}
        apply_group_offloading(model, gpu.device, **GROUP_OFFLOADS[way], **streams)
        return model
    if way != "accelerate":
        sys.exit(f"no way is called {way!r}")
    import accelerate

    return accelerate.cpu_offload(model, gpu.device)


def time_passes(gpu: Gpu, model: nn.Module, one_pass: Pass, is_ours: bool) -> Result:
    """Nothing comes between two passes, since reading ahead would go on for free."""
    passes = [gpu.timed(one_pass, model, number) for number in range(WARM_PASSES)]
    before = tensorweir.stats(model) if is_ours else None
    passes += [gpu.timed(one_pass, model, WARM_PASSES + number) for number in range(PASSES)]
    seconds, outputs = zip(*passes, strict=True)
    result = {"first": seconds[0], "seconds": statistics.median(seconds[WARM_PASSES:])}
    if before is not None:
        after = tensorweir.stats(model)
        for key in ("bytes_copied", "bytes_read", "stall_seconds"):
            result[key] = (getattr(after, key) - getattr(before, key)) / PASSES
    values = torch.stack([each.cpu() for each in outputs])
    if not (values.isfinite().all() and values.float().std() > 0):
        sys.exit("the output shows nothing of the weights")
    return result | {"bits": hashlib.sha256(values.view(torch.uint8).numpy()).hexdigest()}


def run(subject: Subject, gpu: Gpu, way: str) -> Result:
    # The libraries' own memory and time are no part of a way's.
    subject.noise(64, 64) @ subject.noise(64, 64)
    getattr(subject, "cls", None)
    if way in GROUP_OFFLOADS or way == "accelerate":
        importlib.import_module("accelerate" if way == "accelerate" else "diffusers.hooks")
    inputs = {tokens: subject.one_pass(tokens) for tokens in subject.tokens}
    is_ours = options_of(way) is not None
    evict(subject.folder)
    with host_peak() as host, torch.no_grad():
        load, model = gpu.timed(build, subject, gpu, way)
        passes = {key: time_passes(gpu, model, each, is_ours) for key, each in inputs.items()}
    result = {"load": load, "host": host[0], "passes": passes}
    if gpu.is_real:
        result["device"] = torch.cuda.max_memory_allocated()
        result["pinned"] = torch.cuda.host_memory_stats().get("allocated_bytes.peak")
    if is_ours:
        result["pinned"] = tensorweir.stats(model).pinned
    return result


def bus_rate(gpu: Gpu) -> float:
    """Bytes a second, from pinned memory."""
    source = torch.zeros(256 << 20, dtype=torch.uint8, pin_memory=gpu.is_real)
    to = torch.empty_like(source, device=gpu.device)

    def copy() -> None:
        for _ in range(4):
            to.copy_(source, non_blocking=True)

    return 4 * source.nbytes / min(gpu.timed(copy)[0] for _ in range(PASSES))


def prepare(subject: Subject, gpu: Gpu) -> Result:
    torch.manual_seed(0)
    subject.write()
    evict(subject.folder)
    disk = sum(path.stat().st_size / direct_rate(path) for path in subject.shards())
    size = subject.bytes()
    return {"gpu": gpu.name, "bytes": size, "disk": size / disk, "bus": bus_rate(gpu)}


def unreclaimable() -> int | None:
    """gVisor does not split the resident set."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    if "RssAnon" not in fields:
        return None
    return sum(int(fields[key].split()[0]) for key in ("RssAnon", "RssShmem")) << 10


@contextlib.contextmanager
def host_peak() -> Iterator[list[int | None]]:
    """Above the level at the start, sampled every 20 ms."""
    base, done = unreclaimable(), threading.Event()
    peak: list[int | None] = [None]

    def sample() -> None:
        while base is not None and not done.is_set():
            done.wait(0.02)
            peak[0] = max(peak[0] or 0, (unreclaimable() or 0) - base)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peak
    finally:
        done.set()
        sampler.join()


def work(settings: argparse.Namespace) -> None:
    with chosen_gpu(settings.simulate) as gpu:
        subject = SUBJECTS[settings.model[0]](settings, gpu.device)
        way = settings.way
        print(json.dumps(prepare(subject, gpu) if way == "prepare" else run(subject, gpu, way)))


def in_process(name: str, way: str, folder: str, deadline: float) -> Result:
    command = [sys.executable, "-m", "bench.gpu", *sys.argv[1:]]
    command += ["--model", name, "--folder", folder, "--way", way]
    try:
        left = max(deadline - time.monotonic(), 0)
        done = subprocess.run(command, capture_output=True, text=True, timeout=left)
    except subprocess.TimeoutExpired:
        return {"failure": "not done when this model's time was up"}
    if done.returncode:
        return {"failure": f"exit {done.returncode}: {done.stderr.strip()[-300:]}"}
    return json.loads(done.stdout.splitlines()[-1])


def usual_ways(name: str) -> list[str]:
    kind = SUBJECTS[name]
    peers = [GROUPS] * bool(importlib.util.find_spec("diffusers")) + ["accelerate"]
    if kind.package == "diffusers":
        peers += list(GROUP_OFFLOADS)[1:]
    peers = [*peers, MOVED] if kind.has_offload_peers else []
    return [WHOLE, *[REPEATED] * (kind is Blocks), *OURS, *peers]


HEADING = (
    f"{'':26}{'tokens':>7}{'load s':>8}{'first s':>9}{'s a pass':>10}{'stall s':>9}"
    f"{'copied MiB':>12}{'host MiB':>10}{'pinned MiB':>12}{'device MiB':>12}  bits"
)


def rows(way: str, result: Result, whole: Result) -> Iterator[str]:
    def mib(size: float | None, width: int) -> str:
        return f"{'-' if size is None else int(size) >> 20:>{width}}"

    if "failure" in result:
        yield f"{way:26} {result['failure']}"
    for tokens, each in result.get("passes", {}).items():
        bits = "-"
        if "passes" in whole and way != REPEATED:
            bits = "same" if each["bits"] == whole["passes"][tokens]["bits"] else "DIFFER"
        stall = f"{each['stall_seconds']:.3f}" if "stall_seconds" in each else "-"
        times = f"{result['load']:8.1f}{each['first']:9.3f}{each['seconds']:10.4f}{stall:>9}"
        sizes = mib(each.get("bytes_copied"), 12) + mib(result["host"], 10)
        sizes += mib(result.get("pinned"), 12) + mib(result.get("device"), 12)
        yield f"{way:26}{tokens:>7}{times}{sizes}  {bits}"


def verdicts(machine: Result, results: dict[str, Result], tokens: str) -> Iterator[str]:
    passes = {way: each["passes"][tokens] for way, each in results.items() if "passes" in each}
    plain = passes.get(WHOLE) or passes.get(REPEATED)
    for way, each in passes.items():
        if plain is None or options_of(way) is None:
            continue
        limits = {"compute": plain["seconds"]}
        if way != RESIDENT or WHOLE not in passes:
            # A pass needs few of a table's rows, or of the experts, and never more than the file.
            limits["the bus"] = min(each["bytes_copied"], machine["bytes"]) / machine["bus"]
            limits["the disk"] = min(each["bytes_read"], machine["bytes"]) / machine["disk"]
            if (options_of(way) or {}).get("host_mode") in ("mmap", "pinned"):
                del limits["the disk"]
        slowest = max(limits, key=limits.__getitem__)
        ratio = each["seconds"] / limits[slowest]
        yield f"{way}: {ratio:.2f} x {slowest} (target {TARGET}{', MISSED' * (ratio > TARGET)})"
    for peer in (*GROUP_OFFLOADS, "accelerate"):
        if {MMAP, peer} <= passes.keys():
            line = f"{MMAP}: {passes[MMAP]['seconds'] / passes[peer]['seconds']:.2f} x the time"
            if results[peer]["host"]:
                share = results[MMAP]["host"] / results[peer]["host"]
                line += f" and {share:.3f} x the host memory"
            yield f"{line} of {peer}" + " (targets 1 and 0.1)" * (peer == GROUPS)


def compare(name: str, settings: argparse.Namespace) -> bool:
    """True if every way of tensorweir's finished, with the bits of the model whole on the GPU."""
    deadline = time.monotonic() + settings.seconds
    results: dict[str, Result] = {}
    with tempfile.TemporaryDirectory(prefix="bench-gpu-", dir=settings.folder) as folder:
        machine = in_process(name, "prepare", folder, deadline)
        if "failure" in machine:
            print(f"\n{name}: cannot be generated in {settings.folder}: {machine['failure']}")
            return False
        size, bus, disk = (machine[key] / 1e9 for key in ("bytes", "bus", "disk"))
        print(f"\n{name}, {size:.2f} GB, on {machine['gpu']}")
        print(f"the bus: {bus:.1f} GB/s; the disk: {disk:.1f} GB/s\n{HEADING}")
        for way in dict.fromkeys([WHOLE, *(settings.ways or usual_ways(name))]):
            results[way] = in_process(name, way, folder, deadline)
            print(*rows(way, results[way], results[WHOLE]), sep="\n", flush=True)
    finished = [each["passes"] for each in results.values() if "passes" in each]
    for tokens in finished[0] if finished else ():
        for line in verdicts(machine, results, tokens):
            print(f"{tokens} tokens, {line}")
    ours = [each for way, each in results.items() if options_of(way) is not None]
    if any("failure" in each for each in ours):
        return False
    compared = [each["passes"] for each in (results[WHOLE], *ours) if "passes" in each]
    return len({tuple(one["bits"] for one in each.values()) for each in compared}) == 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=SUBJECTS)
    parser.add_argument(
        "--ways", nargs="+", help="rows' names, or such as resident=0,host_mode=mmap"
    )
    parser.add_argument("--width", type=int)
    parser.add_argument("--depth", type=int)
    parser.add_argument("--tokens", type=int, nargs="+")
    parser.add_argument("--seconds", type=int, default=540, help="the time for each model")
    parser.add_argument("--folder", default="build", help="a disk with room for one model")
    parser.add_argument("--simulate", action="store_true", help="only try the benchmark's code")
    parser.add_argument("--way", help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.way:
        work(settings)
        return 0
    passed = []
    for name in settings.model or SUBJECTS:
        if settings.model or importlib.util.find_spec(SUBJECTS[name].package):
            passed.append(compare(name, settings))
        else:
            print(f"\n{name}: left out, since {SUBJECTS[name].package} is not installed")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
