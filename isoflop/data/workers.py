"""Where independent pieces of work run: in processes on this machine, or on a Beam runner."""

import collections
import concurrent.futures
import dataclasses
import itertools
import logging
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from isoflop.errors import UserError, require_extra
from isoflop.settings import Settings

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_CHECKS = 0.1


@dataclasses.dataclass(frozen=True)
class Workers(Settings):
    """How work is run in parallel. No result depends on these settings.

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
        """Calls `function` on each item for its side effects, locally or on Beam."""
        if self.beam is None:
            collections.deque(self.map(title, function, items), maxlen=0)
        elif items:
            from isoflop.data import beam_pipeline

            beam_pipeline.for_each(function, items, self.processes, self.beam)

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
    """Unlike multiprocessing, loky does not run the user's script again in each worker."""
    from joblib.externals import loky  # Slow to import, and most commands start no pool.

    # A large shard makes loky replace its worker, which is harmless, and blame a memory leak.
    warnings.filterwarnings("ignore", "A worker (stopped|was restarted)", module="joblib")
    pool = loky.ProcessPoolExecutor(processes, initializer=_exit_with, initargs=(os.getpid(),))
    futures = (pool.submit(function, item) for item in items)
    try:
        # `pool.map` would submit everything, and results wait in memory for those before them.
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
    finally:
        pool.shutdown(kill_workers=True)


def _exit_with(parent: int) -> None:
    """Ends this worker when its parent ends. On their own, loky's outlive a killed parent."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_SECONDS_BETWEEN_CHECKS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C for all.
    threading.Thread(target=watch, daemon=True).start()
