"""SGLang's whole diffusion server, on its CPU platform."""

import sglang
from engines.harness import run_job
from support.limits import GIB, MIB

LIMIT = 2400 * MIB


def test_a_video_has_the_same_bits_under_a_limit_that_sglang_alone_exceeds(wan):
    model = wan(layers=24, width=1280)
    usual, expected = run_job(8 * GIB, "sglang_generate.py", model, evict=[model])
    if sglang.__version__ == "0.5.17":
        switch = {"python": ["-m", "tensorweir.auto"]}
    else:
        switch = {"SGLANG_PLUGINS": "tensorweir"}
    ours, video = run_job(LIMIT, "sglang_generate.py", model, evict=[model], **switch)

    assert video == expected and video["values"] > 20
    assert usual.peak_unreclaimable > LIMIT
    assert "tensorweir:" not in usual.stdout + usual.stderr
    for component in ("text_encoder", "transformer", "vae"):
        assert f"SGLang's {component} keeps its host weights in files" in ours.stdout
