"""Draws the library's progress as bars. Without a terminal, it logs a line now and then."""

import rich.progress
from rich.table import Column

from isoflop.cli import terminal
from isoflop.workflows.progress import LoggedProgress, Update


class ProgressBars:
    """A progress callback for a `with` block. `last` is the latest update of any run."""

    def __init__(self) -> None:
        self.last = Update("", 0, "")
        self._bars: dict[str, rich.progress.TaskID] = {}
        self._log = LoggedProgress()
        self._display = rich.progress.Progress(
            rich.progress.TextColumn(
                "{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=36)
            ),
            rich.progress.BarColumn(bar_width=12),
            rich.progress.TextColumn("{task.fields[status]}", markup=False, table_column=Column()),
            console=terminal.err,
            transient=True,
            refresh_per_second=2,
        )

    def __enter__(self) -> "ProgressBars":
        return self

    def __exit__(self, *_: object) -> None:
        if self._display.live.is_started:
            self._display.stop()

    def __call__(self, update: Update) -> None:
        self.last = self.last if update.step is None else update
        if not terminal.err.is_terminal:
            self._log(update)
            return
        self._display.start()
        if update.title not in self._bars:
            self._bars[update.title] = self._display.add_task(update.title, total=1, status="")
        self._display.update(self._bars[update.title], completed=update.share, status=update.status)
        if update.finished:
            self._display.remove_task(self._bars.pop(update.title))
