"""A test that takes `gpu` runs on the simulated GPU, and on a real one if there is one."""

import functools
import gc
import shutil

import pytest
import torch
from support.gpus import RealGpu, Simulated


def pytest_collection_modifyitems(items):
    """The simulated device, once installed, takes CUDA's place in PyTorch."""
    if torch.cuda.is_available():
        items.sort(key=lambda item: not item.get_closest_marker("gpu"))


def _use(kind):
    if kind is RealGpu and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no CUDA GPU")
    with kind() as made:
        yield made
        gc.collect()


@pytest.fixture(
    params=[
        pytest.param(Simulated, id="simulated", marks=pytest.mark.device),
        pytest.param(RealGpu, id="real", marks=[pytest.mark.device, pytest.mark.gpu]),
    ]
)
def gpu(request):
    yield from _use(request.param)


@pytest.fixture
def simulated():
    yield from _use(Simulated)


@pytest.fixture(
    params=[pytest.param(RealGpu, id="real", marks=[pytest.mark.device, pytest.mark.gpu])]
)
def real(request):
    yield from _use(request.param)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """`saved(gpu, build)` is the checkpoint of `build(gpu.width)`, written once."""
    from support.gpu_models import BF16, Checkpoint

    root = tmp_path_factory.mktemp("checkpoints")

    @functools.cache
    def save(build, width, stored):
        folder = root / f"{build.__name__}-{width}-{stored}"
        return Checkpoint(lambda: build(width), stored, folder)

    yield lambda gpu, build, stored=BF16: save(build, gpu.width, stored)
    shutil.rmtree(root)
