"""Runs recipes directly, in the C kernels or as a GPU would."""

import ctypes
import functools
import os
from unittest import mock

import torch
from support.simulated import library_path

from tensorweir import _core
from tensorweir._dtypes import dtype_named
from tensorweir._runtime import widen

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def recipes(path, layout=None):
    return _core.Checkpoint.open(path).recipes(layout=layout)


def read(recipe):
    values = torch.empty(recipe.shape, dtype=dtype_named(recipe.dtype))
    recipe.read(0, values.numel(), values.data_ptr())
    return values


@functools.cache
def _simulated_kernels():
    paths = dict.fromkeys(["TENSORWEIR_CUDA_DRIVER", "TENSORWEIR_NVRTC"], str(library_path()))
    with mock.patch.dict(os.environ, paths):
        return _core.Kernels(0, "", None)


def widened(recipe, skew=0):
    """By the kernel on the simulated driver, from bytes that start `skew` past an aligned place."""
    packed = widen.pack(recipe)
    raw = torch.empty(skew + packed.bytes, dtype=torch.uint8)[skew:].copy_(read(packed))
    values = torch.full(recipe.shape, 7.0, dtype=dtype_named(recipe.dtype))
    _core.Widener(_simulated_kernels(), recipe).run(raw.data_ptr(), values.data_ptr(), 0)
    ctypes.CDLL(library_path()).sim_finish(None)
    return values


def assert_same(got, expected):
    """The same bits, but for which NaN a NaN is."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert torch.equal(got.isnan(), expected.isnan())
    a, b = (x.masked_fill(x.isnan(), 0).contiguous().view(torch.uint8) for x in (got, expected))
    assert torch.equal(a, b)
