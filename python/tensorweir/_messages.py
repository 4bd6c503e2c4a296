"""Everything that the package says goes through the logger named "tensorweir"."""

import functools
import logging
import sys

from tensorweir import _core

_logger = logging.getLogger("tensorweir")


class _ToStderr(logging.Handler):
    """Only while the program has no handler of its own for the logger."""

    def emit(self, record: logging.LogRecord) -> None:
        inherited = logging.root.handlers if _logger.propagate else []
        if _logger.handlers == [self] and not inherited:
            print(record.getMessage(), file=sys.stderr, flush=True)


_logger.addHandler(_ToStderr())
_logger.setLevel(_logger.level or logging.INFO)


def say(line: str) -> None:
    """What is going to happen."""
    _logger.info("tensorweir: %s", _core.escape(line))


def warn(line: str) -> None:
    """What the user may want to change."""
    _logger.warning("tensorweir: %s", _core.escape(line))


warn_once = functools.cache(warn)
