"""Keeps a rank's slice of a weight streamed when torch.distributed cuts or sends it.

Ranks may hold one weight in different ways, or not use tensorweir at all, so every collective still
takes place. What arrives is compared with the rank's own checkpoint, and kept only if it differs.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from tensorweir._upstream import objects, patches
from tensorweir._weights import derive, edit
from tensorweir._weights.tensor import StreamedTensor


def is_distributed(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def placed_like(tensor: torch.Tensor, like: Any) -> torch.Tensor:
    """This rank's part of a whole, unread weight, as a DTensor with the placements of `like`."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def broadcast(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """c10d.broadcast_, on copies."""
    tensors = args[0]
    copies = [edit.read(each) if isinstance(each, StreamedTensor) else each for each in tensors]
    _, work = func(copies, *args[1:], **kwargs)
    if work is not None:
        dist.Work.unbox(work).wait()
    for tensor, received in zip(tensors, copies, strict=True):
        if tensor is not received:
            tensor.copy_(received)
    return tensors, work


def _sharding(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(original)
    def route(*args: Any, **kwargs: Any) -> torch.Tensor:
        """Other users of DTensor must not depend on our knowing the signature."""
        is_ours = any(isinstance(each, StreamedTensor) for each in (*args, *kwargs.values()))
        return (shard if is_ours else original)(*args, **kwargs)

    def shard(
        self: Any, tensor: Any, mesh: Any, mesh_dim: int, src_data_rank: int | None = 0
    ) -> torch.Tensor:
        if mesh.get_coordinate() is None:
            return original(self, tensor, mesh, mesh_dim, src_data_rank)
        with derive.lazily():
            own = original(self, tensor, mesh, mesh_dim, None).contiguous()
        if src_data_rank is None:
            return own
        if mesh.get_local_rank(mesh_dim) == src_data_rank:
            whole = edit.read(tensor)
        else:
            whole = torch.empty_like(tensor)
        received = original(self, whole, mesh, mesh_dim, src_data_rank)
        return own.copy_(received)

    return route


def _is_streamed_part(tensor: torch.Tensor) -> bool:
    return is_distributed(tensor) and isinstance(objects.local_part(tensor), StreamedTensor)


def _gathering(original: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """transformers gathers all slices in RAM before it saves; this takes one weight at a time."""

    @functools.wraps(original)
    def route(*args: Any, **options: Any) -> Any:
        is_ours = len(args) == 4 and any(map(_is_streamed_part, args[2].values()))
        return (gather if is_ours else original)(*args, **options)

    def gather(self: Any, model: Any, state: dict[str, Any], config: Any, **options: Any) -> Any:
        if config is None or getattr(config, "dp_size", 1) > 1:
            return original(self, model, state, config, **options)
        gathered = {}
        for name, tensor in state.items():
            local = objects.local_part(tensor) if is_distributed(tensor) else None
            for whole in original(self, model, {name: tensor}, config, **options).values():
                gathered[name] = whole
                if isinstance(local, StreamedTensor) and not isinstance(whole, StreamedTensor):
                    gathered[name] = derive.kept(whole, local._weight)
        return gathered

    return route


def install() -> None:
    if dist.is_available():
        patches.install("shard", _sharding, otherwise="sharding reads whole weights into RAM")
        if "transformers.modeling_utils" in sys.modules:
            patches.install("gather_shards", _gathering, otherwise="ranks save from RAM")
