"""The loader, inside vLLM's own registry and model classes. No kernel runs: any build will do."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import vllm
from engines import vllm_model
from engines.harness import bits, file_behind, run_job, weight_bits
from safetensors.torch import save_file
from support.limits import MIB
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.config.engram import EngramConfig
from vllm.config.load import LoadConfig
from vllm.model_executor.model_loader import default_loader, get_model_loader
from vllm.plugins import load_general_plugins

import tensorweir
from tensorweir.adapters import _vllm_loader


@pytest.fixture(scope="module", autouse=True)
def _started(tmp_path_factory):
    load_general_plugins()
    vllm_model.start(tmp_path_factory.mktemp("ranks") / "rendezvous")


def loader(**options):
    return get_model_loader(LoadConfig(load_format="tensorweir", **options))


def read(folder, model_loader):
    source = default_loader.DefaultModelLoader.Source(str(folder), None, prefix="model.")
    return list(model_loader._get_weights_iterator(source))


@pytest.mark.parametrize("kind", ["safetensors", "bin"])
def test_a_model_gets_the_default_loaders_weights(kind, tmp_path):
    folder = vllm_model.save(tmp_path, layers=3, width=128, kind=kind)
    expected = weight_bits(vllm_model.load(folder, "auto"))
    assert weight_bits(vllm_model.load(folder, "tensorweir")) == expected


def test_quantised_tensors_arrive_as_they_are_stored(tmp_path):
    stored = {
        "a.weight": torch.randn(128, 128).to(torch.float8_e4m3fn),
        "a.weight_scale": torch.tensor(0.01),
        "b.qweight": torch.arange(64, dtype=torch.int32).view(8, 8),
    }
    save_file(stored, tmp_path / "model.safetensors")
    config = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = dict(read(tmp_path, loader()))
    assert weights.keys() == {f"model.{name}" for name in stored}
    for name, tensor in stored.items():
        ours = weights[f"model.{name}"]
        assert ours.dtype == tensor.dtype and torch.equal(ours.float(), tensor.float())


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def test_another_ranks_experts_are_not_read(tmp_path):
    experts = "layers.{}.mlp.experts.{}.up_proj.{}".format
    shards = [{experts(0, n, "weight"): torch.full((MIB // 4,), float(n)) for n in range(32)}]
    shards[0] |= {experts(0, n, "weight_scale"): torch.tensor(float(n)) for n in range(32)}
    shards.append({experts(1, 11, "weight"): torch.ones(MIB)})
    shards.append({"layers.11.mlp.shared_experts.up_proj.weight": torch.ones(2)})
    for number, shard in enumerate(shards):
        save_file(shard, tmp_path / f"model-{number}.safetensors")
    ours, theirs = loader(), get_model_loader(LoadConfig(load_format="safetensors"))
    ours.local_expert_ids = theirs.local_expert_ids = {1, 30}
    expected = {name: bits(tensor) for name, tensor in read(tmp_path, theirs)}
    assert len(expected) == 2 + 32 + 1
    read(tmp_path, ours)  # imports read files too
    before = bytes_read()
    assert {name: bits(tensor) for name, tensor in read(tmp_path, ours)} == expected
    assert 2 * MIB <= bytes_read() - before < 3 * MIB


def test_torchaos_tensors_arrive_assembled(tmp_path):
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization import Float8Tensor

    weight = Float8Tensor.from_hp(torch.randn(32, 32, dtype=torch.bfloat16))
    parts, metadata = flatten_tensor_state_dict({"a.weight": weight})
    save_file(parts, tmp_path / "model.safetensors", metadata)
    model, seen = torch.nn.Module(), {}
    model.load_weights = seen.update
    settings = mock.Mock(quantization="torchao", is_moe=False, multimodal_config=None)
    serialised = mock.Mock(is_checkpoint_torchao_serialized=True)
    with (
        mock.patch.object(default_loader, "get_quant_config", return_value=serialised),
        set_current_vllm_config(VllmConfig()),
    ):
        settings.model, settings.revision = str(tmp_path), None
        loader().load_weights(model, settings)
    assert list(seen) == ["a.weight"] and isinstance(seen["a.weight"], Float8Tensor)
    assert torch.equal(seen["a.weight"].dequantize(), weight.dequantize())


def test_engrams_disk_offload_gets_views_of_the_checkpoint(tmp_path):
    shard = tmp_path / "model.safetensors"
    save_file({"table": torch.ones(1024, 8)}, shard)
    config = VllmConfig()
    config.engram_config = EngramConfig(disk_offload=True)
    with set_current_vllm_config(config):
        [(_, table)] = read(tmp_path, loader())
    assert file_behind(table) == str(shard)


def test_a_truncated_shard_is_named(tmp_path):
    shard = tmp_path / "model.safetensors"
    save_file({"weight": torch.ones(1024)}, shard)
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(tensorweir.CheckpointError, match=r"model\.safetensors"):
        read(tmp_path, loader())


def test_host_weights_beyond_the_limit_are_refused_before_they_are_read():
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(torch.empty(1).expand(tensorweir.limits().limit))
    with pytest.raises(tensorweir.BudgetError, match=r"in host memory, and the limit is .* set by"):
        loader().load_weights(model, None)


def test_settings_that_choose_another_reader_are_refused():
    with pytest.raises(ValueError, match="leave out --safetensors-load-strategy eager"):
        loader(safetensors_load_strategy="eager")
    with pytest.raises(ValueError, match="leave out enable_multithread_load"):
        loader(model_loader_extra_config={"enable_multithread_load": True})


def test_an_unknown_version_is_named_and_a_changed_one_stops(tmp_path, monkeypatch, capsys):
    loader()
    assert "does not know" not in capsys.readouterr().err
    monkeypatch.setattr(vllm, "__version__", "9.9.9")
    ours = loader()
    assert "vLLM 9.9.9 is a version that this plug-in does not know" in capsys.readouterr().err
    monkeypatch.setattr(default_loader.DefaultModelLoader, "_get_weights_iterator", lambda *_: [])
    with pytest.raises(tensorweir.Error, match="in a way that tensorweir does not know"):
        read(tmp_path, ours)
    monkeypatch.delattr(default_loader, _vllm_loader._READERS[0])
    with pytest.raises(tensorweir.Error, match=r"has no .*safetensors_weights_iterator"):
        loader()


def test_four_ranks_read_a_checkpoint_larger_than_their_shared_limit(tmp_path):
    limit = 1280 * MIB
    for shard in range(6):
        weights = {f"{shard}.{n}": torch.full((4 * MIB,), 16.0 * shard + n) for n in range(16)}
        save_file(weights, tmp_path / f"model-{shard}.safetensors")
    _, ranks = run_job(limit, "vllm_ranks.py", tmp_path, 4, evict=[tmp_path])
    shutil.rmtree(tmp_path)
    assert ranks == [{"seen": 96, "wrong": 0}] * 4
