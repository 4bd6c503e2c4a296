"""A checkpoint that changes under a model, and a model that is dropped."""

import gc
import os
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import auto
from support.architectures import ARCHITECTURES, IDS
from support.models import STREAMED, Toy, attached, on_meta, open_files, same_bits, seeded

import tensorweir

FORMS = {
    "streamed": {},
    "kept": {"host_mode": "mmap"},
    "plain": {"host_mode": "auto", "host_budget": None},
}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(params=FORMS)
def pair(request, tmp_path):
    """In bf16, which is used from the mapping wherever it lies."""
    pair = attached(lambda: Toy(800).bfloat16(), tmp_path, **FORMS[request.param])
    assert agree(pair)
    return pair


def agree(pair):
    x = torch.ones(2, 800, dtype=pair[0].blocks[0].weight.dtype)
    return all(same_bits(*(model(x) for model in pair)) for _ in range(2))


def rename_over(path):
    save_file(seeded(Toy, 1).state_dict(), path.with_name("other"))
    path.with_name("other").replace(path)


@pytest.mark.parametrize("change", [Path.unlink, rename_over, lambda path: path.write_bytes(b"x")])
def test_a_replaced_checkpoint_gives_the_old_bytes(pair, change, tmp_path):
    change(tmp_path / "model.safetensors")
    assert agree(pair)
    assert agree([model.float() for model in pair])


def write_to(path):
    with path.open("r+b") as file:
        file.seek(2 << 20)
        file.write(bytes(1 << 20))


USES = {
    "a pass": lambda model, _: model(torch.ones(2, 800, dtype=torch.bfloat16)),
    "save_file": lambda model, folder: save_file(model.state_dict(), folder / "saved"),
    "torch.save": lambda model, folder: torch.save(model.state_dict(), folder / "saved"),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("change", [write_to, lambda path: os.truncate(path, 1 << 20)])
def test_a_changed_checkpoint_is_named(pair, change, use, tmp_path):
    change(tmp_path / "model.safetensors")
    for _ in range(2):
        with pytest.raises(tensorweir.CheckpointError, match=r"model\.safetensors: .* in use"):
            USES[use](pair[1], tmp_path)
    assert not (tmp_path / "saved").exists()


def test_a_changed_table_is_named(tmp_path):
    _, table = attached(lambda: torch.nn.Embedding(8192, 128), tmp_path)
    table(IDS)
    write_to(tmp_path / "model.safetensors")
    with pytest.raises(tensorweir.CheckpointError, match="written to"):
        table(IDS)


def under_auto(folder, **_):
    with auto.patched():
        return transformers.AutoModelForCausalLM.from_pretrained(folder)


def by_attach(folder, **options):
    model = on_meta(ARCHITECTURES["gpt2"].build)
    return tensorweir.attach(model, folder, **options)


@pytest.mark.parametrize(
    ("load", "form"),
    [
        *((load, form) for load in (tensorweir.load, by_attach) for form in ("streamed", "plain")),
        (under_auto, "plain"),
    ],
)
def test_del_frees_a_model_with_no_collection(load, form, tmp_path):
    def holders():
        maps = Path("/proc/self/maps").read_text().splitlines()
        return [line for line in (*open_files(), *maps) if str(tmp_path) in line]

    seeded(ARCHITECTURES["gpt2"].build).save_pretrained(tmp_path, max_shard_size="40KB")
    gc.disable()
    try:
        model = load(tmp_path, **(STREAMED | FORMS[form]))
        model(IDS)
        torch.save(model.state_dict(), tmp_path / "saved.pt")
        model.save_pretrained(tmp_path)
        weights = list(map(weakref.ref, model.parameters()))
        assert holders() or form == "plain"
        del model
        assert not holders() and not any(weight() is not None for weight in weights)
    finally:
        gc.enable()
