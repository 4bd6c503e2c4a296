"""Gets wrappers past torchao, which refuses to save a tensor of any class that it does not know."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from tensorweir._upstream import patches
from tensorweir._weights.tensor import StreamedTensor


def _listing(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def flatten(state: dict[str, torch.Tensor]) -> Any:
        ours = {name: each for name, each in state.items() if isinstance(each, StreamedTensor)}
        tensors, metadata = original(state | {name: ours[name].geometry() for name in ours})
        return tensors | ours, metadata

    return flatten


def install() -> None:
    if "torchao" in sys.modules:
        lost = "a streamed model of torchao's cannot be saved"
        patches.install("list_for_save", _listing, otherwise=lost, imports=False)
