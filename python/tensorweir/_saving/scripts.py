"""Gives streamed weights real memory before TorchScript's writer, which is C++, looks for it."""

from collections.abc import Callable, Iterator
from typing import Any

from tensorweir._saving import folders, torch_files
from tensorweir._upstream import objects, patches
from tensorweir._weights.tensor import StreamedTensor


def _streamed(value: Any) -> Iterator[StreamedTensor]:
    if isinstance(value, StreamedTensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _streamed(each)


def _expose(script: Any) -> bool:
    """False if it has no streamed weight."""
    tensors = list(_streamed(list(objects.values_in_script(script))))
    for tensor in tensors:
        objects.set_storage(tensor, tensor.hold())
    return bool(tensors)


def _to_bytes(original: Callable[..., Any]) -> Callable[..., Any]:
    def save(script: Any, *args: Any, **kwargs: Any) -> Any:
        _expose(script)
        return original(script, *args, **kwargs)

    return save


def _to_file(original: Callable[..., Any]) -> Callable[..., Any]:
    def save(script: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        if not (_expose(script) or folders.is_at_stake(filename)):
            return original(script, filename, *args, **kwargs)
        with torch_files.replacing(filename) as file:
            return original(script, f"/proc/self/fd/{file.fileno()}", *args, **kwargs)

    return save


def install() -> None:
    patches.install("script_to_file", _to_file)
    patches.install("script_to_bytes", _to_bytes)
