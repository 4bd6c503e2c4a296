"""One open C model, which turns its leases into tensors. `plan` asks with the same request."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from tensorweir import _core
from tensorweir._errors import BudgetError
from tensorweir._options import Options
from tensorweir._runtime import experts, widen
from tensorweir._runtime.link import Link, RingLink
from tensorweir._weights.running import new_lock
from tensorweir._weights.weight import Weight, flat_on

_MOST_OVERFLOW = 4  # windows

Source = _core.Recipe | torch.Tensor


class _Progress(tqdm):
    monitor_interval = 0  # tqdm's monitor is a thread that never ends


def progress_bar(size: int) -> tqdm:
    return _Progress(desc="tensorweir", total=size, unit="B", unit_scale=True, delay=1, leave=False)


def sent(weight: Weight, *, to_gpu: bool) -> Source:
    """What the engine reads for a weight. The smaller form crosses a bus."""
    if weight.home is not None:
        return weight.home
    assert weight.recipe
    packs = to_gpu and not weight.flags & _core.BY_ROW
    return (widen.pack(weight.recipe) if packs else None) or weight.recipe


def request_for(
    weights: Sequence[Weight], options: Options, sources: Sequence[Source], **gpu: Any
) -> _core.Request:
    """`gpu` is from `Options.for_gpu`, if a GPU is to be planned for."""
    flags = ~_core.ALIGNED if gpu else ~0  # a copy to a GPU is aligned, wherever it comes from
    rows = [
        (
            each.name,
            source,
            each.order[0],
            experts.flags_of(each) & flags,
            each.bytes if gpu else 0,
            each.chance,
        )
        for each, source in zip(weights, sources, strict=True)
    ]
    return options.request(rows, **gpu)


class Feed:
    """Weights go by their number in the list that it was opened with. Opening reads nothing."""

    def __init__(
        self, weights: Sequence[Weight], options: Options, link: Link | None, **gpu: Any
    ) -> None:
        self.link = link
        self.gpu = link if isinstance(link, RingLink) else None
        self.sources = [sent(weight, to_gpu=bool(gpu)) for weight in weights]
        self.packings: list[widen.Form | None] = [None] * len(weights)
        for index, (weight, source) in enumerate(zip(weights, self.sources, strict=True)):
            if self.gpu and weight.recipe and weight.home is None and source is not weight.recipe:
                self.packings[index] = widen.prepare(weight.recipe, self.gpu.cuda, options)
                self.sources[index] = source if self.packings[index] else weight.recipe
        self.sizes = [s.bytes if isinstance(s, _core.Recipe) else s.nbytes for s in self.sources]
        self.model = _core.Model(request_for(weights, options, self.sources, **gpu))
        self.plan = self.model.plan()
        self.weights = [weakref.ref(weight) for weight in weights]
        self.herald = experts.Herald(weights, self.model)
        self._options = options
        for weight in weights:  # a stack's experts have the numbers after all weights'
            if weight.flags & _core.STACKED and weight.recipe:
                count = weight.recipe.shape[0]
                self.sizes += [weight.bytes // count] * count
                self.packings += [None] * count
        self.window: torch.Tensor | None = None
        self.window_bytes: int = self.plan["device_window" if gpu else "window"]
        self._overflow: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._lock = new_lock()

    @property
    def kept_experts(self) -> int:
        """The bytes of the GPU's window that only serve to keep experts."""
        return 0 if self.window is None else self.plan["device_experts"]

    def open_window(self) -> None:
        if self.gpu and self.window is None and self.window_bytes:
            window = self.gpu.allocate(self.window_bytes)
            with self._lock:
                if self.window is None:
                    self.model.set_window(window, self.gpu.cuda.stream())
                    self.window = window

    def acquire(self, group: _core.Group, if_roomy: bool = False) -> _core.Lease | None:
        if self.gpu is None:
            return self.model.acquire(group, 0, if_roomy)
        self.open_window()
        return self.model.acquire(group, self.gpu.cuda.stream(), if_roomy)

    def values(
        self, weight: Weight, index: int, address: int, lease: _core.Lease | None = None
    ) -> torch.Tensor:
        """A leased weight, flat and on a storage of its own, which keeps `lease` if it must."""
        if self.gpu is None:
            with torch.inference_mode(False):
                memory = _core.Memory(address, self.sizes[index], lease)
                values = torch.frombuffer(memory, dtype=weight.dtype)
            return self.link.upload(values) if self.link else values
        assert self.window is not None
        first = address - self.window.data_ptr()
        storage = self.window.untyped_storage()[first : first + self.sizes[index]]
        vars(storage)["lease"] = lease  # PyTorch keeps this for as long as any tensor views it
        return self.widened(weight, index, storage)

    def widened(self, weight: Weight, index: int, storage: torch.UntypedStorage) -> torch.Tensor:
        if (form := self.packings[index]) is None:
            return flat_on(storage, weight.dtype)
        with torch.inference_mode(False):
            return widen.widen(flat_on(storage, torch.uint8), form).view(-1)

    def read(self, weight: Weight, index: int) -> torch.Tensor:
        """Valid for the current stream's work until the last view of the result goes."""
        if (resident := weight.resident) is not None:
            return self.widened(weight, index, resident.untyped_storage()[:])
        try:
            lease = self.acquire(_core.Group([index]))
        except BudgetError:
            # An operator or a compiled block takes more than the window holds, or a whole table.
            taken = sum(map(len, self._overflow))
            if self.gpu is None or 0 < _MOST_OVERFLOW * self.window_bytes < taken:
                raise
            memory = self.gpu.allocate(self.sizes[index])
            self._overflow.add(memory.untyped_storage())
            self.upload({index: memory})
            return self.widened(weight, index, memory.untyped_storage())
        assert lease
        return self.values(weight, index, lease.addresses[0], lease)

    def read_expert(self, weight: Weight, index: int, number: int) -> torch.Tensor:
        assert weight.recipe
        at = self.model.expert(index, number)
        if self.gpu and self.packings[index] and not self.packings[at]:
            recipe = weight.recipe.slice(number)
            self.sizes[at] = recipe.pack().bytes
            self.packings[at] = widen.prepare(recipe, self.gpu.cuda, self._options)
            if not self.packings[at]:
                count = weight.count // weight.recipe.shape[0]
                return self.gpu.upload(weight.read_range(number * count, count))
        return self.read(weight, at)

    def upload(self, memories: dict[int, torch.Tensor]) -> None:
        assert self.gpu
        addresses = [memory.data_ptr() for memory in memories.values()]
        self.model.upload(memories, addresses, self.gpu.cuda.stream())
