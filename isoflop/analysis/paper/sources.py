"""A report's LaTeX: the figure, the tables and the paragraph, and a page that shows them."""

from collections.abc import Sequence

from isoflop.analysis.caveat_notes import labels_of
from isoflop.analysis.figures import canvas
from isoflop.analysis.figures.drawing import AXES
from isoflop.analysis.figures.scores import Chart
from isoflop.analysis.paper import tables
from isoflop.analysis.paper.latex import prose
from isoflop.analysis.statistics.points import Point
from isoflop.analysis.summary import Analysis
from isoflop.analysis.task_verdicts import rivals_on
from isoflop.analysis.terms import BASELINE, listed

NAMES = ("main_figure.tex", "main_tables.tex", "methods.tex", "methods.bib", "preview.tex")

_PREVIEW = r"""% pdflatex preview && bibtex preview && pdflatex preview && pdflatex preview
\documentclass[twocolumn]{article}
\usepackage[textwidth=6.75in,textheight=9.5in,columnsep=0.25in]{geometry}
\usepackage{booktabs,graphicx}
\usepackage[round]{natbib}
\renewcommand{\dbltopfraction}{0.95}\renewcommand{\dblfloatpagefraction}{0.95}
\renewcommand{\floatpagefraction}{0.9}\renewcommand{\topfraction}{0.9}
\renewcommand{\textfraction}{0.05}\sloppy
\begin{document}
% Floats that span both columns wait for the next page, so the first is left empty and dropped.
\AddToHookNext{shipout/before}{\DiscardShipoutBox}\setcounter{page}{0}
\null\newpage\null\suppressfloats
\input{main_figure}
\input{main_tables}
\newpage
\input{methods}
\bibliographystyle{plainnat}
\bibliography{methods}
\end{document}
"""


def files(analysis: Analysis, chart: Chart, x: str, figure_name: str) -> dict[str, str]:
    """Returns the text of each of NAMES."""
    main = analysis.main_table(), analysis.main_multiplier_table()
    paragraph = analysis.methods
    preview = _PREVIEW if paragraph.bibtex() else _without_references(_PREVIEW)
    texts = (
        _figure(analysis, chart, x, figure_name),
        "\n".join(table.latex() for table in main if table.rows),
        paragraph.latex(),
        paragraph.bibtex(),
        preview,
    )
    return dict(zip(NAMES, texts, strict=True))


def _without_references(preview: str) -> str:
    """An empty list of references is an error."""
    lines = preview.splitlines(keepends=True)[1:]
    return "".join(line for line in lines if not line.startswith(r"\bibliography"))


def _figure(analysis: Analysis, chart: Chart, x: str, name: str) -> str:
    points: Sequence[Point] = analysis.frontier
    axis = AXES[x][1] if x in AXES else AXES["flops"][1]
    sentences = [f"Score against {axis[0].lower()}{axis[1:]}."]
    sentences += tables.caption(points, analysis.labels, "each bar is")
    if any(mark.aside != mark.x for mark in chart.marks):
        sentences.append("Markers that would overlap stand side by side.")
    if any(point.arm == BASELINE for point in points):
        which = "each arm's last size" if analysis.profiles else "the same models"
        sentences.append(f"Grey lines are {which} without this pretraining.")
    for remark in chart.remarks:  # The figure's own are too short for a reader of the paper.
        remark = remark.replace("Toy scale.", "The order may differ at larger budgets.")
        sentences.append(_caveats(points) if remark.startswith("Caveats:") else remark)
    kind = "figure*" if chart.figure.get_figwidth() > canvas.WIDTHS["column"] else "figure"
    lines = [
        rf"\begin{{{kind}}}[tp]",
        rf"\includegraphics[width=\linewidth]{{{name}.pdf}}",
        rf"\caption{{{prose(' '.join(sentences))}}}",
        r"\label{fig:scores}",
        rf"\end{{{kind}}}",
    ]
    return "\n".join(lines) + "\n"


def _caveats(points: Sequence[Point]) -> str:
    """Leaves to the main table the kinds of caveat that its one budget has, and names the rest."""
    tabled = (p for task in {p.task for p in points} for p in rivals_on(points, task))
    noted = {label for point in tabled for label in labels_of(point)}
    others = dict.fromkeys(label for point in points for label in labels_of(point, [*noted]))
    sentences = ["The table of scores notes the caveats."] * bool(noted)
    return " ".join(sentences + [f"Some other points have: {listed(others)}."] * bool(others))
