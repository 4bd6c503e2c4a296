"""Factors on a coarse grid make every sum in B @ A exact, so that the bits must equal peft's in
whatever order a BLAS adds."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from support.command import COMMAND
from support.converting import (
    FUSE_QKV,
    assert_same_tensors,
    convert,
    eagerly,
    load_folder,
    tiny_llama,
    tiny_pipeline,
)
from support.limits import MIB, run_capped
from support.merging import coarse

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def train(model, draw=coarse):
    for name, parameter in model.named_parameters():
        if "lora_" in name or "modules_to_save" in name:
            parameter.data.copy_(draw(*parameter.shape))
    return model


def merge_both_ways(folder, model, dtype, draw=coarse, **config):
    model.save_pretrained(folder / "base")
    adapted = train(get_peft_model(model.to(dtype), LoraConfig(**config)), draw)
    adapted.save_pretrained(folder / "lora")
    name = str(dtype).removeprefix("torch.")
    convert(folder / "base", folder / "dst", "--lora", folder / "lora", "--dtype", name)
    ours = type(model).from_pretrained(folder / "dst").state_dict()
    return ours, adapted.merge_and_unload().state_dict()


@pytest.mark.parametrize(
    ("dtype", "config"),
    [
        (torch.float32, dict(target_modules="all-linear", r=6, lora_alpha=7)),
        (torch.bfloat16, dict(target_modules="all-linear", r=5, use_rslora=True)),
        (
            torch.float16,
            dict(rank_pattern={"v_proj": 3}, alpha_pattern={r"^model.layers.1.*q_proj": 5}),
        ),
        (torch.bfloat16, dict(target_modules=["embed_tokens", "lm_head"], lora_alpha=3)),
        (torch.float32, dict(lora_bias=True, modules_to_save=["lm_head"], lora_alpha=3)),
    ],
)
def test_equals_pefts_merge(tmp_path, dtype, config):
    model = tiny_llama(attention_bias=True)
    assert_same_tensors(*merge_both_ways(tmp_path, model, dtype, **config))


def test_equals_pefts_merge_into_transposed_weights(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_embd=32, n_head=2, n_layer=1, vocab_size=50))
    targets = ["c_attn", "c_proj"]
    assert_same_tensors(*merge_both_ways(tmp_path, model, torch.float32, target_modules=targets))


def test_any_factors_are_within_the_rounding_of_a_sum(tmp_path):
    def draw(*shape):
        return torch.empty(shape).uniform_(-0.1, 0.1)

    rank = 64
    config = dict(target_modules="all-linear", r=rank, lora_alpha=rank)
    ours, theirs = merge_both_ways(tmp_path, tiny_llama(), torch.float32, draw, **config)
    for name, weight in theirs.items():
        bound = 2**-23 * (rank * rank * 0.1**2 + weight.abs())
        assert ((ours[name] - weight).abs() <= bound).all(), name


@pytest.mark.parametrize("names", ["diffusers", "kohya"])
def test_a_pipeline_equals_pefts_merge(tmp_path, names):
    pipe = tiny_pipeline(tmp_path / "base")
    configs = {
        "unet": LoraConfig(
            r=4, lora_alpha=6, target_modules=["to_q", "to_out.0", "conv1", "proj_in"]
        ),
        "text_encoder": LoraConfig(r=2, lora_alpha=5, target_modules=["k_proj", "fc1"]),
    }
    configs["unet"].alpha_pattern = {"^mid_block.*to_q": 9} if names == "diffusers" else {}
    saved, kohya, expected = {}, {}, {}
    for part, config in configs.items():
        adapted = train(get_peft_model(copy.deepcopy(pipe.components[part]), config))
        state = get_peft_model_state_dict(adapted)
        state = {key.removeprefix("base_model.model."): value for key, value in state.items()}
        saved |= {f"{part}_lora_layers": state, f"{part}_lora_adapter_metadata": config.to_dict()}
        for key, value in state.items():
            module, _, side = key.removesuffix(".weight").rpartition(".")
            prefix = "lora_unet_" if part == "unet" else "lora_te_text_model_"
            stem = prefix + module.removeprefix("text_model.").replace(".", "_")
            kohya[f"{stem}.lora_{'down' if side == 'lora_A' else 'up'}.weight"] = value.half()
            kohya[f"{stem}.alpha"] = torch.tensor(config.lora_alpha, dtype=torch.float16)
        expected[part] = adapted.merge_and_unload().state_dict()
    lora = tmp_path / "pytorch_lora_weights.safetensors"
    if names == "kohya":
        save_file(kohya, lora)
    else:
        pipe.save_lora_weights(tmp_path, **saved)
    convert(tmp_path / "base", tmp_path / "dst", "--lora", lora)
    merged = type(pipe).from_pretrained(tmp_path / "dst")
    for part, state in expected.items():
        assert_same_tensors(merged.components[part].state_dict(), state)
    assert "would be unused" in convert(
        tmp_path / "base/unet", tmp_path / "part", "--lora", lora, status=1
    )


def test_merges_into_one_part_of_a_join_across_chunks_in_bounded_memory(tmp_path):
    torch.manual_seed(0)
    base = {f"a.to_{part}.weight": torch.randn(1100, 4099) for part in "qkv"}
    base["norm.weight"] = torch.randn(5)
    up, down, diff = coarse(1100, 3), coarse(3, 4099), coarse(5)
    lora = {"a.to_k.lora_B.weight": up, "a.to_k.lora_A.weight": down, "norm.diff": diff}
    save_file(base, tmp_path / "base")
    save_file({f"diffusion_model.{key}": value for key, value in lora.items()}, tmp_path / "lora")
    (tmp_path / "map").write_text(json.dumps(FUSE_QKV))
    flags = ["--lora", tmp_path / "lora", "--mapping", tmp_path / "map"]
    argv = [COMMAND, "convert", tmp_path / "base", tmp_path / "dst", *flags]
    result = run_capped(128 * MIB, argv, evict=[tmp_path])
    assert result.returncode == 0, result.stderr
    base["a.to_k.weight"] += up @ down
    base["norm.weight"] += diff
    assert_same_tensors(load_folder(tmp_path / "dst"), eagerly(base, FUSE_QKV))


def test_merges_into_a_file_that_holds_a_whole_pipeline(tmp_path):
    modules = {
        "model.diffusion_model.blocks.0.q": "lora_unet_blocks_0_q",
        "model.diffusion_model.blocks.0.k": "diffusion_model.blocks.0.k",
        "cond_stage_model.transformer.text_model.fc_1": "lora_te_text_model_fc_1",
    }
    base = {f"{name}.weight": torch.randn(4, 6) for name in modules}
    other = {"first_stage_model.blocks.0.q.weight": torch.randn(4, 6)}
    save_file(base | other, tmp_path / "base")
    save_file({k: v for each in modules.values() for k, v in pair(each).items()}, tmp_path / "lora")
    convert("base", "dst", "--lora", "lora:0.25", cwd=tmp_path)
    expected = {name: weight + 0.5 for name, weight in base.items()}
    assert_same_tensors(load_folder(tmp_path / "dst"), expected | other)


def test_merges_lycoris_across_chunks(tmp_path):
    torch.manual_seed(0)
    base = {f"{name}.weight": torch.randn(1500, 1410) for name in ("ha", "kr")}
    base["conv.weight"] = torch.randn(6, 4, 3, 3)
    lora = {f"ha.hada_w{half}_a": coarse(1500, 2) for half in "12"}
    lora |= {f"ha.hada_w{half}_b": coarse(2, 1410) for half in "12"}
    lora |= {
        "kr.lokr_w1": coarse(5, 3),
        "kr.lokr_w2_a": coarse(300, 4),
        "kr.lokr_w2_b": coarse(4, 470),
    }
    lora |= {"conv.lokr_w1": coarse(2, 2), "conv.lokr_w2": coarse(3, 2, 3, 3)}
    lora |= {f"{name}.alpha": torch.tensor(1.0) for name in ("ha", "kr", "conv")}
    save_file(base, tmp_path / "base")
    save_file(lora, tmp_path / "lora")
    convert("base", "dst", "--lora", "lora", cwd=tmp_path)

    def product(name):
        return lora[f"{name}_a"] @ lora[f"{name}_b"]

    base["ha.weight"] += product("ha.hada_w1") * product("ha.hada_w2") / 2
    base["kr.weight"] += torch.kron(lora["kr.lokr_w1"], product("kr.lokr_w2")) / 4
    base["conv.weight"] += torch.kron(lora["conv.lokr_w1"][..., None, None], lora["conv.lokr_w2"])
    assert_same_tensors(load_folder(tmp_path / "dst"), base)


def pair(module, rows=4, columns=6):
    return {
        f"{module}.lora_A.weight": torch.ones(2, columns),
        f"{module}.lora_B.weight": torch.ones(rows, 2),
    }


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        (pair("a") | pair("b"), None, '"b.lora_B.weight" matches no one weight'),
        (pair("a") | {"a.oft_blocks": torch.ones(1)}, None, '"a.oft_blocks" is no part of a LoRA'),
        ({"a.lokr_w1": torch.ones(2, 2)}, None, "has no second factor"),
        ({"a.lokr_w1": torch.ones(2, 2), "a.lokr_w2": torch.ones(2, 2)}, None, "does not fit"),
        (pair("a") | {"b.alpha": torch.ones(1)}, None, '"b.alpha" is no part of a LoRA'),
        (pair("a") | {"a.alpha": torch.ones(2)}, None, "is not one number"),
        (pair("a") | {"a.dora_scale": torch.ones(4)}, None, "a DoRA"),
        (pair("a") | pair("unet.a"), None, "both"),
        (pair("a", 6, 4), None, "does not fit"),
        (pair("ints"), None, "in I32"),
        (pair("lora_unet_x_y_z"), None, "matches no one weight"),
        ({"a.lora_B.weight": torch.ones(4, 2)}, None, "has no lora_A.weight"),
        (pair("base_model.model.a"), None, "adapter_config.json beside it"),
        (pair("base_model.model.a"), {"lora_alpha": 1, "use_dora": True}, "a DoRA"),
        (pair("base_model.model.a"), {"lora_alpha": 1, "init_lora_weights": "pissa"}, "pissa"),
    ],
)
def test_refuses_what_it_cannot_merge_whole(tmp_path, tensors, config, message):
    base = {f"{name}.weight": torch.zeros(4, 6) for name in ("a", "x.y_z", "x_y.z")}
    save_file(base | {"ints.weight": torch.zeros(4, 6, dtype=torch.int32)}, tmp_path / "base")
    save_file(tensors, tmp_path / "lora")
    if config:
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert message in convert("base", "dst", "--lora", "lora", status=1, cwd=tmp_path)
    assert not (tmp_path / "dst").exists()
