"""A script that knows nothing of tensorweir: `python loading_job.py FOLDER WAY`."""

import hashlib
import os
import sys
from pathlib import Path

# isort: off
from safetensors import safe_open  # before PyTorch, whose import brings the patches
import torch
from safetensors.torch import load_file, load_model, save_file

# isort: on
WIDTH, DEPTH = 2048, 64  # 1 GiB


def build():
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))


class Drawn(torch.nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, device="meta")
        self.weight = torch.nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH)
        self.bias = torch.nn.Parameter(torch.zeros(WIDTH))


def build_by_drawing():
    return torch.nn.Sequential(*(Drawn() for _ in range(DEPTH)))


def build_from_tensors():
    """No steps can make these values again."""
    model = on_meta()
    for layer in model:
        layer.weight = torch.nn.Parameter(torch.empty(WIDTH, WIDTH).normal_())
        layer.bias = torch.nn.Parameter(torch.zeros(WIDTH))
    return model


def on_meta():
    with torch.device("meta"):
        return build()


def filled(model, state, **keywords):
    model.load_state_dict(state, **keywords)
    return model


def by_safe_open():
    with safe_open("model.safetensors", "pt") as file:
        return filled(build(), {name: file.get_tensor(name) for name in file.offset_keys()})


def by_load_model():
    load_model(model := build(), "model.safetensors")
    return model


def cast():
    state = {f"x.{name}": each.bfloat16() for name, each in torch.load("model.pth").items()}
    return filled(build(), {name[2:]: each for name, each in state.items()})


def dispatched():
    from accelerate import load_checkpoint_and_dispatch

    return load_checkpoint_and_dispatch(on_meta(), "model.safetensors", device_map="auto")


WAYS = {
    "torch.load": lambda: filled(build(), torch.load("model.pth")),
    "assign": lambda: filled(on_meta(), torch.load("model.pth"), assign=True),
    "to_empty": lambda: filled(on_meta().to_empty(device="cpu"), load_file("model.safetensors")),
    "safe_open": by_safe_open,
    "load_model": by_load_model,
    "cast": cast,
    "dispatch": dispatched,
    "randn": lambda: filled(build_by_drawing(), torch.load("model.pth")),
    "module": lambda: torch.load("module.pth", weights_only=False),
    "from_tensors": lambda: filled(build_from_tensors(), torch.load("model.pth")),
}


def write(folder, ways):
    torch.manual_seed(1)
    state = {
        name: torch.rand(each.shape).sub_(0.5).mul_(0.08)
        for name, each in on_meta().state_dict().items()
    }
    torch.save(state, Path(folder, "model.pth"))
    if set(ways) != {"torch.load"}:
        save_file(state, Path(folder, "model.safetensors"))
        torch.save(filled(on_meta(), state, assign=True), Path(folder, "module.pth"))


def outcome(way):
    torch.manual_seed(0)
    model, x = WAYS[way](), torch.randn(2, WIDTH)
    with torch.no_grad():
        return " ".join(hashlib.sha256(model(x).numpy().tobytes()).hexdigest() for _ in range(2))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    print(outcome(sys.argv[2]))
