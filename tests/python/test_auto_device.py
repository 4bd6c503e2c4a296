"""tensorweir.auto on the simulated GPU driver, and with the stand-in for Helios's script."""

import diffusers
import pytest
import torch
import transformers
from support.auto import patched
from support.limits import MIB
from support.models import same_bits, streamed_share
from support.simulated import DEVICE, SimulatedGpu

import tensorweir
from scenarios import checkpoints
from scenarios.models import HELIOS
from scenarios.programs import helios_stand_in

pytestmark = pytest.mark.device

SMALL = {
    "text_encoder": HELIOS["text_encoder"].but(
        vocab_size=96, d_model=256, d_kv=8, d_ff=2560, num_layers=4, num_heads=4
    ),
    "transformer": HELIOS["transformer"].but(
        num_attention_heads=2, ffn_dim=2560, text_dim=256, num_layers=8
    ),
    "vae": HELIOS["vae"].but(base_dim=4, num_res_blocks=1),
}
LARGEST_WEIGHT = 2 * MIB  # patch_long


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("helios")
    checkpoints.write_helios(SMALL, path)
    return path


@pytest.fixture(scope="module")
def video(folder):
    return helios_stand_in.generate(folder, "cpu", low_vram=False)


@pytest.fixture(scope="module")
def outputs(folder):
    return run_each(load(folder))


@pytest.fixture(scope="module")
def activations(folder):
    """What a pass needs beside its weights, which no budget covers."""
    with SimulatedGpu() as gpu:
        pipe = load(folder).to(DEVICE)
        gpu.peak = weights = gpu.allocated
        run_each(pipe)
    assert gpu.peak - weights < LARGEST_WEIGHT / 8
    return gpu.peak - weights


@pytest.fixture
def gpu():
    with SimulatedGpu(memory=1024 * MIB) as simulated, patched():
        yield simulated


def load(folder):
    return diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.bfloat16)


@torch.no_grad()
def run_each(pipe):
    return [SMALL[name].run(getattr(pipe, name)).cpu() for name in ("text_encoder", "transformer")]


def size(module):
    return sum(each.nbytes for each in module.parameters())


@pytest.mark.parametrize(("device", "low_vram"), [("cuda", True), (DEVICE, False)])
def test_the_stand_in_for_helios(folder, video, gpu, device, low_vram, capsys):
    assert same_bits(helios_stand_in.generate(folder, device, low_vram).cpu(), video)
    assert capsys.readouterr().err.count("is replaced by a plan") == 1
    assert gpu.counts().copied > 0


@pytest.mark.parametrize(
    "offload",
    [
        lambda pipe: pipe.enable_group_offload("cuda", offload_type="leaf_level"),
        lambda pipe: pipe.enable_sequential_cpu_offload(device="cuda"),
    ],
)
def test_group_and_sequential_offload_keep_no_blocks_on_the_gpu(folder, outputs, gpu, offload):
    offload(pipe := load(folder))
    for _ in range(2):
        copied = gpu.counts().copied
        assert all(map(same_bits, run_each(pipe), outputs))
        assert gpu.counts().copied - copied > 0.9 * size(pipe.transformer)
    # Streamed offloading by leaf holds the weight in use and the next. Ours holds a third, and the
    # small weights.
    assert gpu.peak < 4 * LARGEST_WEIGHT < size(pipe.transformer) / 4


def test_model_offload_keeps_one_component_on_the_gpu(folder, outputs, activations, gpu):
    (pipe := load(folder)).enable_model_cpu_offload(device="cuda")
    assert all(map(same_bits, run_each(pipe), outputs))
    assert gpu.peak - activations <= size(pipe.transformer) + 4 * LARGEST_WEIGHT
    copied = gpu.counts().copied
    SMALL["transformer"].run(pipe.transformer)
    assert gpu.counts().copied - copied < size(pipe.transformer) / 10


def test_components_placed_one_by_one_share_the_budgets(
    folder, outputs, activations, gpu, monkeypatch
):
    monkeypatch.setenv("TENSORWEIR_DEVICE_BUDGET", "10MiB")
    pipe = load(folder)
    pipe.transformer.to(DEVICE)
    pipe.text_encoder.to(DEVICE, torch.bfloat16)
    assert all(map(same_bits, run_each(pipe), outputs))
    assert gpu.peak - activations <= 10 * MIB
    assert tensorweir.stats(pipe.transformer) == tensorweir.stats(pipe.text_encoder)


def test_a_device_map_with_a_memory_cap(folder, outputs, activations, gpu):
    pipe = diffusers.DiffusionPipeline.from_pretrained(
        folder, dtype=torch.bfloat16, device_map="cuda", max_memory={0: "12MiB"}
    )
    assert all(map(same_bits, run_each(pipe), outputs))
    assert 6 * MIB < gpu.peak - activations <= 12 * MIB


def test_a_later_call_replaces_an_earlier_plan(folder, outputs, gpu, monkeypatch):
    monkeypatch.setenv("TENSORWEIR_DEVICE_BUDGET", "20MiB")
    pipe = load(folder).to(DEVICE)
    run_each(pipe)
    assert gpu.allocated > 12 * MIB
    pipe.transformer.enable_group_offload("cuda", offload_type="leaf_level")
    pipe.text_encoder.to("cpu")
    assert all(map(same_bits, run_each(pipe), outputs))
    assert gpu.allocated < 4 * LARGEST_WEIGHT
    assert streamed_share(pipe.transformer) > 0.9


def test_a_model_that_its_loader_has_put_on_the_gpu(folder, outputs, activations, gpu, monkeypatch):
    monkeypatch.setenv("TENSORWEIR_DEVICE_BUDGET", "8MiB")

    class Encoder(transformers.UMT5EncoderModel):
        def eval(self):  # the end of loading; a CPU build has no GPU to make the default device
            return super().eval().to(DEVICE)

    # The hub's kernels know no simulated device.
    encoder = Encoder.from_pretrained(folder / "text_encoder", dtype="bfloat16", use_kernels=False)
    with torch.no_grad():
        assert same_bits(SMALL["text_encoder"].run(encoder).cpu(), outputs[0])
    assert gpu.peak - activations <= 8 * MIB < gpu.counts().copied
