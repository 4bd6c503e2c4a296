"""The options that all entry points share, from arguments and the environment."""

import contextlib
import difflib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from tensorweir import _core
from tensorweir._errors import ArgumentError, BudgetError
from tensorweir._messages import warn

_OFF = ("false", "0", "no", "off", "none")


@dataclass(frozen=True)
class Options:
    device: torch.device
    host_budget: int | None
    device_budget: int | None
    host_mode: str
    resident: int | str | None
    spill_dir: Path | None  # None forbids writing
    layout: str | None
    ranks: int  # that share this host's limit

    @staticmethod
    def take(keywords: dict[str, Any]) -> "Options":
        """Removes our options from `keywords`."""
        return Options(
            device=_device(keywords.pop("device", None)),
            host_budget=_size(*_setting(keywords, "host_budget")),
            device_budget=_size(*_setting(keywords, "device_budget")),
            host_mode=_host_mode(*_setting(keywords, "host_mode")),
            resident=_resident(*_setting(keywords, "resident")),
            spill_dir=_spill_dir(_setting(keywords, "spill_dir")[1]),
            layout=keywords.pop("layout", None),
            ranks=int(os.environ.get("LOCAL_WORLD_SIZE") or 1),
        )

    def request(
        self, weights: Sequence[tuple[Any, ...]], *, once: bool = False, **gpu: Any
    ) -> _core.Request:
        return _core.Request(
            weights,
            # To the library, zero means no budget.
            host_budget=0 if self.host_budget is None else max(self.host_budget, 1),
            host_mode=self.host_mode,
            once=once,
            spill_dir=self.spill_dir,
            ranks=self.ranks,
            **gpu,
        )

    def for_gpu(self, free: int) -> dict[str, Any]:
        """The keywords of `request` for a GPU with that much free memory, or 0 if none is known."""
        budget = 0 if self.device_budget is None else max(self.device_budget, 1)
        return {"device_budget": budget, "device_free": free, "resident": self.resident}

    def spill(self, size: int, purpose: str) -> _core.Spill:
        if self.spill_dir is None:
            raise BudgetError(
                f"{_core.escape(purpose)} needs a spill file of {_core.format_size(size)}, "
                "but spill_dir forbids writing. Set it to a folder on a disk"
            )
        return _core.Spill(self.spill_dir, size)


def refuse_unknown(function: str, keywords: dict[str, Any]) -> None:
    if keywords:
        raise TypeError(f"{function}() got an unexpected keyword argument {next(iter(keywords))!r}")


def warn_of_misspellings(keywords: dict[str, Any]) -> None:
    """Of keywords that go on to a framework, which may ignore those that it does not know."""
    ours = ("host_budget", "host_mode", "device_budget", "resident", "spill_dir")
    for given in keywords:
        for meant in difflib.get_close_matches(given, ours, n=1, cutoff=0.8):
            warn(f"{given!r} is not an option of tensorweir. Did you mean {meant!r}?")


def _setting(keywords: dict[str, Any], name: str) -> tuple[str, Any]:
    """Who gave the value, and the value or None."""
    value = keywords.pop(name, None)
    if value is not None:
        return name, value
    variable = f"TENSORWEIR_{name.upper()}"
    return variable, os.environ.get(variable, "").strip() or None


def _device(value: Any) -> torch.device:
    if value in (None, "auto"):
        value = "cuda" if torch.cuda.is_available() else "cpu"
    with contextlib.suppress(RuntimeError, TypeError):
        device = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
        if device.type != "meta":
            return device
    raise ArgumentError(f'device is {value!r}: use "cpu", "cuda" or one such as "cuda:1"')


def _size(origin: str, value: Any) -> int | None:
    if value is None:
        return None
    try:
        return _core.parse_size(f"{value:.0f}" if isinstance(value, float) else str(value))
    except ValueError as error:
        raise ArgumentError(f"{origin}: {error}") from None


def _host_mode(origin: str, value: Any) -> str:
    mode = "auto" if value is None else str(value).strip().lower()
    if mode not in _core.HOST_MODES:
        raise ArgumentError(f"{origin} is {value!r}: use one of {', '.join(_core.HOST_MODES)}")
    return mode


def _resident(origin: str, value: Any) -> int | str | None:
    if isinstance(value, str):
        return int(value) if value.isdecimal() else value
    if value is not None and not (isinstance(value, Integral) and int(value) >= 0):
        raise ArgumentError(f"{origin} is {value}: give a number of blocks, or a regex")
    return None if value is None else int(value)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tensorweir").expanduser()


def _spill_dir(value: Any) -> Path | None:
    if value in (None, True, ""):
        return cache_folder()
    if not isinstance(value, os.PathLike) and str(value).lower() in _OFF:
        return None
    return Path(value).expanduser()
