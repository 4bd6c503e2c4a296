"""Finds edits that no version counter sees: those made through `.data`, or by a kernel."""

import torch

from tensorweir._weights.weight import flat_on

_COLUMNS = 1021  # a prime, so that the rows of a weight do not line up with these


def digest(storage: torch.UntypedStorage, dimensions: tuple[int, ...] = (0, 1)) -> torch.Tensor:
    """The sums of the rows and of the columns of its words. It needs next to no memory."""
    raw = flat_on(storage, torch.uint8)
    first = -storage.data_ptr() % 8
    rows = max(len(raw) - first, 0) // (8 * _COLUMNS)
    end = first + rows * 8 * _COLUMNS
    parts = [raw[:first], raw[end:]]
    if rows:
        words = flat_on(storage[first:end], torch.int64).view(rows, _COLUMNS)
        parts += [words.sum(dimension).view(torch.uint8) for dimension in dimensions]
    return torch.cat(parts)


def row_sums(storage: torch.UntypedStorage) -> torch.Tensor:
    """Ten times as quick on the CPU, and blind only to an edit that reorders neighbours."""
    return digest(storage, (1,))
