"""A CPU build of vLLM serves a real model."""

from engines.harness import run_job
from huggingface_hub import snapshot_download
from support.limits import GIB


def test_the_server_answers_as_with_the_default_loader():
    model = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]
    )
    usual, expected = run_job(4 * GIB, "vllm_serve.py", model, evict=[model])
    ours, answer = run_job(
        4 * GIB, "vllm_serve.py", model, "--load-format", "tensorweir", evict=[model]
    )
    assert "Paris" in answer["text"]
    assert answer == expected  # with the five likeliest tokens' log-probabilities at each step
    assert "streaming weights into vLLM. Limit: 4.00 GiB" in ours.stderr
    assert "tensorweir:" not in usual.stdout + usual.stderr
