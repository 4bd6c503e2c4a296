"""The values behind a streamed tensor and all its views. _runtime/README.md has their states."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from tensorweir import _core
from tensorweir._dtypes import dtype_named
from tensorweir._errors import BudgetError
from tensorweir._options import Options
from tensorweir._weights import forks
from tensorweir._weights.running import changes, new_lock, thread

SMALL_BYTES = 1 << 20
# Dirty pages cannot be taken back, so a spill file is filled and flushed in steps.
STEP_BYTES = 16 << 20
# In the `__dict__` of a storage on a checkpoint's mapping: its engine and its recipe.
ORIGIN = "origin"

# BLAS sees only these types, and may sum in an order that depends on an operand's address.
_BLAS_TYPES = (torch.float32, torch.float64, torch.complex64)
_BLAS_ALIGNMENT = 16

_holding = new_lock()

Fill = Callable[[torch.Tensor, int], object]  # writes a part, given its first element's number


class Uploader(Protocol):
    """The way to a device other than the CPU."""

    device: torch.device

    def upload(self, values: torch.Tensor) -> torch.Tensor: ...
    def finish(self) -> None: ...


def allocate(count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(count, dtype=dtype, device="cpu")


def flat_on(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


class Weight:
    """A flat run of elements: made by a recipe, until an edit gives it memory of its own."""

    engine: Any = None  # none while the model loads
    entry: tuple[Any, int] | None = None  # the engine's feed, and the weight's number there
    order = (0, 0)  # the component's number, and the weight's own
    link: Uploader | None = None
    is_computed = False  # see computed.py

    home: torch.Tensor | None = None  # the values on the host, in the place of the recipe's
    spill: _core.Spill | None = None  # behind `home`
    resident: torch.Tensor | None = None  # on the device: a copy as it is sent, unless `for_good`
    stays_wrapped = False  # in its spill file, so that a library's next form of it goes to one too
    for_good = False  # `resident` is the weight's only home
    plain: weakref.ref[torch.UntypedStorage] | None = None  # of plain tensors that can give way
    digest: torch.Tensor | None = None  # of `plain`, before any edit
    _draft: torch.Tensor | None = None  # on the device, during an edit

    # What blocks have learnt.
    checked_in: tuple[bool, bool] | None = None  # for unseen writes: in training, and compiled
    is_written_unseen = False
    is_routed = False  # some calls of its block pass it over
    is_sliced = False  # its block takes small slices of it, so it is read by row
    is_used_whole = False  # whatever its shape or its slices suggested
    chance = 0.0  # that a token uses it, or a given expert in it; 0 if that is unknown
    escapes = False  # views of it outlive its block's call

    def __init__(self, recipe: _core.Recipe | None, options: Options, name: str) -> None:
        self.recipe = recipe
        self.options = options
        self.name = name
        self.dtype = dtype_named(recipe.dtype) if recipe else torch.uint8
        self.count = math.prod(recipe.shape) if recipe else 0
        self.flags = 0

    @property
    def bytes(self) -> int:
        return self.count * self.dtype.itemsize

    @property
    def sources(self) -> list["Weight"]:
        """Those that are read in this one's place."""
        return []

    @property
    def plain_storage(self) -> torch.UntypedStorage | None:
        return self.plain() if self.plain else None

    @property
    def on_device(self) -> torch.Tensor | None:
        """The values, if plain tensors have them, or they are resident for good."""
        if self.for_good:
            return self.resident
        storage = self.plain_storage
        return None if storage is None else flat_on(storage, self.dtype)

    @property
    def held(self) -> torch.Tensor | None:
        """The values, on either side, unless they are the recipe's."""
        values = self.on_device
        return self.home if values is None else values

    @property
    def lasting(self) -> torch.Tensor | None:
        """The values where they are used, if an edit to them lasts."""
        return self.on_device if self.link else self.held

    @property
    def can_be_plain(self) -> bool:
        """True if an ordinary tensor can stand for it at no cost."""
        return self.count == 0 or self.for_good or (not self.link and self.home is not None)

    @property
    def is_being_edited(self) -> bool:
        return self._draft is not None

    @property
    def plan_flags(self) -> int:
        return self.flags | (_core.UNALIGNED if self.dtype in _BLAS_TYPES else 0)

    def successor(self, recipe: _core.Recipe | None) -> "Weight":
        """Another weight with this one's role in its model."""
        weight = Weight(recipe, self.options, self.name)
        weight.flags, weight.order, weight.link = self.flags, self.order, self.link
        weight.is_sliced, weight.chance = self.is_sliced, self.chance
        if self.engine:
            self.engine.add(weight)
        return weight

    def heir(self, tensor: torch.Tensor) -> "Weight | None":
        """A successor that holds `tensor`'s storage, if this kind of weight has its own way."""
        return None

    def twin(self) -> "Weight":
        """A copy that shares no edits with this one."""
        twin, values = self.successor(self.recipe), self.held
        twin.dtype, twin.count = self.dtype, self.count
        if self.for_good and values is not None:
            twin.stay(values.clone())
        elif values is not None:
            twin.overwrite(values)
        return twin

    def align(self) -> None:
        """Marks a weight that PyTorch would hold in an allocation, not in a file's mapping."""
        if self.dtype in _BLAS_TYPES:
            self.flags |= _core.ALIGNED

    @property
    def _skew(self) -> int:
        """How far past an aligned address the engine puts it."""
        skewed = self.dtype in _BLAS_TYPES and not self.flags & _core.ALIGNED and not self.link
        return self.recipe.offset % _BLAS_ALIGNMENT if skewed and self.recipe else 0

    def read(self) -> torch.Tensor:
        """All values, where they are used. Only `lasting` ones may be written to."""
        values = self.lasting if self._draft is None else self._draft
        if values is not None:
            return values
        if self.engine is None or self.count == 0:
            values = self.read_range(0, self.count)
            return self.link.upload(values) if self.link else values
        try:
            return self.engine.read(self)
        except BudgetError:
            if thread.call and thread.call.reclaim():
                return self.read()
            if self.link or not self.flags & (_core.BY_ROW | _core.STACKED):
                raise
        return self.hold()  # the plan left no room for the whole of this table

    def read_range(self, first: int, count: int) -> torch.Tensor:
        """On either side."""
        if (held := self.held) is not None:
            return held[first : first + count]
        values = allocate(count, self.dtype)
        self.read_into(values, first)
        return values

    def read_rows(self, rows: torch.Tensor, width: int) -> torch.Tensor:
        """Of a planned weight that is not held, on the CPU."""
        return self.engine.read_rows(self, rows, width)

    def read_into(self, values: torch.Tensor, first: int) -> None:
        assert self.recipe
        self.recipe.read(first, values.numel(), values.data_ptr())

    def hold(self, fill: Fill | None = None) -> torch.Tensor:
        """Gives the values a writable, lasting home, and returns it.

        With `fill`, which supplies other values than the recipe's, that home is on the host.
        Otherwise it is where the weight is used: on a device, outside any budget.
        """
        with _holding, torch.inference_mode(False):
            if not fill and (self.link or self.on_device is not None):
                if not self.for_good:
                    values = self.on_device
                    self.stay(self.read().clone() if values is None else values)
                    if self.link:
                        self.link.finish()
                assert self.resident is not None
                return self.resident
            if self.home is None:
                self._write_home(fill or self.read_into)
            assert self.home is not None
            return self.home

    def stay(self, values: torch.Tensor) -> None:
        """Makes `values`, on the device, the weight's only home."""
        if (storage := self.plain_storage) is not None:
            vars(storage).clear()
        self._drop_copies()
        self.resident, self.for_good = values, True
        self.home = self.spill = self.plain = None

    def overwrite(self, values: torch.Tensor) -> None:
        """Gives the weight these flat values, from any device, in a home on the host."""
        with _holding, torch.inference_mode(False):
            self._write_home(lambda to, first: to.copy_(values[first : first + len(to)]))

    def move_to_spill(self) -> None:
        """For lasting values that nothing else refers to."""
        with _holding, torch.inference_mode(False):
            values = self.read()
            self._write_home(lambda to, first: to.copy_(values[first : first + len(to)]), anew=True)
            self.for_good = False
        if self.engine and self.link:
            self.engine.add(self)

    def move_into(self, spill: _core.Spill, offset: int) -> None:
        """As `move_to_spill`, to a place in a file that other weights may share."""
        with _holding, torch.inference_mode(False):
            values, self.spill = self.read(), spill
            self.home = torch.frombuffer(spill, dtype=self.dtype, offset=offset, count=self.count)
            self.overwrite(values)
            self.for_good = False

    def restart(self, storage: torch.UntypedStorage) -> None:
        """Takes these values, however many they are."""
        with _holding:
            self._drop_copies()
            self.recipe = self.home = self.spill = self.plain = self.entry = None
            self.for_good = False
            self.adopt(flat_on(storage, self.dtype))
        if self.engine and self.link:
            self.engine.add(self)

    def _leave_forks_behind(self) -> None:
        """Before a write. The address stays, so views of the weight follow."""
        if self.spill and forks.is_shared(self.spill):
            with _holding:
                forks.detach(self.spill, self._new_spill(self.spill.bytes), STEP_BYTES)

    def _write_home(self, fill: Fill, *, anew: bool = False) -> None:
        self._leave_forks_behind()
        home, spill = self.home, self.spill
        if home is None or anew:
            home, spill = self._new_home(self._skew)
        step = STEP_BYTES // self.dtype.itemsize
        for first in range(0, self.count, step):
            fill(home[first : first + step], first)
            if spill:
                spill.flush(0, spill.bytes)
        self.home, self.spill = home, spill
        self._drop_copies()

    def _drop_copies(self) -> None:
        changes.count += 1
        self.resident = None
        if self.engine:
            self.engine.forget(self)

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """In the block, writes to what `read` gives will last.

        On a device, a large weight is edited in a copy, which then goes to a spill file.
        """
        if self.lasting is None and self.link and self.bytes > SMALL_BYTES:
            with _holding:
                self._draft = draft = self.read().clone()
                try:
                    yield
                finally:
                    self._draft = None
                self.overwrite(draft)
            return
        if self.lasting is None:
            self.hold()
        self._leave_forks_behind()
        yield
        self.flush()

    def share(self, tensor: torch.Tensor) -> None:
        """Holds `tensor`'s storage, where it is."""
        values = flat_on(tensor.untyped_storage(), tensor.dtype)
        self.dtype, self.count = tensor.dtype, len(values)
        if tensor.is_cpu:
            self.link = None  # the streamed tensor takes `tensor`'s device
        if self.link:
            self.stay(values)
        else:
            self.home = values

    def adopt(self, tensor: torch.Tensor) -> None:
        """As `share`, but a large storage moves to a spill file, on the CPU with `tensor`.

        A part of a storage stays, since other tensors share it.
        """
        self.share(tensor)
        if SMALL_BYTES < self.bytes <= tensor.nbytes and (tensor.is_cpu or self.link):
            self.move_to_spill()
            if tensor.is_cpu and self.home is not None:
                geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
                tensor.data = self.home.as_strided(*geometry)

    def _new_home(self, skew: int) -> tuple[torch.Tensor, _core.Spill | None]:
        size = skew + self.bytes
        if self.bytes <= SMALL_BYTES:
            storage = allocate(size, torch.uint8).untyped_storage()
            return flat_on(storage[skew:] if skew else storage, self.dtype), None
        spill = self._new_spill(size)
        return torch.frombuffer(spill, dtype=self.dtype, offset=skew, count=self.count), spill

    def _new_spill(self, size: int) -> _core.Spill:
        spill = self.options.spill(size, f"Holding {self.name} outside its checkpoint")
        forks.watch(spill)
        if self.engine:
            self.engine.totals["bytes_written"] += self.bytes
        return spill

    def flush(self) -> None:
        if self.spill:
            self.spill.flush(0, self.spill.bytes)
