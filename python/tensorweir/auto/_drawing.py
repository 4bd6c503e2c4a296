"""`nn.Parameter(torch.randn(...) * scale)` in a constructor, as steps that need no memory.

These are kernels and not patches: TorchScript and the compiler know `torch.randn` by identity.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from tensorweir._upstream import objects, private
from tensorweir._weights import deferred
from tensorweir._weights.running import thread
from tensorweir._weights.tensor import StreamedTensor
from tensorweir.auto import _placement, _scale

aten = torch.ops.aten

_FILLED_BY = {"randn": torch.Tensor.normal_, "rand": torch.Tensor.uniform_}


def _is_put_off(size: list[int], dtype: torch.dtype) -> bool:
    count = math.prod(size) * dtype.itemsize
    return (
        count >= _scale.LEAST_BYTES
        and dtype.is_floating_point
        and min(size) > 0
        and not (thread.call or private.dispatch_modes())
        and _placement.is_building()
        and not _scale.is_left_alone()
        and _scale.is_past_allowance(count)
    )


def _draw(func: Any, fill: Callable[..., Any], size: list[int], **kwargs: Any) -> torch.Tensor:
    dtype = kwargs.get("dtype") or torch.get_default_dtype()
    if kwargs.get("pin_memory") or not _is_put_off(size, dtype):
        usual = private.DispatchKey.CompositeExplicitAutograd
        return private.kernel_for_key(func)(usual, size, **kwargs)
    _placement.expect_weights()
    weight = deferred.Deferred(_scale.options(), "a new weight", dtype, math.prod(size))
    weight.blank()
    tensor = StreamedTensor(weight, size, None, None, dtype, torch.device("cpu"))
    return fill(tensor, generator=kwargs.get("generator"))


def install() -> torch.library.Library:
    """The kernels last as long as the result."""
    objects.keep_from_compiler(_draw)
    library = torch.library.Library("aten", "IMPL")
    for name, fill in _FILLED_BY.items():
        for func in (getattr(aten, name).default, getattr(aten, name).generator):
            library.impl(func, functools.partial(_draw, func, fill), "CPU")
    return library
