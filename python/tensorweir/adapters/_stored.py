"""`stream`, in the shape of vLLM's weight iterators."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch
from safetensors import safe_open

import tensorweir


def _shard_order(path: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]


def _dropping(names: Iterable[str]) -> dict[str, str]:
    """A mapping that drops exactly these names.

    Every rule is tried on every tensor, so names that differ in their last number share one.
    """
    numbers = defaultdict(list)
    for name in names:
        found = re.fullmatch(r"(.*\.)(\d+)(\..*)", name)
        before, number, after = found.groups() if found else (name, "", "")
        numbers[before, after].append(number)
    return {
        f"^{re.escape(before)}(?:{'|'.join(alike)}){re.escape(after)}$": ""
        for (before, after), alike in numbers.items()
    }


def stored_tensors(
    files: Iterable[str], skip: Callable[[str], bool] | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor as it is stored: the engine has its own kernels for quantised ones.

    Those whose names `skip` accepts are not read. It needs safetensors files.
    """
    for file in sorted(files, key=_shard_order):
        mapping = None
        if skip:
            with safe_open(file, "pt") as shard:
                mapping = _dropping(filter(skip, shard.keys()))
        yield from tensorweir.stream(file, mapping, layout="none")
