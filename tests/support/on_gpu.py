"""A toy on the GPU of the `gpu` fixture, beside its reference."""

import functools

import torch
from safetensors.torch import save_file
from support.models import STREAMED, Toy, on_meta, same_bits, seeded

import tensorweir

MIB = 1 << 20
WIDTH, DEPTH = 1024, 12
BLOCK = 4 * MIB
TOTAL = DEPTH * (BLOCK + 4 * WIDTH)
SLACK = 2 * MIB  # activations, and the rounding of PyTorch's allocator

build = functools.partial(Toy, WIDTH, DEPTH)


def toy_on(gpu, folder, build=build, free=None, **options):
    """The reference whole on the GPU, and the same streamed, with a slow kernel before each use.

    With `free`, that much of the GPU is left beside the reference."""
    reference, path = seeded(build), folder / "model.safetensors"
    save_file({name: each.clone() for name, each in reference.state_dict().items()}, path)
    reference.to(gpu.device)
    if free is not None:
        gpu.leave_free(free)
    defaults = STREAMED | {"device": "cuda", "device_budget": 6 * BLOCK}
    model = tensorweir.attach(on_meta(build), path, **(defaults | options))
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda *_: gpu.delay())
    return reference, model


def inputs(gpu, dtype=torch.float32):
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(1)).to(gpu.device, dtype)


def agree(gpu, reference, model, dtype=torch.float32, **keywords):
    with torch.no_grad():
        x = inputs(gpu, dtype)
        return same_bits(model(x, **keywords), reference(x, **keywords))


def copied_by_pass(gpu, model, dtype=torch.float32, passes=8):
    """After the first. The mean of several, since read-ahead runs on into the next."""
    with torch.no_grad():
        model(inputs(gpu, dtype))
        before = tensorweir.stats(model).bytes_copied
        for _ in range(passes):
            model(inputs(gpu, dtype))
    return (tensorweir.stats(model).bytes_copied - before) / passes
