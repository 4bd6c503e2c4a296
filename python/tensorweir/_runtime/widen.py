"""Turns a weight's stored bytes into its values on a GPU, with one launch of the C kernel."""

import importlib.util
import os
import threading
from dataclasses import dataclass
from pathlib import Path

import torch

from tensorweir import _core
from tensorweir._dtypes import dtype_named
from tensorweir._errors import Error
from tensorweir._messages import warn_once
from tensorweir._options import Options, cache_folder
from tensorweir._runtime.cuda import Cuda


@dataclass(frozen=True)
class Form:
    """How packed bytes become a weight on one GPU."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    widener: _core.Widener
    gpu: Cuda


def pack(recipe: _core.Recipe) -> _core.Recipe | None:
    """A recipe for the stored bytes; None unless those are fewer."""
    if recipe.stored_bytes >= recipe.bytes or recipe.dtype not in ("F32", "F16", "BF16"):
        return None
    packed = recipe.pack()
    return packed if packed.bytes < recipe.bytes else None


def prepare(recipe: _core.Recipe, gpu: Cuda, options: Options) -> Form | None:
    """None if the weight must be widened on the host. May compile, and wait for the GPU."""
    key = gpu.ordinal, _cache_folder() if options.spill_dir else None
    widener = (_gpus.get(key) or _gpus.setdefault(key, _Kernels(*key))).widener(recipe)
    return Form(recipe.shape, dtype_named(recipe.dtype), widener, gpu) if widener else None


def widen(raw: torch.Tensor, form: Form) -> torch.Tensor:
    """The weight, in memory of its own. `raw` is the packed recipe's result."""
    result = raw.new_empty(form.shape, dtype=form.dtype)
    form.widener.run(raw.data_ptr(), result.data_ptr(), form.gpu.stream())
    return result


def _cache_folder() -> Path | None:
    return cache_folder() / "kernels"


def _nvrtc_folders() -> str:
    """Where the wheels that PyTorch depends on put it."""
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or ()
    found = (file for root in roots for file in sorted(Path(root).glob("*/lib/libnvrtc.so.*")))
    return os.pathsep.join(str(file.parent) for file in found)


class _Kernels:
    """One GPU's, with one warning for all that goes wrong with them."""

    def __init__(self, ordinal: int, cache: Path | None) -> None:
        self._arguments = ordinal, _nvrtc_folders(), cache
        self._opened: _core.Kernels | None = None
        self._failed = False
        self._lock = threading.Lock()

    def widener(self, recipe: _core.Recipe) -> _core.Widener | None:
        with self._lock:
            try:
                if not self._opened and not self._failed:
                    self._opened = _core.Kernels(*self._arguments)
                return _core.Widener(self._opened, recipe) if self._opened else None
            except Error as error:
                warned, self._failed = self._failed, True
                if not warned:
                    warn_once(
                        f"{error}. Meanwhile weights are dequantised on the host, with the same "
                        "results. That takes more time and more VRAM"
                    )
                return None


_gpus: dict[tuple[int, Path | None], _Kernels] = {}
