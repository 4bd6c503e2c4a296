"""Switches tensorweir.auto's patches on in this process, for one block."""

import contextlib
import functools
import gc
import sys
from importlib import import_module
from types import ModuleType
from unittest import mock

import pytest
from support.models import STREAMED

import tensorweir
from tensorweir._upstream.lookup import MissingError, find
from tensorweir._upstream.patches import AUTO
from tensorweir.auto import _patches, _placement, _scale

MODULES = sorted({target.partition(":")[0] for targets in AUTO.values() for target in targets})
FUNCTIONS = [each for targets in AUTO.values() for each in targets if "." not in each.split(":")[1]]
for name in MODULES:  # before pytest spares its collections what has been imported
    import_module(name)


@functools.cache
def _without_copies():
    ids = {id(find(target)) for target in FUNCTIONS}
    return {
        name
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
        and ids.isdisjoint(map(id, object.__getattribute__(module, "__dict__").values()))
    }


def _importers():
    """Spares each block two searches of thousands of modules that hold none of the functions."""
    return [(name, sys.modules[name]) for name in sys.modules.keys() - _without_copies()]


@contextlib.contextmanager
def patched():
    gc.collect()  # earlier tests' models would join this one's plans
    quickly = mock.patch.object(_patches, "_importers", _importers)
    _without_copies()
    try:
        with quickly:
            _patches.catch_up()
        yield
    finally:
        originals, kept = {}, []  # an id lasts only as long as its object
        while _patches._replaced:
            target, undo = _patches._replaced.popitem()
            with contextlib.suppress(MissingError):
                kept.append(find(target))
                undo()
                if "." not in target.partition(":")[2]:
                    originals[id(kept[-1])] = find(target)
        with quickly:
            _patches._replace_copies(originals)
        _patches._kernels.clear()
        _scale._named.clear()
        _scale._Options.spilled = 0
        _placement._end_search()
        for record in (_scale._parameters, _scale._storages, _scale._files, _scale._said):
            record.clear()


def _from_pretrained(cls, folder, **keywords):
    return cls.from_pretrained(str(folder), **keywords)


@contextlib.contextmanager
def loading(door):
    """Gives a function that does the work of `from_pretrained`."""
    if door == "plain":
        yield _from_pretrained
        return
    if door == "load":
        yield lambda cls, folder, **keywords: tensorweir.load(folder, cls, **STREAMED, **keywords)
        return
    with pytest.MonkeyPatch.context() as environment, patched():
        environment.setenv("TENSORWEIR_HOST_MODE", "stream")
        yield _from_pretrained
