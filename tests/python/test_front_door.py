"""What the command hands to the package, and the ways to switch `tensorweir.auto` on."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import peft
import pytest
import torch
import transformers
from jupyter_client.manager import KernelManager
from support.architectures import DECODER
from support.command import COMMAND, as_json, tensorweir, write_shard
from support.converting import assert_same_tensors, load_folder, tiny_llama, tiny_pipeline
from support.limits import MIB, run_capped
from support.merging import handed_over

import tensorweir as package
from tensorweir._command import answer
from tensorweir.auto import _STARTUP
from tensorweir.auto import __main__ as launcher

pytestmark = pytest.mark.filterwarnings("ignore")


def fake_python(folder, serve):
    """One whose package is `serve`, the body of a function of `request` and `fd`."""
    (folder / "tensorweir").mkdir(parents=True)
    (folder / "tensorweir/__init__.py").touch()
    (folder / "tensorweir/_command.py").write_text(
        f"import json, os, time\ndef serve(text, fd):\n    request = json.loads(text); {serve}"
    )
    program = folder / "python"
    program.write_text(
        f"#!/bin/sh\nexec {sys.executable} -ISc \"import sys; sys.executable = '{program}'; "
        f'sys.path.append(\'{folder}\'); $2" "$3"\n'
    )
    program.chmod(0o755)
    return os.environ | {"TENSORWEIR_PYTHON": str(program)}


# ---- plan


def test_a_plan_of_experts_agrees_with_load_and_the_estimate_errs_toward_no(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**DECODER | sizes, num_local_experts=16)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    (tmp_path / "json.py").write_text("raise SystemExit('a download was imported')")

    real = as_json("plan", ".", "--host-budget", "64m", python=True, cwd=tmp_path)
    estimate = as_json("plan", tmp_path, "--host-budget", "64m", "--estimate", python=True)

    assert (real["estimate"], estimate["estimate"]) == (False, True)
    assert real.keys() == estimate.keys()
    assert real["weights"] == estimate["weights"]
    assert real["floor"] <= estimate["floor"]
    package.load(tmp_path, device="cpu", host_budget=real["floor"])
    with pytest.raises(package.BudgetError):
        package.load(tmp_path, device="cpu", host_budget=real["floor"] - 1)
    assert "The verdict is an estimate" in tensorweir("plan", tmp_path).stdout


def test_the_classes_plan_takes_the_commands_options_and_defaults(tmp_path):
    tiny_pipeline(tmp_path).to(torch.bfloat16).save_pretrained(tmp_path)
    options = [["components", "unet,vae"], ["dtype", "vae=fp32"], ["device-budget", "1g"]]
    real = answer({"task": "plan", "source": str(tmp_path), "options": options})
    estimate = as_json("plan", tmp_path, *(f"--{name}={value}" for name, value in options))

    def sizes(plan):
        return {part["name"]: part["weights"] for part in plan["components"]}

    assert sizes(real) == sizes(estimate)
    assert real["device"] == real["weights"]


@pytest.mark.parametrize(
    ("serve", "cause"),
    [
        ("json.dump({'error': 'no such class', 'status': 1}, open(fd, 'w'))", "no such class"),
        ("os.kill(os.getpid(), 9)", "was killed"),
        ("os._exit(1)", "gave no answer"),
    ],
)
def test_a_plan_falls_back_to_the_estimate_and_says_why(tmp_path, serve, cause):
    write_shard(tmp_path / "model/model.safetensors", {"a": ("F32", [4])})
    (tmp_path / "model/config.json").write_text("{}")
    env = fake_python(tmp_path, serve)
    result = tensorweir("plan", tmp_path / "model", "--json", python=True, env=env)
    assert json.loads(result.stdout)["estimate"]
    assert cause in result.stderr


# ---- PyTorch's files and hub names


def test_inspect_reads_pytorchs_files(tmp_path):
    torch.save({"state_dict": {"a": torch.ones(3, 5).T.half()}, "step": 3}, tmp_path / "a.pth")
    env = os.environ | {"TMPDIR": str(tmp_path)}
    (tensor,) = as_json("inspect", "a.pth", python=True, cwd=tmp_path, env=env)["tensors"]
    assert (tensor["dtype"], tensor["shape"], tensor["file"]) == ("F16", [5, 3], "a.pth")
    assert not list(tmp_path.glob(".*"))
    alone = tensorweir("inspect", tmp_path / "a.pth")
    assert alone.returncode == 1
    assert "Python package" in alone.stderr


def test_convert_reads_a_pipeline_in_pytorchs_shards(tmp_path):
    pipeline = tiny_pipeline(tmp_path / "safe")
    shutil.copytree(tmp_path / "safe", tmp_path / "base", ignore=lambda *_: ["unet"])
    pipeline.unet.save_pretrained(
        tmp_path / "base/unet", safe_serialization=False, max_shard_size="50KB"
    )
    assert handed_over("restate", tmp_path / "base", tmp_path / "dst") is None
    for name in ("unet", "vae"):
        assert_same_tensors(*(load_folder(tmp_path / each / name) for each in ("dst", "safe")))
    assert (tmp_path / "dst/unet/diffusion_pytorch_model.safetensors").exists()


def test_a_hub_name_that_was_downloaded_works_offline(tmp_path):
    repository = tmp_path / "hub/models--owner--name"
    tiny_llama().save_pretrained(repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    result = tensorweir("convert", "owner/name", "dst", python=True, cwd=tmp_path, env=env)
    assert result.returncode == 0, result.stderr
    assert_same_tensors(load_folder(tmp_path / "dst"), tiny_llama().state_dict())


# ---- convert


def test_a_signal_ends_the_package_and_leaves_no_files(tmp_path):
    (tmp_path / "a.pth").write_bytes(b"PK\3\4" + bytes(100))
    serve = "open(request['folder'] + '/pid', 'w').write(str(os.getpid())); time.sleep(60)"
    env = fake_python(tmp_path / "python", serve)
    command = subprocess.Popen([COMMAND, "convert", "a.pth", "new/dst"], cwd=tmp_path, env=env)
    while not (pid := "".join(file.read_text() for file in tmp_path.glob(".*/pid"))):
        assert command.poll() is None
        time.sleep(0.02)
    command.terminate()
    assert command.wait() == -signal.SIGTERM
    assert not Path("/proc", pid).exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.pth", "python"]


def test_a_dora_in_a_bin_file_merges_into_a_model_larger_than_the_limit(tmp_path):
    config = transformers.LlamaConfig(
        **DECODER | {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 24}
    )
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()
    tensors = {name: ("F32", list(each.shape)) for name, each in shapes.items()}
    assert write_shard(tmp_path / "base/model.safetensors", tensors) > 800 * MIB
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(tmp_path / "base")
    peft.LoraConfig(target_modules=["up_proj"], r=1, use_dora=True).save_pretrained(
        tmp_path / "lora"
    )
    ups = [name for name in shapes if "up_proj" in name]
    lora = {}
    for module in (f"base_model.model.{name.removesuffix('.weight')}" for name in ups):
        lora[f"{module}.lora_A.weight"] = torch.ones(1, 1024)
        lora[f"{module}.lora_B.weight"] = torch.ones(2048, 1)
        lora[f"{module}.lora_magnitude_vector"] = torch.full((2048,), 16.0)
    torch.save(lora, tmp_path / "lora/adapter_model.bin")

    words = ["convert", tmp_path / "base", tmp_path / "dst", "--lora", tmp_path / "lora"]
    result = run_capped(700 * MIB, [COMMAND, *words], evict=[tmp_path])

    assert result.returncode == 0, result.stderr
    merged = load_folder(tmp_path / "dst")
    assert merged.keys() == shapes.keys()
    assert all((merged[name] == 16 / 1024**0.5).all() for name in ups)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "dst", "lora"]
    shutil.rmtree(tmp_path)


# ---- auto


@pytest.mark.parametrize(
    ("name", "text", "start"),
    [
        ("job", "#!/bin/bash -l\n", ["/bin/bash", "-l"]),
        ("job", "#!/usr/bin/env zsh\r\n", ["/usr/bin/env", "zsh"]),
        ("job.sh", "#SBATCH --mem=4G\n", ["bash"]),
        ("job", "#!/usr/bin/env python3\n", None),
        ("job.py", "#!/bin/sh\n", None),
    ],
)
def test_the_launcher_finds_a_scripts_interpreter(tmp_path, name, text, start):
    (tmp_path / name).write_text(text)
    assert launcher._interpreter(str(tmp_path / name)) == start


@pytest.mark.parametrize("mode", [0o755, 0o644])
def test_run_auto_reaches_the_python_in_a_shell_script(tmp_path, mode):
    watching = "import sys; print([type(each).__name__ for each in sys.meta_path][0])"
    (tmp_path / "job.sh").write_text(f'#!/bin/sh\n{sys.executable} -c "{watching}"\nexit $1\n')
    (tmp_path / "job.sh").chmod(mode)
    result = tensorweir("run", "--auto", "--", "./job.sh", 7, python=True, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (7, "Watcher\n"), result.stderr
    assert "peak memory" in result.stderr


def test_run_auto_without_the_package_starts_nothing():
    result = tensorweir("run", "--auto", "--", "echo", "started")
    assert (result.returncode, result.stdout) == (1, "")
    assert "TENSORWEIR_PYTHON" in result.stderr


def test_load_ext_in_a_jupyter_kernel(tmp_path, monkeypatch):
    tiny_llama().save_pretrained(tmp_path)
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "jupyter"))
    manager = KernelManager(ip="127.0.0.1")
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    client = manager.blocking_client()

    def cell(code):
        said = []
        reply = client.execute_interactive(
            code, timeout=300, output_hook=lambda out: said.append(out["content"].get("text", ""))
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(said)

    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        cell("import os, torch\nfrom accelerate import cpu_offload\nusual = [cpu_offload]")
        cell("%load_ext tensorweir\n%reload_ext tensorweir")
        cell("assert cpu_offload.__wrapped__ is usual[0]")
        said = cell(
            "from transformers import LlamaForCausalLM\n"
            f"model = LlamaForCausalLM.from_pretrained({str(tmp_path)!r})\n"
            "print('sum', model(torch.tensor([[1, 2]])).logits.sum().item())"
        )
        assert f"sum {tiny_llama()(torch.tensor([[1, 2]])).logits.sum().item()}" in said
        assert "of weights in a budget of" in said
        assert cell("print(os.environ['PYTHONPATH'])").count(_STARTUP) == 1
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
