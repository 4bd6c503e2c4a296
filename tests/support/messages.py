"""What the package logs."""

import contextlib
import logging
import re

from tensorweir import _messages


@contextlib.contextmanager
def warnings_logged(match=None):
    """Gives their texts. With `match`, one of them must have it."""
    texts, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: texts.append(record.getMessage())
    _messages.warn_once.cache_clear()
    logging.getLogger("tensorweir").addHandler(handler)
    try:
        yield texts
    finally:
        logging.getLogger("tensorweir").removeHandler(handler)
    assert match is None or any(re.search(match, text) for text in texts), texts
