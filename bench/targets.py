"""The two rows of `passes` that have targets, with no peers: a few minutes in all."""

from dataclasses import replace

from bench.passes import OURS, WORKLOADS, Measured, print_table
from tests.support.limits import GIB

_LIMITS = {("video-fp32", 256): GIB, ("language", 1): 5 * GIB // 2}


def main(rounds: int) -> bool:
    """True if every run of ours finished with the bits of the run in RAM."""
    right = True
    for workload in WORKLOADS:
        if limit := _LIMITS.get((workload.name, workload.tokens)):
            measured = Measured(replace(workload, limits=(limit,), peers=()))
            for _ in range(rounds):
                measured.add_round()
            print_table(measured)
            right &= all(run.agrees_with(measured.in_ram[0]) for run in measured.runs[limit, OURS])
    return right
