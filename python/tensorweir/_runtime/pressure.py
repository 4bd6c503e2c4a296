"""Makes resident weights give way when activations need the GPU's memory.

PyTorch's allocator has no hook for that. So a pass that may need more than the earlier ones runs
under a function mode, which catches the failure of one PyTorch function, frees some weights and
calls it again. A steady pass runs under no mode.
"""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from tensorweir._upstream import private

Result = TypeVar("Result")

_CONVOLUTIONS = {"convolution", *(f"conv{t}{n}d" for t in ("", "_transpose") for n in (1, 2, 3))}
_MASK_GROWTH = 4096  # bytes by which inputs may grow, as a mask does with every token


class Holder(Protocol):
    """Keeps weights on a GPU that it could also stream."""

    device: torch.device

    def free_memory(self) -> int: ...
    def resident_bytes(self) -> int: ...
    def make_room(self, component: int | None, wanted: int | None = None) -> bool: ...


class _Thread(threading.local):
    running: tuple[Holder, int] | None = None  # and its component


HOLDERS: weakref.WeakSet[Holder] = weakref.WeakSet()
_thread = _Thread()


def neighbours(holder: Holder | None) -> list[Holder]:
    return [
        each
        for each in HOLDERS
        if each is not holder and (holder is None or each.device == holder.device)
    ]


def _make_room(wanted: int | None = None) -> bool:
    """Other models give way first. False if nothing was freed."""
    holder, component = _thread.running or (None, None)
    freed = False
    for each in (*neighbours(holder), *filter(None, [holder])):
        if each.free_memory() < wanted if wanted else not freed:
            freed |= each.make_room(component if each is holder else None, wanted)
    return freed


def retrying(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    while True:
        try:
            return function(*args, **kwargs)
        except torch.OutOfMemoryError:
            if not _make_room():
                raise


def _workspace(args: Any, kwargs: dict[str, Any]) -> int:
    """A generous guess at what cuDNN asks for: the unfolded input, and reordered operands."""
    image, weight = (*args, *(kwargs[key] for key in ("input", "weight") if key in kwargs))[:2]
    result = image.nbytes * max(weight.shape[:2]) // max(min(weight.shape[:2]), 1)
    result = min(result, image.nbytes // max(image.shape[1], 1) * max(weight.shape[:2]))
    return image.nbytes * (math.prod(weight.shape[2:]) + 2) + 2 * (result + weight.nbytes)


class _Watch(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        # These may have had part of their effect when they fail.
        if torch.compiler.is_compiling() or name.startswith(("backward", "_foreach")):
            return func(*args, **kwargs)
        if name in _CONVOLUTIONS:
            # cuDNN would swallow the failure, and take an engine that may give other bits.
            _make_room(_workspace(args, kwargs))
        return retrying(func, *args, **kwargs)


_WATCH = _Watch()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For compiled code, which would be compiled once with the mode and again without."""
    is_watched = private.function_mode() is _WATCH
    if is_watched:
        _WATCH.__exit__(None, None, None)
    try:
        yield
    finally:
        if is_watched:
            _WATCH.__enter__()


def _input_bytes(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, (tuple, list, dict)):
        return sum(map(_input_bytes, value.values() if isinstance(value, dict) else value))
    return 0


class History:
    """The passes of one module that have been watched to their end."""

    def __init__(self, module: torch.nn.Module) -> None:
        # A mode turns PyTorch's own attention off its fused kernels, and so changes its bits.
        self._may_watch = not any(
            isinstance(each, torch.nn.MultiheadAttention) for each in module.modules()
        )
        # By grad mode: the bytes of the inputs, and the free memory afterwards.
        self._largest: dict[bool, tuple[int, int]] = {}

    def run(
        self, holder: Holder, component: int, free: int, call: Callable[[], Result], inputs: Any
    ) -> Result:
        kind, size = torch.is_grad_enabled(), _input_bytes(inputs)
        seen, was_free = self._largest.get(kind, (-1, 0))
        is_steady = size <= seen + min(seen // 8, _MASK_GROWTH) and free >= was_free * 7 // 8
        outer, _thread.running = _thread.running, (holder, component)
        try:
            if is_steady or not self._may_watch or private.function_mode() is _WATCH:
                return call()
            with _WATCH:
                result = call()
            self._largest[kind] = size, holder.free_memory()
            return result
        except torch.OutOfMemoryError as error:
            self._largest.clear()
            # The pass may have had effects, such as on a cache, so only its caller can repeat it.
            if (is_steady or not self._may_watch) and _make_room():
                error.args = (
                    f"{error} Call it again: tensorweir has now moved weights off the GPU.",
                )
            raise
        finally:
            _thread.running = outer
            if outer is None and private.function_mode() is _WATCH:  # Ctrl-C hit the `with`
                _WATCH.__exit__(None, None, None)
