"""The start-up line: what will happen to a model's weights, and what that costs."""

from typing import Any

from tensorweir._core import format_size
from tensorweir._limits import describe_limit
from tensorweir._runtime.engine import Engine

_HOLDERS = {"ram": "in RAM", "window": "of prefetch buffer", "mapped": "of page cache"}


def _memory(plan: dict[str, Any]) -> str:
    """Its parts are in one unit, and the total is the sum of what is shown."""
    unit, shift = ("MiB", 20) if sum(plan[key] for key in _HOLDERS) >> 22 else ("KiB", 10)
    sizes = {words: round(plan[key] / (1 << shift)) for key, words in _HOLDERS.items()}
    parts = ", ".join(f"{size:,} {unit} {words}" for words, size in sizes.items() if size)
    return f"{sum(sizes.values()):,} {unit} of host memory" + (f": {parts}" if parts else "")


def _reads(plan: dict[str, Any]) -> str:
    if not plan["read_per_pass"]:
        return "Only the first pass reads from disk"
    size = format_size(plan["read_per_pass"])
    if plan["experts"]:
        return f"A long prompt reads {size} from disk, and a token only the experts that it uses"
    return f"Each pass reads {size} from disk"


def line(plan: dict[str, Any], engine: Engine, total: int, spilled: int) -> str:
    if engine.link is None:
        start = f"{format_size(plan['weights'])} of weights in a budget of "
        start += format_size(plan["budget"])
        if plan["stays"]:
            sentences = [f"{start}: all fit, so nothing is streamed"]
        else:
            sentences = [f"streaming {start}", _reads(plan), f"They take up to {_memory(plan)}"]
        if spilled:
            sentences.append(f"Another {format_size(spilled)} of weights are in spill files")
        return ". ".join([*sentences, f"The limit is {describe_limit()}"])
    start = f"{format_size(total)} of weights"
    if plan["stays"] if engine.gpu else plan["device"] == total:
        return f"{start}: all fit on {engine.device}, so nothing is streamed"
    sentences = [f"streaming {start} to {engine.device}"]
    sentences.append(f"{format_size(plan['device'])} stay in VRAM")
    if engine.gpu:
        sentences[-1] += f", beside a prefetch buffer of {format_size(plan['device_window'])}"
        sentences.append(f"Each pass copies {format_size(plan['copy_per_pass'])} to the GPU")
    sentences += [_reads(plan), f"They take up to {_memory(plan)}"]
    return ". ".join([*sentences, f"The host's limit is {describe_limit()}"])
