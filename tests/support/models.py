"""Small seeded models for tests, and ways to compare a streamed one with its reference."""

import contextlib
import os

import torch
from safetensors.torch import save_file
from torch import nn

import tensorweir
from tensorweir._weights.tensor import StreamedTensor

# Nothing is kept but the smallest few percent of the weights.
STREAMED = {"host_mode": "stream", "host_budget": "64MiB", "device": "cpu"}


class Toy(nn.Module):
    def __init__(self, width=640, depth=6):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, x, order=None):
        for index in order or range(len(self.blocks)):
            x = torch.tanh(self.blocks[index](x))
        return x


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build().eval()


def on_meta(build):
    with torch.device("meta"):
        return build().eval()


def attached(build, folder, **options):
    """A seeded model in RAM, and the same streamed from a file in `folder`."""
    reference = seeded(build)
    path = folder / "model.safetensors"
    save_file({name: each.clone() for name, each in reference.state_dict().items()}, path)
    return reference, tensorweir.attach(on_meta(build), path, **(STREAMED | options))


def is_streamed(tensor):
    return isinstance(tensor, StreamedTensor) and tensor._weight.held is None


def streamed_share(model):
    sizes = [(is_streamed(weight), weight.nbytes) for weight in model.parameters()]
    return sum(size for streamed, size in sizes if streamed) / sum(size for _, size in sizes)


def same_bits(a, b):
    def raw(tensor):
        return tensor.detach().contiguous().reshape(-1).view(torch.uint8)

    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(raw(a), raw(b))


def open_files():
    """The engine's threads open and close some meanwhile."""
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(f"/proc/self/fd/{fd}")
