"""Language models generate with the logits of the model whole on the GPU."""

import functools

import pytest
import torch
import transformers
from support.gpu_models import BF16, assert_agree, assert_same, decoder, generate, t5_sizes


def tied(width):
    return decoder(width, tie_word_embeddings=True)


def experts(width):
    return decoder(
        width, "Qwen3Moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=width // 2
    )


def t5(width):
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**t5_sizes(width)))


def test_a_model_that_fits(gpu, saved):
    assert_agree(generate, *saved(gpu, decoder).pair(gpu, device_budget=None), streams=False)


@pytest.mark.parametrize(
    ("build", "stored", "run"),
    [
        pytest.param(decoder, BF16, BF16, id="untied"),
        pytest.param(tied, BF16, BF16, id="tied"),
        pytest.param(decoder, torch.float32, BF16, id="narrowed"),
        pytest.param(decoder, BF16, torch.float32, id="widened"),
        pytest.param(experts, BF16, BF16, id="experts"),
        pytest.param(t5, torch.float32, torch.float16, id="half with fp32 modules"),
    ],
)
def test_a_model_in_half_its_size(gpu, saved, build, stored, run):
    checkpoint = saved(gpu, build, stored)
    budget = checkpoint.count * min(stored.itemsize, run.itemsize) // 2
    assert_agree(generate, *checkpoint.pair(gpu, run, device_budget=budget))


def test_a_static_cache(gpu, saved):
    """transformers then compiles the whole model by itself. This backend changes no bit."""
    torch.compiler.reset()
    reference, model = saved(gpu, decoder).pair(gpu)
    config = transformers.CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    run = functools.partial(generate, cache_implementation="static")
    assert_same(run(model, compile_config=config), run(reference, disable_compile=True))


def test_a_static_cache_with_inductor_and_cuda_graphs(real, saved):
    """Fused kernels round otherwise, so no reference has the same bits."""
    torch.compiler.reset()
    reference, model = saved(real, decoder).pair(real, torch.float32)
    expected = generate(reference)
    for _ in range(3):
        ours = generate(model, cache_implementation="static")
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)
