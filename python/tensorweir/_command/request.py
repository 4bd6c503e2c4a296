from pathlib import Path
from typing import Any

import torch

from tensorweir._dtypes import parse_dtype
from tensorweir._options import Options


class Request:
    """The command has checked the options."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.source: str = fields["source"]
        self.adapters: list[list[Any]] = fields.get("adapters", [])  # each a file and a strength
        self.destination = fields.get("destination")
        self.refusal: str = fields.get("refusal", "")  # why the command could not do it alone
        self._folder = fields.get("folder")
        self._pairs: list[list[str]] = fields.get("options", [])
        self.given = dict(map(tuple, self._pairs))
        self.variant: str | None = self.given.get("variant") or None

    def keywords(self) -> dict[str, Any]:
        """For `load` and `plan`."""
        given = {key: self.given[key] for key in ("variant", "layout") if self.given.get(key)}
        return {"device": "cpu", **given}

    def options(self) -> Options:
        return Options.take(self.keywords())

    def new_folder(self) -> Path:
        assert self._folder
        folder = Path(self._folder, str(len(list(Path(self._folder).iterdir()))))
        folder.mkdir()
        return folder

    def dtype(self, component: str) -> torch.dtype | None:
        """The one that --dtype asks for."""
        values = (value for name, value in self._pairs if name == "dtype")
        settings = (each for value in values for each in value.replace(",", " ").split())
        chosen = {}
        for setting in settings:
            owner, _, dtype = setting.rpartition("=")
            chosen[owner or "default"] = parse_dtype(dtype)
        return chosen.get(component, chosen.get("default"))
