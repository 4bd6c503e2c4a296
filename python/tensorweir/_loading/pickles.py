"""Reads torch.save's pickles as data. No class or function that a pickle names is imported or run.

Tensors become `Stored`, and objects of any class but a few plain ones become `Foreign`.
"""

import collections
import dataclasses
import io
import pickle
import pickletools
from typing import Any, BinaryIO

import torch

_STORAGES = {
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "Untyped": torch.uint8,
}


@dataclasses.dataclass(frozen=True)
class Stored:
    """A view of the storage `key`, counted in elements."""

    key: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __setstate__(self, _: Any) -> None:
        raise pickle.UnpicklingError("it alters a tensor")

    @property
    def span(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * step for size, step in steps) if all(self.shape) else 0

    @property
    def is_contiguous(self) -> bool:
        view = torch.empty_strided(self.shape, self.strides, device="meta")
        return view.is_contiguous()


class Foreign:
    """Takes whatever a pickle gives an object, and acts on none of it."""

    origin = ""  # the class or function that the pickle named
    state: Any = None

    def __new__(cls, *_: Any, **__: Any) -> "Foreign":
        return object.__new__(cls)

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    __setitem__ = append = extend = add = _ignore

    def __call__(self, *_: Any) -> "Foreign":
        return self


def _foreign(origin: str) -> type[Foreign]:
    return type("Foreign", (Foreign,), {"origin": origin})


def _tensor(storage: Any, offset: int, shape: Any, strides: Any, dtype: Any, flags: Any) -> Any:
    if flags and any(flags.values()):
        return _foreign("torch.Tensor with a lazy conjugate or negative")()
    if not all(type(n) is int and n >= 0 for n in (offset, *shape, *strides)):
        raise pickle.UnpicklingError("a tensor has no valid shape")
    key, stored_as = storage
    dtype = dtype if isinstance(dtype, torch.dtype) else stored_as
    if not isinstance(dtype, torch.dtype) or len(shape) != len(strides):
        raise pickle.UnpicklingError("a tensor has no valid dtype and strides")
    return Stored(key, dtype, offset, tuple(shape), tuple(strides))


def _subclass(rebuild: Any, kind: Any, arguments: Any, _state: Any) -> Any:
    """A plain tensor that has attributes is saved this way too."""
    is_plain = kind.origin in ("torch.Tensor", "torch.nn.parameter.Parameter")
    return rebuild(*arguments) if is_plain else _foreign(f"torch.Tensor's subclass {kind.origin}")()


def _plain_makers() -> dict[str, Any]:
    """New functions each time, since a pickle can set the attributes of what it is given."""
    return {
        "collections.OrderedDict": collections.OrderedDict,
        "collections.defaultdict": lambda *_: {},
        "builtins.set": lambda items=(): set(items),
        "builtins.complex": lambda real, imaginary: complex(real, imaginary),
        "_codecs.encode": lambda text, _: text.encode("latin-1"),  # bytes, before protocol 3
        "torch.Size": lambda sizes: torch.Size(sizes),
        "torch.device": lambda *where: torch.device(*where),
        "torch._utils._rebuild_tensor_v2": lambda storage, offset, shape, strides, *more: _tensor(
            storage, offset, shape, strides, None, more[2:] and more[2]
        ),
        "torch._utils._rebuild_tensor_v3": lambda storage, offset, shape, strides, *more: _tensor(
            storage, offset, shape, strides, more[2], more[3:] and more[3]
        ),
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._tensor._rebuild_from_type_v2": lambda *parts: _subclass(*parts),
    }


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8", errors="replace")
        self.sizes: dict[str, int] = {}
        self._makers = _plain_makers()

    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if module in ("torch", "torch.cuda", "torch.storage"):
            dtype = _STORAGES.get(name.removesuffix("Storage"), vars(torch).get(name))
            if isinstance(dtype, torch.dtype):
                return dtype
        return self._makers.get(origin) or _foreign(origin)

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] == "module":  # the oldest files keep each class's source
            return saved[1]
        _, dtype, key, _, count, *view = saved
        if not isinstance(dtype, torch.dtype) or any(view):
            raise pickle.UnpicklingError("it has a kind of storage that is not supported")
        self.sizes.setdefault(str(key), int(count) * dtype.itemsize)
        return str(key), dtype


def load(file: BinaryIO, max_bytes: int) -> tuple[Any, dict[str, int]]:
    """The next pickle in `file`, and the bytes of each storage that it uses.

    Raises EOFError if the file ends first.
    """
    start = file.tell()
    try:
        # The unpickler allocates its table of objects up to any index that it meets.
        for count, (operation, argument, at) in enumerate(pickletools.genops(file)):
            if (at or 0) - start > max_bytes:
                raise pickle.UnpicklingError(f"its pickle is past the limit of {max_bytes:,} bytes")
            if operation.name.endswith("PUT") and argument > count:  # type: ignore[operator]
                raise pickle.UnpicklingError("its pickle numbers its objects wrongly")
    except ValueError as error:
        if file.read(1):
            raise
        raise EOFError(error) from error
    size = file.tell() - start
    file.seek(start)
    unpickler = _Unpickler(file.read(size))
    return unpickler.load(), unpickler.sizes
