"""Tells weights from data, and a program with small models from one that needs streaming."""

import os
import re
import sys
import weakref
from collections.abc import Mapping, Sequence
from types import FrameType

import torch

from tensorweir import _core
from tensorweir._loading import intercept
from tensorweir._messages import warn
from tensorweir._options import Options
from tensorweir._weights.ordinary import OwnOptions

LEAST_BYTES = 64 << 10  # smaller tensors are always left as they are
_ALLOWANCE = 64 << 20
SPILLING = "spilling"  # what a line is about

_ENGINES = ("sglang", "vllm", "vllm_omni")
_LAYER = re.compile(r"\.(weight|bias)$")
NOT_WEIGHTS = re.compile(r"optim|\bopt(_|\b)|exp_avg|momentum|_extra_state$", re.IGNORECASE)
_NO_LAYER = re.compile(r"optim|exp_avg", re.IGNORECASE)  # unlike `opt_model`, `momentum_encoder`

_parameters: set[tuple[str, tuple[int, ...]]] = set()  # the names and shapes of those built
_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # of those left in RAM
_files: dict[str, int] = {}  # the weights' bytes in each one
_said: set[str] = set()
_named: list[int] = []  # the sizes of files that have had their line, and have filled no model yet


class _Options(OwnOptions):
    spilled = 0

    def spill(self, size: int, purpose: str) -> _core.Spill:
        """Whatever the program did to a weight, it does not reach the disk in silence."""
        spill = super().spill(size, purpose)
        _Options.spilled += size
        if _matters(_Options.spilled):
            say_once(
                f"{purpose} takes a spill file, {_core.format_size(_Options.spilled)} so far with "
                "other weights that the program edits, computes or takes the address of. If that "
                "is only to convert them, save the result once and load that",
                about=SPILLING,
            )
        return spill


def options() -> Options:
    return _Options(**vars(Options.take({"device": "cpu"})))


def is_left_alone() -> bool:
    """True within a load of ours, and within an engine: those have adapters of their own."""
    if torch.compiler.is_compiling() or intercept.is_loading():
        return True
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__", "").partition(".")[0] in _ENGINES:
            return True
        frame = frame.f_back
    return False


def _matters(size: int) -> bool:
    return size > min(_ALLOWANCE, _core.limits()[1] // 8)


def allowance() -> int:
    """The bytes of weights that a process may hold the usual way."""
    asked = options()
    budgets = asked.host_budget, asked.device_budget, asked.resident
    if asked.host_mode != "auto" or any(each is not None for each in budgets):
        return 0
    return min(_ALLOWANCE, _core.limits()[1] // 8)


def note_parameter(name: str, tensor: torch.Tensor) -> None:
    _parameters.add((name, tuple(tensor.shape)))


def leave(tensor: torch.Tensor) -> None:
    _storages.add(tensor.untyped_storage())


def bytes_left() -> int:
    return sum(storage.nbytes() for storage in _storages)


def is_past_allowance(more: int) -> bool:
    return bytes_left() + more > allowance()


def is_worth_streaming(path: str, size: int) -> bool:
    """Files add up, since each of a model's shards may be small."""
    if size:
        _files[os.path.realpath(path)] = size
    return size > 0 and is_past_allowance(sum(_files.values()))


def may_name_weights(pickled: bytes) -> bool:
    """Spares most files of data a second, slow reading."""
    words = {".weight", ".bias", "_metadata", "_parameters", *(name for name, _ in _parameters)}
    return any(word.encode() in pickled for word in words)


def weights_among(shapes: Mapping[str, Sequence[int]], *, is_state_dict: bool = False) -> list[str]:
    """The names that are a module's, of those in one dict of tensors."""
    has_layers = any(map(_LAYER.search, shapes))
    return [
        name
        for name, shape in shapes.items()
        if not (_NO_LAYER if _LAYER.search(name) else NOT_WEIGHTS).search(name)
        and (is_state_dict or has_layers or (name.rpartition(".")[2], tuple(shape)) in _parameters)
    ]


def say_once(line: str, about: str | None = None) -> None:
    if (about or line) not in _said:
        _said.add(about or line)
        warn(line)


def report_file(name: str, size: int, cause: str) -> None:
    """Before it is read. It may hold data, so it counts only if it could end the process."""
    if size > LEAST_BYTES and size > _core.limits()[1] // 2:
        _named.append(size)
        say_once(
            f"{name}: {_core.format_size(size)} are not streamed, and may not fit: {cause}. If "
            "they are weights, save the model's state_dict() with torch.save or safetensors, and "
            "load that file by its path"
        )


def was_reported(size: int) -> bool:
    """True if the last line about a file covers that many bytes of weights."""
    return bool(size and _named) and size <= _named.pop()


def report(owner: str, sizes: Mapping[str, int], cause: str, remedy: str) -> None:
    """Of weights that are not streamed, if they are enough to matter."""
    total = sum(sizes.values())
    if _matters(total):
        others = f" and {len(sizes) - 1} more" if len(sizes) > 1 else ""
        which = f"{max(sizes, key=sizes.__getitem__)}{others} of {owner}"
        say_once(f"{which}, {_core.format_size(total)}, are not streamed: {cause}. {remedy}")
