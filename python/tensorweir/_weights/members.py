"""Walks the parameters and buffers of a module or a pipeline."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tensorweir._upstream import objects, private
from tensorweir._weights.parts import parts_of
from tensorweir._weights.tensor import StreamedTensor


def modules_of(model: Any) -> dict[str, torch.nn.Module]:
    """A pipeline's modules by name, or a module under the empty name."""
    if isinstance(model, torch.nn.Module):
        return {"": model}
    components = getattr(model, "components", {})
    return {name: each for name, each in components.items() if isinstance(each, torch.nn.Module)}


@dataclass(frozen=True)
class Member:
    """Where a module keeps a tensor."""

    name: str
    module: torch.nn.Module
    key: str
    is_buffer: bool

    @property
    def table(self) -> dict[str, Any]:
        return (private.buffers if self.is_buffer else private.parameters)(self.module)

    @property
    def tensor(self) -> torch.Tensor:
        """Never the view that a running block is lent."""
        table = self.table
        return dict.__getitem__(table, self.key) if isinstance(table, dict) else table[self.key]

    @property
    def local(self) -> torch.Tensor:
        return objects.local_part(self.tensor)

    @property
    def is_saved(self) -> bool:
        return self.key not in private.unsaved_buffers(self.module)


def members_of(root: torch.nn.Module, prefix: str = "") -> Iterator[Member]:
    for path, module in root.named_modules(prefix=prefix):
        yield from own_members(module, path)


def own_members(module: torch.nn.Module, path: str = "") -> Iterator[Member]:
    for is_buffer, table in enumerate((private.parameters(module), private.buffers(module))):
        for key, tensor in table.items():
            if tensor is not None:
                yield Member(f"{path}.{key}" if path else key, module, key, bool(is_buffer))


@dataclass(frozen=True)
class Part:
    """A tensor that a library keeps beside a module's members, or inside one."""

    name: str
    local: torch.Tensor


def holdings_of(root: torch.nn.Module, prefix: str = "") -> Iterator[Member | Part]:
    """Members and parts, module by module."""
    for path, module in root.named_modules(prefix=prefix):
        yield from _holdings_in(module, path)


def _holdings_in(module: torch.nn.Module, path: str) -> Iterator[Member | Part]:
    yield from own_members(module, path)
    for name, (_, _, tensor) in parts_of(module):
        yield Part(f"{path}.{name}" if path else name, tensor)


def own_tensors(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Its members and parts, and none of its children's."""
    return (each.local for each in _holdings_in(module, ""))


def streamed_in(root: torch.nn.Module) -> Iterator[StreamedTensor]:
    tensors = (each.local for each in holdings_of(root))
    return (tensor for tensor in tensors if isinstance(tensor, StreamedTensor))
