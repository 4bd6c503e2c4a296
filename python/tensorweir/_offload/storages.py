"""A model's plain tensors, grouped by the memory that they share, and moved together."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorweir._upstream import private
from tensorweir._weights.members import members_of, modules_of
from tensorweir._weights.tensor import StreamedTensor


@dataclass
class Storage:
    """The tensors on one `UntypedStorage`, which is not kept alive once they have moved."""

    address: int
    bytes: int
    tensors: list[torch.Tensor] = field(default_factory=list)


@dataclass
class Extent:
    """Storages that overlap, such as two made from one array. Most extents have one."""

    device: torch.device
    address: int
    bytes: int
    storages: list[Storage]

    def parts(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Each storage's offset in the extent, and its bytes."""
        for storage in self.storages:
            flat = torch.empty(0, dtype=torch.uint8, device=self.device)
            yield storage.address - self.address, flat.set_(storage.tensors[0].untyped_storage())


def _plain(tensor: Any) -> Iterator[torch.Tensor]:
    """The tensors that hold a tensor's bytes: a DTensor's shard, a quantised one's parts."""
    if not isinstance(tensor, torch.Tensor) or isinstance(tensor, StreamedTensor):
        return
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain(getattr(tensor, name))
    elif not (
        tensor.layout != torch.strided
        or tensor.is_quantized
        or tensor.is_nested
        or torch.nn.parameter.is_lazy(tensor)
        or private.has_dispatch(tensor)
    ):
        yield tensor
        if private.base(tensor) is not None:
            yield from _plain(private.base(tensor))


def _tensors(model: Any) -> Iterator[tuple[torch.Tensor, bool]]:
    """Each tensor, and whether it is a weight or moves only if it shares memory with one."""
    for root in modules_of(model).values():
        for member in members_of(root):
            # No loader fills these, so zeros would pass for their values.
            unfilled = member.tensor.is_meta and not member.is_saved
            yield from ((tensor, not unfilled) for tensor in _plain(member.tensor))
        for module in root.modules():
            for value in vars(module).values():
                for each in value if isinstance(value, (list, tuple)) else [value]:
                    yield from ((tensor, False) for tensor in _plain(each))


def extents(model: Any) -> list[Extent]:
    """The memory under the parameters and buffers of a module or a pipeline."""
    storages: dict[torch.UntypedStorage, Storage] = {}
    seen, weights = set(), set()
    for tensor, is_weight in _tensors(model):
        raw = tensor.untyped_storage()
        if raw.nbytes() == 0 and tensor.is_cpu:
            continue
        storage = storages.setdefault(raw, Storage(raw.data_ptr(), raw.nbytes()))
        if is_weight:
            weights.add(id(storage))
        if id(tensor) not in seen:
            seen.add(id(tensor))
            storage.tensors.append(tensor)

    found: list[Extent] = []
    for raw in sorted(storages, key=lambda each: (str(each.device), each.data_ptr())):
        storage, last = storages[raw], found[-1] if found else None
        overlaps = last and last.device == raw.device and raw.data_ptr() < last.address + last.bytes
        if last and overlaps and raw.device.type != "meta":
            last.bytes = max(last.bytes, storage.address + storage.bytes - last.address)
            last.storages.append(storage)
        else:
            found.append(Extent(raw.device, storage.address, storage.bytes, [storage]))
    return [each for each in found if any(id(storage) in weights for storage in each.storages)]


def rebind(storage: Storage, to: torch.UntypedStorage) -> None:
    """Points the storage's tensors at `to`. Each stays the same object, with the same geometry."""
    for tensor in storage.tensors:
        with torch.inference_mode(tensor.is_inference()):
            twin = torch.empty(0, dtype=tensor.dtype, device=to.device)
            twin.set_(to, tensor.storage_offset(), tensor.shape, tensor.stride())
            private.set_conj(twin, tensor.is_conj())
            private.set_neg(twin, tensor.is_neg())
            if tensor.is_meta:  # `.data` cannot leave the meta device
                private.swap_impl(tensor, twin.requires_grad_(tensor.requires_grad))
            else:
                torch.Tensor.data.__set__(tensor, twin)  # type: ignore[attr-defined]
    storage.address = to.data_ptr()
