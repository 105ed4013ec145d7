"""Progress bars with tokens/s, FLOP/s and time left. Without a terminal, a line now and then."""

import contextlib
import datetime
import logging
import time
from collections.abc import Callable, Iterator

import rich.progress
from rich.table import Column

from isoflop.cli import terminal
from isoflop.training.run import Run
from isoflop.training.trainer import Progress

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_UPDATES = 0.25
_SECONDS_BETWEEN_LINES = 30


class ProgressBars:
    """A bar for each run under way and, if told what to `expect`, one for all of them."""

    def __init__(self) -> None:
        self.speed: str | None = None  # The latest that any run showed.
        self.loss: float | None = None
        self._display = rich.progress.Progress(
            rich.progress.TextColumn(
                "{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=36)
            ),
            rich.progress.BarColumn(bar_width=12),
            rich.progress.TextColumn("{task.fields[status]}", markup=False, table_column=Column()),
            console=terminal.err,
            transient=True,
            refresh_per_second=2,
            disable=not terminal.err.is_terminal,
        )
        self._overall: rich.progress.TaskID | None = None
        self._started = time.monotonic()

    def __enter__(self) -> "ProgressBars":
        self._display.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._display.disable:
            self._display.stop()

    def expect(self, flops: float) -> None:
        self._overall = self._display.add_task("the study", total=flops, status="")

    @contextlib.contextmanager
    def following(self, title: str, run: Run) -> Iterator[Callable[[Progress], None]]:
        bar = self._display.add_task(title, total=run.steps, status="compiling")
        first: tuple[float, Progress] | None = None  # Speeds count from here, after compiling.
        shown = printed = time.monotonic()
        credited = 0

        def update(progress: Progress) -> None:
            nonlocal first, shown, printed, credited
            now = time.monotonic()
            first, self.loss = first or (now, progress), progress.loss
            if now - shown < _SECONDS_BETWEEN_UPDATES or progress is first[1]:
                return
            self.speed = _speed(first[1], progress, now - first[0], run.peak_flops)
            status = status_line(first[1], progress, now - first[0], run.steps, run.peak_flops)
            self._display.update(bar, completed=progress.step, status=status)
            self.advance(progress.flops - credited)
            shown, credited = now, progress.flops
            if self._display.disable and now - printed >= _SECONDS_BETWEEN_LINES:
                logger.info("%s: %s", title, status)
                printed = now

        try:
            yield update
        finally:
            self.advance(run.total_flops - credited)
            self._display.remove_task(bar)

    def advance(self, flops: float) -> None:
        if self._overall is not None:
            self._display.advance(self._overall, flops)
            if share := self._display.tasks[0].percentage / 100:
                left = (time.monotonic() - self._started) * (1 / share - 1)
                self._display.update(self._overall, status=f"{share:.0%}, {_clock(left)} left")


def status_line(
    earlier: Progress, now: Progress, seconds: float, steps: int, peak_flops: float | None = None
) -> str:
    speed = _speed(earlier, now, seconds, peak_flops)
    left = seconds * (steps - now.step) / (now.step - earlier.step)
    return f"{now.step:,}/{steps:,}, loss {now.loss:.3f}, {speed}, {_clock(left)} left"


def _speed(earlier: Progress, now: Progress, seconds: float, peak_flops: float | None) -> str:
    tokens, flops = (now.tokens - earlier.tokens) / seconds, (now.flops - earlier.flops) / seconds
    utilisation = f" ({flops / peak_flops:.1%} of the peak)" if peak_flops else ""
    return f"{_scaled(tokens)} tokens/s, {_scaled(flops)} FLOP/s{utilisation}"


def _scaled(amount: float) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if amount < 999.5:
            return f"{amount:.3g}{prefix}"
        amount /= 1000
    return f"{amount:.3g}P"


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
