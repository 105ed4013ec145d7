"""Handles SIGTERM: stops at once or, during training, after saving a checkpoint."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from isoflop.errors import Stopped
from isoflop.training.distributed import hosts

_requested = threading.Event()
_deferrals: list[None] = []


def request() -> None:
    _requested.set()


@contextlib.contextmanager
def on_sigterm() -> Iterator[None]:
    """A context in which SIGTERM raises Stopped, unless that is `deferred`."""

    def handle(*_: object) -> None:
        repeated = _requested.is_set()
        request()
        if not (_deferrals or repeated):
            raise Stopped

    previous = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        _requested.clear()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """A context in which SIGTERM only sets a flag. The code within must `check` or `Poll` it."""
    _deferrals.append(None)
    try:
        yield
    finally:
        _deferrals.pop()


@contextlib.contextmanager
def withdrawn_afterwards() -> Iterator[None]:
    """A request that ended the code within must not stop a notebook's next call."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Stopped):
            _requested.clear()
        raise


def check() -> None:
    """Raises Stopped on every host if any was asked to stop."""
    if hosts.any_host(_requested.is_set()):
        raise Stopped


class Poll:
    """Checks for a stop without stalling the devices. All hosts get a yes at the same step."""

    def __init__(self) -> None:
        self._votes: Any = [0]

    def says_stop(self) -> bool:
        if not hosts.several():
            return _requested.is_set()
        # The last round's votes are in, where this round's would wait for the step before them.
        counted, self._votes = self._votes, hosts.total([_requested.is_set()])
        return bool(np.asarray(counted).any())
