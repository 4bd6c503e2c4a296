"""Each writer is stopped at each of its system calls: by a full disk, by Ctrl-C and by a kill."""

import errno
import itertools
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import save_torch_model
from safetensors.torch import load_file, save_file
from support.models import STREAMED, open_files, seeded

import tensorweir
from tensorweir._saving import drafts

CALLS = ("open", "posix_fallocate", "write", "fdatasync", "link", "replace")
MODE = 0o640


def build():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 300}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=0, num_attention_heads=2)
    return transformers.LlamaForCausalLM(config)


def in_shards(model, folder):
    model.save_pretrained(folder, max_shard_size="10KB")


# How the old files were written, how the new ones are, and how either are read.
WRITERS = {
    "save_file": (
        save := lambda model, folder: save_file(model.state_dict(), folder / "m.safetensors"),
        save,
        lambda folder: load_file(folder / "m.safetensors"),
    ),
    "torch.save": (
        save := lambda model, folder: torch.save(model.state_dict(), folder / "m.pt"),
        save,
        lambda folder: torch.load(folder / "m.pt"),
    ),
    "same shards": (
        in_shards,
        in_shards,
        read := lambda folder: transformers.LlamaForCausalLM.from_pretrained(folder).state_dict(),
    ),
    "fewer shards": (in_shards, lambda model, folder: model.save_pretrained(folder), read),
    "hub": (
        in_shards,
        lambda model, folder: save_torch_model(model, folder, max_shard_size="10KB"),
        read,
    ),
}


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mode) for path in folder.iterdir()}


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


class Stopper:
    """Stands for `os` in the writer, and calls `stop` before the given one of its calls."""

    def __init__(self, step, stop, nameless):
        self.left, self.stop, self.nameless = step, stop, nameless
        self.has_named = not nameless

    def __getattr__(self, name):
        return (lambda *a, **k: self.call(name, *a, **k)) if name in CALLS else getattr(os, name)

    def call(self, name, *args, **kwargs):
        self.left -= 1
        if self.left == -1:
            self.stop()
        if name == "open" and args[1] & os.O_TMPFILE == os.O_TMPFILE and not self.nameless:
            raise OSError(errno.EOPNOTSUPP, "as on NFS")
        self.has_named |= name == "link"
        return getattr(os, name)(*args, **kwargs)

    def run(self, save, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr(drafts, "os", self)
            patch.setattr(Path, "replace", lambda *paths: self.call("replace", *paths))
            save()


@pytest.fixture(params=WRITERS)
def job(request, tmp_path, monkeypatch):
    """A folder, how to save other weights over it and to read it, and the weights of both."""
    write_old, write_new, read = WRITERS[request.param]
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    old, new, folder = seeded(build, 1), seeded(build, 2), tmp_path / "folder"
    folder.mkdir()
    write_old(old, folder)
    for path in folder.iterdir():
        path.chmod(MODE)
    new.save_pretrained(tmp_path / "new")
    model = tensorweir.load(tmp_path / "new", spill_dir=False, **STREAMED)
    return folder, lambda: write_new(model, folder), read, old.state_dict(), new.state_dict()


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("nameless", [True, False])
@pytest.mark.parametrize("stop", [fill_the_disk, interrupt])
def test_an_exception_leaves_the_old_files(job, stop, nameless, monkeypatch):
    folder, save, read, _, new = job
    before = contents(folder)
    expected = KeyboardInterrupt if stop is interrupt else (tensorweir.BudgetError, OSError)
    for step in itertools.count():
        stopper = Stopper(step, stop, nameless)
        try:
            stopper.run(save, monkeypatch)
            break
        except expected:
            assert contents(folder) == before, f"step {step}"
            assert not any(path.startswith(str(folder)) for path in open_files())
    assert step > 5 and stopper.left >= 0 and same(read(folder), new)
    kept = [path for path in folder.iterdir() if path.name in before]
    assert kept and {stat.S_IMODE(path.stat().st_mode) for path in kept} == {MODE}
    assert not list(folder.glob(".*")) and not list(Path(tempfile.tempdir).glob("tensorweir*"))


def test_a_kill_leaves_one_whole_model(job, tmp_path, monkeypatch):
    """A kill runs no more code, so it leaves what a copy of the folder has at that moment."""
    folder, save, read, old, new = job
    before, left = contents(folder), []

    def look():
        stopper.left = 0
        if not stopper.has_named:
            assert contents(folder) == before
        elif not left or contents(folder) != contents(left[-1]):
            left.append(shutil.copytree(folder, tmp_path / f"killed-{len(left)}"))

    stopper = Stopper(0, look, nameless=True)
    stopper.run(save, monkeypatch)
    names = sorted(os.listdir(folder))
    assert left
    for killed in left:
        assert same(found := read(killed), old) or same(found, new)
        shutil.rmtree(folder)
        killed.rename(folder)
        save()
        assert sorted(os.listdir(folder)) == names and same(read(folder), new)
