"""Carries out the library's choice of which weights are resident on a GPU."""

from collections.abc import Iterable, Iterator
from typing import Literal

import torch

from tensorweir._runtime import forms
from tensorweir._runtime.feed import Feed, progress_bar
from tensorweir._weights.running import changes
from tensorweir._weights.weight import Weight

Cause = Literal["begin", "room", "short"]

_STREAMED, _RESIDENT, _UNMOVABLE = range(3)
_UPLOAD_BYTES = 256 << 20  # at a time, since packed ones are on the GPU twice meanwhile


class Turn:
    """What the library wants now. `tw_model_turn` has the meaning of the arguments and `answer`."""

    def __init__(
        self, feed: Feed, users: forms.Users, why: Cause, component: int | None, wanted: int = 0
    ) -> None:
        assert feed.gpu
        self._feed, self._users = feed, users
        self._opens_window = why == "begin" and component is not None
        before = [self._state(each()) for each in feed.weights]
        after = bytearray(before)
        self.answer = feed.model.turn(after, why, component, feed.gpu.free_memory(), wanted)
        self.going = [index for index, state in enumerate(after) if before[index] and not state]
        self.coming = [index for index, state in enumerate(after) if state and not before[index]]

    def _state(self, weight: Weight | None) -> int:
        if weight is None or (weight.resident is None and weight.plain_storage is None):
            return _STREAMED
        return _RESIDENT if forms.can_give_way(weight, self._users.get(weight, [])) else _UNMOVABLE

    def carry_out(self) -> None:
        feed, users = self._feed, self._users
        assert feed.gpu
        if self.going:
            feed.gpu.finish()
        for weight in filter(None, (feed.weights[index]() for index in self.going)):
            forms.give_way(weight, users.get(weight, []))
        if feed.window is None:
            feed.window_bytes = self.answer["window"]
        if self._opens_window:
            feed.open_window()
        try:
            for index, weight, memory in uploads(feed, self.coming, retry=False):
                weight.resident = memory
                changes.count += 1
                if weight in users and (feed.packings[index] is None or feed.plan["stays"]):
                    values = feed.widened(weight, index, memory.untyped_storage())
                    forms.make_plain_for_now(weight, users[weight], values)
        except torch.OutOfMemoryError:
            pass  # the rest are streamed


def uploads(
    feed: Feed, indices: Iterable[int], *, retry: bool
) -> Iterator[tuple[int, Weight, torch.Tensor]]:
    """Each weight goes straight to memory of its own, as it is sent."""
    assert feed.gpu
    waiting = [(i, each) for i in indices if (each := feed.weights[i]()) and each.entry][::-1]
    with progress_bar(sum(feed.sizes[index] for index, _ in waiting)) as progress:
        while waiting:
            batch, size = {}, 0
            while waiting and size < _UPLOAD_BYTES:
                index, batch[index] = waiting.pop()
                size += feed.sizes[index]
            memories = {i: feed.gpu.allocate(feed.sizes[i], retry=retry) for i in batch}
            feed.upload(memories)
            for index, weight in batch.items():
                yield index, weight, memories.pop(index)
            progress.update(size)
