"""Where the package keeps the C library, for programs that build against it."""

from pathlib import Path

from tensorweir import _core


def get_include() -> str:
    """The folder that holds `tensorweir.h`."""
    return str(Path(_core.__file__).with_name("include"))


def get_library() -> str:
    """The path of the shared library."""
    return str(Path(_core.__file__).with_name("libtensorweir.so.0"))
