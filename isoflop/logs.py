"""Library code logs, and prints nothing. A warning that many jobs share is shown once."""

import contextlib
import logging
from collections.abc import Iterator

WARNING_PREFIX = "Warning: "  # In the terminal, and so in a worker's output.


class OnceFilter(logging.Filter):
    """Lets a record logged with extra={"once": True} through only the first time."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if not getattr(record, "once", False):
            return True
        is_new = record.getMessage() not in self._seen
        self._seen.add(record.getMessage())
        return is_new


@contextlib.contextmanager
def warnings_once() -> Iterator[None]:
    """For one call of the API. Where no one has set logging up, Python would repeat warnings."""
    once, fallback = OnceFilter(), logging.lastResort or logging.NullHandler()
    fallback.addFilter(once)
    try:
        yield
    finally:
        fallback.removeFilter(once)
