import json
import os
import resource
import signal
import struct
import subprocess
import time

import pytest
import torch
from safetensors import safe_open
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
from support.limits import GIB, MIB, run_capped


@pytest.fixture
def small(tmp_path):
    save_file({"w": torch.arange(4096.0)}, tmp_path / "small.safetensors")
    return tmp_path / "small.safetensors"


def write_sparse(path, shape):
    """One fp32 tensor of zeros but for its last value, 1.5."""
    size = 4 * torch.Size(shape).numel()
    header = json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}})
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header.encode())
        file.seek(size - 4, os.SEEK_CUR)
        file.write(struct.pack("<f", 1.5))
    return path


@pytest.mark.parametrize("shard_size", ["5GB", "40k"])
def test_a_model_opens_in_from_pretrained_in_its_new_dtype(tmp_path, shard_size):
    model = tiny_llama()
    model.save_pretrained(tmp_path / "src", max_shard_size="100KB")
    (tmp_path / "src/pytorch_model.bin").write_bytes(b"other weights")
    out = tmp_path / "new/dst"
    stderr = convert(tmp_path / "src", out, "--dtype", "bf16", "--shard-size", shard_size)
    assert "%" in stderr
    loaded = type(model).from_pretrained(out)
    assert_same_tensors(loaded.state_dict(), model.bfloat16().state_dict())
    others = {file.name for file in out.iterdir() if file.suffix != ".safetensors"}
    index = {"model.safetensors.index.json"} if shard_size == "40k" else set()
    assert others == {"config.json", "generation_config.json", *index}
    for name in index:
        listing = json.loads((out / name).read_text())
        assert listing["metadata"]["total_size"] == 2 * model.num_parameters()
        assert all(file.stat().st_size < 43_000 for file in out.iterdir())
    assert list(out.parent.iterdir()) == [out]


def test_a_pipeline_opens_with_a_dtype_for_each_component(tmp_path):
    pipe = tiny_pipeline(tmp_path / "src")
    (tmp_path / "src/onnx").mkdir()
    (tmp_path / "src/onnx/model.onnx").write_bytes(b"x")
    dtypes = ["--dtype", "vae=fp32", "--dtype", "fp16"]
    stderr = convert("src", "dst/", *dtypes, "--shard-size", "100k", cwd=tmp_path)
    assert "src/onnx/ is left out" in stderr
    chosen = {"default": torch.float16, "vae": torch.float32}
    loaded = type(pipe).from_pretrained(tmp_path / "dst", dtype=chosen)
    for name in ("unet", "vae", "text_encoder"):
        expected = pipe.components[name].to(chosen.get(name, torch.float16)).state_dict()
        assert_same_tensors(loaded.components[name].state_dict(), expected)
        stored = load_folder(tmp_path / "dst" / name)
        assert {tensor.dtype for tensor in stored.values()} == {loaded.components[name].dtype}
    assert loaded.tokenizer.get_vocab() == pipe.tokenizer.get_vocab()


def test_a_modular_index_leads_to_the_result(tmp_path):
    (tmp_path / "src/parts").mkdir(parents=True)
    save_file({"w": torch.ones(2)}, tmp_path / "src/parts/model.fp16.safetensors")
    spec = {"pretrained_model_name_or_path": "some/repo", "subfolder": "parts", "variant": "fp16"}
    index = "modular_model_index.json"
    (tmp_path / "src" / index).write_text(json.dumps({"vae": ["diffusers", "Vae", spec]}))
    convert(tmp_path / "src", tmp_path / "dst")
    spec |= {"pretrained_model_name_or_path": str(tmp_path / "dst"), "variant": None}
    assert json.loads((tmp_path / "dst" / index).read_text())["vae"][2].items() >= spec.items()
    assert (tmp_path / "dst/parts/model.safetensors").is_file()


def test_a_mapping_saved_on_windows_gives_the_eager_result(tmp_path):
    torch.manual_seed(0)
    tensors = {f"a.to_{part}.weight": torch.randn(700, 3001) for part in "qkv"}
    tensors |= {'é"\\<b>': torch.tensor(7), "mask": torch.ones(3, dtype=torch.bool)}
    tensors |= {"empty": torch.zeros(0, 4), "junk": torch.zeros(1)}
    save_file(tensors, tmp_path / "lone.safetensors", {"author": "someone"})
    mapping = {**FUSE_QKV, "junk": ""}
    (tmp_path / "map.json").write_text(json.dumps(mapping, indent=2), "utf-8-sig", newline="\r\n")
    convert("lone.safetensors", "dst", "--mapping", "map.json", "--dtype", "float16", cwd=tmp_path)
    assert_same_tensors(load_folder(tmp_path / "dst"), eagerly(tensors, mapping, torch.float16))
    assert os.listdir(tmp_path / "dst") == ["model.safetensors"]
    with safe_open(tmp_path / "dst/model.safetensors", "pt") as file:
        assert file.metadata() == {"author": "someone", "format": "pt"}


def test_a_config_changes_only_in_its_dtypes(tmp_path, small):
    text = '{"dtype": "%s", "x": [1e-06, Infinity],\r\n"t": {"torch_dtype":"%s", "a": "dtype"}}'
    (tmp_path / "config.json").write_bytes((text % ("float32", "float16")).encode())
    convert(small, tmp_path / "dst", "--dtype", "bf16")
    assert (tmp_path / "dst/config.json").read_bytes().decode() == text % ("bfloat16", "bfloat16")


@pytest.mark.parametrize("shape", [[GIB // 4], [2, GIB // 8]])
def test_memory_does_not_follow_a_tensor_of_a_gibibyte(tmp_path, shape):
    source = write_sparse(tmp_path / "huge.safetensors", shape)
    argv = [COMMAND, "convert", source, tmp_path / "dst", "--dtype", "bf16"]
    result = run_capped(256 * MIB, argv, evict=[source])
    assert result.returncode == 0, result.stderr
    assert result.peak < 96 * MIB  # the page cache included
    with safe_open(tmp_path / "dst/model.safetensors", "pt") as file:
        assert file.get_slice("w")[..., -2:].flatten()[-2:].tolist() == [0, 1.5]
    (tmp_path / "dst/model.safetensors").unlink()


def test_nothing_is_overwritten(tmp_path, small):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/.keep").write_text("mine")
    (tmp_path / "dangling").symlink_to("nowhere")
    before = small.read_bytes()
    for taken in ("full", "dangling", small.name, "."):
        assert "overwrites nothing" in convert(small, taken, status=1, cwd=tmp_path)
    assert small.read_bytes() == before
    assert os.listdir(tmp_path / "full") == [".keep"]
    (tmp_path / "empty").mkdir()
    assert "current folder" in convert(small, ".", status=1, cwd=tmp_path / "empty")
    convert(small, tmp_path / "empty")
    assert load_folder(tmp_path / "empty").keys() == {"w"}


@pytest.mark.parametrize(
    ("rules", "flags", "status", "message"),
    [
        ('{"w": ["x", 0, 2]}', [], 1, "is incomplete"),
        ('{"w": ""}', [], 1, "drops every tensor"),
        ('{"w": "__metadata__"}', [], 1, "another name"),
        ('{"w\\.": "x"}', [], 2, "/dev/stdin: line 1"),
        ("{}", ["--dtype", "int8"], 2, "cannot be cast to I8"),
        ("{}", ["--dtype", "bf61"], 2, "is not a dtype"),
        ("{}", ["--dtype", "vae=fp16"], 2, 'no component "vae"'),
        ("{}", ["--lora", "a", "--lora", "b"], 1, "a: cannot open it"),
    ],
)
def test_a_refusal_leaves_nothing(tmp_path, small, rules, flags, status, message):
    flags = [*flags, "--mapping", "/dev/stdin"]
    assert message in convert(small, tmp_path / "a/dst", *flags, status=status, input=rules)
    assert list(tmp_path.iterdir()) == [small]


def test_a_disk_that_is_too_small_leaves_nothing(tmp_path, small):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    assert "Free some space" in convert(small, tmp_path / "dst", status=3, preexec_fn=limit)
    huge = write_sparse(tmp_path / "huge", [2 * 1024 * GIB])
    assert "the result needs 8" in convert(huge, tmp_path / "dst", status=3)
    assert set(tmp_path.iterdir()) == {small, huge}
    huge.unlink()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_ended_conversion_shows_no_result_and_can_be_repeated(tmp_path, small, ending):
    source = write_sparse(tmp_path / "huge", [GIB])
    process = subprocess.Popen(
        [COMMAND, "convert", source, tmp_path / "dst"],
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        while process.poll() is None and not list(tmp_path.glob(".*/model.safetensors")):
            time.sleep(0.005)
        assert "another conversion" in convert(small, tmp_path / "dst", status=1)
    finally:
        process.send_signal(ending)
    assert process.wait() == -ending
    assert not (tmp_path / "dst").exists()
    assert len(list(tmp_path.glob(".*"))) == (ending == signal.SIGKILL)
    convert(small, tmp_path / "dst")
    assert load_folder(tmp_path / "dst")["w"].shape == (4096,)
    assert not list(tmp_path.glob(".*"))
    source.unlink()


def test_a_quantised_model_becomes_a_plain_one(tmp_path):
    model = tiny_llama()
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    model.config.save_pretrained(tmp_path / "src")
    stored, expected = model.state_dict(), model.state_dict()
    for name in [name for name in stored if "proj" in name]:
        stored[name] = (stored[name] * 1000).to(torch.float8_e4m3fn)
        scales = stored[f"{name}_scale_inv"] = (
            torch.rand([n // 8 for n in stored[name].shape]) / 500
        )
        expected[name] = stored[name].float() * scales.kron(torch.ones(8, 8))
    save_file(stored, tmp_path / "src/model.safetensors")
    convert(tmp_path / "src", tmp_path / "plain", "--dtype", "bf16")
    loaded = type(model).from_pretrained(tmp_path / "plain")
    assert_same_tensors(loaded.state_dict(), eagerly(expected, dtype=torch.bfloat16))
    convert(tmp_path / "src", tmp_path / "kept", "--layout", "none")
    assert_same_tensors(load_folder(tmp_path / "kept"), stored)
    assert "quantization_config" in (tmp_path / "kept/config.json").read_text()


def test_a_config_that_names_its_weights(tmp_path):
    source, weights = tmp_path / "source", {"w": torch.ones(2)}
    source.mkdir()
    save_file({"w": torch.zeros(2)}, source / "model.safetensors")
    save_file(weights, source / "ema.safetensors")
    (source / "config.json").write_text('{"a": 1, "transformers_weights": "ema.safetensors"}')
    subprocess.run([COMMAND, "convert", source, tmp_path / "out"], check=True)
    assert_same_tensors(load_folder(tmp_path / "out"), weights)
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"a": 1}
