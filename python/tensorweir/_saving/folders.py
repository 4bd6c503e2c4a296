"""Makes `save_pretrained` and its like replace a folder's files together, or not at all.

They delete old shards before they write new ones. So they are given a temporary folder, with an
empty stand-in for each file of weights, and what they did there is repeated once they are done.
Weights skip that folder: they become drafts on the real one's disk.
"""

import contextlib
import functools
import inspect
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from tensorweir import _core
from tensorweir._errors import BudgetError
from tensorweir._saving.drafts import Draft, publish
from tensorweir._saving.in_use import is_in_use
from tensorweir._upstream import objects, patches
from tensorweir._weights import derive, ranks
from tensorweir._weights.members import members_of, modules_of
from tensorweir._weights.tensor import StreamedTensor

_WEIGHT_SUFFIXES = {".safetensors", ".bin"}
# These read the folder back, or write it with code that we do not reach.
_NEED_THE_FOLDER = ("push_to_hub", "distributed_checkpoint", "use_flashpack")


def _is_index(name: Path) -> bool:
    return name.suffix == ".json" and ".index" in name.suffixes


def _weight_files(folder: Path) -> list[Path]:
    """With their indexes. A pipeline has them one level down."""
    paths = (*folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*"))
    return [path for path in paths if _WEIGHT_SUFFIXES & {*path.suffixes} and path.is_file()]


class _Rehearsal:
    def __init__(self, folder: Path, cleanup: contextlib.ExitStack) -> None:
        self.folder = folder
        self.stage = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tensorweir-")))
        self._cleanup = cleanup
        self._drafts: dict[Path, Draft] = {}
        self._old = [path.relative_to(folder) for path in _weight_files(folder)]
        for name in self._old:
            (self.stage / name).parent.mkdir(exist_ok=True)
            (self.stage / name).touch()

    def _open(self, name: Path, size: int = 0) -> Draft:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        # Shards get other names when their number changes.
        old = (self.folder / each for each in self._old if each.parent == name.parent)
        like = next(filter(Path.exists, old), None)
        return self._cleanup.enter_context(Draft(self.folder / name, size, like))

    def draft(self, path: Path, size: int) -> Draft:
        name = path.relative_to(self.stage)
        path.write_bytes(b"")
        self._drafts[name] = self._open(name, size)
        return self._drafts[name]

    def _interim(self, index: Path) -> Iterator[Draft]:
        """An index of the new shards by their hidden names. While they take the old ones' names,
        a kill would otherwise leave a folder that loads, with shards of both models."""
        contents = json.loads((self.stage / index).read_bytes())
        shards = {index.parent / shard for shard in contents["weight_map"].values()}
        if shards.isdisjoint(self._old) or not shards <= self._drafts.keys():
            return
        hidden: dict[str, Any] = {each.name: self._drafts[each].second_name() for each in shards}
        if all(hidden.values()):
            homes = {weight: hidden[shard].name for weight, shard in contents["weight_map"].items()}
            draft = self._open(index)
            draft.write(json.dumps(contents | {"weight_map": homes}).encode())
            yield draft

    def finish(self) -> None:
        names = {path.relative_to(self.stage) for path in self.stage.rglob("*") if path.is_file()}
        for name in sorted(names):
            if (self.stage / name).stat().st_size or name not in (*self._old, *self._drafts):
                self._drafts[name] = self._open(name)
                with (self.stage / name).open("rb") as file:
                    shutil.copyfileobj(file, self._drafts[name])
        written = sorted(names & self._drafts.keys(), key=lambda name: (_is_index(name), name))
        interim = [draft for name in filter(_is_index, written) for draft in self._interim(name)]
        publish([*interim, *(self._drafts[name] for name in written)])
        for name in sorted({*self._old} - names, key=_is_index, reverse=True):
            (self.folder / name).unlink(missing_ok=True)


_rehearsal: ContextVar[_Rehearsal | None] = ContextVar("rehearsal", default=None)


def _rehearsal_of(path: Any) -> _Rehearsal | None:
    rehearsal = _rehearsal.get()
    return rehearsal if rehearsal and Path(path).is_relative_to(rehearsal.stage) else None


def is_at_stake(path: Any) -> bool:
    """True if the file must go through `writing`, even with no streamed weight in it."""
    return bool(_rehearsal_of(path)) or is_in_use(path)


@contextlib.contextmanager
def writing(path: Path, size: int = 0) -> Iterator[Draft]:
    """A file that replaces `path` after the block, or with the rest of its folder."""
    if rehearsal := _rehearsal_of(path):
        draft = rehearsal.draft(path, size)
        yield draft
        draft.flush()
        return
    with Draft(path, size) as draft:
        yield draft
        publish([draft])


def _saved(arguments: dict[str, Any]) -> list[torch.Tensor]:
    if state := arguments.get("state_dict"):
        return [each for each in state.values() if isinstance(each, torch.Tensor)]
    modules = modules_of(arguments.get("model", arguments.get("self"))).values()
    return [member.tensor for module in modules for member in members_of(module)]


def _check_room(folder: Path, tensors: list[torch.Tensor]) -> None:
    size = sum({id(each): each.nbytes for each in tensors}.values())
    free = shutil.disk_usage(folder).free
    if size > free:
        raise BudgetError(
            _core.escape(
                f"{folder}: the new files need {_core.format_size(size)} beside the old ones, and "
                f"{_core.format_size(free)} is free. Free some space, or save to another disk"
            )
        )


def _guarded(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def save(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        # Frameworks rearrange all weights before they write the first.
        with derive.lazily(), contextlib.ExitStack() as cleanup:
            folder = Path(call.arguments["save_directory"])
            old = [] if _rehearsal_of(folder) else _weight_files(folder)
            tensors = _saved(call.arguments) if old else []
            streams = any(isinstance(objects.local_part(each), StreamedTensor) for each in tensors)
            if not (streams or any(map(is_in_use, old))):
                return original(*args, **kwargs)
            # Ranks meet at the end of the call, and then expect the files to be there.
            if any(map(call.arguments.get, _NEED_THE_FOLDER)) or any(
                map(ranks.is_distributed, tensors)
            ):
                _check_room(folder, tensors)
                return original(*args, **kwargs)
            rehearsal = _Rehearsal(folder, cleanup)
            cleanup.callback(_rehearsal.reset, _rehearsal.set(rehearsal))
            call.arguments["save_directory"] = os.fspath(rehearsal.stage)
            result = original(*call.args, **call.kwargs)
            rehearsal.finish()
            return result

    return save


def install() -> None:
    lost = "a save that fails may leave its folder without weights"
    patches.install("save_folder", _guarded, otherwise=lost, imports=False)
