"""Saving a streamed model and loading values into one, with no copy in a spill file."""

import io
import json
import os
import pickle
import resource
import shutil
import signal
import stat
import zipfile
from types import SimpleNamespace

import diffusers
import pytest
import safetensors.torch
import torch
from huggingface_hub import save_torch_model
from safetensors.torch import load_file, save_file
from support.architectures import ARCHITECTURES, helios_parts
from support.models import STREAMED, Toy, attached, is_streamed, on_meta, same_bits, seeded

import tensorweir

NO_SPILL = STREAMED | {"spill_dir": False}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def contents(folder):
    files = {}
    for path in folder.rglob("*.safetensors"):
        files[path.relative_to(folder)] = load_file(path)
    for path in folder.rglob("*.json"):
        files[path.relative_to(folder)] = json.loads(path.read_text())
    return files


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not same_bits(ours[name], theirs[name])] == []


def assert_same_folders(ours, theirs):
    ours, theirs = contents(ours), contents(theirs)
    assert ours.keys() == theirs.keys()
    for path in ours:
        if path.suffix == ".json":
            assert ours[path] == theirs[path]
        else:
            assert_same_tensors(ours[path], theirs[path])


def streamed_names(model):
    return [name for name, tensor in model.state_dict().items() if is_streamed(tensor)]


@pytest.mark.parametrize("name", ["gpt2", "t5", "bert", "mixtral", "qwen2-moe", "vit", "wan"])
@pytest.mark.parametrize("options", [{}, {"max_shard_size": "20KB"}], ids=["whole", "sharded"])
def test_save_pretrained_writes_what_it_would_from_ram(name, options, tmp_path):
    built = seeded(ARCHITECTURES[name].build)
    built.save_pretrained(tmp_path / "source")
    reference = type(built).from_pretrained(tmp_path / "source", dtype=torch.bfloat16)
    model = tensorweir.load(tmp_path / "source", dtype=torch.bfloat16, **NO_SPILL)
    before = streamed_names(model)
    model.save_pretrained(tmp_path / "ours", **options)
    reference.save_pretrained(tmp_path / "theirs", **options)
    assert_same_folders(tmp_path / "ours", tmp_path / "theirs")
    assert before and streamed_names(model) == before


def test_conversions_are_reversed_without_reading(tmp_path, monkeypatch):
    seeded(ARCHITECTURES["mixtral"].build).save_pretrained(tmp_path / "source")
    model = tensorweir.load(tmp_path / "source", **NO_SPILL)
    shard = {}
    monkeypatch.setattr(
        "transformers.modeling_utils.safe_save_file",
        lambda tensors, *_, **__: shard.update(tensors),
    )
    model.save_pretrained(tmp_path / "ours")
    experts = [tensor for name, tensor in shard.items() if ".experts." in name]
    assert len(experts) == 2 * 12 * 3 and all(map(is_streamed, experts))


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_edits_are_saved(name, tmp_path):
    reference = seeded(ARCHITECTURES[name].build)
    reference.save_pretrained(tmp_path / "source")
    model = tensorweir.load(tmp_path / "source", **STREAMED)
    for each, folder in ((model, "ours"), (reference, "theirs")):
        for weight in list(each.parameters())[::2]:
            weight.mul_(3)
        each.save_pretrained(tmp_path / folder)
    assert_same_folders(tmp_path / "ours", tmp_path / "theirs")


def test_a_pipeline_is_saved(tmp_path):
    diffusers.HeliosPipeline(**helios_parts()).save_pretrained(tmp_path / "source")
    pipeline = tensorweir.load(tmp_path / "source", **NO_SPILL)
    before = streamed_names(pipeline.transformer)
    pipeline.save_pretrained(tmp_path / "ours")
    diffusers.HeliosPipeline.from_pretrained(tmp_path / "source").save_pretrained(
        tmp_path / "theirs"
    )
    assert_same_folders(tmp_path / "ours", tmp_path / "theirs")
    assert before and streamed_names(pipeline.transformer) == before


def test_save_file_writes_the_same_bytes(tmp_path):
    reference, model = attached(lambda: Toy(1100, 3), tmp_path, spill_dir=False)

    def tensors(model):
        others = {"é": torch.arange(3), "flag": torch.tensor(True), "none": torch.empty(0, 2)}
        state = model.state_dict()
        rows = state.pop("blocks.1.weight")
        return state | others | {"top": rows[:7], "rest": rows[7:].view(torch.int16)}

    save_file(tensors(model), tmp_path / "ours", {"format": "pt"})
    expected = safetensors.torch.save(tensors(reference), {"format": "pt"})
    assert (tmp_path / "ours").read_bytes() == expected
    assert safetensors.torch.save(tensors(model), {"format": "pt"}) == expected


def test_save_file_refuses_what_it_refuses_in_ram(tmp_path):
    _, model = attached(Toy, tmp_path, spill_dir=False)
    weight = model.blocks[0].weight
    with pytest.raises(RuntimeError, match="share memory"):
        save_file({"a": weight, "b": weight[3:]}, tmp_path / "out")
    with pytest.raises(ValueError, match="non contiguous"):
        save_file({"a": weight.t()}, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("save", [safetensors.torch.save_model, save_torch_model])
def test_other_savers_keep_one_of_two_tied_weights(save, tmp_path):
    reference = seeded(ARCHITECTURES["gpt2"].build)
    reference.save_pretrained(tmp_path / "source")
    model = tensorweir.load(tmp_path / "source", **NO_SPILL)
    for each, name in ((model, "ours"), (reference, "theirs")):
        folder = tmp_path / name
        folder.mkdir()
        save(each, folder if save is save_torch_model else folder / "model.safetensors")
    assert_same_folders(tmp_path / "ours", tmp_path / "theirs")
    assert is_streamed(model.lm_head.weight)


def test_a_model_can_be_saved_over_its_own_checkpoint(tmp_path):
    reference, model = attached(Toy, tmp_path)
    for each in (reference, model):
        each.blocks[2].weight.add_(1)
    save_file({"a": torch.ones(9)} | model.state_dict(), tmp_path / "model.safetensors")
    x = torch.randn(2, 640)
    assert same_bits(model(x), reference(x))
    saved = load_file(tmp_path / "model.safetensors")
    assert_same_tensors(saved, {"a": torch.ones(9)} | reference.state_dict())


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_a_failed_save_leaves_the_old_file(save, tmp_path):
    _, model = attached(Toy, tmp_path)
    target = tmp_path / "out" / "model.safetensors"
    target.parent.mkdir()
    target.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, limits[1]))
    try:
        with pytest.raises(tensorweir.BudgetError, match=r"out/model.safetensors.*MiB"):
            save(model.state_dict(), target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(target.parent.iterdir()) == [target] and target.read_bytes() == b"old"


def test_torch_save_spills_nothing_and_keeps_views_and_ties(tmp_path):
    def saved(model, name):
        weight = model.blocks[0].weight
        extras = {"tied": weight, "view": weight.data.T[3:9], "whole": model}
        torch.save(model.state_dict() | extras, tmp_path / name)
        assert zipfile.ZipFile(tmp_path / name).testzip() is None
        return torch.load(tmp_path / name, weights_only=False)

    reference, model = attached(Toy, tmp_path, spill_dir=False)
    ours, theirs = saved(model, "ours.pt"), saved(reference, "theirs.pt")
    whole = ours.pop("whole")
    assert_same_tensors(whole.state_dict(), theirs.pop("whole").state_dict())
    assert_same_tensors(ours, theirs)
    assert type(ours["tied"]) is torch.nn.Parameter and ours["tied"] is whole.blocks[0].weight
    assert ours["view"].untyped_storage() is ours["blocks.0.weight"].untyped_storage()
    assert all(is_streamed(block.weight) for block in model.blocks)


def test_a_pickle_within_torch_save_gets_true_values(tmp_path):
    reference, model = attached(Toy, tmp_path)

    class Nested:
        def __reduce__(self):
            return pickle.loads, (pickle.dumps(model.blocks[0].weight),)

    torch.save([model.blocks[0].weight, Nested()], tmp_path / "both.pt")
    for weight in torch.load(tmp_path / "both.pt", weights_only=False):
        assert same_bits(weight, reference.blocks[0].weight)


def test_torch_save_of_a_weight_that_ram_cannot_hold(tmp_path, monkeypatch):
    reference, model = attached(Toy, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("tensorweir._core.limits", lambda: (1 << 30, 1 << 20, "a test"))
        torch.save(model.state_dict(), tmp_path / "model.pt")
    assert_same_tensors(torch.load(tmp_path / "model.pt"), reference.state_dict())
    assert all(is_streamed(block.weight) for block in model.blocks)


def through_a_link(state, path):
    link = path.with_name("link.pt")
    link.symlink_to(path)
    torch.save(state, link)
    assert link.is_symlink()


def to_an_open_file(state, path):
    with open(path, "wb") as file:
        torch.save(state, file)


def by_a_copy(state, path):
    torch.save(state, path.with_name("other.pt"))
    shutil.copyfile(path.with_name("other.pt"), path)


def in_the_old_format(state, path):
    torch.save(state, path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("options", [STREAMED, {"device": "cpu"}], ids=["streamed", "fits"])
@pytest.mark.parametrize(
    "save", [torch.save, through_a_link, to_an_open_file, by_a_copy, in_the_old_format]
)
def test_torch_save_over_the_models_own_file(save, options, tmp_path):
    reference, path = seeded(Toy), tmp_path / "model.pt"
    torch.save(reference.state_dict(), path)
    path.chmod(0o640)
    model = tensorweir.attach(on_meta(Toy), path, **options)
    for each in (reference, model):
        each.blocks[2].weight.add_(1)
    save({"first": torch.ones(9)} | model.state_dict(), path)
    assert_same_tensors(torch.load(path), {"first": torch.ones(9)} | reference.state_dict())
    assert_same_tensors(model.state_dict(), reference.state_dict())
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_other_files_are_still_written_in_place(tmp_path):
    attached(Toy, tmp_path)
    path = tmp_path / "other.pt"
    path.write_bytes(b"old")
    with path.open("rb") as reader:
        torch.save(torch.ones(1), path)
        assert reader.read(2) == b"PK"
        path.write_bytes(b"new")
        assert os.pread(reader.fileno(), 9, 0) == b"new"


@pytest.mark.parametrize("options", [STREAMED, {"device": "cpu"}], ids=["streamed", "fits"])
@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("size", ["20KB", "30KB", "1GB"])
def test_save_pretrained_over_the_models_own_shards(size, safe, options, tmp_path):
    reference = seeded(ARCHITECTURES["wan"].build)
    for name in ("ours", "theirs"):
        reference.save_pretrained(tmp_path / name, safe_serialization=safe, max_shard_size="20KB")
    model = tensorweir.load(tmp_path / "ours", use_safetensors=safe, **options)
    for each, name in ((model, "ours"), (reference, "theirs")):
        list(each.parameters())[-2].add_(1)
        each.save_pretrained(tmp_path / name, safe_serialization=safe, max_shard_size=size)
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "theirs"))
    for index in (tmp_path / "ours").glob("*.index.json") if size == "1GB" else ():
        index.unlink()  # diffusers 0.40 leaves it beside a lone file, with or without us
    saved = type(reference).from_pretrained(tmp_path / "ours", use_safetensors=safe)
    for each in (saved, model):
        assert_same_tensors(each.state_dict(), reference.state_dict())


def test_a_pipeline_is_saved_over_itself(tmp_path):
    for name in ("ours", "theirs"):
        torch.manual_seed(0)
        diffusers.HeliosPipeline(**helios_parts()).save_pretrained(tmp_path / name)
    ours = tensorweir.load(tmp_path / "ours", **NO_SPILL)
    theirs = diffusers.HeliosPipeline.from_pretrained(tmp_path / "theirs")
    for each, name in ((ours, "ours"), (theirs, "theirs")):
        each.save_pretrained(tmp_path / name, max_shard_size="40KB")
    for path in (tmp_path / "ours").rglob("*.json"):
        path.write_text(path.read_text().replace("/ours", "/theirs"))
    assert_same_folders(tmp_path / "ours", tmp_path / "theirs")


def test_a_save_that_is_pushed_checks_the_room_first(tmp_path, monkeypatch):
    seeded(ARCHITECTURES["gpt2"].build).save_pretrained(tmp_path, max_shard_size="20KB")
    model, before = tensorweir.load(tmp_path, **NO_SPILL), sorted(tmp_path.iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=30_000))
    monkeypatch.setattr("transformers.modeling_utils.hf_api", None, raising=False)
    with pytest.raises(tensorweir.BudgetError, match="beside the old ones"):
        model.save_pretrained(tmp_path, push_to_hub=True)
    assert sorted(tmp_path.iterdir()) == before


SCRIPTS = {
    "traced": lambda model, x: torch.jit.trace(model, x),
    "scripted": lambda model, x: torch.jit.script(model),
    "function": lambda model, x: torch.jit.trace(lambda each: model(each), x),
    "frozen": lambda model, x: torch.jit.freeze(torch.jit.trace(model, x)),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("to_file", [True, False])
@pytest.mark.parametrize("how", SCRIPTS)
def test_torchscript_is_saved_with_its_weights(how, to_file, tmp_path):
    reference, model = attached(lambda: torch.nn.Sequential(*Toy(depth=3).blocks), tmp_path)
    x = torch.randn(2, 640)
    target = tmp_path / "script.pt" if to_file else io.BytesIO()
    script = SCRIPTS[how](model.requires_grad_(False), x)
    torch.jit.save(script, str(target) if to_file else target)
    loaded = torch.jit.load(target if to_file else io.BytesIO(target.getvalue()))
    assert same_bits(loaded(x), reference(x)) and same_bits(model(x), reference(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_load_state_dict_writes_only_what_differs(dtype, tmp_path):
    reference, model = attached(lambda: Toy(1100, 4).to(dtype), tmp_path)
    state = {name: tensor.float().clone() for name, tensor in reference.state_dict().items()}
    state["blocks.1.weight"][-1, -1] += 1
    state["blocks.2.weight"].normal_()
    for each in (reference, model):
        each.load_state_dict(state)
    assert_same_tensors(model.state_dict(), reference.state_dict())
    assert [is_streamed(block.weight) for block in model.blocks] == [True, False, False, True]
    assert tensorweir.stats(model).bytes_written == 2 * model.blocks[0].weight.nbytes


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_from_another_streamed_model(assign, tmp_path):
    _, model = attached(Toy, tmp_path)
    reference = seeded(Toy, 1)
    save_file(reference.state_dict(), tmp_path / "other.safetensors")
    with torch.device("meta"):
        other = Toy()
    tensorweir.attach(other, tmp_path / "other.safetensors", **STREAMED)
    model.load_state_dict(other.state_dict(), assign=assign)
    del other
    x = torch.randn(2, 640)
    assert same_bits(model(x), reference(x))


def test_copying_tells_the_two_zeros_apart(tmp_path):
    save_file({"weight": torch.zeros(640, 640)}, tmp_path / "zeros.safetensors")
    layer = torch.nn.Linear(640, 640, bias=False, device="meta")
    tensorweir.attach(layer, tmp_path / "zeros.safetensors", **STREAMED)
    layer.weight.copy_(-torch.zeros(640, 640))
    assert layer.weight.signbit().all()
