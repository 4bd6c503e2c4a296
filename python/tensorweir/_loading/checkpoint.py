"""Checkpoints as tensors that have not been read yet."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorweir import _core
from tensorweir._errors import ArgumentError
from tensorweir._loading import hub, torch_files
from tensorweir._messages import warn_once
from tensorweir._options import Options
from tensorweir._weights.tensor import StreamedTensor

Source = str | os.PathLike[str]


def open_checked(path: Source, variant: str | None = None) -> _core.Checkpoint:
    checkpoint = _core.Checkpoint.open(path, variant)
    for line in checkpoint.warnings():
        warn_once(line)
    return checkpoint


def take_place(keywords: dict[str, Any]) -> dict[str, Any]:
    """Takes out the keywords of `from_pretrained` that say where the weights are."""
    names = ("subfolder", "variant", "gguf_file", *hub.KEYWORDS)
    return {name: keywords.pop(name, None) for name in names}


def local_path(source: Source, place: dict[str, Any]) -> Path:
    """Downloads a hub name's weights first."""
    if hub.is_name(source):
        return hub.fetch(str(source), place)
    return Path(source, place["subfolder"] or "", place["gguf_file"] or "").expanduser()


def rules_as_json(kind: str, rules: Mapping[Any, Any] | None) -> str | None:
    """A `mapping` or a `split`, as the library takes it."""
    if not rules:
        return None
    try:
        return json.dumps(dict(rules), ensure_ascii=False)
    except (TypeError, ValueError) as error:
        remedy = "Pass a dict whose keys are strings, and values strings, numbers or tuples"
        raise ArgumentError(f"{kind}: {error}. {remedy}") from None


def recipes_in(
    path: Path, options: Options, variant: str | None, **rules: Any
) -> dict[str, _core.Recipe]:
    """A checkpoint's weights by name, with `rules` as `Checkpoint.recipes` takes them."""
    if files := torch_files.files_of(path, variant):
        return torch_files.recipes_in(files, layout=options.layout, **rules)
    return open_checked(path, variant).recipes(layout=options.layout, **rules)


def tensors_in(
    path: Source,
    options: Options,
    mapping: Mapping[str, Any] | None = None,
    variant: str | None = None,
) -> dict[str, Any]:
    """A checkpoint's weights by name."""
    rules = rules_as_json("mapping", mapping)
    if files := torch_files.files_of(Path(path), variant):
        return torch_files.tensors_in(files, options, rules)
    recipes = open_checked(path, variant).recipes(mapping=rules, layout=options.layout)
    return {name: StreamedTensor.of(recipe, options, name) for name, recipe in recipes.items()}
