"""Says what is wrong with a checkpoint that a framework could not load."""

import json
from pathlib import Path
from typing import Any

from tensorweir import _core
from tensorweir._errors import CheckpointError
from tensorweir._loading import hub, torch_files
from tensorweir._loading.checkpoint import Source


def _refusal(path: Source, cause: str) -> CheckpointError:
    return CheckpointError(_core.escape(f"{path}: {cause}"))


def explained(error: Exception, source: Source, keywords: dict[str, Any]) -> CheckpointError | None:
    """None if the fault does not seem to be the checkpoint's."""
    if hub.is_involved(error):
        return hub.refusal(source if hub.is_name(source) else keywords.get("config", source), error)
    folder = Path(source, keywords.get("subfolder") or "")
    words = " ".join(str(error).split())
    if isinstance(error.__context__, json.JSONDecodeError):
        return _refusal(source, f"{words} ({error.__context__}). Correct it, or download it again")
    if found := _incomplete_component(folder, keywords):
        return found
    if "ignore_mismatched_sizes" in words:
        detail = words.partition("because ")[2].partition(". If you")[0] or "see the report above"
        remedy = "Check that the class and the config suit this checkpoint"
        return _refusal(source, f"a weight's shape is not the model's ({detail}). {remedy}")
    if isinstance(error, AttributeError) and words.startswith("module diffusers has no attribute"):
        return _refusal(source, f"{words}. Upgrade diffusers, or pass the class as cls")
    if not isinstance(error, OSError):
        return None
    return _faulty_weights(folder, keywords.get("variant")) or _refusal(source, words)


def _incomplete_component(folder: Path, keywords: dict[str, Any]) -> CheckpointError | None:
    """diffusers looks for such a component in the pipeline's own folder, and blames that."""
    try:
        index = dict(json.loads((folder / "model_index.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    for name, entry in index.items():
        if name in keywords or not (isinstance(entry, list) and len(entry) == 2 and all(entry)):
            continue
        part = folder / name
        remedy = f"Download it, or pass the component as {name}="
        if not part.is_dir():
            return _refusal(part, f"model_index.json lists it, but it is missing. {remedy}")
        if any(part.glob("*.safetensors")) and not (part / "config.json").exists():
            return _refusal(part / "config.json", f"it is missing. {remedy}")
    return None


def _faulty_weights(folder: Path, variant: str | None) -> CheckpointError | None:
    if not folder.is_dir() or torch_files.files_of(folder):
        return None
    if variant and not any(folder.rglob(f"*.{variant}[.-]*")):
        return _refusal(folder, f"it has no files of the variant {variant}. Leave variant out")
    try:
        _core.Checkpoint.open(folder, variant)
    except CheckpointError as found:
        return found
    return None
