"""What users do with a diffusion model gives the bits of the model whole on the GPU."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.gpu_models import BF16, assert_agree, assert_same, denoise, noise, wan
from torch.nn.attention import SDPBackend, sdpa_kernel

import tensorweir

diffusers = pytest.importorskip("diffusers")


@pytest.fixture
def models(gpu, saved):
    return saved(gpu, wan).pair(gpu)


@pytest.fixture
def adapted(models):
    peft = pytest.importorskip("peft")
    for each in models:
        torch.manual_seed(2)
        layers = ["to_q", "to_v"]
        each.add_adapter(peft.LoraConfig(r=8, target_modules=layers, init_lora_weights=False))
    return models


@pytest.mark.parametrize("host_mode", ["auto", "pinned", "mmap", "stream"])
def test_host_modes(gpu, saved, host_mode):
    models = saved(gpu, wan).pair(gpu, host_mode=host_mode)
    assert_agree(denoise, *models, passes=20 if gpu.is_real else 2)


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocators(real, setting):
    """PyTorch reads the setting once. A process of its own also shows a crash at exit."""
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_host_modes[real-auto]"]
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr


def unet(width):
    return diffusers.UNet2DConditionModel(
        block_out_channels=(width // 4, width // 2),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=64,
    )


def test_a_unet_in_both_memory_formats(gpu, saved):
    def run(model):
        side = gpu.width // 32
        return model(noise(model, 1, 4, side, side), 3, noise(model, 1, 5, 64)).sample

    models = saved(gpu, unet).pair(gpu)
    assert_agree(run, *models)
    assert_agree(run, *(each.to(memory_format=torch.channels_last) for each in models))


def video_vae(width):
    return diffusers.AutoencoderKLWan(base_dim=width // 8, dim_mult=[1, 2, 2, 2], num_res_blocks=1)


def test_a_video_vae_decodes(gpu, saved):
    def run(vae):
        side = 8 if gpu.is_real else 1
        return vae.decode(noise(vae, 1, 16, 2, side, side)).sample

    assert_agree(run, *saved(gpu, video_vae).pair(gpu, torch.float32))


def test_autocast(gpu, saved):
    run = torch.autocast(gpu.device.type, BF16)(denoise)
    reference, model = saved(gpu, wan, torch.float32).pair(gpu, torch.float32)
    assert_agree(run, reference, model)
    assert run(model).dtype == BF16


def test_inference_mode(models):
    assert_agree(torch.inference_mode()(denoise), *models)


def test_an_adapter_is_fused(adapted):
    assert_agree(denoise, *adapted)
    for each in adapted:
        each.fuse_lora()
    assert_agree(denoise, *adapted)


def test_an_adapter_is_trained_with_checkpointing(adapted):
    def gradients(model):
        model.enable_gradient_checkpointing()
        with sdpa_kernel(SDPBackend.MATH):  # the others' gradients differ from run to run
            denoise(model).float().square().mean().backward()
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])

    reference, model = adapted
    assert_same(gradients(model), gradients(reference))


def test_an_fp8_file_with_scales(gpu, saved, tmp_path):
    checkpoint, name = saved(gpu, wan), "diffusion_pytorch_model.safetensors"
    reference, state = checkpoint.on_host(), load_file(checkpoint.folder / name)
    for key, weight in reference.blocks.named_parameters("blocks"):
        if weight.dim() == 2:
            scale = weight.detach().float().abs().max() / 448
            codes = (weight.detach().float() / scale).to(torch.float8_e4m3fn)
            state[key], state[f"{key}_scale"] = codes, scale
            weight.data = codes.to(BF16) * scale.to(BF16)
    save_file(state, tmp_path / name)
    shutil.copy(checkpoint.folder / "config.json", tmp_path)
    model = tensorweir.load(
        tmp_path, dtype=BF16, device="cuda", device_budget=checkpoint.count // 2
    )
    assert_agree(denoise, reference.to(gpu.device), model)


def test_two_threads_on_streams_of_their_own(gpu, models):
    reference, model = models

    @torch.no_grad()
    def work(number):
        with gpu.side_stream(number):
            return [denoise(model) for _ in range(10 if gpu.is_real else 2)]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(work, range(2))
    gpu.synchronize()
    with torch.no_grad():
        expected = denoise(reference)
    for output in first + second:
        assert_same(output, expected)


def test_a_data_loader_forks_between_passes(models):
    assert_agree(denoise, *models, passes=1)
    for _ in torch.utils.data.DataLoader(range(2), num_workers=2, timeout=60):
        assert_agree(denoise, *models, passes=1)


def test_to_the_cpu_and_back(gpu, models):
    reference, model = models
    assert_agree(denoise, reference, model)
    assert_agree(denoise, reference, model.to("cpu").to(gpu.device))


@torch.no_grad()
def test_a_memory_fraction(gpu, saved):
    checkpoint = saved(gpu, wan)
    expected = denoise(checkpoint.on_host().to(gpu.device))
    gpu.allow_by_fraction(checkpoint.count * BF16.itemsize * 2 // 3)
    model = checkpoint.load(device_budget=None)
    for _ in range(2):
        assert_same(denoise(model), expected)


@torch.no_grad()
def test_offload_and_stage(gpu, saved):
    checkpoint = saved(gpu, wan)
    expected = denoise(checkpoint.on_host().to(gpu.device))
    model = tensorweir.offload(checkpoint.on_host())
    for _ in range(3):
        with tensorweir.stage(model, "cuda"):
            assert_same(denoise(model), expected)
        assert model.device.type == "cpu"
