"""Time a pass under each limit, beside the peers and the physical limit."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path

from bench.disk import direct_rate
from bench.runs import AMPLE, FOLDER, Run, checkpoint, run
from tests.support.limits import GIB, MIB

OURS = "tensorweir"
_LIMITS = (GIB, 3 * GIB // 2, 2 * GIB, 5 * GIB // 2)
_PEERS = ("from_pretrained", "accelerate")


@dataclass(frozen=True)
class Workload:
    name: str
    tokens: int
    limits: tuple[int, ...]
    passes: int  # that are timed
    peers: tuple[str, ...] = _PEERS
    by_row: int = 0  # bytes of which a pass needs next to nothing

    def __str__(self) -> str:
        return f"{self.name}, {self.tokens} token{'s' * (self.tokens > 1)}"


WORKLOADS = (
    Workload("video-fp32", 256, (GIB, AMPLE), 3, (*_PEERS, "group-offload")),
    Workload("video-bf16", 256, (GIB, AMPLE), 3, (*_PEERS, "group-offload")),
    Workload("video-fp32", 4, _LIMITS, 3),
    Workload("language", 1, _LIMITS, 3, by_row=32_000 * 2048 * 4),
    Workload("small-48", 1, (AMPLE,), 200, ()),
)


@dataclass
class Measured:
    """Each list has an entry a round."""

    workload: Workload
    in_ram: list[Run] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    runs: dict[tuple[int, str], list[Run]] = field(default_factory=dict)
    stored: int = 0

    def add_round(self) -> None:
        workload = self.workload
        (file,) = checkpoint(workload.name).glob("*.safetensors")
        self.stored = file.stat().st_size - workload.by_row

        def once(tool: str, limit: int) -> Run:
            # tensorweir learns what to keep in three passes, which the run in RAM must match.
            warm_up = 3 if tool == OURS or limit == AMPLE else 1
            return run(tool, workload.name, workload.tokens, limit, workload.passes, warm_up)

        self.in_ram.append(once("from_pretrained", AMPLE))
        self.rates.append(direct_rate(file))
        for limit in workload.limits:
            for tool in (OURS, *(workload.peers if limit < AMPLE else ())):
                self.runs.setdefault((limit, tool), []).append(once(tool, limit))

    def excess(self, limit: int) -> list[int]:
        """The stored bytes that do not fit beside the process itself."""
        return [max(self.stored - (limit - each.own_bytes), 0) for each in self.runs[limit, OURS]]

    def physical(self, limit: int) -> list[float]:
        """The compute time, or the disk's time for the bytes that cannot be kept."""
        rounds = zip(self.in_ram, self.excess(limit), self.rates, strict=True)
        return [max(ram.pass_seconds, excess / rate) for ram, excess, rate in rounds]


def _spread(values: list[float]) -> str:
    middle = f"{statistics.median(values):.2f}"
    return f"{middle} ({min(values):.2f}-{max(values):.2f})" if len(values) > 1 else middle


def _cells(measured: Measured, limit: int, tool: str) -> list[str]:
    runs = measured.runs[limit, tool]
    if failed := [each for each in runs if not each.seconds]:
        fate = "killed" if failed[0].process.oom_kills else "failed"
        return [f"{fate} in {len(failed)} of {len(runs)}", *[""] * 8]
    seconds = [each.pass_seconds for each in runs]

    def over(others: list[float]) -> str:
        return _spread([a / b for a, b in zip(seconds, others, strict=True)])

    ours = measured.runs[limit, OURS]
    same = all(each.agrees_with(measured.in_ram[0]) for each in runs)
    return [
        f"{statistics.median(seconds):.3f}",
        over([each.pass_seconds for each in measured.in_ram]),
        over(measured.physical(limit)),
        "" if tool == OURS else over([each.pass_seconds for each in ours]),
        f"{statistics.median(each.first_output for each in runs):.1f}",
        f"{max(each.pass_read for each in runs) / MIB:.0f}",
        f"{max(each.process.bytes_written for each in runs) / MIB:.0f}",
        f"{max(each.process.peak_unreclaimable for each in runs) / MIB:.0f}",
        "same" if same else "DIFFERENT",
    ]


def print_table(measured: Measured) -> None:
    ram = _spread([each.pass_seconds for each in measured.in_ram])
    rate = statistics.median(measured.rates) / MIB
    print(f"\n{measured.workload}: {ram} s a pass in RAM; the disk reads {rate:.0f} MiB/s\n")
    heads = ["limit", "tool", "s a pass", "over RAM", "over physical", "over ours"]
    heads += ["first output, s", "MiB read a pass", "MiB written", "peak MiB", "bits"]
    rows = [heads, ["---"] * len(heads)]
    for limit, tool in measured.runs:
        name = "ample" if limit == AMPLE else f"{limit / GIB:g} GiB"
        if tool == OURS and limit < AMPLE:
            seconds = f"{statistics.median(measured.physical(limit)):.3f}"
            excess = f"{statistics.median(measured.excess(limit)) / MIB:.0f}"
            rows.append([name, "physical limit", seconds, *[""] * 4, excess, *[""] * 3])
        rows.append([name, tool, *_cells(measured, limit, tool)])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows), flush=True)


def _plot(sweeps: list[Measured], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(sweeps), 3.4), layout="constrained")
    for axes, measured in zip(
        figure.subplots(1, len(sweeps), squeeze=False)[0], sweeps, strict=True
    ):
        limits = measured.workload.limits
        for tool in (OURS, *measured.workload.peers):
            lived = [n for n in limits if all(each.seconds for each in measured.runs[n, tool])]
            seconds = [[each.pass_seconds for each in measured.runs[n, tool]] for n in lived]
            axes.plot(
                [n / GIB for n in lived], [*map(statistics.median, seconds)], "o-", label=tool
            )
        physical = [statistics.median(measured.physical(limit)) for limit in limits]
        axes.plot([n / GIB for n in limits], physical, "k--", label="physical limit")
        axes.set(title=str(measured.workload), xlabel="limit, GiB", ylabel="seconds a pass")
        axes.set_ylim(bottom=0)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)
    print(f"\nThe plot is {path}")


def main(rounds: int) -> bool:
    """True if every run of ours finished with the bits of the run in RAM."""
    results = [Measured(workload) for workload in WORKLOADS]
    for measured in results:
        for _ in range(rounds):
            measured.add_round()
        print_table(measured)
    _plot([each for each in results if each.workload.limits == _LIMITS], FOLDER / "passes.png")
    return all(
        each.agrees_with(measured.in_ram[0])
        for measured in results
        for limit in measured.workload.limits
        for each in measured.runs[limit, OURS]
    )
