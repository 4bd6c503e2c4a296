"""`convert --lora` against peft's `merge_and_unload` and diffusers' `fuse_lora`, bit for bit."""

import os
import random

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.architectures import ARCHITECTURES, DECODER, TEXT, flux, wan
from support.converting import assert_same_tensors, load_folder, tiny_llama, tiny_pipeline
from support.merging import coarse, handed_over, merged_folders
from support.models import seeded

pytestmark = pytest.mark.filterwarnings("ignore")


def vision_language():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32)
    config = transformers.Qwen2_5_VLConfig(
        text_config=DECODER | {"rope_parameters": rope}, vision_config=vision
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def square_gpt2():
    config = transformers.GPT2Config(**TEXT | {"vocab_size": 32}, tie_word_embeddings=False)
    return transformers.GPT2LMHeadModel(config)


# Each with some of its linear layers, its table and its head.
MODELS = {
    "llama": (ARCHITECTURES["llama"].build, ["q_proj", "up_proj"], "embed_tokens", "lm_head"),
    "tied": (lambda: tiny_llama(tie_word_embeddings=True), ["v_proj"], "embed_tokens", "lm_head"),
    "gpt2": (ARCHITECTURES["gpt2"].build, ["attn.c_proj"], "wte", "lm_head"),
    "square-gpt2": (square_gpt2, ["attn.c_proj", "c_fc"], "wte", "lm_head"),
    "mixtral": (ARCHITECTURES["mixtral"].build, ["o_proj"], "embed_tokens", "lm_head"),
    "t5": (ARCHITECTURES["t5"].build, ["q", "wo"], "shared", "lm_head"),
    "bert": (ARCHITECTURES["bert"].build, ["query"], "word_embeddings", "decoder"),
    "vision-language": (vision_language, ["q_proj", "qkv"], "embed_tokens", "lm_head"),
}

LORA = peft.LoraConfig
OPTIONS = {
    "plain": lambda layers, table, head: LORA(target_modules=layers, r=4, lora_alpha=6),
    "all-linear": lambda *_: LORA(target_modules="all-linear", use_rslora=True, r=4),
    "patterns": lambda layers, *_: LORA(
        target_modules=layers, rank_pattern={layers[0]: 2}, alpha_pattern={layers[-1]: 3}
    ),
    "biases": lambda layers, *_: LORA(target_modules=layers, bias="all"),
    "dora": lambda layers, *_: LORA(target_modules=layers, use_dora=True),
    "pissa": lambda layers, *_: LORA(target_modules=layers, r=2, init_lora_weights="pissa"),
    "on-head": lambda layers, _, head: LORA(target_modules=[*layers, head]),
    "on-table": lambda layers, table, _: LORA(target_modules=[*layers, table]),
    "new-table": lambda layers, table, _: LORA(target_modules=layers, modules_to_save=[table]),
    "new-head": lambda layers, _, head: LORA(target_modules=layers, modules_to_save=[head]),
    "both-tied": lambda layers, *both: LORA(
        target_modules=layers, modules_to_save=list(both), ensure_weight_tying=True
    ),
    "tokens": lambda layers, *_: LORA(target_modules=layers, trainable_token_indices=[4, 5]),
    "added-tokens": lambda layers, *_: LORA(target_modules=layers),
    "lokr": lambda layers, *_: peft.LoKrConfig(target_modules=layers, r=2, alpha=3),
    "loha": lambda layers, *_: peft.LoHaConfig(target_modules=layers, r=2, alpha=3),
    "ia3": lambda layers, *_: peft.IA3Config(target_modules=layers, feedforward_modules=[]),
    "replicas": lambda layers, *_: LORA(target_modules=layers, layer_replication=[[0, 2], [1, 2]]),
    "experts": lambda *_: LORA(target_modules=[], target_parameters=["experts.gate_up_proj"]),
}
ALWAYS = [
    ("tied", "new-table"),
    ("t5", "new-table"),
    ("tied", "both-tied"),
    ("tied", "added-tokens"),
    ("square-gpt2", "on-head"),
    ("gpt2", "on-head"),
    ("vision-language", "plain"),
    ("llama", "tokens"),
    ("llama", "dora"),
    ("llama", "lokr"),
    ("t5", "loha"),
    ("mixtral", "experts"),
]


def peft_has(model, option):
    if option in ("experts", "replicas"):
        return model == {"experts": "mixtral", "replicas": "llama"}[option]
    return not ("gpt2" in model and option in ("lokr", "loha"))


def cases():
    rest = [(m, o) for m in MODELS for o in OPTIONS if peft_has(m, o) and (m, o) not in ALWAYS]
    whole = os.environ.get("TENSORWEIR_WHOLE_SWEEP")
    return ALWAYS + (rest if whole else random.Random(0).sample(rest, 5))


def save_trained(model, config, folder, **options):
    adapted = peft.get_peft_model(model, config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data.copy_(coarse(*weight.shape))
    adapted.save_pretrained(folder, **options)


def assert_loads_as(folders, right):
    for folder in folders:
        ours, report = type(right).from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        assert_same_tensors(ours.state_dict(), right.state_dict())


@pytest.mark.parametrize(("name", "option"), cases())
def test_equals_merge_and_unload(tmp_path, name, option):
    build, *parts = MODELS[name]
    dtype = random.Random(name + option).choice([torch.float32, torch.bfloat16])
    model = seeded(build).to(dtype)
    model.save_pretrained(tmp_path / "base")

    def base():
        fresh = type(model).from_pretrained(tmp_path / "base")
        if option == "added-tokens":
            fresh.resize_token_embeddings(fresh.get_input_embeddings().num_embeddings + 3)
        return fresh

    saving = {"save_embedding_layers": True} if option == "added-tokens" else {}
    save_trained(base(), OPTIONS[option](*parts), tmp_path / "lora", **saving)
    right = peft.PeftModel.from_pretrained(base(), tmp_path / "lora").merge_and_unload()

    assert_loads_as(merged_folders(tmp_path / "base", [(tmp_path / "lora", 1)]), right)


def test_adapters_merge_in_order_each_at_its_strength(tmp_path):
    tiny_llama().to(torch.bfloat16).save_pretrained(tmp_path / "base")
    right = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    adapters = [(tmp_path / "a:b", 0.3), (tmp_path / "c", -2)]
    for folder, strength in adapters:
        save_trained(tiny_llama(), LORA(target_modules=["q_proj", "embed_tokens"]), folder,
                     save_embedding_layers=False)  # fmt: skip
        adapted = peft.PeftModel.from_pretrained(right, folder)
        with peft.helpers.rescale_adapter_scale(adapted, strength):
            right = adapted.merge_and_unload()
    folders = merged_folders(tmp_path / "base", adapters)
    assert len(folders) == 2
    assert_loads_as(folders, right)


def test_what_the_class_does_not_load_or_would_round_stays_as_stored(tmp_path):
    tiny_llama().to(torch.bfloat16).save_pretrained(tmp_path / "base")
    extra = {"mtp.weight": torch.randn(3, 3), "model.norm.weight": torch.randn(64)}
    save_file(load_folder(tmp_path / "base") | extra, tmp_path / "base/model.safetensors")
    save_trained(tiny_llama(), LORA(use_dora=True), tmp_path / "lora")
    (folder,) = merged_folders(tmp_path / "base", [(tmp_path / "lora", 1)])
    result = load_folder(folder)
    assert result.keys() == load_folder(tmp_path / "base").keys()
    assert_same_tensors({name: result[name] for name in extra}, extra)


def pairs(shapes, down=".lora_down.weight", up=".lora_up.weight", alpha=True):
    tensors = {}
    for module, (rows, columns) in shapes.items():
        tensors |= {module + down: coarse(4, columns), module + up: coarse(rows, 4)}
        tensors |= {f"{module}.alpha": torch.tensor(2.0)} if alpha else {}
    return tensors


def wan_shapes(prefix, dot):
    names = {f"{kind}_attn{dot}{part}": (24, 24) for kind in ("self", "cross") for part in "qkvo"}
    names |= {f"ffn{dot}0": (32, 24), f"ffn{dot}2": (24, 32)}
    return {f"{prefix}blocks{dot}0{dot}{name}": shape for name, shape in names.items()}


def flux2():
    return diffusers.Flux2Transformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        axes_dims_rope=(4, 4, 4, 4),
    )


def fused_lokr():
    module = "diffusion_model.double_blocks.0.img_attn.qkv"
    return {f"{module}.lokr_w1": coarse(4, 4), f"{module}.lokr_w2": coarse(24, 8)}


XLABS = {"down": ".down.weight", "up": ".up.weight", "alpha": False}
DIALECTS = {
    "wan": ("Wan", wan, lambda: pairs(wan_shapes("diffusion_model.", "."))),
    "musubi": ("Wan", wan, lambda: pairs(wan_shapes("lora_unet_", "_"))),
    "kohya": ("Flux", flux, lambda: pairs({"lora_unet_double_blocks_0_img_attn_qkv": (96, 32)})),
    "xlabs": (
        "Flux",
        flux,
        lambda: pairs({"double_blocks.0.processor.proj_lora1": (32, 32)}, **XLABS),
    ),
    "fused-lokr": ("Flux2", flux2, fused_lokr),
}


def pipeline_around(model, family):
    pipeline = getattr(diffusers, f"{family}Pipeline")
    required = pipeline._get_signature_keys(pipeline)[0]
    return pipeline(**dict.fromkeys(required) | {"transformer": model})


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_lone_denoiser_takes_the_dialects_of_its_pipeline(tmp_path, dialect):
    family, build, make = DIALECTS[dialect]
    right = seeded(build)
    right.save_pretrained(tmp_path / "base")
    save_file(make(), tmp_path / "lora.safetensors")
    pipeline = pipeline_around(right, family)
    pipeline.load_lora_weights(load_file(tmp_path / "lora.safetensors"))
    pipeline.fuse_lora(lora_scale=0.5)
    pipeline.unload_lora_weights()
    if dialect == "fused-lokr":
        attention = right.transformer_blocks[0].attn
        for part, rows in zip("qkv", attention.to_qkv.weight.chunk(3), strict=True):
            getattr(attention, f"to_{part}").weight.data.copy_(rows)
        right.unfuse_qkv_projections()
    folders = merged_folders(tmp_path / "base", [(tmp_path / "lora.safetensors", 0.5)])
    assert_loads_as(folders, right)
    before, after = load_folder(tmp_path / "base"), load_folder(folders[0])
    assert any(not torch.equal(after[name], before[name]) for name in before)


def test_a_pipeline_takes_original_names_and_keeps_its_other_components(tmp_path):
    right = tiny_pipeline(tmp_path / "base")
    shapes = {
        "lora_unet_middle_block_1_transformer_blocks_0_attn1_to_q": (16, 16),
        "lora_te_text_model_encoder_layers_0_mlp_fc1": (24, 16),
    }
    save_file(pairs(shapes), tmp_path / "lora.safetensors")
    right.load_lora_weights(tmp_path / "lora.safetensors", unet_config=right.unet.config)
    right.fuse_lora()
    right.unload_lora_weights()
    (folder,) = merged_folders(tmp_path / "base", [(tmp_path / "lora.safetensors", 1)])
    ours = type(right).from_pretrained(folder)
    for name in ("unet", "text_encoder", "vae"):
        assert_same_tensors(ours.components[name].state_dict(), right.components[name].state_dict())

    part = tmp_path / "base/unet", tmp_path / "part", [(tmp_path / "lora.safetensors", 1)]
    assert "does not merge" in handed_over("merge", *part)
    magnitudes = {f"{name}.dora_scale": coarse(rows, 1) for name, (rows, _) in shapes.items()}
    save_file(pairs(shapes) | magnitudes, tmp_path / "lora.safetensors")
    assert "DoRA" in handed_over("merge", tmp_path / "base", *part[1:])


@pytest.mark.parametrize("library", ["peft", "diffusers"])
def test_an_adapter_of_a_deeper_model_is_refused(tmp_path, library):
    if library == "peft":
        tiny_llama().save_pretrained(tmp_path / "base")
        save_trained(tiny_llama(num_hidden_layers=3), LORA(), lora := tmp_path / "lora")
    else:
        seeded(wan).save_pretrained(tmp_path / "base")
        shapes = {f"transformer.blocks.{block}.attn1.to_q": (24, 24) for block in (0, 7)}
        tensors = pairs(shapes, ".lora_A.weight", ".lora_B.weight", alpha=False)
        save_file(tensors, lora := tmp_path / "lora.safetensors")
    assert "does not merge" in handed_over(
        "merge", tmp_path / "base", tmp_path / "dst", [(lora, 1)]
    )
