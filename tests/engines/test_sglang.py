"""The plug-in, inside SGLang's own loader, mapping, hook registry and offload manager."""

import copy
import mmap
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import sglang
import torch
from engines import sglang_h3
from engines.harness import bits, file_behind, run_job, share_in_files, weight_bits
from engines.sglang_h3 import H3, Loader
from safetensors.torch import load_file, save_file
from sglang.multimodal_gen.runtime import distributed
from sglang.multimodal_gen.runtime.layers.quantization.fp8 import Fp8Config
from sglang.multimodal_gen.runtime.loader import fsdp_load, weight_utils
from sglang.multimodal_gen.runtime.loader.component_loaders import component_loader
from sglang.multimodal_gen.runtime.managers.memory_managers import layerwise_offload
from support.limits import GIB, MIB

import tensorweir
from tensorweir.adapters import sglang as adapter
from tensorweir.adapters._backing import back

LAYERS = 4


class Preprocessed(H3):
    def preprocess_loaded_state_dict(self, weights):
        return ((name, torch.cat(tensor.chunk(2)[::-1])) for name, tensor in weights)


# For each case: the checkpoint, and what its loader takes.
CASES = {
    "as stored": ("bf16", dict),
    "cast": ("fp32", dict),
    "dequantised from FP8": ("fp8", dict),
    "quantised to FP8": ("bf16", lambda: {"quant_config": Fp8Config()}),
    "preprocessed": ("bf16", lambda: {"cls": Preprocessed}),
}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return sglang_h3.start(tmp_path_factory.mktemp("ranks") / "rendezvous")


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory, settings):
    top = tmp_path_factory.mktemp("h3")
    yield {kind: sglang_h3.save(top / kind, LAYERS, kind) for kind in ("bf16", "fp32", "fp8")}
    shutil.rmtree(top)


@pytest.fixture(scope="module")
def expected(checkpoints, settings):
    """Each case's weights from SGLang alone. From then on the plug-in is on."""
    found = {}
    for case, (kind, options) in CASES.items():
        model = Loader(LAYERS, **options())(checkpoints[kind], settings)
        assert tensorweir.stats(model).backed == 0
        found[case] = weight_bits(model)
    sglang_h3.switch_on()
    return found


@pytest.mark.parametrize("case", CASES)
def test_weights_have_sglangs_bits_and_lie_in_files(case, expected, checkpoints, settings):
    kind, options = CASES[case]
    model = Loader(LAYERS, **options())(checkpoints[kind], settings)
    assert weight_bits(model) == expected[case]
    assert share_in_files(model.blocks.parameters()) > 0.99


def test_the_converted_dict_holds_only_mappings(expected, checkpoints, settings, monkeypatch):
    dequantise, seen = fsdp_load._maybe_dequantize_fp8, []

    def look(tensor, dtype, name, converted):
        held = [each for each in converted._weights.values() if not each.is_meta]
        seen.append((share_in_files(held), len(converted) - len(held)))
        monkeypatch.setattr(fsdp_load, "_maybe_dequantize_fp8", dequantise)
        return dequantise(tensor, dtype, name, converted)

    monkeypatch.setattr(fsdp_load, "_maybe_dequantize_fp8", look)
    # Run:ai's streamer, SGLang 0.5.17's default, is not installed: a call of it would fail.
    monkeypatch.setattr(weight_utils, "HAS_RUNAI_MODEL_STREAMER", True, raising=False)
    Loader(LAYERS)(checkpoints["fp8"], settings)
    assert seen == [(1.0, LAYERS + 1)]


@pytest.mark.parametrize("case", ["as stored", "quantised to FP8"])
def test_layerwise_offload_stores_layers_in_files(
    case, expected, checkpoints, settings, monkeypatch
):
    """The CPU stands in for the device, and asking it for pinned memory would fail."""
    monkeypatch.setattr(torch.cpu, "current_device", lambda: 0)
    kind, options = CASES[case]
    model = Loader(LAYERS, **options())(checkpoints[kind], settings)
    manager = layerwise_offload.LayerwiseOffloadManager(
        model, layers_attr_str="blocks", num_layers=LAYERS, enabled=True, pin_cpu_memory=True
    )
    tables = ("_consolidated_cpu_weights", "_strided_cpu_weights", "_mapped_cpu_weights")
    layers = [layer for table in tables for layer in getattr(manager, table, {}).values()]
    assert share_in_files(each for layer in layers for each in layer.values()) > 0.99
    assert model.blocks[-1].attn.qkv_proj.weight.numel() == 1
    for index, block in enumerate(model.blocks):
        manager.prefetch_layer(index, non_blocking=False)
        for name, weight in block.named_parameters(prefix=f"blocks.{index}"):
            assert bits(weight) == expected[case][name]
        manager.release_layer(index)


def page_aligned(size, dtype):
    return torch.frombuffer(mmap.mmap(-1, size), dtype=dtype)


def test_a_spill_file_leaves_direct_reads_on(expected, checkpoints, settings, tmp_path):
    """The CPU stands in for the device."""
    if sglang.__version__ == "0.5.17":
        assert not hasattr(layerwise_offload, "_DirectReader")
        return
    Loader(LAYERS)(checkpoints["bf16"], settings)  # the first load sets the hooks
    values = torch.randn(2, MIB // 4)
    save_file({"weight": values[1]}, tmp_path / "model.safetensors")
    layers = {
        0: {"weight": back(values[0].clone())},
        1: load_file(tmp_path / "model.safetensors"),
    }
    metadata = {"weight": {"shape": values[0].shape, "dtype": values.dtype}}
    with (
        mock.patch.object(torch.cpu, "Event"),
        mock.patch.object(layerwise_offload, "_pinned_empty", page_aligned),
    ):
        courier = layerwise_offload.MappedLayerCourier(
            mapped_cpu_weights=layers,
            weight_metadata=dict.fromkeys(layers, metadata),
            device=torch.device("cpu"),
            pin_slots=True,
            direct_read=True,
            direct_read_always=True,
        )
        for index in layers:
            courier.submit(index)
            assert torch.equal(courier.collect(index)[1]["weight"], values[index])
        courier.close()
    assert courier.direct_read
    assert MIB <= courier.stats["direct_read_bytes"] < 2 * MIB


def test_resident_layers_go_to_the_device_as_they_load(
    expected, checkpoints, settings, monkeypatch
):
    """The meta device stands in for the GPU."""
    settings = copy.copy(settings)
    settings.dit_layerwise_resident_layers = 0.5
    settings.dit_layerwise_residency_lifetime = "permanent"
    monkeypatch.setattr(distributed, "get_local_torch_device", lambda: torch.device("meta"))

    class WeightsOnly(Loader):
        def load_customized(self, folder, *_):
            with torch.device("meta"):
                model = H3(**self.build["init_params"])
            fsdp_load.load_model_from_full_model_state_dict(
                model,
                weight_utils.safetensors_weights_iterator(list(map(str, folder.iterdir()))),
                torch.device("cpu"),
                torch.bfloat16,
                param_names_mapping=fsdp_load.get_param_names_mapping(H3.param_names_mapping),
            )
            return model.blocks[:]

    monkeypatch.setattr(component_loader, "finalize_loaded_model", lambda m: m, raising=False)
    blocks = WeightsOnly(LAYERS)(checkpoints["fp32"], settings)
    devices = [{weight.device.type for weight in block.parameters()} for block in blocks]
    assert devices == [{"meta"}, {"meta"}, {"cpu"}, {"cpu"}]
    assert file_behind(blocks[-1].attn.qkv_proj.weight)


def test_a_refused_spill_folder_stops_the_load(expected, checkpoints, settings, monkeypatch):
    monkeypatch.setenv("TENSORWEIR_SPILL_DIR", "/dev/shm")
    with pytest.raises(tensorweir.BudgetError, match="backed by RAM"):
        Loader(LAYERS)(checkpoints["fp32"], settings)


def test_an_unknown_version_is_named(monkeypatch, capsys):
    monkeypatch.setattr(sglang, "__version__", "9.9.9")
    monkeypatch.setattr(adapter, "_has_plugins", lambda: False)
    monkeypatch.setattr(adapter, "_LOAD", f"{adapter.RUNTIME}.loader.utils.gone")
    with pytest.raises(tensorweir.Error, match=r"has no sglang\S*gone"):
        adapter.install.__wrapped__()
    assert "SGLang 9.9.9 is a version that this plug-in does not know" in capsys.readouterr().err


def test_a_release_without_plugins_says_how_to_start_it(monkeypatch, capsys):
    from sglang.srt.plugins import load_plugins

    monkeypatch.setenv("SGLANG_PLUGINS", "tensorweir")
    load_plugins()
    told = "python -m tensorweir.auto" in capsys.readouterr().err
    assert told == (sglang.__version__ == "0.5.17")


def test_two_ranks_share_a_limit_that_sglang_alone_exceeds(tmp_path, settings):
    layers, limit = 64, 1400 * MIB
    model = sglang_h3.save(tmp_path / "h3", layers, "fp8")
    path = f"{os.environ['PYTHONPATH']}:{Path(__file__).parents[1]}"
    job = {"evict": [model], "PYTHONPATH": path}
    usual, expected = run_job(8 * GIB, "sglang_ranks.py", model, layers, "off", **job)
    _, digests = run_job(limit, "sglang_ranks.py", model, layers, "on", **job)
    shutil.rmtree(model)
    assert digests == expected and len(set(digests)) == 2
    assert usual.peak_unreclaimable > limit
