"""Which jobs live, over seeded sizes and real limits. All sizes are MiB."""

import json
import random
import subprocess
import sys

import pytest
from support.toy_job import ENVIRONMENT

# A window may hold this much beyond the weights themselves.
SLACK = 32


def draw(seed):
    sizes = random.Random(seed)
    return {"weights": 4 * sizes.randint(16, 28), "activations": sizes.randint(64, 192)}


AS_STORED, WIDENED = draw(1), draw(2) | {"stored": "bfloat16"}
JOBS = {
    "with and without": [
        job | {"limit": job["weights"] + job["activations"] + SLACK, "plain": plain}
        for job in (AS_STORED, WIDENED)
        for plain in (True, False)
    ],
    "as stored": [
        AS_STORED | {"limit": AS_STORED["activations"] + room} for room in (16, 48, 96, 192, 384)
    ],
    "widened": [
        WIDENED | {"limit": WIDENED["activations"] + room} for room in (48, 96, 144, 192, 384)
    ],
    "together": [
        job | {"activations": 0, "models": models, "limit": limit}
        for job in (AS_STORED, WIDENED)
        for models, limit in ((3, 96), (5, 160))
    ],
}


@pytest.fixture(scope="module")
def codes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("survivors")
    jobs = json.dumps([job for each in JOBS.values() for job in each])
    command = [sys.executable, "-m", "support.survivors", folder, jobs]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    for path in folder.iterdir():
        path.unlink()
    assert result.returncode == 0, result.stderr
    found = iter(json.loads(result.stdout))
    return {name: [next(found) for _ in each] for name, each in JOBS.items()}


def test_a_job_that_lives_without_tensorweir_lives_with_it(codes):
    assert codes["with and without"] == [0] * 4


@pytest.mark.parametrize("job", ["as stored", "widened"])
def test_a_job_that_lives_under_one_limit_lives_under_higher_ones(job, codes):
    lives = [code == 0 for code in codes[job]]
    assert lives == sorted(lives) and lives[-3:] == [True] * 3, codes[job]


def test_models_that_run_at_once_share_the_budget(codes):
    assert codes["together"] == [0] * 4
