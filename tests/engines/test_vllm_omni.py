"""The adapter, inside vllm-omni's own diffusion loader and offloaders."""

import pytest
import torch
import vllm_omni
from engines import omni_wan
from engines.harness import bits, file_behind, share_in_files, weight_bits
from support.gpus import Simulated
from vllm_omni.diffusion.model_loader import diffusers_loader
from vllm_omni.diffusion.offloader.distributed_layerwise_backend import (
    DistributedLayerwiseOffloadHook,
)
from vllm_omni.diffusion.offloader.module_residency import PinnedModuleStager
from vllm_omni.diffusion.offloader.sequential_backend import SequentialOffloadHook
from vllm_omni.plugins import load_omni_general_plugins

import tensorweir
from tensorweir.adapters import vllm_omni as adapter


@pytest.fixture(scope="module")
def folder(wan, tmp_path_factory):
    omni_wan.start(tmp_path_factory.mktemp("ranks") / "rendezvous")
    return wan(layers=3, width=1024)


@pytest.fixture(scope="module")
def expected(folder):
    """The weights from vllm-omni alone, with the adapter installed but not asked for."""
    load_omni_general_plugins()
    pipeline, _ = omni_wan.load(folder)
    assert share_in_files(pipeline.transformer.parameters()) == 0
    found = weight_bits(pipeline)
    omni_wan.switch_on()
    return found


@pytest.mark.parametrize("threads", [False, True])
def test_weights_are_streamed_into_files(threads, folder, expected, monkeypatch):
    stream, files = tensorweir.stream, []
    monkeypatch.setattr(
        tensorweir,
        "stream",
        lambda file, *rest, **options: files.append(file) or stream(file, *rest, **options),
    )
    pipeline, _ = omni_wan.load(folder, enable_multithread_weight_load=threads)
    assert weight_bits(pipeline) == expected
    assert files == sorted(map(str, folder.glob("transformer/*.safetensors")))
    assert share_in_files(pipeline.transformer.parameters()) > 0.99
    assert file_behind(pipeline.text_encoder.shared.weight)


def test_layerwise_offload_stores_blocks_in_files(folder, expected):
    """Asking the CPU build of PyTorch for pinned memory would fail."""
    pipeline, _ = omni_wan.load(folder, enable_layerwise_offload=True, pin_cpu_memory=True)
    blocks = pipeline.transformer.blocks
    hooks = [block._hook_registry.get_hook("layerwise_offload") for block in blocks]
    stores = [store for hook in hooks for store in hook.dtype_cpu_flattened_weights.values()]
    assert share_in_files(stores) > 0.99
    assert blocks[-1].attn1.to_qkv.weight.numel() == 0
    for index, block in enumerate(blocks):
        hooks[index - 1].prefetch_layer(non_blocking=False)
        for name, weight in block.named_parameters(prefix=f"transformer.blocks.{index}"):
            assert bits(weight) == expected[name]
        hooks[index].offload_layer()


def test_the_other_host_stores_lie_in_files(expected):
    layer = torch.nn.Linear(1024, 1024, bias=False)
    values = layer.weight.detach().clone()
    PinnedModuleStager(layer, omni_wan.CPU, pin_memory=True)
    assert file_behind(layer.weight) and torch.equal(layer.weight, values)

    weights = dict(layer.named_parameters())
    shards, _ = DistributedLayerwiseOffloadHook._shard_and_pin(weights, {}, 2, 1, True)
    shard = shards[torch.float32]
    assert file_behind(shard) and torch.equal(shard, values[512:].flatten())


def test_an_unknown_version_is_named_and_a_changed_one_stops(expected, monkeypatch, capsys):
    monkeypatch.setattr(vllm_omni, "__version__", "9.9.9")
    monkeypatch.delattr(diffusers_loader, "safetensors_weights_iterator")
    with pytest.raises(tensorweir.Error, match=r"has no .*safetensors_weights_iterator"):
        adapter.install.__wrapped__()
    assert "vllm-omni 9.9.9 is a version that this plug-in does not know" in capsys.readouterr().err


def test_model_level_offload_returns_a_module_to_the_same_files(expected):
    """On the simulated driver."""
    layer = tensorweir.offload(torch.nn.Linear(1024, 1024))
    values, address = layer.weight.detach().clone(), layer.weight.data_ptr()
    with Simulated() as gpu:
        hook = SequentialOffloadHook([], torch.device("cuda", 0), pin_memory=True)
        for _ in range(3):
            hook._to_gpu(layer)
            hook._to_gpu(layer)
            assert gpu.used() >= values.nbytes and layer.weight.data_ptr() != address
            layer.weight.data.add_(1)
            hook._to_cpu(layer)
            assert gpu.used() == 0 and layer.weight.data_ptr() == address
            assert torch.equal(layer.weight, values.add_(1))
