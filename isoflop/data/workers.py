"""Where independent pieces of work run: in processes on this machine, or on a Beam runner."""

import collections
import concurrent.futures
import dataclasses
import itertools
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import TypeVar

from isoflop.errors import UserError, require_extra
from isoflop.settings import Settings

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

_SECONDS_BETWEEN_LINES = 10


@dataclasses.dataclass(frozen=True)
class Workers(Settings):
    """They change how long work takes, and never what comes of it.

    Attributes:
        count: how many local processes; by default one for each core.
        beam: Apache Beam's pipeline options, each as "name=value". With None, Beam is not used.
    """

    count: int | None = None
    beam: tuple[str, ...] | None = None

    def check(self) -> None:
        if self.count is not None and self.count < 1:
            raise UserError("--workers must be at least 1.")
        if self.beam is not None:
            require_extra("apache_beam", "beam")

    @property
    def processes(self) -> int:
        affinity = getattr(os, "sched_getaffinity", None)
        return self.count or (len(affinity(0)) if affinity else os.cpu_count() or 1)

    def for_each(
        self, title: str, function: Callable[[Item], object], items: Sequence[Item]
    ) -> None:
        """Calls `function` for what it writes, on Beam if that was asked for."""
        if self.beam is None:
            collections.deque(self.map(title, function, items), maxlen=0)
        elif items:
            from isoflop.data import beam_pipeline

            beam_pipeline.for_each(function, items, self)

    def option(self, name: str) -> str | None:
        """The value given to one of Beam's options."""
        options = (option.lstrip("-").partition("=") for option in self.beam or ())
        return {given: value for given, _, value in options}.get(name)

    def map(
        self, title: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Like the built-in `map`, in local processes. Long work reports its progress."""
        processes = min(self.processes, len(items))
        results = (
            _in_processes(function, items, processes) if processes > 1 else map(function, items)
        )
        reported = time.monotonic()
        for done, result in enumerate(results, start=1):
            if time.monotonic() - reported >= _SECONDS_BETWEEN_LINES:
                logger.info("%s: %s of %s", title, f"{done:,}", f"{len(items):,}")
                reported = time.monotonic()
            yield result


def _in_processes(
    function: Callable[[Item], Result], items: Sequence[Item], processes: int
) -> Iterator[Result]:
    # A fork would copy JAX's locks without the threads that hold them.
    context = multiprocessing.get_context("spawn")
    # Workers end when this pipe closes, so that none outlives an error or a kill.
    lifeline, held = context.Pipe(duplex=False)
    pool = concurrent.futures.ProcessPoolExecutor(processes, context, _hold_on, (lifeline,))
    futures = (pool.submit(function, item) for item in items)
    with pool, lifeline, held:
        try:
            # Only a few run ahead, since a result waits in memory for those before it.
            pending = collections.deque(itertools.islice(futures, 4 * processes))
            while pending:
                result = pending.popleft().result()
                pending.extend(itertools.islice(futures, 1))
                yield result
            pool.shutdown()
        except concurrent.futures.BrokenExecutor:
            raise UserError(
                "A worker process died, perhaps for want of memory. The same command resumes, "
                "and --workers sets how many run at once."
            ) from None


def _hold_on(lifeline: Connection) -> None:
    def end_with_it() -> None:
        lifeline.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C for all.
    threading.Thread(target=end_with_it, daemon=True).start()
