from dataclasses import MISSING, dataclass, fields
from typing import Any

from tensorweir._offload.offload import offloaded
from tensorweir._runtime.bind import ENGINES
from tensorweir._runtime.blocks import block_of
from tensorweir._runtime.engine import Engine
from tensorweir._runtime.forms import users_in
from tensorweir._weights.members import modules_of


@dataclass(frozen=True)
class Stats:
    """Running totals, then the bytes in each home now."""

    bytes_read: int
    bytes_written: int
    bytes_copied: int  # to a GPU
    stall_seconds: float
    window: int
    ram: int
    mapped: int
    backed: int
    streamed: int
    device: int  # resident weights and the window there
    pinned: int  # of `window` and `ram`
    # Of the uses of experts so far, the share that needed no read from disk, and no copy to a GPU.
    hit_rate: float | None = None
    device_hit_rate: float | None = None

    def __getitem__(self, key: str) -> float:
        return vars(self)[key]


def stats(model: Any) -> Stats:
    """What a model or a pipeline has read and written, and where its weights are.

    Weights that were loaded together are counted together, so a part of a pipeline reports the
    whole.
    """
    engines: set[Engine | None] = set()
    for root in modules_of(model).values():
        engines.update(ENGINES.get(module) for module in root.modules())
        blocks = (block for module in root.modules() if (block := block_of(module)) is not None)
        engines.update(block.component.engine for block in blocks)  # a worker has no ENGINES
        engines.update(weight.engine for weight in users_in([root]))
    totals = offloaded(model)
    for engine in engines:
        totals.update(engine.stats() if engine else {})
    names = (each.name for each in fields(Stats) if each.default is MISSING)
    counts: dict[str, Any] = {name: totals[name] for name in names}
    if uses := totals["expert_uses"]:
        counts["hit_rate"] = max(1 - totals["expert_reads"] / uses, 0)
        if copies := totals["expert_copies"]:
            counts["device_hit_rate"] = max(1 - copies / uses, 0)
    return Stats(**counts)
