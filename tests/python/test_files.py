"""Checkpoints as they really come, and options as people type them."""

import argparse
import collections
import json
import os
import pickle
import re
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.architectures import ARCHITECTURES
from support.models import STREAMED, Toy, is_streamed, on_meta, same_bits, seeded, streamed_share

import tensorweir

X = torch.ones(1, 640)
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"
DAMAGE = {
    "missing": (os.unlink, r"(?i)missing|no such"),
    "short": (lambda path: os.truncate(path, path.stat().st_size - 1001), r"truncated.*1,?001"),
    "pointer": (lambda path: path.write_text(LFS_POINTER), r"pointer.*123,?456"),
    "garbage": (lambda path: path.write_bytes(b"\x10" + bytes(40)), "not a safetensors file"),
}


@pytest.fixture(params=["llama", "wan"])
def architecture(request):
    return ARCHITECTURES[request.param]


def agrees(architecture, folder, **keywords):
    model = tensorweir.load(folder, **keywords, **STREAMED)
    reference = type(model).from_pretrained(folder, **keywords)
    with torch.no_grad():
        same = same_bits(architecture.run(model), architecture.run(reference))
    return same and streamed_share(model) > 0.9


@pytest.mark.parametrize("shard_size", ["40KB", "1GB"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_names_the_file_and_the_cause(architecture, damage, shard_size, tmp_path):
    seeded(architecture.build).save_pretrained(tmp_path, max_shard_size=shard_size)
    victim = max(tmp_path.glob("*.safetensors"), key=os.path.getsize)
    spoil, cause = DAMAGE[damage]
    spoil(victim)
    with pytest.raises(tensorweir.CheckpointError) as caught:
        tensorweir.load(tmp_path, **STREAMED)
    assert str(tmp_path) in str(caught.value)
    if (damage, shard_size) != ("missing", "1GB"):
        assert victim.name in str(caught.value)
        caught.match(cause)


@pytest.mark.parametrize("shard_size", ["40KB", "1GB"])
def test_trailing_bytes_give_one_warning(architecture, shard_size, tmp_path, capsys):
    seeded(architecture.build).save_pretrained(tmp_path, max_shard_size=shard_size)
    victim = next(tmp_path.glob("*.safetensors"))
    with victim.open("ab") as file:
        file.write(b"1234567")
    tensorweir.load(tmp_path, **STREAMED)
    (warning,) = [each for each in capsys.readouterr().err.splitlines() if victim.name in each]
    assert "7 bytes" in warning


def test_variant_and_subfolder(architecture, tmp_path):
    seeded(architecture.build).half().save_pretrained(tmp_path / "part", variant="fp16")
    assert agrees(architecture, tmp_path, subfolder="part", variant="fp16")


def drop(folder, name):
    (path,) = folder.glob("*.safetensors")
    tensors = {key: value.clone() for key, value in load_file(path).items() if key != name}
    save_file(tensors, path, metadata={"format": "pt"})


def test_transformers_initialises_a_missing_weight(tmp_path):
    seeded(ARCHITECTURES["llama"].build).save_pretrained(tmp_path)
    drop(tmp_path, "lm_head.weight")
    model, info = seeded_load(tmp_path)
    torch.manual_seed(3)
    assert same_bits(model.lm_head.weight, type(model).from_pretrained(tmp_path).lm_head.weight)
    assert list(info["missing_keys"]) == ["lm_head.weight"]


def seeded_load(folder):
    torch.manual_seed(3)
    return tensorweir.load(folder, output_loading_info=True, **STREAMED)


def test_a_weight_that_would_stay_empty_is_refused(tmp_path):
    seeded(ARCHITECTURES["wan"].build).save_pretrained(tmp_path)
    drop(tmp_path, "proj_out.weight")
    with pytest.raises(tensorweir.CheckpointError, match=r"lacks proj_out\.weight"):
        tensorweir.load(tmp_path, **STREAMED)


@pytest.mark.parametrize("equal", [True, False])
def test_both_tied_names_stored(equal, tmp_path):
    built = seeded(ARCHITECTURES["gpt2"].build)
    built.save_pretrained(tmp_path)
    tensors = {name: value.clone() for name, value in built.state_dict().items()}
    tensors["lm_head.weight"][-1, -1] += not equal
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    model = tensorweir.load(tmp_path, **STREAMED)
    reference = type(model).from_pretrained(tmp_path)
    tied = [each.lm_head.weight is each.transformer.wte.weight for each in (model, reference)]
    assert tied[0] == tied[1]
    assert agrees(ARCHITECTURES["gpt2"], tmp_path)


@pytest.mark.parametrize("sharded", [False, True])
def test_torch_files_through_load(architecture, sharded, tmp_path):
    built = seeded(architecture.build)
    built.save_pretrained(tmp_path)
    (old,) = tmp_path.glob("*.safetensors")
    old.unlink()
    name = "pytorch_model.bin" if old.stem == "model" else f"{old.stem}.bin"
    tensors = built.state_dict()
    files = {key: f"part{i % 2}.bin" if sharded else name for i, key in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({key: tensors[key] for key in tensors if files[key] == file}, tmp_path / file)
    if sharded:
        index = json.dumps({"metadata": {}, "weight_map": files})
        (tmp_path / f"{name}.index.json").write_text(index)
    assert agrees(architecture, tmp_path, use_safetensors=False)


def rezip(path, compression):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in sorted(archive.namelist(), reverse=True)}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)


@pytest.mark.parametrize("form", ["zip", "legacy", "rezipped", "nested"])
def test_torch_files_through_attach(form, tmp_path):
    reference, path = seeded(Toy), tmp_path / "toy.pt"
    tensors = reference.state_dict()
    tensors["blocks.0.weight"] = tensors["blocks.0.weight"].T.contiguous().T
    shared = torch.stack([tensors["blocks.1.weight"], tensors["blocks.2.weight"]])
    tensors["blocks.1.weight"], tensors["blocks.2.weight"] = shared
    contents = {"state_dict": tensors, "epoch": 3} if form == "nested" else tensors
    torch.save(contents, path, _use_new_zipfile_serialization=form != "legacy")
    if form == "rezipped":
        rezip(path, zipfile.ZIP_STORED)
    model = tensorweir.attach(on_meta(Toy), path, **STREAMED)
    assert same_bits(model(X), reference(X))
    assert all(is_streamed(block.weight) for block in model.blocks)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_bad_torch_files(tmp_path):
    path = tmp_path / "toy.pth"

    def refused(cause):
        with pytest.raises(tensorweir.CheckpointError, match=rf"toy\.pth.*{cause}"):
            tensorweir.attach(on_meta(Toy), path, **STREAMED)

    torch.save({"code": Payload(tmp_path / "ran")}, path)
    refused("plain tensors")
    assert not (tmp_path / "ran").exists()
    torch.save(seeded(Toy).state_dict(), path)
    rezip(path, zipfile.ZIP_DEFLATED)
    refused("compressed")
    os.truncate(path, 5000)
    refused("truncated")
    path.write_text(LFS_POINTER)
    refused("pointer")


class Callback(dict):
    def __setstate__(self, state):
        raise AssertionError("pickled code ran")


@pytest.mark.parametrize(
    "saving", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]
)
def test_a_training_checkpoint_gives_its_weights_and_runs_no_code(saving, tmp_path):
    weights = {"w": torch.randn(8, 8), "p": torch.nn.Parameter(torch.randn(3).bfloat16())}
    if not saving:
        weights["q"] = torch.randn(4).to(torch.float8_e5m2)
    weights["w"].note = "an attribute"
    callback = Callback(best=torch.ones(()))
    callback.mode = "min"
    others = [Payload(tmp_path / "ran"), argparse.Namespace(rate=1), torch.ones(2).numpy(), {1}]
    others += [collections.deque([1]), collections.defaultdict(list, a=[1]), torch.nn.Linear(2, 2)]
    contents = {"state_dict": weights, "callbacks": {Callback: callback}, "others": others}
    torch.save(contents, tmp_path / "last.ckpt", **saving)
    for path in (tmp_path / "last.ckpt", tmp_path):
        ours = dict(tensorweir.stream(path))
        assert ours.keys() == weights.keys()
        assert all(same_bits(ours[name], weights[name]) for name in weights)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("other", [torch.get_rng_state(), torch.ones(5), torch.ones(())])
def test_a_tensor_beside_the_state_dict_does_not_hide_it(other, tmp_path):
    weights = torch.nn.Linear(4, 4).state_dict()
    torch.save({"net": weights, "other": other, "epoch": 3}, tmp_path / "run.pt")
    assert dict(tensorweir.stream(tmp_path / "run.pt")).keys() == weights.keys()


def test_a_dict_beside_the_weights_is_left_out_with_a_warning(tmp_path, capsys):
    weights = torch.nn.Linear(4, 4).state_dict()
    torch.save({**weights, "ema": weights}, tmp_path / "run.pt")
    assert dict(tensorweir.stream(tmp_path / "run.pt")).keys() == weights.keys()
    assert '"ema" are left out' in capsys.readouterr().err


def test_a_folder_gives_the_file_that_transformers_would_load(tmp_path):
    def value():
        return dict(tensorweir.stream(tmp_path))["w"].item()

    torch.save({"w": torch.tensor(1)}, tmp_path / "old_pytorch_model.bin")
    torch.save({"w": torch.tensor(2)}, tmp_path / "shard_pytorch_model.bin")
    with pytest.raises(tensorweir.CheckpointError, match="several checkpoints"):
        value()
    index = {"weight_map": {"w": "shard_pytorch_model.bin"}}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert value() == 2
    torch.save({"w": torch.tensor(3)}, tmp_path / "pytorch_model.bin")
    assert value() == 3
    save_file({"w": torch.tensor(4)}, tmp_path / "ema.safetensors")
    (tmp_path / "config.json").write_text('{"a": NaN, "transformers_weights": "ema.safetensors"}')
    assert value() == 4


def test_a_file_is_known_by_its_bytes_and_not_by_its_name(tmp_path):
    weights = {"w": torch.randn(4)}
    torch.save(weights, tmp_path / "a.safetensors")
    save_file(weights, tmp_path / "b.ckpt")
    for path in tmp_path.glob("?.*"):
        assert same_bits(dict(tensorweir.stream(path))["w"], weights["w"])


def with_header(path, **tensors):
    entries = {k: {"dtype": "U8", "shape": [2], "data_offsets": v} for k, v in tensors.items()}
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))


def compressed(path):
    torch.save({"w": torch.ones(2)}, path)
    rezip(path, zipfile.ZIP_DEFLATED)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (compressed, "compressed"),
        (lambda path: torch.save(torch.nn.Linear(2, 2), path), "Linear. Save the model's state"),
        (lambda path: torch.save({"w": torch.eye(2).to_sparse()}, path), "w is not a plain"),
        (lambda path: torch.save({"w": torch.ones(2).cfloat().conj()}, path), "w is not a plain"),
        (lambda path: path.write_bytes(pickle.dumps({"w": 1})), "torch.save did not write"),
        (lambda path: path.write_bytes(b"\x80\2Nr\xff\xff\xff\x7f0N."), "numbers its objects"),
        (lambda path: path.write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99)), "another format"),
        (lambda path: with_header(path, a=[0, 2], b=[1, 3]), "overlaps"),
        (lambda path: with_header(path, a=[0, 4]), "has 4 bytes"),
    ],
)
def test_a_whole_file_is_never_to_be_downloaded_again(write, cause, tmp_path):
    write(tmp_path / "a.pt")
    with pytest.raises(tensorweir.CheckpointError, match=cause) as caught:
        tensorweir.stream(tmp_path / "a.pt")
    assert "ownload" not in str(caught.value)


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
@pytest.mark.parametrize("overlay", ["a", "z"])
def test_the_index_decides_between_two_copies(architecture, suffix, overlay, tmp_path, capsys):
    built = seeded(architecture.build)
    built.save_pretrained(tmp_path)
    (old,) = tmp_path.glob("*.safetensors")
    tensors = {name: value.clone() for name, value in load_file(old).items()}
    old.unlink()
    name = max(tensors, key=lambda name: tensors[name].numel())
    save = save_file if suffix == "safetensors" else torch.save
    save(tensors, tmp_path / f"m.{suffix}")
    save({name: tensors[name] + 1}, tmp_path / f"{overlay}.{suffix}")
    files = dict.fromkeys(tensors, f"m.{suffix}") | {name: f"{overlay}.{suffix}"}
    stem = "pytorch_model" if (old.stem, suffix) == ("model", "bin") else old.stem
    (tmp_path / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": files}))
    model = tensorweir.load(tmp_path, use_safetensors=suffix != "bin", **STREAMED)
    said = re.findall(r"tensorweir: .*", capsys.readouterr().err)
    (warning,) = [each for each in said if name in each]
    assert f"m.{suffix}" in warning
    assert same_bits(model.state_dict()[name], tensors[name] + 1)
    assert same_bits(dict(tensorweir.stream(tmp_path))[name], tensors[name] + 1)


@pytest.fixture
def toy(tmp_path):
    save_file(seeded(Toy).state_dict(), tmp_path / "toy.safetensors")
    return tmp_path / "toy.safetensors"


def test_a_file_that_changes_during_a_run(toy):
    model = tensorweir.attach(on_meta(Toy), toy, device="cpu", host_budget="4MiB")
    expected = model(X)
    with toy.open("r+b") as old:
        save_file(seeded(Toy, 1).state_dict(), toy.with_suffix(".new"))
        toy.with_suffix(".new").replace(toy)
        assert same_bits(model(X), expected)
        old.truncate(1 << 20)
    with pytest.raises(tensorweir.CheckpointError, match=r"toy\.safetensors"):
        model(X)


def test_attach_with_a_mapping(tmp_path):
    reference, path = seeded(Toy), tmp_path / "parts.safetensors"
    parts = {"unused": torch.ones(3)}
    for name, value in reference.state_dict().items():
        parts[f"top.{name}"], parts[f"bottom.{name}"] = (part.clone() for part in value.chunk(2))
    save_file(parts, path)
    mapping = {r"top\.(.*)": (r"\1", 0, 2), r"bottom\.(.*)": (r"\1", 1, 2), "unused": ""}
    model = tensorweir.attach(on_meta(Toy), path, mapping, dtype="bf16", **STREAMED)
    assert same_bits(model(X.bfloat16()), reference.bfloat16()(X.bfloat16()))
    assert is_streamed(model.blocks[0].weight)


@pytest.mark.parametrize(
    ("build", "options", "error", "words"),
    [
        (lambda: Toy(depth=7), {}, tensorweir.CheckpointError, r"toy.*lacks blocks\.6\.weight"),
        (lambda: Toy(width=64), {}, tensorweir.CheckpointError, r"toy.*\[640, 640\].*\[64, 64\]"),
        (Toy, {"host_budget": "1 MiB"}, tensorweir.BudgetError, r"1(\.00)? MiB"),
        (Toy, {"host_budget": 0}, tensorweir.BudgetError, "budget"),
        (Toy, {"host_budget": "lots"}, ValueError, "host_budget.*lots"),
        (Toy, {"host_mode": "fast"}, ValueError, "host_mode.*pinned"),
        (Toy, {"hostbudget": 1}, TypeError, "hostbudget"),
    ],
)
def test_a_refused_module_is_as_it_was(build, options, error, words, toy):
    module = on_meta(build)
    before = list(module.parameters())
    with pytest.raises(error, match=words):
        tensorweir.attach(module, toy, device="cpu", **options)
    assert all(a is b for a, b in zip(before, module.parameters(), strict=True))


def test_the_environment_and_the_plan_line(toy, monkeypatch, capsys):
    monkeypatch.setenv("TENSORWEIR_HOST_BUDGET", " 1 MiB\r")
    monkeypatch.setenv("TENSORWEIR_HOST_MODE", "Stream")
    with pytest.raises(tensorweir.BudgetError):
        tensorweir.attach(on_meta(Toy), toy, device="cpu")
    model = tensorweir.attach(on_meta(Toy), toy, device="cpu", host_budget=1 << 30)
    assert is_streamed(model.blocks[0].weight)
    (line,) = capsys.readouterr().err.splitlines()
    assert "streaming" in line
    assert tensorweir.limits().source.partition(" /")[0] in line
