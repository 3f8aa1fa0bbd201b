"""Suppression of ThirdEye's log records in the current context only, which leaves other threads unaffected."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .progress import log

_IS_SUPPRESSED = ContextVar("is_log_suppressed", default=False)
log.addFilter(lambda _: not _IS_SUPPRESSED.get())


@contextmanager
def suppress_log_records() -> Iterator[None]:
    """Drop the records that the calling thread logs inside the block. The logger's settings do not change."""
    with _IS_SUPPRESSED.set(True):
        yield
