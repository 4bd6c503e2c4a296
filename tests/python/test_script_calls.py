"""The calls on diffusers' and transformers' pages about memory and loading, on streamed models.

`make test-scripts` runs each one after `load` and under `auto`, before and after a pass.
"""

import itertools
import os

import accelerate
import diffusers
import diffusers.hooks
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.architectures import ARCHITECTURES, IDS, helios_call, helios_parts
from support.auto import loading
from support.models import STREAMED, is_streamed, same_bits, seeded, streamed_share

import tensorweir

Llama = transformers.LlamaForCausalLM
UNet = diffusers.UNet2DConditionModel
CPU = torch.device("cpu")
SWEEP = bool(os.environ.get("TENSORWEIR_WHOLE_SWEEP"))


def sample(cases, turn):
    """All of them in a sweep, and otherwise each in its turn."""
    cases = list(cases)
    return cases if SWEEP else [cases[turn % len(cases)]]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("calls")
    for name in ("image-vae", "llama", "unet"):
        model = seeded(ARCHITECTURES[name].build)
        model.save_pretrained(root / name)
        model.save_pretrained(root / name / "part", variant="fp16", max_shard_size="20KB")
    model.save_pretrained(root / "unet/old", safe_serialization=False)
    diffusers.HeliosPipeline(**helios_parts()).save_pretrained(root / "helios")
    return root


@torch.no_grad()
def run(model):
    if isinstance(model, diffusers.DiffusionPipeline):
        return model(**helios_call() | {"num_inference_steps": 1, "output_type": "latent"}).frames
    if isinstance(model, Llama):
        return model(IDS).logits
    return ARCHITECTURES["unet" if isinstance(model, UNet) else "image-vae"].run(model)


def grouped(model, **keywords):
    diffusers.hooks.apply_group_offloading(model, CPU, offload_type="leaf_level", **keywords)


def cast_by_layer(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


# The model, the call, and whether the call changes results, and so is also made on the reference.
CALLS = {
    "sequential": ("helios", lambda p: p.enable_sequential_cpu_offload(device="cpu"), False),
    "model offload": ("helios", lambda p: p.enable_model_cpu_offload(device="cpu"), False),
    "pipeline groups": ("helios", lambda p: p.enable_group_offload(CPU, CPU, "leaf_level"), False),
    "reset_device_map": ("helios", lambda p: (p.remove_all_hooks(), p.reset_device_map()), False),
    "vae tiling": ("image-vae", lambda m: (m.enable_tiling(), m.enable_slicing()), True),
    "cpu_offload": ("llama", lambda m: accelerate.cpu_offload(m, CPU), False),
    "with hook": ("llama", lambda m: accelerate.cpu_offload_with_hook(m, CPU), False),
    "dispatch_model": ("llama", lambda m: accelerate.dispatch_model(m, {"": "cpu"}), False),
    "apply groups": ("llama", grouped, False),
    "checkpointing": ("llama", lambda m: m.gradient_checkpointing_enable(), True),
    "attention": ("llama", lambda m: m.set_attn_implementation("eager"), True),
    "footprint": ("llama", lambda m: m.get_memory_footprint(), False),
    "groups": ("unet", lambda m: m.enable_group_offload(CPU, num_blocks_per_group=1), False),
    "layerwise casting": ("unet", cast_by_layer, True),
    "channels_last": ("unet", lambda m: m.to(memory_format=torch.channels_last), True),
    "attention slices": ("unet", lambda m: m.set_attention_slice("auto"), True),
    "fused projections": ("unet", lambda m: m.fuse_qkv_projections(), True),
}
CLASSES = {"llama": Llama, "unet": UNet, "helios": diffusers.HeliosPipeline}
CLASSES["image-vae"] = diffusers.AutoencoderKL


@pytest.mark.parametrize("call", CALLS)
def test_a_call_before_or_after_the_first_pass(call, saved):
    name, make, changes_results = CALLS[call]
    plain = CLASSES[name].from_pretrained(saved / name)
    if changes_results:
        make(plain)
    expected = run(plain)
    cases = itertools.product(("load", "auto"), (False, True))
    for door, has_run in sample(cases, list(CALLS).index(call)):
        with loading(door) as load:
            model = load(CLASSES[name], saved / name)
            if has_run:
                run(model)
            make(model)
            assert same_bits(run(model), expected), (door, has_run)
            if call != "layerwise casting":  # no recipe casts to FP8
                assert streamed_share(getattr(model, "transformer", model)) > 0.7, (door, has_run)


def test_accelerates_own_hooks_work_on_streamed_weights(saved):
    expected = run(Llama.from_pretrained(saved / "llama"))
    model = tensorweir.load(saved / "llama", **STREAMED)
    accelerate.cpu_offload.__wrapped__(model, CPU)
    assert same_bits(run(model), expected)


HUB = {"cache_dir": "unused", "force_download": False, "local_files_only": True, "token": False}
HUB |= {"revision": "main", "proxies": None, "use_safetensors": True}
PLACED = {"device_map": "auto", "max_memory": {"cpu": "1GB"}, "offload_folder": "unused"}
COMMON = [
    HUB,
    PLACED,
    {"device_map": "cpu", "offload_state_dict": True},
    {"dtype": torch.bfloat16},
    {"torch_dtype": torch.float16},
    {"subfolder": "part", "variant": "fp16"},
    {"low_cpu_mem_usage": False},
    {"disable_mmap": True},
    {"output_loading_info": True},
]
ARGUMENTS = [
    *((name, each) for name in ("llama", "unet") for each in COMMON),
    ("llama", {"dtype": "auto", "weights_only": False, "trust_remote_code": False}),
    ("llama", {"device_map": {"": "cpu"}, "offload_buffers": True, "use_kernels": False}),
    ("llama", {"attn_implementation": "eager", "num_hidden_layers": 1}),
    ("llama", {"vocab_size": 100, "ignore_mismatched_sizes": True}),
    ("llama", {"key_mapping": {r"layers\.1\.": "layers.0."}, "num_hidden_layers": 1}),
    ("llama", {"generation_config": transformers.GenerationConfig(max_new_tokens=2)}),
    ("unet", {"subfolder": "old", "use_safetensors": False}),
    ("helios", HUB),
    ("helios", {"device_map": "cpu"}),
    ("helios", {"dtype": {"default": torch.float32, "text_encoder": torch.bfloat16}}),
]


@pytest.mark.parametrize(
    ("name", "keywords"), ARGUMENTS, ids=lambda v: v if isinstance(v, str) else next(iter(v))
)
def test_an_argument_of_from_pretrained(name, keywords, saved, tmp_path, monkeypatch):
    def outcome(load):
        torch.manual_seed(0)
        model = load(CLASSES[name], saved / name, **keywords)
        model = model[0] if isinstance(model, tuple) else model
        return run(model), getattr(model, "transformer", model)

    monkeypatch.chdir(tmp_path)
    expected, _ = outcome(lambda cls, *folder, **more: cls.from_pretrained(*folder, **more))
    for door in sample(("load", "auto"), ARGUMENTS.index((name, keywords))):
        with loading(door) as load:
            ours, model = outcome(load)
        # A weight's address sets the order of some sums, and a read file has none to keep.
        if keywords.keys() & {"disable_mmap", "low_cpu_mem_usage"}:
            torch.testing.assert_close(ours, expected)
        else:
            assert same_bits(ours, expected), door
        assert streamed_share(model) > 0.5, door


def test_from_pretrained_takes_a_state_dict(saved):
    plain = Llama.from_pretrained(saved / "llama")
    with loading("auto"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorweir.auto._scale.LEAST_BYTES", 256)
        state = load_file(saved / "llama/model.safetensors")
        model = Llama.from_pretrained(None, config=plain.config, state_dict=state)
        assert same_bits(run(model), run(plain))
    assert is_streamed(model.lm_head.weight)
