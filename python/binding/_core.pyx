"""The C library for Python. This converts arguments, errors and lifetimes, and little else.

A dtype is its name as safetensors spells it, and an address is an int.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdint cimport int64_t, uint8_t, uint64_t, uintptr_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset
from cpython.mem cimport PyMem_Free, PyMem_Malloc

import os

from tensorweir import _errors

include "base.pxi"
include "recipe.pxi"
include "checkpoint.pxi"
include "spill.pxi"
include "device.pxi"
include "widen.pxi"
include "request.pxi"
include "model.pxi"
include "lending.pxi"
