"""Runs unchanged programs on tensorweir. An import does nothing."""

import os
import sys
from pathlib import Path

__all__ = ["enable"]

_STARTUP = str(Path(__file__).with_name("_startup"))


def enable() -> None:
    """Streams the models that this process, and the Pythons that it starts, load from now on.

    It works before or after the frameworks are imported, and lasts until the process ends. Models
    that are loaded already stay as they are.
    """
    from tensorweir._options import Options
    from tensorweir.auto import _patches
    from tensorweir.auto._startup import sitecustomize as startup

    Options.take({"device": "cpu"})  # a wrong variable is better found before a model loads
    _reach_children()
    if not any(getattr(finder, "is_tensorweirs", False) for finder in sys.meta_path):
        sys.meta_path.insert(0, startup.Watcher())
    _patches.catch_up()
    if engine := sys.modules.get("sglang.multimodal_gen"):
        _patches.apply(engine)


def _follow_offloading() -> None:
    from tensorweir.auto import _patches

    _patches.follow_offloading()


def _reach_children() -> None:
    others = [each for each in os.getenv("PYTHONPATH", "").split(os.pathsep) if each != _STARTUP]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *(others if any(others) else [])])
