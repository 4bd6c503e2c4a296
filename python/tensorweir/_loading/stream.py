"""One converted weight at a time, for loaders that place weights themselves."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tensorweir import _core
from tensorweir._dtypes import dtype_named, name_of, parse_dtype
from tensorweir._errors import ArgumentError, BudgetError
from tensorweir._limits import describe_limit
from tensorweir._loading.checkpoint import Source, local_path, recipes_in, rules_as_json, take_place
from tensorweir._options import Options, refuse_unknown
from tensorweir._weights.weight import STEP_BYTES, allocate

_SPILL_BYTES = 64 << 20  # weights share spill files, since a process may have only so many mappings
_ALIGNMENT = 64
# The caller works on what it is given, so this is no margin for error, as the engine's is.
_LEAST_FOR_CALLER = 96 << 20


def stream(
    source: Source,
    mapping: Mapping[str, Any] | None = None,
    dtype: torch.dtype | str | None = None,
    split: Mapping[str, int] | None = None,
    rank: int = 0,
    world_size: int = 1,
    *,
    variant: str | None = None,
    **options: Any,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields `(name, tensor)` for each weight, ordered by name, while the next ones are read.

    `mapping` is `{regex: name}` or `{regex: (name, index, total)}`, as in SGLang. `split` is
    `{regex: dimension}`: `rank` gets its `torch.chunk` of each part, before the parts are joined.
    `dtype` casts the floating-point weights. Files and rules are checked before this returns.

    The caller owns each tensor, which is on the CPU. Once those that it keeps fill the budget,
    later ones are backed by spill files. The options are `host_budget`, `spill_dir` and `layout`,
    and those of `from_pretrained` that find the files, such as `subfolder` and `revision`.
    """
    settings = Options.take(
        {"device": "cpu"} | _pick(options, "host_budget", "spill_dir", "layout")
    )
    place = take_place(options) | {"variant": variant}
    refuse_unknown("stream", options)
    if not 0 <= rank < world_size:
        raise ArgumentError(
            f"rank is {rank}, but must be from 0 to world_size - 1, {world_size - 1}"
        )
    recipes = recipes_in(
        local_path(source, place),
        settings,
        variant,
        mapping=rules_as_json("mapping", mapping),
        split=rules_as_json("split", split),
        rank=rank,
        world_size=world_size,
        dtype=None if dtype is None else name_of(parse_dtype(dtype)),
    )
    weights = [(name, recipe, 0, 0, 0) for name, recipe in recipes.items() if recipe.bytes]
    model = _core.Model(settings.request(weights, once=True))
    return _weights(recipes, _Keeper(model, settings))


def _pick(keywords: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: keywords.pop(name) for name in names if name in keywords}


def _weights(
    recipes: dict[str, _core.Recipe], keeper: "_Keeper"
) -> Iterator[tuple[str, torch.Tensor]]:
    index = 0
    for name, recipe in recipes.items():
        if recipe.bytes:
            # No local variable holds the tensor, so that the caller alone decides when it goes.
            yield name, keeper.give(name, recipe, index).view(recipe.shape)
            index += 1
        else:
            yield name, allocate(0, dtype_named(recipe.dtype)).view(recipe.shape)
    keeper.flush()


class _Keeper:
    """Counts the RAM in tensors that the caller still holds, and keeps it within the budget."""

    def __init__(self, model: _core.Model, options: Options) -> None:
        plan = model.plan()
        self._model = model
        self._options = options
        self._window: int = plan["window"]
        self._left: int = plan["weights"]  # bytes that are still to be given
        self._held: dict[int, int] = {}  # bytes, by the weight's number
        self._kept = 0
        self._dropped: list[int] = []  # appended to by any thread
        self._credit = 0  # bytes that may be given before the limit is read again
        self._spill: _core.Spill | None = None
        self._used = 0
        self._dirty = 0

    def give(self, name: str, recipe: _core.Recipe, index: int) -> torch.Tensor:
        """The weight's values, flat, in memory that the caller may keep."""
        while self._dropped:
            self._kept -= self._held.pop(self._dropped.pop())
        values = None
        # A plain loop still holds one weight when it asks for the next.
        if len(self._held) < 2 or self._has_room(recipe.bytes):
            with contextlib.suppress(BudgetError):
                values = self._take(recipe, index)
        if values is None:
            values = self._back(name, recipe)
        self._left -= recipe.bytes
        return values

    def _take(self, recipe: _core.Recipe, index: int) -> torch.Tensor:
        memory = self._model.take(index)
        self._held[index] = recipe.bytes
        self._kept += recipe.bytes
        weakref.finalize(memory, self._dropped.append, index)
        return torch.frombuffer(memory, dtype=dtype_named(recipe.dtype))

    def _back(self, name: str, recipe: _core.Recipe) -> torch.Tensor:
        values = self._reserve(name, recipe.bytes).view(dtype_named(recipe.dtype))
        step = STEP_BYTES // values.itemsize
        for first in range(0, len(values), step):
            part = values[first : first + step]
            recipe.read(first, len(part), part.data_ptr())
            self._dirty += part.nbytes
            if self._dirty >= STEP_BYTES:
                self.flush()
        return values

    def flush(self) -> None:
        """Dirty pages are memory that the kernel cannot take back."""
        if self._spill and self._dirty:
            self._spill.flush(0, self._used)
        self._dirty = 0

    def _has_room(self, size: int) -> bool:
        budget = self._options.host_budget
        if budget is not None and self._kept + size + self._window > budget:
            return False
        if self._credit < size:
            limit, available, _ = _core.limits()
            room = available - self._window - max(limit // 8, _LEAST_FOR_CALLER)
            if room < size:
                return False
            self._credit = min(room, max(size, STEP_BYTES))
        self._credit -= size
        return True

    def _reserve(self, name: str, size: int) -> torch.Tensor:
        start = -(-self._used // _ALIGNMENT) * _ALIGNMENT
        if self._spill is None or start + size > self._spill.bytes:
            self.flush()
            try:
                capacity = max(size, min(self._left + STEP_BYTES, _SPILL_BYTES))
                self._spill, start = self._options.spill(capacity, name), 0
            except BudgetError as error:
                raise BudgetError(f"{self._describe()}: drop each after use. {error}") from None
        self._used = start + size
        return torch.frombuffer(self._spill, dtype=torch.uint8, count=size, offset=start)

    def _describe(self) -> str:
        ceiling = f"the limit of {describe_limit()}"
        if self._options.host_budget is not None:
            budget = _core.format_size(self._options.host_budget)
            ceiling = f"a host_budget of {budget}, and {ceiling}"
        return (
            f"The caller keeps {_core.format_size(self._kept)} in {len(self._held)} streamed "
            f"tensors, which leaves no memory for more under {ceiling}"
        )
