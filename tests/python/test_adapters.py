"""LoRA on a streamed model gives the bits of the same steps in RAM."""

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.adapting import int8_layer, linear_layers, with_peft, write_lora
from support.architectures import ARCHITECTURES, IDS, helios_call, helios_parts
from support.models import STREAMED, Toy, attached, is_streamed, same_bits, seeded
from torch.nn.utils import parametrize

import tensorweir

WEIGHTS = "diffusion_pytorch_model.safetensors"


def assert_same_steps(steps, model, reference):
    """Returns the results by name."""
    ours, theirs = dict(steps(model)), dict(steps(reference))
    assert all(result.isfinite().all() for result in theirs.values())
    assert [name for name in theirs if not same_bits(ours[name], theirs[name])] == []
    return ours


def quantise(model, folder):
    """Stores the blocks' layers in `folder` as INT8, and gives `model` what they widen to."""
    tensors = load_file(folder / WEIGHTS)
    for name, layer in linear_layers(model).items():
        weight = tensors[f"{name}.weight"]
        scale = weight.abs().amax(1, keepdim=True) / 127
        codes = (weight / scale).round().to(torch.int8)
        tensors |= int8_layer(name, codes, scale)
        layer.weight.data = (codes * scale).to(layer.weight.dtype)
    save_file(tensors, folder / WEIGHTS)


@pytest.fixture(params=["fp32", "bf16 from INT8"])
def pipelines(request, tmp_path):
    diffusers.HeliosPipeline(**helios_parts()).save_pretrained(tmp_path / "pipe")
    is_quantised = request.param != "fp32"
    dtype = {"default": torch.float32} | ({"transformer": torch.bfloat16} if is_quantised else {})
    reference = diffusers.HeliosPipeline.from_pretrained(tmp_path / "pipe", dtype=dtype)
    if is_quantised:
        quantise(reference.transformer, tmp_path / "pipe" / "transformer")
    for seed, name in enumerate("ab"):
        write_lora(tmp_path / f"{name}.safetensors", reference.transformer, seed)
    return tensorweir.load(tmp_path / "pipe", dtype=dtype, **STREAMED), reference


def latents(pipe):
    pipe.set_progress_bar_config(disable=True)
    call = helios_call() | {"output_type": "latent", "num_inference_steps": 1}
    return pipe(**call).frames


def test_adapters_are_swapped_with_no_weight_leaving_its_checkpoint(pipelines, tmp_path):
    def steps(pipe):
        yield "base", latents(pipe)
        pipe.load_lora_weights(tmp_path / "a.safetensors", adapter_name="a")
        yield "a", latents(pipe)
        pipe.unload_lora_weights()
        yield "unloaded", latents(pipe)
        pipe.load_lora_weights(tmp_path / "b.safetensors", adapter_name="b")
        yield "b", latents(pipe)
        pipe.load_lora_weights(tmp_path / "a.safetensors", adapter_name="a")
        pipe.set_adapters(["a", "b"], [0.3, 0.8])
        yield "both", latents(pipe)
        pipe.delete_adapters("b")
        yield "deleted", latents(pipe)
        pipe.disable_lora()
        yield "disabled", latents(pipe)
        pipe.unload_lora_weights()

    transformer = pipelines[0].transformer
    before = [name for name, each in transformer.named_parameters() if is_streamed(each)]
    results = assert_same_steps(steps, *pipelines)
    assert same_bits(results["base"], results["unloaded"])
    assert not any(same_bits(results["a"], results[name]) for name in ("base", "b", "both"))
    after = [name for name, each in transformer.named_parameters() if is_streamed(each)]
    assert before and sorted(after) == sorted(before)


def test_fusing_persists_and_is_saved(pipelines, tmp_path):
    def steps(pipe):
        yield "base", latents(pipe)
        pipe.load_lora_weights(tmp_path / "a.safetensors", adapter_name="a")
        pipe.fuse_lora(lora_scale=0.7)
        yield "fused", latents(pipe)
        pipe.unfuse_lora()
        yield "unfused", latents(pipe)
        pipe.fuse_lora(safe_fusing=True)
        pipe.unload_lora_weights()
        yield "kept", latents(pipe)
        folder = tmp_path / str(id(pipe))
        pipe.transformer.save_pretrained(folder)
        yield from load_file(folder / WEIGHTS).items()

    checkpoint = tmp_path / "pipe" / "transformer" / WEIGHTS
    before = checkpoint.read_bytes()
    results = assert_same_steps(steps, *pipelines)
    assert not same_bits(results["base"], results["kept"])
    assert checkpoint.read_bytes() == before


def pair(name, folder, dtype=None, **options):
    built = seeded(ARCHITECTURES[name].build)
    built.save_pretrained(folder)
    reference = type(built).from_pretrained(folder, dtype=dtype)
    return tensorweir.load(folder, dtype=dtype, **STREAMED | options), reference


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|fan_in_fan_out)")
@pytest.mark.parametrize(
    ("name", "dtype", "targets", "options"),
    [
        ("llama", torch.float32, "all-linear", {}),
        ("llama", torch.bfloat16, ["q_proj", "embed_tokens"], {"modules_to_save": ["lm_head"]}),
        ("llama", torch.float16, ["v_proj", "up_proj"], {"use_dora": True}),
        ("gpt2", torch.bfloat16, ["c_attn"], {"fan_in_fan_out": True}),
        ("gpt2", torch.float32, ["lm_head"], {}),
        ("mixtral", torch.float32, [], {"target_parameters": ["mlp.experts.down_proj"]}),
    ],
    ids=["linear", "embedding", "dora", "transposed", "tied", "experts"],
)
def test_peft_merges_and_unmerges(name, dtype, targets, options, tmp_path):
    def steps(model):
        adapted = with_peft(model, targets, **options).eval()
        yield "adapted", adapted(IDS).logits
        adapted.merge_adapter()
        yield "merged", adapted(IDS).logits
        adapted.unmerge_adapter()
        yield "unmerged", adapted(IDS).logits
        with adapted.disable_adapter():
            yield "disabled", adapted(IDS).logits
        merged = adapted.merge_and_unload(safe_merge=True)
        yield "unloaded", merged(IDS).logits
        yield "tied", torch.tensor(merged.config.tie_word_embeddings)
        yield from merged.state_dict().items()

    results = assert_same_steps(steps, *pair(name, tmp_path, dtype))
    assert not same_bits(results["adapted"], results["disabled"])


@torch.no_grad()
def test_a_parametrisation_is_added_and_made_permanent(tmp_path):
    def steps(model):
        x, layer = torch.ones(640), model.blocks[1]
        parametrize.register_parametrization(layer, "weight", torch.nn.Tanh())
        yield "added", model(x)
        parametrize.remove_parametrizations(layer, "weight")
        yield "removed", model(x)

    reference, model = attached(Toy, tmp_path)
    results = assert_same_steps(steps, model, reference)
    assert same_bits(results["added"], results["removed"])


def test_merging_leaves_all_weights_in_the_checkpoint(tmp_path):
    model, _ = pair("gpt2", tmp_path)
    before = {name for name, each in model.named_parameters() if is_streamed(each)}
    model = with_peft(model, ["c_attn"], fan_in_fan_out=True).merge_and_unload()
    after = {name for name, each in model.named_parameters() if is_streamed(each)}
    assert "transformer.wte.weight" in after
    assert after == before


def test_an_adapter_is_trained_saved_and_loaded(tmp_path):
    def steps(model):
        adapted = with_peft(model, "all-linear")
        adapted.train()
        optimiser = torch.optim.AdamW(adapted.parameters(), lr=0.01)
        for step in range(2):
            loss = adapted(IDS, labels=IDS).loss
            loss.backward()
            optimiser.step()
            yield f"loss {step}", loss
        folder = tmp_path / str(id(model))
        adapted.save_pretrained(folder)
        yield from load_file(folder / "adapter_model.safetensors").items()
        loaded = peft.PeftModel.from_pretrained(adapted.unload(), folder)
        yield "through peft", loaded(IDS).logits
        model = loaded.unload()
        model.load_adapter(str(folder))
        yield "through transformers", model(IDS).logits

    model, reference = pair("llama", tmp_path / "base")
    results = assert_same_steps(steps, model, reference)
    assert results["loss 1"] < results["loss 0"]
    assert is_streamed(model.model.layers[1].mlp.up_proj.base_layer.weight)


@torch.no_grad()
def test_blocks_with_an_adapter_compile_once(tmp_path):
    torch.compiler.reset()
    model, reference = pair("wan", tmp_path, spill_dir=False)
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def steps(model):
        for seed in range(2):
            tensors = load_file(write_lora(tmp_path / "lora.safetensors", template, seed))
            model.load_lora_adapter(tensors, adapter_name="a", hotswap=seed > 0)
            if seed == 0:
                model.compile_repeated_blocks(backend=backend, fullgraph=True)
            yield seed, ARCHITECTURES["wan"].run(model)

    template = ARCHITECTURES["wan"].build()
    results = assert_same_steps(steps, model, reference)
    assert len(graphs) == 1 and not same_bits(results[0], results[1])
