"""The way from host memory to one device."""

import weakref

import torch

from tensorweir import _core
from tensorweir._errors import ArgumentError
from tensorweir._options import Options
from tensorweir._runtime import cuda, pressure
from tensorweir._weights.running import new_lock

_rings: weakref.WeakValueDictionary[tuple[int, int], _core.Device] = weakref.WeakValueDictionary()
_opening = new_lock()


class Link:
    """To any device that PyTorch knows, by `Tensor.to`."""

    def __init__(self, device: torch.device) -> None:
        self.device = torch.empty(0, device=device).device  # with its index

    def allocate(self, size: int, *, retry: bool = True) -> torch.Tensor:
        """Bytes, which the current stream's earlier work may still be using."""
        with torch.inference_mode(False):
            if retry:
                return pressure.retrying(self.allocate, size, retry=False)
            return torch.empty(size, dtype=torch.uint8, device=self.device)

    def copy(self, to: torch.Tensor, source: torch.Tensor) -> None:
        """Both are flat runs of bytes. `source` is free when this returns."""
        to.copy_(source)

    def upload(self, values: torch.Tensor) -> torch.Tensor:
        """A flat tensor's copy on the device."""
        if not values.numel():
            return torch.empty(0, dtype=values.dtype, device=self.device)
        memory = self.allocate(values.nbytes)
        self.copy(memory, values.view(torch.uint8))
        return memory.view(values.dtype)

    def finish(self) -> None:
        """Makes what has been copied so far valid on every stream."""


class RingLink(Link):
    """To a CUDA GPU, through the pinned ring. Links with one budget share a ring."""

    def __init__(self, device: torch.device, host_budget: int) -> None:
        count = cuda.Cuda.count()
        if (device.index or 0) >= count:
            raise ArgumentError(
                f"device is {device}, but PyTorch {torch.__version__} sees {count} CUDA GPUs. "
                'Check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass device="cpu"'
            )
        self.cuda = cuda.Cuda(device)
        self.device = self.cuda.device
        self._key = self.cuda.ordinal, host_budget
        self._ring: _core.Device | None = None

    @property
    def ring(self) -> _core.Device:
        with _opening:
            if self._ring is None:
                self._ring = _rings[self._key] = _rings.get(self._key) or _core.Device(*self._key)
            return self._ring

    def rest(self) -> None:
        """Lets go of the ring until it is needed again."""
        self._ring = None

    def pinned(self) -> int:
        return self._ring.describe()["pinned"] if self._ring else 0

    def free_memory(self) -> int:
        # Where memory is shared, the driver counts the kernel's file cache as used.
        shares_host = self.ring.describe()["shares_host"]
        return _core.limits()[1] if shares_host else self.cuda.free_memory()

    def copy(self, to: torch.Tensor, source: torch.Tensor) -> None:
        self.ring.copy(to.data_ptr(), source.data_ptr(), source.nbytes, self.cuda.stream())

    def finish(self) -> None:
        self.cuda.finish()


def link_for(options: Options) -> Link | None:
    """None for the CPU."""
    if cuda.Cuda.serves(options.device):
        budget = options.host_budget
        return RingLink(options.device, 0 if budget is None else max(budget // options.ranks, 1))
    return None if options.device.type == "cpu" else Link(options.device)
