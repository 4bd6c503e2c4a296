"""Says which jobs live under which limits. Each is forked into a cgroup of its own, which is quick,
and leaves PyTorch's own memory out of the limit.

python -m support.survivors FOLDER JOBS_AS_JSON
"""

import json
import os
import sys
import threading
import traceback
from pathlib import Path

import torch
import torch.distributed.tensor  # PyTorch imports it, with SymPy, when it first meets any subclass
from safetensors.torch import load_file, save, save_file
from support.limits import MIB, Cgroup, evict
from support.models import Toy, on_meta

import tensorweir

WIDTH, BLOCK_MIB = 1024, 4


def _model(path, weights, plain):
    model = on_meta(lambda: Toy(WIDTH, weights // BLOCK_MIB))
    if not plain:
        return tensorweir.attach(model, path, device="cpu", spill_dir=path.parent)
    state = {name: each.float() for name, each in load_file(path).items()}
    model.load_state_dict(state, assign=True)
    return model


@torch.no_grad()
def _work(path, weights, activations=0, models=1, plain=False):
    """Sizes are MiB, of weights as they run. The activations come all at once, between passes."""
    built = [_model(path, weights, plain) for _ in range(models)]
    results = []

    @torch.no_grad()
    def run(model):
        results.extend(model(torch.ones(1, WIDTH)) for _ in range(2))

    def run_all():
        threads = [threading.Thread(target=run, args=[model]) for model in built]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))

    run_all()
    held = torch.ones(activations * MIB, dtype=torch.uint8)
    run_all()
    del held
    return len(results) == 4 * models and all(torch.equal(each, results[0]) for each in results)


def outcome(folder, limit, stored="float32", **job):
    """The exit code, negative for a signal."""
    path = Path(folder, f"{job['weights']}-{stored}.safetensors")
    if not path.exists():
        state = Toy(WIDTH, job["weights"] // BLOCK_MIB).to(getattr(torch, stored)).state_dict()
        # `attach` copies fp32 weights that do not lie on a multiple of 16.
        for padding in ("", " " * 8):
            if int.from_bytes(save(state, {"": padding})[:8], "little") % 16 == 8:
                save_file(state, path, {"": padding})
        del state
    evict(path)
    with Cgroup(limit * MIB) as group:
        if (child := os.fork()) == 0:
            try:
                (group.path / "cgroup.procs").write_text(str(os.getpid()))
                os._exit(0 if _work(path, **job) else 1)
            except BaseException:
                traceback.print_exc()
                os._exit(2)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps([outcome(sys.argv[1], **job) for job in json.loads(sys.argv[2])]))
