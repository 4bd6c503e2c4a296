"""Runs the GPU path on the driver of tests/device/sim, and the device of simulated_device.

    with SimulatedGpu(memory=256 * MIB) as gpu:
        model = tensorweir.load(path, device="cuda")
        model(x.to(gpu.device))
        gpu.peak, gpu.waits, gpu.counts().peak_pinned

    python -m support.simulated [--memory BYTES] SCRIPT ARGS...     (or -m MODULE ARGS...)

tensorweir takes "cuda" to mean `DEVICE`. Pass `DEVICE` to PyTorch's own functions, which refuse
"cuda" in a CPU build. No figure from here says anything about a GPU's speed.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import runpy
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import torch

from tensorweir._runtime import cuda, widen

from .simulated_device import DEVICE, NAME, Card, Generator, install

_STREAMS, _SIDE_STREAMS = 256, 4  # as in tests/device/sim
_ROOT = Path(__file__).resolve().parents[2]


def _struct(fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": [(f, ctypes.c_uint64) for f in fields]})


_Settings = _struct(
    ["seed", "largest_pin", "total_pin", "fail_call", "fail_lasts", "integrated", "host_computes"]
)
_Counts = _struct(
    [
        *("calls", "failures", "peak_pinned", "copied", "copied_pageable"),
        *("stream_synchronisations", "violations", "pinned", "handles"),
    ]
)


@functools.cache
def library_path():
    """Builds the driver without sanitizers, which a Python process could not load."""
    sources = [*sorted((_ROOT / "tests/device/sim").iterdir()), *sorted(_ROOT.glob("src/*/*.h"))]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    path = _ROOT / "build" / f"simulated-cuda-{digest[:12]}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        flags = ["-O2", "-shared", "-fPIC", "-pthread", "-D_GNU_SOURCE", "-ffp-contract=off"]
        flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # as a GPU faults
        includes = [f"-I{_ROOT / 'include'}", f"-I{_ROOT / 'src'}"]
        files = [source for source in sources if source.suffix == ".c"]
        subprocess.run(["cc", *flags, *includes, *files, "-o", partial], check=True)
        partial.rename(path)
    return path


class _Current(threading.local):
    stream = 0


class SimulatedGpu(Card, contextlib.AbstractContextManager):
    """`settings` are the fields of sim_settings. With `off_host`, device memory is a file on disk
    beside the driver, so that a memory limit can take it back, as it never sees a real GPU's."""

    device = DEVICE

    def __init__(self, memory=1 << 30, off_host=False, **settings):
        super().__init__(memory, library_path().parent if off_host else None)
        self._current = _Current()
        self._captured = None  # the stream
        self._settings = settings
        self._driver = ctypes.CDLL(str(library_path()))
        self._driver.sim_side_stream.restype = ctypes.c_void_p
        self._driver.sim_finish.argtypes = [ctypes.c_void_p]
        self._driver.sim_set_capturing.argtypes = [ctypes.c_void_p, ctypes.c_bool]
        self._undo = contextlib.ExitStack()

    def __enter__(self):
        Card.current = self
        install()
        self._undo.enter_context(mock.patch.object(self, "is_available", True))
        self.configure(**self._settings)
        driver = dict.fromkeys(["TENSORWEIR_CUDA_DRIVER", "TENSORWEIR_NVRTC"], str(library_path()))
        self._undo.enter_context(mock.patch.dict(os.environ, driver))
        self._undo.enter_context(mock.patch.object(cuda, "Cuda", type("Cuda", (_Cuda,), {})))
        self._undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        self._undo.enter_context(mock.patch.object(torch, "Generator", Generator))
        self._undo.enter_context(mock.patch.object(widen, "_gpus", {}))
        self._undo.enter_context(mock.patch.object(widen, "_cache_folder", lambda: None))
        cuda.Cuda.gpu = self
        return self

    def __exit__(self, *_):
        self.capturing = False
        self._undo.close()
        assert self.counts().violations == 0, "the driver's contract was broken: see stderr"

    def configure(self, **settings):
        """Also starts the driver's counts afresh."""
        self._driver.sim_configure(ctypes.byref(_Settings(host_computes=1, **settings)))

    def counts(self):
        counts = _Counts()
        self._driver.sim_count(ctypes.byref(counts))
        return counts

    @property
    def stream(self):
        """This thread's current one."""
        return self._current.stream

    @contextlib.contextmanager
    def side_stream(self, number=0):
        before, self._current.stream = self.stream, self._driver.sim_side_stream(number)
        try:
            yield
        finally:
            self._current.stream = before

    @property
    def capturing(self):
        """Whether the current stream records a graph. Operators still run, but a wait raises."""
        return self._captured == self.stream

    @capturing.setter
    def capturing(self, on):
        if self._captured is not None:
            self._driver.sim_set_capturing(self._captured, False)
        self._captured = self.stream if on else None
        self._driver.sim_set_capturing(self.stream, on)

    def wait(self, reason):
        if self.capturing:
            raise RuntimeError(f"operation not permitted when stream is capturing: {reason}")
        super().wait(reason)
        self._driver.sim_finish(self.stream)

    def synchronize(self):
        self.wait("synchronize")
        for number in range(_STREAMS - 1):
            stream = self._driver.sim_side_stream(number)
            # The streams lie in one array, and each begins with the flag `open`.
            if number < _SIDE_STREAMS or ctypes.c_bool.from_address(stream):
                self._driver.sim_finish(stream)
        self._driver.sim_finish(None)


class _Cuda:
    """Stands for tensorweir's class of the same name."""

    gpu: SimulatedGpu
    device, ordinal = DEVICE, 0

    def __init__(self, device):
        pass

    @staticmethod
    def serves(device):
        return device.type in ("cuda", NAME)

    @staticmethod
    def count():
        return 1

    def stream(self):
        return self.gpu.stream

    def finish(self):
        self.gpu.synchronize()

    def free_memory(self):
        return self.gpu.free_memory()

    def is_capturing(self):
        return self.gpu.capturing


def main():
    arguments, memory = sys.argv[1:], 1 << 30
    if arguments[0] == "--memory":
        arguments, memory = arguments[2:], int(arguments[1])
    with SimulatedGpu(memory, off_host=True) as gpu:
        is_module = arguments[0] == "-m"
        sys.argv = arguments[is_module:]
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
        counts = gpu.counts()
    print(
        f"simulated GPU: peak={gpu.peak} pinned={counts.peak_pinned} copied={counts.copied}",
        file=sys.stderr,
    )


if __name__ == "__main__":
    main()
