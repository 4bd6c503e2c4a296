"""An unchanged script gives the video of `pipe.to(gpu)`, whichever way it places its pipeline."""

import functools
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from support.auto import patched
from support.gpu_models import assert_same, t5_sizes, wan, wan_sizes

import tensorweir

diffusers = pytest.importorskip("diffusers")
pipeline_script = pytest.importorskip("support.pipeline_script")


def write_pipeline(folder, kind, width):
    from support.architectures import helios_parts

    parts = helios_parts()
    config = transformers.UMT5Config(**t5_sizes(width))
    parts["text_encoder"] = transformers.UMT5EncoderModel(config).bfloat16()
    if kind == "Helios":
        parts["transformer"] = diffusers.HeliosTransformer3DModel(**wan_sizes(width))
    else:
        parts["transformer"] = wan(width)
        parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler()
    getattr(diffusers, f"{kind}Pipeline")(**parts).save_pretrained(folder)


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")

    @functools.cache
    def run(kind, width, device):
        write_pipeline(folder := root / f"{kind}-{width}", kind, width)
        pipe, videos = pipeline_script.run(folder, "to", device)
        return folder, sum(each.nbytes for each in pipe.transformer.parameters()), videos

    yield run
    shutil.rmtree(root)


@pytest.fixture
def prepare(usual, monkeypatch):
    """Gives a pipeline's folder and its videos, under a budget that makes it stream."""

    def prepare(gpu, kind):
        folder, size, videos = usual(kind, gpu.width, gpu.device)
        monkeypatch.setenv("TENSORWEIR_DEVICE_BUDGET", str(size * 2 // 3))
        return folder, size, videos

    return prepare


def check(way, device, folder, size, expected):
    with patched():
        pipe, videos = pipeline_script.run(folder, way, device)
    assert_same(videos, expected)
    stats = tensorweir.stats(pipe.transformer)
    assert 0 < stats.device < size < stats.bytes_copied


@pytest.mark.parametrize("way", ["to", "model", "sequential", "group", "device_map"])
def test_a_way_to_place_a_pipeline(gpu, prepare, way):
    # PyTorch's own `.to` moves the small VAE, and takes "cuda" only where it is real.
    check(way, gpu.device if way == "to" else "cuda", *prepare(gpu, "Wan"))


def test_a_balanced_device_map(real, prepare):
    check("balanced", "cuda", *prepare(real, "Wan"))


def test_helios_with_group_offload(gpu, prepare):
    check("group", "cuda", *prepare(gpu, "Helios"))


def test_the_launcher(real, prepare, tmp_path):
    folder, _, expected = prepare(real, "Wan")
    # Not where it lies, since the modules beside it would hide others of their names.
    script = shutil.copy(pipeline_script.__file__, tmp_path)
    command = [sys.executable, "-m", "tensorweir.auto", script, folder, "group", "cuda"]
    subprocess.run([*command, tmp_path / "videos.pt"], check=True, timeout=300)
    assert_same(torch.load(tmp_path / "videos.pt"), expected)
