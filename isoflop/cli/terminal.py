"""Results go to standard output; progress and warnings to standard error."""

import logging
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from isoflop.logs import WARNING_PREFIX, OnceFilter

# Without markup, a name such as "[red]" is printed as it is.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(text: str = "", style: str | None = None) -> None:
    """Leaves wrapping to the terminal, so that a path can be copied whole."""
    out.print(text, style=style, soft_wrap=True)


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*row)
    say(f"\n{title}", style="bold")
    wide = Console(markup=False, emoji=False, width=200, quiet=out.quiet)
    (out if out.is_terminal else wide).print(table)


class LogHandler(logging.Handler):
    """Shows the library's log on standard error, with warnings in colour."""

    def __init__(self) -> None:
        super().__init__()
        self.addFilter(OnceFilter())

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            err.print(WARNING_PREFIX + record.getMessage(), style="yellow", soft_wrap=True)
        else:
            err.print(record.getMessage(), soft_wrap=True)
