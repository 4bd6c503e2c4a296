"""Keeps `torch.nn.utils.weight_norm` from holding a copy of every weight.

Its hook computes a module's weight before each call, and leaves it there as an attribute.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils.weight_norm import WeightNorm

from tensorweir._upstream import private
from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import Weight


class _Normalised(Weight):
    """Computed from its direction and its magnitude whenever it is read."""

    def __init__(self, direction: StreamedTensor, magnitude: torch.Tensor, dim: int) -> None:
        super().__init__(None, direction._weight.options, direction._weight.name)
        self.dtype, self.count = direction.dtype, direction.numel()
        self.link = direction._weight.link
        self._inputs = direction, magnitude, dim

    def twin(self) -> Weight:
        return _Normalised(*self._inputs) if self.held is None else super().twin()

    def read(self) -> torch.Tensor:
        return self.read_range(0, self.count) if self.held is None else super().read()

    def read_range(self, first: int, count: int) -> torch.Tensor:
        if self.held is not None:
            return super().read_range(first, count)
        with torch.no_grad():
            return private.weight_norm(*self._inputs).reshape(-1)[first : first + count]

    def read_into(self, values: torch.Tensor, first: int) -> None:
        values.copy_(self.read_range(first, values.numel()))


def _streamed_norms(module: torch.nn.Module) -> Iterator[tuple[WeightNorm, StreamedTensor]]:
    for hook in private.forward_pre_hooks(module).values():
        if isinstance(hook, WeightNorm):
            direction = private.parameters(module).get(f"{hook.name}_v")
            if isinstance(direction, StreamedTensor):
                yield hook, direction


def _release(module: torch.nn.Module, *_: Any) -> None:
    for hook, direction in _streamed_norms(module):
        weight = _Normalised(direction, private.parameters(module).get(f"{hook.name}_g"), hook.dim)
        tensor = StreamedTensor(weight, direction.shape, None, None, weight.dtype, direction.device)
        setattr(module, hook.name, tensor)


def adopt(root: torch.nn.Module) -> None:
    for module in root.modules():
        if any(_streamed_norms(module)) and _release not in private.forward_hooks(module).values():
            module.register_forward_hook(_release)
            _release(module)
