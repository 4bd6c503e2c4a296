"""The one engine: it keeps a C model in step with the weights that it serves, on any device.

The library decides where each weight lives. This allocates, and changes the weights' forms.
"""

import dataclasses
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tensorweir import _core
from tensorweir._errors import BudgetError
from tensorweir._options import Options
from tensorweir._runtime import experts, forms, pressure
from tensorweir._runtime.feed import Feed, progress_bar, request_for, sent
from tensorweir._runtime.link import RingLink, link_for
from tensorweir._runtime.turns import Cause, Turn, uploads
from tensorweir._weights import assigned, computed, slices, subclasses
from tensorweir._weights.running import changes, new_lock, thread
from tensorweir._weights.weight import ORIGIN, SMALL_BYTES, Weight, allocate

_EXPERT_TOTALS = ("expert_uses", "expert_reads", "expert_copies")
_TOTALS = ("bytes_read", "bytes_written", "stall_seconds", "bytes_copied", *_EXPERT_TOTALS)
_UNKNOWN_FREE = 1 << 60
_REVIEW_SECONDS = 0.1


class Engine:
    """Weights refer to their engine and not the reverse, so it closes with the last of them."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.link = link_for(options)
        self.gpu = self.link if isinstance(self.link, RingLink) else None
        self.device = self.link.device if self.link else torch.device("cpu")
        self.weights: weakref.WeakSet[Weight] = weakref.WeakSet()
        self.roots: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # that hold the weights
        self.experts = experts.Learner(self.weights)
        self.on_turn: Callable[[torch.nn.Module], None] = lambda root: None
        self.totals: Counter[str] = Counter()  # of closed models, and of edits
        self.lock = new_lock()
        self.threads: list[int] = []  # in a pass now
        self.is_captured = False  # a CUDA graph has the addresses of resident weights
        self._feed: Feed | None = None
        self.is_stale = False  # some weight is missing from the plan
        self._taken: Counter[str] = Counter()  # for good, by home
        self._copies: weakref.WeakSet[Weight] = weakref.WeakSet()  # in RAM by our own choice
        self._next_review = 0.0
        self._floor = _UNKNOWN_FREE  # of the last plan
        self._staying: list[Weight] = []  # on a device without a ring
        self._mappings: weakref.WeakKeyDictionary[_core.Memory, _core.Recipe]
        self._mappings = weakref.WeakKeyDictionary()
        self._mapped_files: tuple[int, _core.Request] | None = None
        self._device_cap: int | None = None  # once activations have needed the experts' room
        self._last_turn: tuple[int | None, int] | None = None  # a component, and its `low`
        if self.gpu:
            pressure.HOLDERS.add(self)

    def add(self, weight: Weight) -> None:
        """The engine plans again when the weight is first used."""
        with self.lock:
            weight.engine, self.is_stale = self, True
            self.weights.add(weight)
            for source in weight.sources:
                if source.engine is None:
                    self.add(source)

    def _unsettled(self) -> list[Weight]:
        """Those that need a plan."""
        found = (
            each
            for each in self.weights
            if not each.can_be_plain
            and (self.gpu or each.plain_storage is None)
            and (each.recipe if each.home is None else self.gpu)
            and (each.link or not self.link)
        )
        return sorted(found, key=lambda weight: weight.order)

    def open(self) -> dict[str, Any]:
        """Plans for the weights that exist now, reads none, and returns the plan."""
        with self.lock:
            self._close()
            options, gpu = self.options, {}
            if options.host_budget:
                left = max(options.host_budget - self._taken["ram"], 0)
                left = max(left - computed.host_bytes(self.weights)[0], min(left, self._floor))
                options = dataclasses.replace(options, host_budget=left)
            if self.gpu:
                takers = [self, *pressure.neighbours(self)]
                free = self.gpu.free_memory() + sum(each.resident_bytes() for each in takers)
                gpu = options.for_gpu(max(free, 1)) | {"device": self.gpu.ring}
                gpu["device_budget"] = self._device_cap or gpu["device_budget"]
            staying = set(self._staying)
            weights = [weight for weight in self._unsettled() if weight not in staying]
            self._feed = feed = Feed(weights, options, self.link, **gpu)
            for index, weight in enumerate(weights):
                weight.entry = feed, index
            self.is_stale = self.experts.has_news = False
            self._floor = feed.plan["floor"]
            return feed.plan

    def _close(self) -> None:
        if self._feed:
            stats = self._feed.model.stats()
            self.totals.update({key: stats[key] for key in _TOTALS})
        self._feed = self._last_turn = None
        changes.count += 1
        for weight in self.weights:
            weight.entry = None

    def retire(self) -> None:
        """Frees all that it holds, until a weight is used again."""
        with self.lock:
            self._close()
            if self.gpu:
                self.gpu.rest()

    def prepare(self) -> dict[str, Any]:
        """The first plan, which `settle` then carries out."""
        if self.link is None or self.gpu:
            return self.open()
        # No free memory is known for such a device, so only what the user asks for stays there.
        asked = self.options
        if asked.device_budget is None and asked.resident is None:
            asked = dataclasses.replace(asked, resident=0)
        weights = sorted(filter(lambda each: each.count, self.weights), key=lambda each: each.order)
        sources = [sent(weight, to_gpu=False) for weight in weights]
        _, homes = request_for(weights, asked, sources, **asked.for_gpu(_UNKNOWN_FREE)).plan()
        self._staying = [w for w, home in zip(weights, homes, strict=True) if home == "device"]
        return self.open() | {"device": sum(weight.bytes for weight in self._staying)}

    def settle(self) -> None:
        """Reads the weights that stay for good. If those are all, the C model closes."""
        feed = self._feed
        assert feed
        with torch.inference_mode(False):
            if self.link is None:
                self._take(feed)
            elif self.gpu is None:
                while self._staying:
                    self._taken["device"] += self._staying.pop().hold().nbytes
            elif feed.plan["stays"]:
                for index, weight, memory in uploads(feed, range(len(feed.weights)), retry=True):
                    weight.stay(feed.widened(weight, index, memory.untyped_storage()))
                    self._taken["device"] += weight.bytes
                self.gpu.finish()
        if not self._unsettled():
            self.retire()

    def _take(self, feed: Feed) -> None:
        homes = [feed.model.home(index) for index in range(len(feed.weights))]
        chosen = [index for index, home in enumerate(homes) if home == "ram" or feed.plan["stays"]]
        copies = [
            feed.sizes[i] for i in chosen if homes[i] == "ram" and feed.sizes[i] > SMALL_BYTES
        ]
        # The window would need room for the largest anyway.
        may_give_way = self.options.host_mode == "auto" and sum(copies) > 2 * max(copies, default=0)
        with progress_bar(sum(feed.sizes[index] for index in chosen)) as progress:
            for index in chosen:
                if weight := feed.weights[index]():
                    memory = feed.model.take(index)
                    weight.home, weight.entry = torch.frombuffer(memory, dtype=weight.dtype), None
                    if may_give_way and homes[index] == "ram" and weight.bytes > SMALL_BYTES:
                        self._copies.add(weight)
                    else:
                        self._taken[homes[index]] += weight.bytes
                    if homes[index] == "mapped" and weight.recipe:
                        self._note_mapping(memory, weight.home, weight.recipe)
                progress.update(feed.sizes[index])

    def make_plain(self, roots: Iterable[torch.nn.Module], *, spilled: bool = True) -> None:
        """Of the weights that `settle` has read, and of all others that have a lasting home."""
        # A library may repack its own class of weight, and only a wrapper keeps that out of RAM.
        mapped = sum(recipe.bytes for recipe in self._mappings.values())
        is_tight = mapped and 2 * mapped > _core.limits()[1]
        with torch.inference_mode(False):
            for weight, tensors in forms.users_in(roots).items():
                if isinstance(weight, computed.Computed):
                    weight.settle()
                if weight.spill and weight.stays_wrapped:
                    continue
                if is_tight and any(map(subclasses.library_class, tensors)):
                    continue
                if weight in self._copies and weight.home is not None:
                    values, weight.home = weight.home, None
                    forms.make_plain_for_now(weight, tensors, values)
                elif weight.can_be_plain and (spilled or not weight.spill):
                    forms.make_plain(tensors, weight.hold())

    def review_copies(self) -> bool:
        """Plans anew once less memory is left than our copies in RAM take. True if it did."""
        if not self._copies or time.monotonic() < self._next_review:
            return False
        self._next_review = time.monotonic() + _REVIEW_SECONDS
        with self.lock:
            if _core.limits()[1] >= self.resident_bytes() or not self._can_turn():
                return False
            users = forms.users_in(self.roots, on_host=True)
            for weight in list(self._copies):
                if forms.can_give_way(weight, users.get(weight, [])):
                    forms.give_way(weight, users.get(weight, []))
            self._copies.clear()
            if self._unsettled():
                self.open()
                self.settle()
                self.make_plain(self.roots, spilled=False)
        return True

    def _note_mapping(self, memory: Any, values: torch.Tensor, recipe: _core.Recipe) -> None:
        self._mappings[memory] = recipe
        vars(values.untyped_storage())[ORIGIN] = self, recipe

    def map(self, recipe: _core.Recipe) -> torch.UntypedStorage:
        """What another process's engine took as a mapping."""
        request = _core.Request([("", recipe, 0, _core.UNALIGNED, 0)], host_mode="mmap")
        memory = _core.Model(request).take(0)
        values = torch.frombuffer(memory, dtype=torch.uint8)
        self._note_mapping(memory, values, recipe)
        return values.untyped_storage()

    def recipes(self) -> list[_core.Recipe]:
        with self.lock:
            unedited = (each.recipe for each in self.weights if each.recipe and each.home is None)
            return [*unedited, *self._mappings.values()]

    @property
    def has_host_tensors(self) -> bool:
        """True if plain tensors on the host need a look before each pass."""
        return bool(self._mappings or self._copies)

    def check_files(self) -> None:
        """Plain tensors on a mapping would show another program's writes to their file."""
        if not self._mappings:
            return
        checked = self._mapped_files
        if checked is None or checked[0] != len(self._mappings):
            rows = [("", recipe, 0, 0, 0) for recipe in self._mappings.values()]
            checked = self._mapped_files = len(rows), _core.Request(rows)
        checked[1].check_files()

    def entry(self, weight: Weight) -> tuple[Feed, int] | None:
        """None for an edited weight on a device, until a pass begins and plans for it."""
        entry = weight.entry
        if entry is None and weight.home is None and not weight.is_computed:
            with self.lock:
                if weight.entry is None:
                    self.open()
                entry = weight.entry
        return entry

    def read(self, weight: Weight) -> torch.Tensor:
        if weight.is_computed:
            return weight.read()
        if entry := self.entry(weight):
            if weight.flags & _core.EXPERT and thread.call:
                entry[0].herald.expect(entry[1])
            values = entry[0].read(weight, entry[1])
            slices.note_whole_read(weight)
            return values
        values = weight.read_range(0, weight.count)
        return self.link.upload(values) if self.link else values

    def expect(self, weight: Weight, numbers: Sequence[int]) -> None:
        """These experts of a stack will be read next, in order."""
        if (entry := self.entry(weight)) and weight.flags & _core.STACKED:
            entry[0].herald.expect(entry[1], numbers)

    def read_expert(self, weight: Weight, number: int) -> torch.Tensor:
        assert weight.recipe
        while (entry := self.entry(weight)) and weight.flags & _core.STACKED:
            try:
                return entry[0].read_expert(weight, entry[1], number)
            except BudgetError:
                if not (thread.call and thread.call.reclaim()):
                    raise
        return weight.read().view(weight.recipe.shape[0], -1)[number].clone()

    def review_plan(self) -> None:
        """Before a pass: drops a plan that took some weight to be used in another way."""
        with self.lock:
            if self.experts.has_news and self._can_turn():
                self._close()

    def read_rows(self, weight: Weight, rows: torch.Tensor, width: int) -> torch.Tensor:
        """`rows` is a contiguous int64 tensor on the CPU."""
        values = allocate(rows.numel() * width, weight.dtype)
        entry = self.entry(weight)
        if entry and entry[0].packings[entry[1]] is None:
            entry[0].model.read_rows(entry[1], rows.data_ptr(), rows.numel(), values.data_ptr())
        else:  # the library knows it only as stored bytes, which have no rows
            for row, part in zip(rows.tolist(), values.view(-1, width), strict=True):
                part.copy_(weight.read_range(row * width, width))
        return values

    def forget(self, weight: Weight) -> None:
        """Drops the library's copies of a weight whose values or whose device have changed."""
        if entry := weight.entry:
            feed, index = entry
            feed.model.forget(index)
            if weight.home is not None and weight.home is not feed.sources[index]:
                weight.entry, self.is_stale = None, True

    def begin(self, component: int | None, free: int) -> None:
        """Makes a component's weights resident, at the cost of those that do not run."""
        last = self._last_turn
        if last and last[0] == component and free >= last[1] and not self.is_stale:
            return
        with self.lock:
            if not self._can_turn():
                return
            if self.is_stale or self._feed is None:
                self.open()
            for other in pressure.neighbours(self):
                if lacks := self._turn("begin", component).answer["lacks"]:
                    other.make_room(None, self.free_memory() + lacks)
            self._carry_out(turn := self._turn("begin", component))
            self._last_turn = component, turn.answer["low"]

    def make_room(self, component: int | None, wanted: int | None = None) -> bool:
        """Frees GPU memory: until `wanted` is free, or else a step. False if it freed none."""
        # Two engines may ask this of each other.
        if not self.lock.acquire(blocking=False):
            return False
        try:
            before = self.resident_bytes()
            if self._can_turn() and self._shed_experts(component is not None, wanted):
                return True
            if before and self._can_turn():
                if self._feed is None:
                    self.open()
                why: Cause = "short" if wanted is None else "room"
                self._carry_out(self._turn(why, component, wanted or 0))
                self._last_turn = None
            return self.resident_bytes() < before
        finally:
            self.lock.release()

    def _shed_experts(self, is_running: bool, wanted: int | None) -> bool:
        """Kept experts give way first. They lie in the window, so that takes a new plan."""
        kept = self._feed.kept_experts if self._feed else 0
        lacks = kept // 2 if wanted is None else wanted - self.free_memory()
        if not (self._feed and kept and lacks > 0):
            return False
        budget = self._feed.plan["device_budget"]
        if is_running:
            self._device_cap = budget - min(max(lacks, budget // 16), kept)
        self._close()
        return True

    def _can_turn(self) -> bool:
        """A tensor must not change its form under another thread's operator."""
        return not self.is_captured and set(self.threads) <= {threading.get_ident()}

    def free_memory(self) -> int:
        assert self.gpu
        return self.gpu.free_memory()

    def resident_bytes(self) -> int:
        """Of the weights that could give way: on a GPU, or else in RAM."""
        copies = (each.resident for each in self.weights if not each.for_good)
        plain = (each.bytes for each in self.weights if each.plain_storage is not None)
        kept = self._feed.kept_experts if self._feed else 0
        return kept + sum(plain) + sum(each.nbytes for each in copies if each is not None)

    def _turn(self, why: Cause, component: int | None, wanted: int = 0) -> Turn:
        assert self._feed
        return Turn(self._feed, forms.users_in(self.roots), why, component, wanted)

    def _carry_out(self, turn: Turn) -> None:
        try:
            turn.carry_out()
        finally:
            for root in self.roots if turn.going or turn.coming else ():
                self.on_turn(root)

    def stats(self) -> Counter[str]:
        assigned.move_what_can()
        with self.lock:
            feed = self._feed
            now = Counter(feed.model.stats() if feed else {})
            now.update(self.totals)
            now["backed"] = sum(weight.bytes for weight in self.weights if weight.spill)
            now["mapped"] += sum(recipe.bytes for recipe in self._mappings.values())
            window = (
                0 if feed is None or feed.window is None else len(feed.window) - feed.kept_experts
            )
            if self.link:
                now["device"] = self._taken["device"] + self.resident_bytes() + window
            else:
                now["ram"] = self._taken["ram"] + self.resident_bytes()
                now["ram"] += sum(computed.host_bytes(self.weights))
            now["pinned"] = self.gpu.pinned() if self.gpu else 0
            return now
