"""One interface for tests over the simulated GPU and a real one."""

import contextlib
import ctypes
import gc

import pytest
import torch
from support.simulated import SimulatedGpu
from support.simulated_device import is_installed


class Simulated(SimulatedGpu):
    is_real = False
    width = 256  # of the real model classes
    compiler = "aot_eager"

    def __init__(self):
        super().__init__(seed=7)

    def leave_free(self, size):
        self.memory = self.allocated + size

    def allow_by_fraction(self, size):
        gc.collect()
        self.fraction = (self.allocated + size) / self.memory

    def copy_by_address(self, source):
        """As a Triton or C++ kernel would."""
        result = torch.empty(source.shape, dtype=source.dtype, device=self.device)
        address = source.data_ptr()
        assert address and source.device == self.device
        ctypes.memmove(result.data_ptr(), address, result.nbytes)
        return result

    def activation(self, like, size):
        return like.new_empty(size, dtype=torch.uint8)

    def delay(self):
        """The driver's copies are late already."""

    def used(self):
        return self.allocated

    def peak_since_reset(self):
        return self.peak

    def reset_peak(self):
        self.peak = self.allocated


class RealGpu(contextlib.AbstractContextManager):
    device = torch.device("cuda", 0)
    is_real = True
    width = 1024
    compiler = "inductor"

    def __enter__(self):
        assert not is_installed(), "the simulated device has taken CUDA's place: use -m gpu"
        self._ballast = []
        self._sides = [torch.cuda.Stream() for _ in range(2)]
        # cuBLAS allocates a workspace for each stream at its first use.
        for context in (contextlib.nullcontext(), self.side_stream(0), self.side_stream(1)):
            with context:
                square = torch.ones(64, 64, device=self.device)
                torch.nn.functional.linear(square @ square, square, square[0])
        return self

    def __exit__(self, *_):
        self._ballast.clear()
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def leave_free(self, size):
        gc.collect()
        torch.cuda.empty_cache()
        self._ballast.append(self.allocate(torch.cuda.mem_get_info()[0] - size))

    def allow_by_fraction(self, size):
        gc.collect()
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + size
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])

    def copy_by_address(self, source):
        return pytest.importorskip("support.triton_kernel").copy(source)

    def synchronize(self):
        torch.cuda.synchronize()

    def allocate(self, size):
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def delay(self):
        torch.cuda._sleep(2_000_000)  # about a millisecond

    @contextlib.contextmanager
    def side_stream(self, number=0):
        side = self._sides[number]
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            yield
        torch.cuda.current_stream().wait_stream(side)

    def used(self):
        return torch.cuda.memory_allocated()

    def peak_since_reset(self):
        return torch.cuda.max_memory_allocated()

    def reset_peak(self):
        torch.cuda.reset_peak_memory_stats()
