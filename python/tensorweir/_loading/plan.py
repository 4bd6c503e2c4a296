import dataclasses
import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from tensorweir import _core
from tensorweir._dtypes import take_one_dtype
from tensorweir._errors import ArgumentError
from tensorweir._loading import hub
from tensorweir._loading.checkpoint import Source, local_path, take_place, tensors_in
from tensorweir._loading.classes import has_config
from tensorweir._loading.load import build
from tensorweir._options import Options, refuse_unknown
from tensorweir._runtime import cuda
from tensorweir._runtime.bind import gather
from tensorweir._runtime.feed import request_for, sent
from tensorweir._upstream import private
from tensorweir._weights.members import modules_of


class Plan(SimpleNamespace):
    """The keys of `tensorweir plan --json`, as attributes. Printing it gives the report."""

    fits: bool
    estimate: bool
    weights: int
    floor: int
    read_per_pass: int
    read_per_token: int | None
    text: str

    def __repr__(self) -> str:
        return self.text.rstrip()


def plan(source: Source, cls: Any = None, **options: Any) -> Plan:
    """Says where `load` would put the weights, from headers alone.

    It takes the arguments of `load`, and also `components`, the parts of a pipeline to count, and
    `ranks`. A `host_budget` may exceed this host's limit. Of a hub name, only the configs and the
    headers are fetched.
    """
    components = options.pop("components", None)
    settings = Options.take(options)
    ranks = options.pop("ranks", None) or settings.ranks
    if not isinstance(ranks, int) or ranks < 1:
        raise ArgumentError(f"ranks is {ranks!r}: give the number of processes on this host")
    settings = dataclasses.replace(settings, ranks=ranks)
    with tempfile.TemporaryDirectory(prefix="tensorweir-") as scratch:
        if hub.is_name(source):
            from tensorweir._loading.hub_headers import stand_in

            source = stand_in(str(source), Path(scratch), options)
        source = Path(source).expanduser()
        estimate = cls is None and "config" not in options and not has_config(source, options)
        model = (
            _bare(source, settings, options) if estimate else build(source, cls, settings, options)
        )
        chosen = _chosen(modules_of(model), components)
        weights = gather(SimpleNamespace(components=chosen))
        weights = [weight for weight in weights if weight.recipe and weight.home is None]
        gpu = _gpu(settings)
        sources = [sent(weight, to_gpu=bool(gpu)) for weight in weights]
        request = request_for(weights, settings, sources, **gpu)
        report = request.report(list(chosen), estimate=estimate)
    return Plan(**json.loads(report), estimate=estimate)


def _gpu(options: Options) -> dict[str, Any]:
    """A `device_budget` is taken at its word where there is no GPU."""
    if cuda.Cuda.serves(options.device) and cuda.Cuda.count():
        return options.for_gpu(max(cuda.Cuda(options.device).free_memory(), 1))
    return {} if options.device_budget is None else options.for_gpu(0)


def _bare(source: Path, options: Options, keywords: dict[str, Any]) -> torch.nn.Module:
    """The stored tensors in one module, for a checkpoint that names no class."""
    place = take_place(keywords)
    dtype, mapping = take_one_dtype(keywords, place["subfolder"]), keywords.pop("mapping", None)
    refuse_unknown("plan", keywords)
    module = torch.nn.Module()
    tensors = tensors_in(local_path(source, place), options, mapping, place["variant"])
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.Tensor):
            cast = dtype is not None and tensor.is_floating_point()
            private.parameters(module)[name] = tensor.to(dtype) if cast else tensor
    return module


def _chosen(modules: dict[str, Any], names: str | Iterable[str] | None) -> dict[str, Any]:
    if names is None:
        return modules
    wanted = [name.strip() for name in (names.split(",") if isinstance(names, str) else names)]
    for name in wanted:
        if name not in modules:
            known = ", ".join(modules) or "none"
            raise ArgumentError(_core.escape(f"There is no component {name}. Choose from: {known}"))
    return {name: module for name, module in modules.items() if name in wanted}
