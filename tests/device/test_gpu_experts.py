"""One expert is the unit that is sent to the GPU, and kept there."""

import pytest
import torch
import transformers
from support import experts as e
from support.gpu_models import BF16, assert_same
from support.models import seeded

import tensorweir

AUTO = transformers.AutoModelForCausalLM


def copied_by(model, reference, *tokens):
    before = tensorweir.stats(model).bytes_copied
    assert_same(e.logits(model, *tokens), e.logits(reference, *tokens))
    return tensorweir.stats(model).bytes_copied - before


def check_copies(model, reference, bytes_an_element):
    assert 0 < copied_by(model, reference, 1) <= bytes_an_element * e.TOKEN
    assert copied_by(model, reference, *e.PROMPT) <= bytes_an_element * e.ALL
    copies = [copied_by(model, reference, 7) for _ in range(4)]
    assert copies[0] <= bytes_an_element * e.TOKEN and sum(copies[2:]) == 0
    assert 0 < tensorweir.stats(model).device_hit_rate < 1


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
def test_experts_in_use_stay_on_the_gpu(gpu, tmp_path, implementation):
    seeded(lambda: e.language_model("Qwen3Moe")).save_pretrained(tmp_path)
    options = {"experts_implementation": implementation}
    reference = AUTO.from_pretrained(tmp_path, **options).to(gpu.device)
    model = tensorweir.load(tmp_path, device=gpu.device, device_budget=e.ALL, **options)
    check_copies(model, reference, 2)
    assert tensorweir.stats(model).device <= e.ALL


def test_quantised_experts_cross_the_bus_as_stored(gpu, tmp_path):
    file, config = e.write_gguf(tmp_path)
    reference = tensorweir.load(file, dtype=BF16, config=config, device=gpu.device)
    model = tensorweir.load(
        file, dtype=BF16, config=config, device=gpu.device, device_budget=e.ALL * 3 // 4
    )
    check_copies(model, reference, 34 / 32)


def test_kept_experts_give_way_to_activations(simulated, tmp_path):
    seeded(lambda: e.language_model("Qwen3Moe")).save_pretrained(tmp_path)
    reference = AUTO.from_pretrained(tmp_path).to(simulated.device)
    model = tensorweir.load(tmp_path, device=simulated.device, device_budget=e.ALL * 3 // 2)
    copied_by(model, reference, 1)
    expected, before = e.logits(reference, *e.PROMPT), tensorweir.stats(model).device
    simulated.leave_free(e.ALL // 4)
    held = []
    model.model.layers[1].register_forward_pre_hook(
        lambda _, args: held.append(simulated.activation(args[0], e.ALL // 2))
    )
    assert_same(e.logits(model, *e.PROMPT), expected)
    assert tensorweir.stats(model).device < before - e.ALL // 4
    assert type(model.lm_head.weight) is torch.nn.Parameter
