"""Adapters, edits, saving, compiling and gradients inside real memory limits."""

import filecmp
import shutil

import diffusers
import pytest
import torch
from accelerate import init_empty_weights
from safetensors.torch import save_file
from support import adapting, jobs, ranks_job
from support.architectures import run_wan
from support.limits import GIB, MIB, Cgroup, evict
from support.models import seeded


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_a_toy_of_twice_the_room_is_saved_trained_compiled_merged_and_loaded(folder):
    reference = seeded(ranks_job.build)
    save_file(reference.state_dict(), folder / "toy.safetensors")
    reference.blocks = reference.blocks[::-1]
    expected = {"loaded": ranks_job.run(reference)["digest"]}
    reference.blocks = reference.blocks[::-1]
    expected |= {name: jobs.digest(result) for name, result in adapting.toy_steps(reference)}
    del reference
    with Cgroup(16 * GIB) as group:
        job = jobs.start(group.start, folder, ["-m", "support.adapting", "toy", folder])
        jobs.give_room(folder, [job], ["toy"], {group: GIB // 2}, [folder / "toy.safetensors"])
        results = jobs.reported(folder, "toy", [job])
    assert {name: results[name] for name in expected} == expected
    assert results["spilled when unmerged"] == 0 and results["spilled when edited"] == GIB
    assert GIB <= results["written by saving"] <= 1.01 * GIB
    assert filecmp.cmp(folder / "toy.safetensors", folder / "saved.safetensors", shallow=False)


def write_int8_wan(folder):
    """Returns the same model in fp16, in RAM."""
    with init_empty_weights():
        model = diffusers.WanTransformer3DModel(
            num_attention_heads=16, ffn_dim=8192, num_layers=16, text_dim=32
        )
    torch.manual_seed(0)
    pool = torch.randint(-127, 128, (17 * MIB,), dtype=torch.int8)
    quantised, stored, widened = adapting.linear_layers(model), {}, {}
    for index, (name, empty) in enumerate(model.named_parameters()):
        layer, _, kind = name.rpartition(".")
        if kind == "weight" and layer in quantised:
            codes = pool[index * 997 :][: empty.numel()].view(empty.shape).clone()
            scale = (torch.rand(len(codes), 1) + 0.5) / 8000
            stored |= adapting.int8_layer(layer, codes, scale)
            widened[name] = codes.float().mul_(scale).half()
        else:
            stored[name] = (torch.randn(empty.shape) / 50 + ("norm" in name)).half()
            is_kept = set(model._keep_in_fp32_modules) & set(name.split("."))
            widened[name] = stored[name].float() if is_kept else stored[name]
    model.save_config(folder)
    save_file(stored, folder / "diffusion_pytorch_model.safetensors")
    model.load_state_dict(widened, assign=True)
    return model.eval()


@torch.no_grad()
def test_an_int8_video_transformer_with_an_adapter_in_a_third_of_its_fp16_size(folder):
    reference = write_int8_wan(folder / "int8")
    size = 2 * sum(each.numel() for each in reference.parameters())
    lora = adapting.write_lora(folder / "lora.safetensors", reference, 0, rank=16, scale=0.02)
    base = run_wan(reference)
    expected = list(adapting.video_steps(adapting.with_lora_file(reference, lora)))
    assert all(each.isfinite().all() and not torch.equal(base, each) for each in expected)
    del reference
    evict(folder)
    with Cgroup(size // 3) as group:
        job = jobs.start(group.start, folder, ["-m", "support.adapting", "video", folder])
        results = jobs.reported(folder, "video", [job])
    assert results["digests"] == list(map(jobs.digest, expected))
    assert results["bytes_written"] == 0 and results["bytes_read"] < 1.1 * size
