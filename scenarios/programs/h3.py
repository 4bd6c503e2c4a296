"""What the two H3 replays share: ranks that each hold and run a share of every model's blocks."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from scenarios.models import REDUCED_H3


class Elsewhere(torch.nn.Module):
    """Takes the place of a block that another rank runs."""

    def __init__(self, owner: int) -> None:
        super().__init__()
        self.owner = owner

    def forward(self, hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        result = torch.empty_like(hidden_states, device="cpu")  # gloo knows no simulated GPU
        dist.broadcast(result, self.owner)
        return result.to(hidden_states.device)


def _send(_block: torch.nn.Module, _inputs: Any, result: torch.Tensor) -> None:
    dist.broadcast(result.cpu(), dist.get_rank())


def start() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    torch.set_grad_enabled(False)


def empty_share(name: str) -> Any:
    """A component on the meta device, with only this rank's blocks."""
    model = REDUCED_H3[name].empty()
    is_denoiser = name == "transformer"
    blocks = model.transformer_blocks if is_denoiser else model.model.language_model.layers
    for index, block in enumerate(blocks):
        owner = index * dist.get_world_size() // len(blocks)
        if owner == dist.get_rank():
            block.register_forward_hook(_send)
        else:
            blocks[index] = Elsewhere(owner)
    if not is_denoiser and dist.get_rank() > 0:
        model.model.visual = None
    if not is_denoiser:
        model.lm_head = None  # the pipeline takes hidden states
    return model


def stored_tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    for path in sorted(folder.glob("*.safetensors")):
        yield from load_file(path).items()


def digest(tensor: torch.Tensor) -> str:
    values = tensor.detach().cpu().contiguous()
    return hashlib.sha256(values.flatten().view(torch.uint8).numpy()).hexdigest()


def report(output: torch.Tensor, weights: dict[str, str] | None = None) -> None:
    """Prints one digest of all ranks' outputs and weights, whatever the number of ranks."""
    assert output.isfinite().all() and output.std() > 0, "the output shows nothing of the weights"
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, {"output": digest(output), **(weights or {})})
    found = sorted({entry for part in parts for entry in part.items()})
    if dist.get_rank() == 0:
        print("digest", hashlib.sha256(repr(found).encode()).hexdigest(), flush=True)
