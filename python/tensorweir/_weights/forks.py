"""Keeps the edits of a forked child and of its parent apart, where weights are in spill files."""

import os
import weakref

from tensorweir import _core

_spills: weakref.WeakKeyDictionary[_core.Spill, int] = weakref.WeakKeyDictionary()
_forks = 0  # a spill that was made at another count has been through one


def watch(spill: _core.Spill) -> None:
    _spills[spill] = _forks


def is_shared(spill: _core.Spill) -> bool:
    return _spills.get(spill, _forks) != _forks


def detach(spill: _core.Spill, fresh: _core.Spill, step: int) -> None:
    """Gives a spill a copy of its file, which no other process has."""
    forks = _forks
    with memoryview(spill) as old, memoryview(fresh) as new:
        for first in range(0, spill.bytes, step):
            new[first : first + step] = old[first : first + step]
            fresh.flush(0, fresh.bytes)
    spill.replace(fresh)
    _spills[spill] = forks


def _count() -> None:
    global _forks
    _forks += 1


def _enter_child() -> None:
    """Plain tensors on a spill file are written to with no call to us."""
    _count()
    for spill in list(_spills):
        spill.unshare()


os.register_at_fork(after_in_parent=_count, after_in_child=_enter_child)
