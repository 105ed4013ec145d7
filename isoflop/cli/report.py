"""isoflop report"""

import dataclasses
import math
from collections.abc import Sequence

from isoflop import storage
from isoflop.analysis.ledger import Ledger
from isoflop.analysis.merging import load_results
from isoflop.analysis.notes import StudyNotes
from isoflop.analysis.report.files import write_report
from isoflop.analysis.summary import Analysis
from isoflop.cli import terminal
from isoflop.errors import UserError


def run(
    folder: str,
    more: Sequence[str] = (),
    output: str | None = None,
    reference: str | None = None,
    x: str = "flops",
    variables: str = "",
    watts: float | None = None,
) -> None:
    if more and not output:
        raise UserError("A report on several studies needs a folder of its own. Pass --output.")
    if watts is not None and not 0 < watts < math.inf:
        raise UserError(f"--watts must be above 0, not {watts}.")
    results = load_results(folder, *more, variables=variables.replace(",", " ").split())
    paths = map(storage.path_of, (folder, *more))
    folders = list(dict.fromkeys(path if path.is_dir() else path.parent for path in paths))
    ledgers = [Ledger.read(one) for one in folders]
    ledgers = [dataclasses.replace(one, watts=watts or one.watts) for one in ledgers]
    analysis = Analysis(results, reference, StudyNotes.read(folders), ledgers)
    written = write_report(storage.path_of(output or folders[0]), analysis, results, x)

    for table in (*analysis.task_tables(), analysis.ledger_table(), analysis.multiplier_table()):
        if table.rows:
            terminal.print_table(table.title, table.columns, table.rows)
    for paragraph in (
        analysis.findings,
        analysis.caveats,
        [*analysis.verdicts, *analysis.warnings],
    ):
        if paragraph:
            terminal.say("\n" + "\n".join(paragraph))
    terminal.say(f"\nWrote {' and '.join(map(str, written))}.")
