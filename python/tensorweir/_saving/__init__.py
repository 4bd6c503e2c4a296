"""Writes streamed models, and keeps a save from harming the files that it replaces."""

from tensorweir._saving import folders, in_use, quantisers, safetensors_files, scripts, torch_files


def install() -> None:
    for part in (in_use, safetensors_files, torch_files, scripts, folders, quantisers):
        part.install()
