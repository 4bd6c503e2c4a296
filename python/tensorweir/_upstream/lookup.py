"""Finds a target, written "module:Class.attribute", or says which one has gone."""

import functools
import sys
from importlib import import_module
from typing import Any

from tensorweir import _core
from tensorweir._errors import Error

TESTED = {
    "accelerate": ("1.16",),
    "diffusers": ("0.40", "0.43"),
    "huggingface_hub": ("2.8",),
    "safetensors": ("0.8",),
    "torch": ("2.10", "2.13"),
    "transformers": ("5.0", "5.27"),
    "triton": ("3.6",),
}


class MissingError(Error):
    def __init__(self, target: str) -> None:
        package = package_of(target)
        super().__init__(
            f"{package} {version_of(package)} has no {target.replace(':', '.')}, which tensorweir "
            f"{_core.version()} needs. Upgrade tensorweir, or install a version that it was tested "
            f"with: {package} {' or '.join(TESTED[package])}"
        )


def package_of(target: str) -> str:
    return target.partition(":")[0].partition(".")[0]


def version_of(package: str) -> str:
    return str(import_module(package).__version__)


def owner_and_name(target: str) -> tuple[Any, str]:
    module, _, path = target.partition(":")
    *outer, name = path.split(".")
    try:
        owner = functools.reduce(getattr, outer, sys.modules.get(module) or import_module(module))
        getattr(owner, name)
    except (ModuleNotFoundError, AttributeError) as error:
        raise MissingError(target) from error
    return owner, name


def find(target: str) -> Any:
    return getattr(*owner_and_name(target))
