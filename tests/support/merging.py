"""Merges adapters both ways that `convert` has, without the seconds that a new Python takes."""

import tempfile
from pathlib import Path

import torch
from support.command import tensorweir
from support.converting import convert

from tensorweir._command import answer


def coarse(*shape):
    """Sums of products of these are exact, in whatever order they are added."""
    return torch.randint(-100, 100, shape) / 1024


def handed_over(task, source, destination, adapters=(), **options):
    """What the command does after a refusal. Returns the package's error, if any."""
    with tempfile.TemporaryDirectory(dir=destination.parent) as folder:
        request = {"task": task, "source": str(source), "folder": folder}
        request["adapters"] = [[str(file), strength] for file, strength in adapters]
        prepared = answer(request | {"options": list(options.items())})
        if "error" in prepared:
            return prepared["error"]
        flags = [f"--{name}={value}" for name, value in options.items()]
        flags += [f"--lora={file}:{strength}" for file, strength in prepared["adapters"]]
        convert(prepared["source"], destination, *flags)
    return None


def merged_folders(source: Path, adapters, **options):
    """The package's result, and the command's own unless it leaves the merge to the package."""
    by_package, alone = source.with_name("by-package"), source.with_name("alone")
    assert handed_over("merge", source, by_package, adapters, **options) is None
    flags = [f"--{name}={value}" for name, value in options.items()]
    flags += [f"--lora={file}:{strength}" for file, strength in adapters]
    result = tensorweir("convert", source, alone, *flags)
    if result.returncode == 0:
        return [by_package, alone]
    assert result.returncode == 1 and "Python package" in result.stderr, result.stderr
    return [by_package]
