import ctypes
from dataclasses import dataclass

from tensorweir import _core


@dataclass(frozen=True)
class Limits:
    limit: int
    available: int
    source: str

    def __str__(self) -> str:
        limit, available = _core.format_size(self.limit), _core.format_size(self.available)
        return f"{limit}, set by {_core.escape(self.source)}; {available} available"


def limits() -> Limits:
    """The real memory limit of this process, who sets it, and what is left."""
    return Limits(*_core.limits())


def describe_limit() -> str:
    """For a message, which leaves a cgroup's path to `limits`."""
    limit, _, source = _core.limits()
    return f"{_core.format_size(limit)}, set by {source.partition(' /')[0]}"


def is_half_full(more: int = 0) -> bool:
    """From then on, with `more` bytes taken, what can go to a spill file does."""
    limit, available, _ = _core.limits()
    return available - more < limit / 2


def trim_heap() -> None:
    """glibc keeps a freed tensor's pages, and cannot fit an aligned block of its size in them."""
    ctypes.CDLL(None).malloc_trim(0)
