"""A kernel that PyTorch's dispatcher never sees. Importing this needs Triton."""

import torch
import triton
import triton.language as tl


@triton.jit
def _copy(source, to, count, size: tl.constexpr):
    at = tl.program_id(0) * size + tl.arange(0, size)
    tl.store(to + at, tl.load(source + at, at < count), at < count)


def copy(source):
    result = torch.empty(source.shape, dtype=source.dtype, device=source.device)
    _copy[(triton.cdiv(result.numel(), 1024),)](source, result, result.numel(), 1024)
    return result
