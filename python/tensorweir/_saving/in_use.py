"""Keeps `open(path, "wb")` from cutting a checkpoint that a model still reads."""

import contextlib
import fcntl
import functools
import os
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tensorweir import _core
from tensorweir._errors import Error
from tensorweir._saving.drafts import Draft, publish
from tensorweir._upstream import objects, patches
from tensorweir._weights.weight import ORIGIN


def is_in_use(path: Any) -> bool:
    """The library holds its files open read-only and non-blocking, which is of no use to others."""
    try:
        file = os.stat(path)
    except (OSError, ValueError):
        return False
    if not stat.S_ISREG(file.st_mode):
        return False
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_NONBLOCK)
            if flags == os.O_RDONLY | os.O_NONBLOCK and os.path.samestat(os.fstat(fd), file):
                return True
    return False


def check_source(storage: torch.UntypedStorage) -> None:
    """A storage on a mapping would show another program's writes to its file."""
    if origin := vars(storage).get(ORIGIN):
        _core.Request([("", origin[1], 0, 0, 0)]).check_files()


def spare(path: Any) -> None:
    """Puts an empty file in the place of a checkpoint that is about to be cut.

    The model goes on reading the old one, which lasts for as long as it is open.
    """
    if not (is_in_use(path) and os.access(path, os.W_OK)):
        return
    real = Path(os.fsdecode(path)).resolve()
    try:
        with Draft(real) as empty:
            publish([empty])
    except OSError as error:
        raise Error(
            _core.escape(
                f"{real}: a model still reads its weights from this file, and no other file can "
                f"take its place ({error.strerror}). Write to another path"
            )
        ) from error


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and arguments[2] & os.O_TRUNC:
        path, mode, _ = arguments
        # os.open has no mode, and does not tell which folder its path starts from.
        if not isinstance(path, int) and (mode or os.path.isabs(path)):
            spare(path)


def _sparing(original: Callable[..., Any]) -> Callable[..., Any]:
    """For a function whose second argument, `f`, is opened by C++, which no audit hook sees."""

    @functools.wraps(original)
    def write(*args: Any, **kwargs: Any) -> Any:
        if isinstance(path := args[1] if len(args) > 1 else kwargs.get("f"), (str, os.PathLike)):
            spare(path)
        return original(*args, **kwargs)

    return write


@functools.cache
def install() -> None:
    for role in ("write_export", "write_package"):
        patches.install(role, _sparing, otherwise="do not save over a model's own checkpoint")
    objects.keep_from_compiler(_audit)
    sys.addaudithook(_audit)
