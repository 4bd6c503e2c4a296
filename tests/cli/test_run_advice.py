"""After a kill, `run` says what filled the memory, and advises only what was not tried."""

import os
import sys
from importlib import util
from pathlib import Path

import pytest
from support.command import COMMAND, write_shard
from support.limits import MIB, run_capped

LIBRARY = next(Path(util.find_spec("tensorweir._core").origin).parent.glob("libtensorweir.so*"))

JOB = """
import ctypes, sys, time
how, checkpoint, library = sys.argv[1:]
if how == "streams":
    handle = ctypes.byref(ctypes.c_void_p())
    assert ctypes.CDLL(library).tw_checkpoint_open(checkpoint.encode(), None, handle, None) == 0
elif how == "reads":
    file = open(checkpoint, "rb")
held = []
while True:
    held.append(b"x" * (2 << 20))
    time.sleep(0.01)
"""
AUTO, ATTACH, SMALLER, STREAM = "run --auto", "attach", "batch size", "HOST_MODE=stream"


@pytest.mark.parametrize(
    ("flags", "how", "mib", "variables", "cause", "remedies"),
    [
        ([], "reads", 200, {}, "probably weights: 200 MiB", [AUTO, SMALLER]),
        ([], "reads", 2, {}, "probably activations", [SMALLER, AUTO]),
        ([], "streams", 200, {}, "weights (200 MiB) were streamed", [SMALLER, STREAM]),
        (["--auto"], "streams", 200, {"TENSORWEIR_HOST_MODE": "stream"}, "activations", [SMALLER]),
        (["--auto"], "reads", 200, {}, "tensorweir did not stream", [ATTACH, SMALLER]),
        (["--auto"], "neither", 200, {}, "no checkpoint was seen", [ATTACH, SMALLER]),
    ],
)
def test_advice(tmp_path, flags, how, mib, variables, cause, remedies):
    checkpoint = tmp_path / "model.safetensors"
    write_shard(checkpoint, {"weight": ("U8", [mib * MIB])})
    job = [sys.executable, "-IS", "-c", JOB, how, checkpoint, LIBRARY]
    result = run_capped(96 * MIB, [COMMAND, "run", *flags, "--", *job], env=os.environ | variables)
    assert result.returncode == 137, result.stderr
    assert cause in result.stderr.partition("filled by")[2].partition("\n")[0]
    advice = result.stderr.partition("  try ")[2]
    given = [each for each in (AUTO, ATTACH, SMALLER, STREAM) if each in advice]
    assert sorted(given, key=advice.index) == remedies
