"""Interrupts, forks and exits, each in a process of its own."""

import subprocess
import sys

import pytest
from safetensors.torch import save_file
from support.models import Toy, seeded
from support.toy_job import ENVIRONMENT

PRELUDE = """
import gc, os, signal, sys, threading, time, torch, tensorweir
from support.models import Toy, on_meta, same_bits, seeded

torch.set_num_threads(1)
torch.set_grad_enabled(False)
threads_before = len(os.listdir("/proc/self/task"))
model = tensorweir.attach(on_meta(Toy), sys.argv[1], device="cpu", host_budget="6MiB")
x = torch.ones(2, 640)
expected = seeded(Toy)(x)
assert same_bits(model(x), expected)
"""

SCRIPTS = {
    "ctrl-c": """
signal.signal(signal.SIGALRM, signal.default_int_handler)
kept = []
for round in range(100):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001 + round / 20_000)
        while True:
            model(x)
    except KeyboardInterrupt:
        kept.append(round)
    assert same_bits(model(x), expected)
""",
    "fork": """
for _ in range(5):
    model(x, order=[0, 1])
    if (child := os.fork()) == 0:
        os._exit(0 if same_bits(model(x), expected) else 1)
    assert same_bits(model(x), expected)
    assert os.waitpid(child, 0)[1] == 0
""",
    "data-loader": """
loader = torch.utils.data.DataLoader(
    range(6), num_workers=2, collate_fn=lambda _: model(x), multiprocessing_context="fork"
)
assert all(same_bits(item, expected) and same_bits(model(x), expected) for item in loader)
""",
    "kernels-in-many-threads": """
torch.set_num_threads(4)
x = torch.randn(256, 640)
expected = seeded(Toy)(x)
assert all(same_bits(model(x), expected) for _ in range(5))
""",
    "exit-in-mid-pass": """
def leave(*_):
    print("done")
    sys.exit()
model.blocks[3].register_forward_pre_hook(leave)
model(x)
""",
    "dropped": """
del model
gc.collect()
assert len(os.listdir("/proc/self/task")) == threads_before
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_no_hang_and_the_same_bits(name, tmp_path):
    path = tmp_path / "toy.safetensors"
    save_file(seeded(Toy).state_dict(), path)
    command = [sys.executable, "-c", f"{PRELUDE}{SCRIPTS[name]}print('done')", path]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr
