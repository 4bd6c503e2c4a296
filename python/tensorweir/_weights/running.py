"""What each thread is in the middle of, as far as weights must know; locks that a fork frees."""

import os
import threading
import weakref
from typing import Any, Protocol

import torch


class Lender(Protocol):
    """A block's call, which has lent plain views of some weights."""

    def address(self, tensor: Any) -> int:
        """Real memory, at least until the function that asked for it returns."""

    def recall(self, weight: Any, *, to_write: bool) -> None:
        """Ends the weight's loans, if they or the coming use would otherwise miss an edit."""

    def reclaim(self) -> bool:
        """Ends what loans it can. False if there are none."""


class _Thread(threading.local):
    call: Any = None  # the innermost Lender
    is_quantising = False  # a library makes weights, and what it computes on the way is not kept
    converting: torch.nn.Module | None = None  # the module whose `.to()`, or the like, runs


class _Changes:
    """Counts what makes a remembered view or plan entry of any weight useless."""

    count = 0


thread = _Thread()
changes = _Changes()
_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> Any:
    """A reentrant lock that the child of a fork can take, whichever thread held it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _free_locks() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


os.register_at_fork(after_in_child=_free_locks)
