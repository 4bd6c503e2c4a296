"""Tells which weights are used a slice at a time, or only by some tokens.

Shapes and names give a first guess, which a plan needs before anything has run. Use then corrects
it. A wrong guess costs only time.
"""

import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from tensorweir import _core
from tensorweir._weights.members import Member, Part
from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import SMALL_BYTES, Weight

_LEAST_EXPERT = 32 << 10  # bytes; a convolution's slices are smaller
_MOST_EXPERTS = 1 << 16
_NUMBER = re.compile(r"(?<![^.])(?:expert_)?\d+(?=\.)")
_LISTED = re.compile(r"(.*experts)\.(?:expert_)?(\d+)\.")
# What configs and modules call the number of experts that a token uses.
_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "top_k")


def flags_of(weight: Weight) -> int:
    """For a plan. A weight may have inherited its flags from one of another shape."""
    weight.flags &= ~_core.STACKED
    shape = weight.recipe.shape if weight.recipe and weight.home is None else ()
    if len(shape) == 3 and 1 < shape[0] <= _MOST_EXPERTS and weight.bytes > SMALL_BYTES:
        size = weight.bytes // shape[0]
        is_other = weight.is_used_whole or weight.flags & (_core.BY_ROW | _core.EXPERT)
        if size >= _LEAST_EXPERT and size % 64 == 0 and not is_other:
            weight.flags |= _core.STACKED
    return weight.plan_flags


def _per_token(module: torch.nn.Module) -> int:
    """From the module's config, its own attributes or its children's; 0 if none says."""
    config = getattr(module, "config", None)
    for holder in (getattr(config, "text_config", config), module, *module.children()):
        for name in _PER_TOKEN[: -1 if holder is config else None]:  # which is about sampling
            if type(count := getattr(holder, name, None)) is int:
                return count
    return 0


def guess(users: dict[Weight, list[Member | Part]], roots: dict[str, torch.nn.Module]) -> None:
    """Marks modules in a list of experts, and finds the chance that a token uses an expert."""
    modules = {
        path: module
        for name, root in roots.items()
        for path, module in root.named_modules(prefix=name)
    }
    lists = {weight: found for weight in users if (found := _LISTED.match(weight.name))}
    lengths = Counter(path for path, _ in {found.groups() for found in lists.values()})
    counts: dict[str, int] = {}
    for weight, members in users.items():
        # A library's kernels take its own class of weight whole.
        weight.is_used_whole |= any(
            isinstance(each, Part) or type(each.local) is not StreamedTensor for each in members
        ) and not any(
            isinstance(each, Member) and each.local is not each.tensor for each in members
        )
        if weight in lists and not weight.flags & _core.IN_RAM:
            path, length = lists[weight][1], lengths[lists[weight][1]]
            weight.flags |= _core.EXPERT
        elif weight.recipe and flags_of(weight) & _core.STACKED:
            path, length = weight.name.rpartition(".")[0], weight.recipe.shape[0]
        else:
            continue
        if path not in counts:
            around = (modules[each] for each in _upward(path) if each in modules)
            counts[path] = next(filter(None, map(_per_token, around)), 0)
        weight.chance = counts[path] / length


def _upward(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def _alike(weight: Weight) -> str:
    return _NUMBER.sub("", weight.name)


def _split(weight: Weight) -> tuple[str, str]:
    """The name up to its last number, and that number."""
    last = [*_NUMBER.finditer(weight.name)][-1:]
    return (weight.name[: last[0].start()], last[0][0]) if last else (weight.name, "")


class Learner:
    """Changes weights' flags as their uses become known. The next pass then plans anew."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        self._weights = weights
        self.has_news = False

    def use_whole(self, weight: Weight) -> None:
        """The same weight of other blocks will be used in the same way."""
        name = _alike(weight)
        for each in list(self._weights):
            if (each.flags & _core.STACKED or each.is_sliced) and _alike(each) == name:
                each.flags &= ~(_core.STACKED | (_core.BY_ROW if each.is_sliced else 0))
                each.is_used_whole, each.is_sliced, self.has_news = True, False, True

    def use_slices(self, weight: Weight) -> None:
        if weight.recipe and not (weight.is_used_whole or weight.flags & _core.BY_ROW):
            weight.flags |= _core.BY_ROW
            weight.is_sliced = self.has_news = True

    def compare(self, passed: Sequence[Weight], used: Sequence[Weight]) -> None:
        """A call that uses one entry of a list, and passes over another like it, has experts."""
        entries = {_split(each) for each in used}
        kinds = {_alike(each) for each in used}
        lists = {
            _NUMBER.sub("", _split(each)[0])
            for each in passed
            if _alike(each) in kinds and _split(each) not in entries
        }
        for each in list(self._weights) if lists else ():
            if not each.flags & _core.EXPERT and _NUMBER.sub("", _split(each)[0]) in lists:
                each.flags = each.flags & ~_core.STACKED | _core.EXPERT
                self.has_news = True


def learn_from_call(passed: Iterable[Any], used: Iterable[Any]) -> None:
    """Both are tensors of one block."""
    weights = [
        [each._weight for each in side if isinstance(each, StreamedTensor)]
        for side in (passed, used)
    ]
    if weights[0] and weights[0][0].engine:
        weights[0][0].engine.experts.compare(*weights)


class _Turn(threading.local):
    """What a thread has expected, and not yet used."""

    numbers: Sequence[int] | None = None
    pending: Sequence[int] = ()


class Herald:
    """Tells a C model which experts come next. An expert's matrices are read side by side."""

    def __init__(self, weights: Sequence[Weight], model: _core.Model) -> None:
        self._model, self._turn = model, _Turn()
        self._kin: dict[int, list[int]] = {}  # the weights that hold parts of the same experts
        families: dict[Any, list[int]] = {}
        for index, weight in enumerate(weights):
            if weight.flags & _core.STACKED and weight.recipe:
                family: Any = weight.name.rpartition(".")[0], weight.recipe.shape[0]
            elif weight.flags & _core.EXPERT:
                family = _split(weight)
            else:
                continue
            self._kin[index] = families.setdefault(family, [])
            self._kin[index].append(index)

    def expect(self, index: int, numbers: Sequence[int] | None = None) -> None:
        """Some experts of a stack are about to be used, or else a weight that is one expert's."""
        turn = self._turn
        if index not in turn.pending or numbers != turn.numbers:
            for unused in turn.pending:  # so it is not used together with its kin
                self._kin[unused][:] = (each for each in self._kin[unused] if each != unused)
            turn.numbers, turn.pending = numbers, self._kin.get(index, ())
        turn.pending = [each for each in turn.pending if each != index]
        indices = [index, *turn.pending]
        if numbers is not None:
            firsts = [self._model.expert(each, 0) for each in indices]
            indices = [first + number for first in firsts for number in numbers]
        self._model.expect(_core.Group(indices))
