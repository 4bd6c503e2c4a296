"""The three failures at a twentieth of their size: killed the usual way, and finishing ours."""

import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from support.limits import GIB, StrPath
from support.simulated_device import NAME

from scenarios import checkpoints
from scenarios.models import REDUCED_H3, REDUCED_HELIOS, REDUCTION
from scenarios.runs import Run, measure

STAND_IN = Path(__file__).with_name("programs") / "helios_stand_in.py"
AMPLE = 12 * GIB  # for the runs that measure the base, and that give the bits of a run in RAM

Command = list[StrPath]


@dataclass(frozen=True)
class Commands:
    base: Command  # the same processes and imports, with no weights
    in_ram: Command
    usual: Command
    ours: Command


@dataclass(frozen=True)
class Replay:
    title: str
    limit: int  # at full size
    fractions: dict[str, int]  # ours runs under each of these parts of the limit
    prepare: Callable[[Path], Commands]


def _simulated(*program: StrPath) -> Command:
    return ["-m", "scenarios.programs.simulated", *program]


def _helios(work: Path) -> Commands:
    checkpoints.write_helios(REDUCED_HELIOS, work)
    script = _simulated(STAND_IN, work, "--enable_low_vram_mode")
    return Commands(
        base=[sys.executable, *_simulated(STAND_IN, "--help")],
        # Whole on the same device, since the CPU gives other bits.
        in_ram=[sys.executable, *_simulated(STAND_IN, work, "--device", NAME)],
        usual=[sys.executable, *script],
        ours=[sys.executable, "-m", "tensorweir.auto", *script],
    )


def _h3(program: str, ranks: int, work: Path) -> Commands:
    def torchrun(count: int, way: str) -> Command:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
        return [*launcher, *address, *_simulated(STAND_IN.with_name(program), work, way)]

    checkpoints.write(REDUCED_H3["text_encoder"], work / "text_encoder")
    return Commands(
        base=torchrun(ranks, "base"),
        in_ram=torchrun(1, "usual"),
        usual=torchrun(ranks, "usual"),
        ours=torchrun(ranks, "ours"),
    )


def _h3_two_ranks(work: Path) -> Commands:
    checkpoints.write(REDUCED_H3["transformer"], work / "transformer")
    return _h3("h3_two_ranks.py", 2, work)


def _h3_four_ranks(work: Path) -> Commands:
    checkpoints.write(REDUCED_H3["transformer"], work / "transformer_int8", int8=True)
    checkpoints.write_adapter(REDUCED_H3["transformer"], work / "adapter.safetensors")
    return _h3("h3_four_ranks.py", 4, work)


REPLAYS = {
    "helios": Replay("Helios with group offload", 46 * 10**9, {"": 1, "a quarter": 4}, _helios),
    "h3-two-ranks": Replay("H3 on two ranks", 116 * GIB, {"": 1, "an eighth": 8}, _h3_two_ranks),
    "h3-four-ranks": Replay("INT8 H3 on four ranks", 64 * GIB, {"": 1}, _h3_four_ranks),
}


class Surprise(Exception):
    """A run did not end as the replay says that it does."""


def _expect(holds: bool, run: Run, outcome: str) -> None:
    sizes = f"limit {run.limit / GIB:.2f} GiB, peak {run.result.peak_unreclaimable / GIB:.2f} GiB"
    print(f"  {run.label} ({sizes}): {'' if holds else 'expected: '}{outcome}", flush=True)
    if not holds:
        raise Surprise(f"exit status {run.result.returncode}\n{run.result.stderr[-6000:]}")


def _has_finished(run: Run) -> bool:
    return run.result.returncode == 0 and not run.was_killed


def play(replay: Replay, work: Path) -> list[Run]:
    """Returns the usual way's run, and then ours. Raises `Surprise` if one ends otherwise."""
    print(f"{replay.title}, at a twentieth of the size, on the simulated GPU driver", flush=True)
    commands = replay.prepare(work)
    base = measure("no weights", AMPLE, commands.base, work)
    _expect(_has_finished(base), base, "finished")
    in_ram = measure("in RAM", AMPLE, commands.in_ram, work)
    _expect(_has_finished(in_ram) and len(set(in_ram.digests)) == 1, in_ram, "finished")

    def limit(fraction: int) -> int:
        return replay.limit // REDUCTION // fraction + base.result.peak_unreclaimable

    runs = [measure("the usual way", limit(1), commands.usual, work)]
    _expect(runs[0].was_killed, runs[0], "killed")
    for words, fraction in replay.fractions.items():
        label = f"tensorweir, {words} of the limit" if words else "tensorweir"
        runs.append(run := measure(label, limit(fraction), commands.ours, work))
        same = _has_finished(run) and set(run.digests) == set(in_ram.digests)
        _expect(same, run, "finished, with the bits of the run in RAM")
        for line in run.result.stderr.splitlines():
            if line.startswith("simulated GPU:"):
                print(f"    {line}")
    return runs
