"""Scripts that load 1 GiB themselves, under 800 MiB. `make test-scripts` runs every way."""

import os
import shutil
import sys

import pytest
from support import loading_job
from support.limits import MIB, run_capped

WAYS = list(loading_job.WAYS) if os.environ.get("TENSORWEIR_WHOLE_SWEEP") else ["torch.load"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("gibibyte")
    loading_job.write(path, WAYS)
    yield path
    shutil.rmtree(path)


@pytest.mark.parametrize("way", WAYS)
def test_the_bits_of_the_plain_script(way, folder, monkeypatch):
    monkeypatch.chdir(folder)
    expected = loading_job.outcome(way)
    command = [sys.executable, "-m", "tensorweir.auto", loading_job.__file__, folder, way]
    result = run_capped(800 * MIB, command, evict=[folder])
    assert (result.returncode, result.stdout.strip()) == (0, expected), result.stderr
    assert result.bytes_written < MIB or way == "from_tensors"
    assert result.stderr.count("not streamed") == (way == "from_tensors")
