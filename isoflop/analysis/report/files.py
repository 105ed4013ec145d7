"""Writes a study's figures, tables, summary and page."""

import pandas as pd
from etils import epath

from isoflop import storage
from isoflop.analysis.figures import canvas, curves
from isoflop.analysis.figures.scores import chart
from isoflop.analysis.report import page
from isoflop.analysis.summary import Analysis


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
