"""Local folders for a hub name. Without the hub, they have what was downloaded before."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tensorweir._command.folders import is_weights
from tensorweir._loading import hub
from tensorweir._loading.hub_headers import stand_in


def headers(name: str, scratch: Path, variant: str | None) -> Path:
    """The configs, and sparse files with the weights' headers."""
    return stand_in(name, scratch, {"variant": variant})


def download(name: str, variant: str | None, *, only_cached: bool = False) -> Path:
    """One copy of the weights, and the other files."""
    repository = hub.Repository(name, {"local_files_only": only_cached})
    files = [file for file in repository.sizes if not is_weights(file)]
    is_pipeline = any(index in repository.sizes for index in hub.PIPELINE_INDEXES)
    folders = {file.rpartition("/")[0] for file in repository.sizes} - {""} if is_pipeline else {""}
    for folder in sorted(folders):
        files += repository.weights_in(folder, variant) or repository.weights_in(folder, None)
    if not any(map(is_weights, files)):
        files += [file for file in repository.sizes if file == "adapter_model.bin"]
    if not any(map(is_weights, files)):
        raise repository.lacks_weights("", variant)
    with ThreadPoolExecutor(8) as pool:
        first, *_ = pool.map(repository.download, files)
    return first.parents[files[0].count("/")]
