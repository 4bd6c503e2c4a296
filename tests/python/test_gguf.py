"""GGUF as llama.cpp's tools write it, and the config that is read from it."""

import json
import os
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from support import quantised as q
from support.command import as_json
from support.gguf_models import llama_cpp_names, write_model
from support.llama_cpp import PARTS, WHOLE
from support.models import STREAMED, on_meta, same_bits, seeded
from support.recipes import DTYPES

import tensorweir
from tensorweir import CheckpointError, _core

IDS = torch.arange(3, 11)[None]
SIZES = {"vocab_size": 16, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
T5 = {"vocab_size": 16, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}


def expected():
    tensors = gguf.GGUFReader(WHOLE).tensors
    return {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in tensors}


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not same_bits(ours[name], theirs[name])] == []


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_that_llama_quantize_wrote(dtype):
    types = {tensor["dtype"] for tensor in as_json("inspect", WHOLE)["tensors"]}
    assert types == {*q.GGUF_TYPES, "F32", "F16", "BF16"}
    values = {name: each.to(dtype) for name, each in expected().items()}
    assert_same(dict(tensorweir.stream(WHOLE, dtype=dtype)), values)


@pytest.fixture
def parts(tmp_path):
    return [tmp_path / os.path.basename(shutil.copy(part, tmp_path)) for part in PARTS]


def test_a_split_file_opens_by_any_part_or_by_its_folder(parts, tmp_path):
    for path in (*parts, tmp_path):
        assert_same(dict(tensorweir.stream(path, dtype=torch.float)), expected())
        assert json.loads(_core.Checkpoint.open(path).metadata())["llama.block_count"] == "5"


def test_a_split_model_is_what_transformers_makes_of_the_whole(parts, tmp_path):
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        WHOLE.parent, gguf_file=WHOLE.name, dtype=torch.float
    )
    for path in (parts[2], tmp_path):
        model = tensorweir.load(path, dtype=torch.float, **STREAMED)
        assert not model.config.tie_word_embeddings
        assert_same(model.state_dict(), reference.state_dict())
        assert same_bits(model(IDS).logits, reference(IDS).logits)


def test_parts_that_do_not_make_a_whole(parts, tmp_path):
    def refused(path, words):
        for call in (tensorweir.stream, tensorweir.load):
            with pytest.raises(CheckpointError, match=words):
                call(path)

    shutil.copy(WHOLE, tmp_path)
    refused(tmp_path, "several checkpoints")
    os.truncate(parts[3], parts[3].stat().st_size - 1000)
    refused(parts[1], "00004-of-00004.gguf: the file is truncated")
    shutil.copy(parts[1], parts[2])
    refused(parts[0], "00003-of-00004.gguf: it is not part 3 of the same file")
    refused(parts[1].rename(tmp_path / "b.gguf"), "Rename it to end in -00002-of-00004.gguf")
    refused(parts[0], "00002-of-00004.gguf: part 2 of 4 is missing")
    with pytest.raises(CheckpointError, match="Join the pieces"):
        tensorweir.stream(parts[3].rename(tmp_path / "b.gguf.part1of2"))


def test_a_split_file_of_an_architecture_that_transformers_converts_as_it_loads(tmp_path):
    layers = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": False}
    source = seeded(
        lambda: transformers.Lfm2ForCausalLM(transformers.Lfm2Config(**SIZES, **layers, **heads))
    )
    whole = write_model(tmp_path / "whole.gguf", "lfm2", source, "MXFP4")
    write_model(tmp_path / "part.gguf", "lfm2", source, "MXFP4", split_max_tensors=8)
    models = [tensorweir.load(f, **STREAMED) for f in (whole, max(tmp_path.glob("part*")))]
    assert_same(*(model.state_dict() for model in models))
    values = q.gguf_values("MXFP4", q.gguf_blocks("MXFP4", source.lm_head.weight.detach()))
    assert same_bits(models[1].lm_head.weight, values)


def write_t5(path, model, architecture):
    def settings(writer):
        sizes = {"embedding_length": 32, "feed_forward_length": 64, "block_count": 2}
        sizes |= {"head_count": 4, "key_length": 8, "layer_norm_eps": 1e-6, "vocab_size": 16}
        for key, value in sizes.items():
            getattr(writer, f"add_{key}")(value)
        writer.add_decoder_block_count(model.config.num_decoder_layers)

    names = llama_cpp_names(architecture, 3)
    tensors = {names(name): each.detach().numpy() for name, each in model.named_parameters()}
    return q.write_gguf(path, tensors, architecture, settings)


@pytest.mark.parametrize(
    ("cls", "fields"),
    [
        (transformers.T5EncoderModel, {"feed_forward_proj": "gated-gelu"}),
        (transformers.T5EncoderModel, {"feed_forward_proj": "relu"}),
        (transformers.UMT5EncoderModel, {}),
        (transformers.T5ForConditionalGeneration, {"num_decoder_layers": 3}),
    ],
)
def test_each_kind_of_t5_is_known_by_its_tensors(cls, fields, tmp_path):
    source = seeded(lambda: cls(cls.config_class(**T5, **fields)))
    has_decoder = hasattr(source, "decoder")
    file = write_t5(tmp_path / "t5.gguf", source, "t5" if has_decoder else "t5encoder")
    model = tensorweir.load(file, **STREAMED)
    more = {"decoder_input_ids": IDS} if has_decoder else {}
    assert type(model) is cls
    torch.testing.assert_close(model(IDS, **more)[0], source(IDS, **more)[0])


def llama(cls=transformers.LlamaForCausalLM, **fields):
    config = cls.config_class(**SIZES, num_attention_heads=2, num_key_value_heads=2, **fields)
    return seeded(lambda: cls(config))


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 2.5},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
)
def test_scaled_positions_are_kept(scaling, tmp_path):
    source = llama(rope_parameters=dict(scaling), max_position_embeddings=16384)
    frequencies = source.model.rotary_emb.inv_freq

    def settings(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling["rope_type"]))
        writer.add_rope_scaling_factor(scaling["factor"])
        writer.add_rope_scaling_orig_ctx_len(512)

    divisors = {"rope_freqs.weight": (llama().model.rotary_emb.inv_freq / frequencies).numpy()}
    how = {"extra": divisors} if scaling["rope_type"] == "llama3" else {"prepare": settings}
    model = tensorweir.load(write_model(tmp_path / "a.gguf", "llama", source, None, **how))
    torch.testing.assert_close(
        model.model.rotary_emb.inv_freq.cpu(), frequencies, atol=0, rtol=1e-6
    )
    assert model.model.rotary_emb.attention_scaling == source.model.rotary_emb.attention_scaling


def test_settings_that_leave_a_tensor_unused_ask_for_the_config(tmp_path):
    source = llama(mlp_bias=True)
    file = write_model(tmp_path / "a.gguf", "llama", source, None)
    with pytest.raises(CheckpointError, match=r"no place for blk\.0\.ffn_down\.bias\. Pass config"):
        tensorweir.load(file, **STREAMED)
    model = tensorweir.load(file, config=source.config, **STREAMED)
    assert_same(model.state_dict(), source.state_dict())
    odd = {"rope_freqs.weight": np.linspace(1, 3, 16, dtype=np.float32)}
    with pytest.raises(CheckpointError, match=r"rope_freqs.*Pass config"):
        tensorweir.load(write_model(file, "llama", llama(), None, odd), **STREAMED)


def test_a_class_that_llama_cpp_knows_under_another_name(tmp_path):
    source = llama(transformers.MistralForCausalLM, head_dim=32)
    file = write_model(tmp_path / "a.gguf", "llama", source, None)
    model = tensorweir.load(file, transformers.MistralModel, config=source.config, **STREAMED)
    assert_same(model.state_dict(), source.model.state_dict())


@pytest.mark.parametrize("name", ["Gemma", "Granite", "Olmo2"])
def test_an_architecture_that_is_stored_like_one_that_transformers_knows(name, tmp_path):
    source = llama(getattr(transformers, f"{name}ForCausalLM"), head_dim=32)
    file = write_model(tmp_path / "a.gguf", name.lower(), source, None)
    model = tensorweir.load(file, config=source.config, **STREAMED)
    assert_same(model.state_dict(), source.state_dict())


def test_an_architecture_whose_storage_is_unknown_is_refused(tmp_path):
    source = llama(transformers.OlmoForCausalLM)
    file = write_model(tmp_path / "a.gguf", "olmo", source, None)
    for config in ({}, {"config": source.config}):
        with pytest.raises(tensorweir.UnsupportedError, match=r'a\.gguf.*stores a "olmo" model'):
            tensorweir.load(file, **config, **STREAMED)


def test_the_width_of_experts_comes_from_the_file(tmp_path):
    fields = {"moe_intermediate_size": 96, "num_experts": 4, "num_experts_per_tok": 2}
    source = llama(transformers.Qwen3MoeForCausalLM, **fields)

    def settings(writer):
        writer.add_key_length(32)
        writer.add_expert_feed_forward_length(96)

    model = tensorweir.load(
        write_model(tmp_path / "a.gguf", "qwen3moe", source, None, {}, settings)
    )
    assert_same(model.state_dict(), source.state_dict())


class Shapes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.token = torch.nn.Parameter(torch.randn(1, 8))
        self.linear = torch.nn.Linear(8, 4, bias=False)
        self.patches = torch.nn.Conv3d(3, 4, (2, 2, 2), bias=False)


def test_shapes_that_ggml_changed(tmp_path):
    values = seeded(Shapes).state_dict()
    shapes = {"token": (8,), "linear.weight": (4, 8, 1, 1), "patches.weight": (12, 2, 2, 2)}

    def attached():
        stored = {name: each.view(shapes[name]).numpy() for name, each in values.items()}
        file = q.write_gguf(tmp_path / "a.gguf", stored, prepare=lambda w: w.add_array("a", [[1]]))
        return tensorweir.attach(on_meta(Shapes), file, **STREAMED).state_dict()

    assert_same(attached(), values)
    shapes["linear.weight"] = 8, 4
    with pytest.raises(CheckpointError, match=r"linear\.weight has the shape \[8, 4\]"):
        attached()
