class Error(Exception):
    """The base of tensorweir's errors."""

    __module__ = "tensorweir"


class CheckpointError(Error):
    """A file is missing, damaged or not understood."""

    __module__ = "tensorweir"


class BudgetError(Error):
    """Memory or disk is too small."""

    __module__ = "tensorweir"


class ArgumentError(Error, ValueError):
    """An argument or an environment variable is wrong."""

    __module__ = "tensorweir"


class UnsupportedError(CheckpointError):
    """A valid file or request that this version cannot serve."""

    __module__ = "tensorweir"
