"""Wrappers that are also of a library's own tensor class, such as bitsandbytes' `Params4bit`.

The library's methods and attributes work on them, and its operators get the bytes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tensorweir._upstream import objects, patches, private
from tensorweir._weights.tensor import StreamedTensor

# PyTorch's own, and those of the libraries whose tensors have been wrapped.
plain_classes: set[type] = {torch.Tensor, torch.nn.Parameter}
_library_classes: dict[type, type] = {}  # by the classes that are mixed from them


class _Foreign(StreamedTensor):
    def dressed(self, plain: torch.Tensor) -> torch.Tensor:
        plain = private.make_subclass(library_class(self), plain, self.requires_grad)
        vars(plain).update(self.attributes())
        return plain


class _ForeignParameter(_Foreign, torch.nn.Parameter):
    pass


def _deep_copy(tensor: StreamedTensor, memo: dict[Any, Any]) -> torch.Tensor:
    """A library's own would assign a wrapper to the `.data` of a plain tensor."""
    return recast(StreamedTensor.__deepcopy__(tensor, memo), library_class(tensor))


@functools.cache
def mixed(library: type, ours: type) -> type:
    """It has the library's name, by which accelerate and peft know these classes."""
    copy = _deep_copy if issubclass(ours, StreamedTensor) else ours.__deepcopy__  # type: ignore[attr-defined]
    kind = type(library.__name__, (library, ours), {"__module__": __name__, "__deepcopy__": copy})
    _library_classes[kind] = library
    plain_classes.add(library)
    return kind


def library_class(tensor: torch.Tensor) -> type | None:
    """Of a wrapper or a lent view."""
    return _library_classes.get(type(tensor))


def recast(wrapper: Any, kind: type | None) -> Any:
    """Makes a new wrapper one of that class too."""
    if kind is None or kind is torch.Tensor:
        return wrapper
    if kind is torch.nn.Parameter:
        vars(wrapper)[objects.PARAMETER_MARK] = True
    else:
        ours = _ForeignParameter if issubclass(kind, torch.nn.Parameter) else _Foreign
        wrapper.__class__ = mixed(kind, ours)
    return wrapper


def _making(original: Callable[..., Any]) -> Any:
    """PyTorch would refuse a wrapper, or give our class to a tensor that has no weight."""

    @functools.wraps(original)
    def make(cls: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(data, StreamedTensor):
            return original(_library_classes.get(cls, cls), data, *args, **kwargs)
        wrapper = data.viewed_like(data)
        wrapper.requires_grad = args[0] if args else kwargs.get("require_grad", False)
        return recast(wrapper, _library_classes.get(cls, cls))

    return staticmethod(make)


def install() -> None:
    private.make_subclass  # noqa: B018  # our own calls keep the original
    patches.install("make_subclass", _making)
