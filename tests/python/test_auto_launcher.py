"""`python -m tensorweir.auto` starts a program as Python would, and reaches its children."""

import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.architectures import ARCHITECTURES
from support.auto import MODULES
from support.models import seeded

from tensorweir.auto import _STARTUP, _patches
from tensorweir.auto import __main__ as launcher

AUTO = [sys.executable, "-m", "tensorweir.auto"]

REPORT = """
import json, sys, sitecustomize
print(json.dumps({
    "argv": sys.argv[1:], "name": __name__, "path": sys.path[0], "optimise": sys.flags.optimize,
    "heavy": [name for name in ("torch", "tensorweir") if name in sys.modules],
    "theirs": sitecustomize.MARK,
}))
sys.exit(7)
"""

FAMILY = """
import multiprocessing, os, sys

def work(folder):
    from transformers import LlamaForCausalLM
    weight = LlamaForCausalLM.from_pretrained(folder).lm_head.weight
    print("rank", os.environ["RANK"], type(weight).__name__)

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=work, args=sys.argv[1:])
    worker.start()
    worker.join()
    assert "torch" not in sys.modules
    sys.exit(worker.exitcode)
"""


def run(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


@pytest.mark.parametrize("program", [["my report.py"], ["-m", "my report"]])
def test_the_program_sees_what_python_would_show_it(program, tmp_path):
    (tmp_path / "my report.py").write_text("\ufeff" + REPORT, newline="\r\n")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MARK = 'ran'")
    where = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    arguments = [*program, "--help", "-m", "a b"]

    usual = run([sys.executable, "-O", *arguments], **where)
    ours = run([sys.executable, "-Om", "tensorweir.auto", *arguments], **where)

    assert (ours.returncode, ours.stdout, ours.stderr) == (7, usual.stdout, "")
    assert json.loads(ours.stdout)["heavy"] == []


def test_it_reaches_a_spawned_worker_of_a_torchrun_rank(tmp_path):
    seeded(ARCHITECTURES["llama"].build).save_pretrained(tmp_path)
    (tmp_path / "family.py").write_text(FAMILY)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    result = run([*AUTO, "-m", "torch.distributed.run", *address, tmp_path / "family.py", tmp_path])
    assert (result.returncode, result.stdout) == (0, "rank 0 StreamedTensor\n"), result.stderr


def test_a_python_without_tensorweir_says_so_and_sglang_gets_its_adapter(tmp_path):
    (tmp_path / "sglang/multimodal_gen").mkdir(parents=True)
    (tmp_path / "sglang/__init__.py").touch()
    (tmp_path / "sglang/multimodal_gen/__init__.py").write_text("FINISHED = True")
    where = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": _STARTUP}}
    adapter = """
import sys, types
def install(): print("installed", sys.modules["sglang.multimodal_gen"].FINISHED)
sys.modules["tensorweir.adapters.sglang"] = types.SimpleNamespace(install=install)
import sglang; print("imported"); import sglang.multimodal_gen
"""
    assert run([sys.executable, "-c", adapter], **where).stdout == "imported\ninstalled True\n"

    hidden = "import sys; sys.modules['tensorweir'] = None; import sglang.multimodal_gen"
    result = run([sys.executable, "-c", hidden], **where)
    assert result.returncode == 0
    assert "cannot import tensorweir, so it loads models the usual way" in result.stderr


def test_an_import_patches_nothing():
    import diffusers
    import torch
    import transformers

    import tensorweir.auto  # noqa: F401

    loaders = diffusers.ModelMixin.from_pretrained, transformers.PreTrainedModel.from_pretrained
    for function in (*loaders, diffusers.DiffusionPipeline.to, torch.nn.Module.to):
        assert function.__code__.co_filename != _patches.__file__
    assert "Watcher" not in [type(finder).__name__ for finder in sys.meta_path]


def test_each_patched_module_is_watched():
    watched = runpy.run_path(str(Path(_STARTUP, "sitecustomize.py")))["WATCHED"]
    with_torch = {name for name in MODULES if name.startswith("torch.")}
    assert {*watched, *with_torch} == {*MODULES, "sglang.multimodal_gen", "tensorweir", "torch"}


def test_a_command_is_found_beside_python():
    command = Path(sys.executable).with_name("tensorweir")
    assert launcher._command(["tensorweir", "limits"]) == [str(command), "limits"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["-u", "job.py"], "Python's own options go before"),
        (["lost\x1b.py"], r"lost\x1b.py: no such script or command"),
        (["tensorweir"], "TENSORWEIR_HOST_BUDGET"),
    ],
)
def test_wrong_usage(arguments, cause, capsys, monkeypatch):
    monkeypatch.setenv("TENSORWEIR_HOST_BUDGET", "plenty")
    assert launcher.main(arguments) == 2
    assert cause.lower() in capsys.readouterr().err.lower()
