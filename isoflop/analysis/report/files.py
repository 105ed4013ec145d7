"""Writes a study's figures, tables, summary and page."""

import dataclasses
import math
from collections.abc import Sequence

import pandas as pd
from etils import epath

from isoflop import storage
from isoflop.analysis.figures import canvas, curves
from isoflop.analysis.figures.scores import chart
from isoflop.analysis.ledger import Ledger
from isoflop.analysis.merging import load_results
from isoflop.analysis.notes import StudyNotes
from isoflop.analysis.report import page
from isoflop.analysis.summary import Analysis
from isoflop.errors import UserError
from isoflop.storage import PathLike


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A study's verdicts and tables, and the files to look at first. Printed, it is the verdict."""

    analysis: Analysis
    files: list[epath.Path]

    def __repr__(self) -> str:
        found = self.analysis
        paragraphs = [
            *(found.findings, found.caveats, found.caveat_notes),
            *([paragraph] for paragraph in found.verdict),
            found.warnings,
            [f"Wrote {' and '.join(map(str, self.files))}."],
        ]
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def report(
    folder: PathLike,
    *more: PathLike,
    output: PathLike | None = None,
    reference: str | None = None,
    x: str = "flops",
    variables: Sequence[str] = (),
    watts: float | None = None,
) -> Report:
    """Writes the figures, the tables and report.html of a study, or of several merged.

    Args:
        folder, more: each a study's folder, or a results.csv.
        output: where to write; by default beside the results. Several studies need one.
        reference: the arm that multipliers compare with; by default the first.
        x: "flops", "electra", "6nd", "tokens", "hours" or "parameters".
        variables: what merged studies differ in, of "corpus", "vocabulary" and "protocol".
        watts: one device's power, for the ledger's energy.
    """
    if more and not output:
        raise UserError("A report on several studies needs a folder of its own. Pass --output.")
    if watts is not None and not 0 < watts < math.inf:
        raise UserError(f"--watts must be above 0, not {watts}.")
    results = load_results(folder, *more, variables=variables)
    paths = map(storage.path_of, (folder, *more))
    folders = list(dict.fromkeys(path if path.is_dir() else path.parent for path in paths))
    ledgers = [Ledger.read(one) for one in folders]
    ledgers = [dataclasses.replace(one, watts=watts or one.watts) for one in ledgers]
    analysis = Analysis(results, reference, StudyNotes.read(folders), ledgers)
    return Report(
        analysis, write_report(storage.path_of(output or folders[0]), analysis, results, x)
    )


def write_report(
    folder: epath.Path, analysis: Analysis, results: pd.DataFrame, x: str = "flops"
) -> list[epath.Path]:
    """Writes the report's files into `folder`. Returns the paths of the PNGs and report.html."""
    profiles = curves.of_profiles(analysis.profiles)
    figures = {f"score_vs_{x}": chart(analysis.points, x).figure, "profiles": profiles}
    for name, figure in figures.items():
        if figure:
            canvas.fix_layout(figure)
        for kind in canvas.KINDS:
            if figure:
                storage.write_atomically(folder / f"{name}.{kind}", canvas.rendered(figure, kind))
            else:  # An earlier config's would be taken for this one's.
                (folder / f"{name}.{kind}").unlink(missing_ok=True)

    tables = [analysis.multiplier_table(), analysis.score_table(), analysis.ledger_table()]
    tables = [table for table in tables if table.rows]
    storage.write_atomically(folder / "tables.md", "\n".join(t.markdown() for t in tables))
    storage.write_atomically(folder / "tables.tex", "\n".join(t.latex() for t in tables))
    storage.write_json(folder / "summary.json", analysis.summary())
    storage.write_atomically(folder / page.NAME, page.render(analysis, results, x, profiles))
    pictures = [folder / f"{name}.png" for name, figure in figures.items() if figure]
    return [*pictures, folder / page.NAME]
