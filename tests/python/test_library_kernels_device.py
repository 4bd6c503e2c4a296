"""Libraries' own tensors on the simulated GPU."""

import pytest
import torch
import transformers
from support.architectures import IDS
from support.auto import patched
from support.limits import MIB
from support.models import same_bits, seeded
from support.simulated import DEVICE, SimulatedGpu

import tensorweir

pytestmark = pytest.mark.device

Llama = transformers.LlamaForCausalLM
BUDGET = 5 * MIB


def asked(library):
    if library == "bitsandbytes":
        return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    from torchao.quantization import Int8WeightOnlyConfig

    return transformers.TorchAoConfig(Int8WeightOnlyConfig())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=96, num_hidden_layers=12, **sizes)
    path = tmp_path_factory.mktemp("llama")
    seeded(lambda: Llama(config)).save_pretrained(path)
    return path


@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its kernels for this device
@torch.no_grad()
def test_packed_weights_stream_to_a_gpu(library, folder, monkeypatch):
    monkeypatch.setenv("TENSORWEIR_DEVICE_BUDGET", str(BUDGET))
    with SimulatedGpu(memory=1024 * MIB) as gpu:
        reference = Llama.from_pretrained(
            folder, quantization_config=asked(library), device_map="cpu"
        )
        expected = reference.to(DEVICE)(IDS.to(DEVICE)).logits.cpu()
        whole = gpu.allocated
    for is_auto in (False, True):
        check_streaming(library, is_auto, folder, expected, whole)


def check_streaming(library, is_auto, folder, expected, whole):
    with SimulatedGpu(memory=1024 * MIB):
        if is_auto:
            with patched():
                model = Llama.from_pretrained(folder, quantization_config=asked(library)).to(DEVICE)
        else:
            model = tensorweir.load(folder, quantization_config=asked(library), device=DEVICE)
        for _ in range(3):
            before = tensorweir.stats(model).bytes_copied
            assert same_bits(model(IDS.to(DEVICE)).logits.cpu(), expected)
        stats = tensorweir.stats(model)
        assert stats.device <= BUDGET < whole
        assert stats.bytes_copied - before >= whole - BUDGET - MIB
