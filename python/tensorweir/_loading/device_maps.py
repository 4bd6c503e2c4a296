"""accelerate's way to place a model, as our options."""

from collections.abc import Mapping
from typing import Any

import torch

from tensorweir._options import Options

KEYWORDS = ("device_map", "max_memory", "offload_folder", "offload_buffers")
STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def device_in(device_map: Any) -> torch.device:
    """A plan has one device, so a map over several GPUs gives the first."""
    if device_map in STRATEGIES:
        return Options.take({}).device
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    gpus = [place for place in places if str(place) not in ("cpu", "disk")]
    return Options.take({"device": gpus[0] if gpus else "cpu"}).device


def options_in(keywords: Mapping[str, Any]) -> dict[str, Any]:
    device, most = device_in(keywords["device_map"]), keywords.get("max_memory") or {}
    budgets = {"host_budget": most.get("cpu"), "device_budget": most.get(device.index or 0)}
    return {"device": device, **budgets}


def translate(keywords: dict[str, Any]) -> None:
    """Puts our options in the place of accelerate's. Those that are there already win."""
    theirs = {key: keywords.pop(key, None) for key in KEYWORDS}
    for key, value in options_in(theirs).items() if theirs["device_map"] is not None else ():
        if keywords.get(key) is None:
            keywords[key] = value
