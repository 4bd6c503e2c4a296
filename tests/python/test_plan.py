"""`tensorweir.plan` against what the kernel counts."""

import json
import shutil
import sys

import diffusers
import pytest
import torch
import transformers
from support.architectures import helios_parts
from support.limits import GIB, MIB, run_capped
from support.models import seeded
from support.toy_job import ENVIRONMENT

import tensorweir

# One process measures all cases of a model, since importing the frameworks takes longest.
JOB = """
import ctypes, gc, json, sys, time, torch, tensorweir
from support.limits import evict
from support.toy_job import counter

def anonymous():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return counter("status", "RssAnon") * 1024

def read_once_idle():
    "The prefetch goes on after a pass, and touches the last of its buffer."
    before = None
    while before != (before := counter("io", "read_bytes")):
        time.sleep(0.1)
    return before

def step(model):
    if hasattr(model, "generate"):
        return model(torch.tensor([[1, 2]]))
    noise = torch.ones(1, 16, 1, 2, 2, dtype=model.dtype)
    return model(noise, torch.tensor([3]), torch.ones(1, 2, 32, dtype=model.dtype))

torch.set_grad_enabled(False)
folder = sys.argv[1]
for dtype in ("fp32", "bf16"):
    step(tensorweir.load(folder, dtype=dtype, device="cpu", host_mode="stream"))
    for budget in ("64MiB", "150MiB", "1GiB"):
        options = {"dtype": dtype, "device": "cpu", "host_budget": budget}
        plan = tensorweir.plan(folder, **options)
        base = anonymous()
        evict(folder)
        model = tensorweir.load(folder, **options)
        for _ in range(3):
            step(model)
        before = read_once_idle()
        for _ in range(4):
            step(model)
        read = (read_once_idle() - before) // 4
        # Tables of positions are no weights: the class computes them.
        saved = set(model.state_dict())
        tables = sum(each.nbytes for name, each in model.named_buffers() if name not in saved)
        held = anonymous() - base - tables
        # A model of plain parameters has needed its window only to load.
        streams = any(type(each) is not torch.nn.Parameter for each in model.parameters())
        planned = plan.window * streams + plan.ram
        print(json.dumps([options, planned, held, plan.read_per_pass, read]))
        del model
"""


def language_model():
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8}
    config = transformers.LlamaConfig(**sizes, vocab_size=4096, num_hidden_layers=6)
    return transformers.LlamaForCausalLM(config)


def video_model():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=6, ffn_dim=3072, num_layers=10, text_dim=32
    )
    return torch.nn.Module.to(model, torch.bfloat16)


@pytest.fixture(scope="module", params=[language_model, video_model])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    seeded(request.param).save_pretrained(folder)
    yield folder
    shutil.rmtree(folder)


def test_the_plan_is_within_a_tenth_of_the_kernels_count(folder):
    result = run_capped(3 * GIB, [sys.executable, "-c", JOB, folder], env=ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    cases = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(cases) == 6
    for options, planned_held, held, planned_read, read in cases:
        assert planned_held == pytest.approx(held, rel=0.1, abs=MIB), options
        assert planned_read == pytest.approx(read, rel=0.1, abs=MIB), options


def test_the_floor_works_and_less_is_refused(folder):
    floor = tensorweir.plan(folder, device="cpu").floor
    model = tensorweir.load(folder, device="cpu", host_budget=floor)
    assert all(weight.abs().max() < 10 for weight in model.parameters())
    assert floor <= 2 * max(weight.nbytes for weight in model.parameters()) + 64 * MIB
    assert not tensorweir.plan(folder, device="cpu", host_budget=floor - 1).fits
    with pytest.raises(tensorweir.BudgetError, match=str(floor)):
        tensorweir.load(folder, device="cpu", host_budget=floor - 1)


def test_a_pipeline_by_component(tmp_path):
    diffusers.HeliosPipeline(**helios_parts()).save_pretrained(tmp_path)
    dtype = {"default": torch.bfloat16, "vae": torch.float32}
    pipe = diffusers.HeliosPipeline.from_pretrained(tmp_path, dtype=dtype)
    plan = tensorweir.plan(tmp_path, dtype=dtype, components="vae, transformer", device="cpu")
    assert {part["name"]: part["weights"] for part in plan.components} == {
        name: sum(weight.nbytes for weight in getattr(pipe, name).state_dict().values())
        for name in ("vae", "transformer")
    }
    assert "ctivations" in str(plan)
    with pytest.raises(ValueError, match="text_encoder"):
        tensorweir.plan(tmp_path, components=["unet"])


def test_a_bare_file(folder):
    (path,) = folder.glob("*.safetensors")
    half, full = (tensorweir.plan(path, dtype=dtype, device="cpu") for dtype in ("fp16", "fp32"))
    assert 2 * half.weights == full.weights == tensorweir.plan(folder, device="cpu").weights


def test_a_hub_name_fetches_no_weights(tmp_path):
    name = "google/flan-t5-small"
    plan = tensorweir.plan(name, device="cpu", cache_dir=tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 16 * MIB
    model = transformers.T5ForConditionalGeneration.from_pretrained(name)
    assert plan.weights == sum(weight.nbytes for weight in model.parameters())
