"""Writes a study's figures, tables, summary and page."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from isoflop import storage
from isoflop.analysis import forgetting, layers, paradigms
from isoflop.analysis.figures import canvas, curves, training
from isoflop.analysis.figures.drawing import AXES
from isoflop.analysis.figures.scores import chart
from isoflop.analysis.ledger import Ledger, check_assumed
from isoflop.analysis.merging import load_results
from isoflop.analysis.notes import StudyNotes
from isoflop.analysis.paper import sources
from isoflop.analysis.paper.labels import Baselines
from isoflop.analysis.report import noise_table, page
from isoflop.analysis.results import as_csv
from isoflop.analysis.statistics import noise
from isoflop.analysis.summary import FORMAT_VERSION, Analysis
from isoflop.errors import DamagedError, UserError
from isoflop.storage import PathLike

_SUMMARY_NAME = "summary.json"
_SINCE_RELEASE = (noise_table.FILE_NAME, *sources.NAMES)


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
            ["In short:", *found.headline.sentences],
            [f"Main caveat: {caveat}" for caveat in found.headline.caveats[:1]],
            [f"Also: {caveat}" for caveat in found.headline.caveats[1:]],
            [f"Wrote {' and '.join(map(str, self.files))}."],
        ]
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


@dataclasses.dataclass(frozen=True)
class Drawn:
    """A report that is not written yet. In `contents`, None stands for a file that it lacks."""

    analysis: Analysis
    contents: dict[str, str | bytes | None]
    to_look_at: list[str]


def report(
    folder: PathLike,
    *more: PathLike,
    output: PathLike | None = None,
    reference: str | None = None,
    x: str = "flops",
    variables: Sequence[str] = (),
    watts: float | None = None,
    encoding: str = "utf-8",
    pue: float | None = None,
    grid_intensity: float | None = None,
    labels: Mapping[str, str] | None = None,
    baselines: Baselines | None = None,
) -> Report:
    """Writes the figures, the tables, the LaTeX and report.html of a study, or of several merged.

    Args:
        folder, more: each a study's folder, or a results.csv.
        output: where to write; by default beside the results. Several studies need one.
        reference: the arm that multipliers compare with; by default the first.
        x: "flops", "electra", "6nd", "tokens", "hours" or "parameters".
        variables: what merged studies differ in, of "corpus", "vocabulary" and "protocol".
        watts: one device's power, for the ledger's energy where that was not measured.
        encoding: of a results.csv that a spreadsheet saved again.
        pue, grid_intensity: for the ledger's carbon. The latter is in grams of CO2e a kWh.
        labels: what to call arms, tasks, metrics and models, as in {"rtd": "ELECTRA"}.
        baselines: for the figure and the main table, as in {"glue_stsb": {"Word overlap": 75.6}}.
    """
    if more and not output:
        raise UserError("A report on several studies needs a folder of its own. Pass --output.")
    check_assumed(watts, pue, grid_intensity, "--{}")
    given = {"watts": watts, "pue": pue, "grid_intensity": grid_intensity}
    assumed = {name: value for name, value in given.items() if value is not None}
    place = storage.path_of(output) if output else _folder_of(folder)
    adopt_released(place)
    storage.require_own(place, names([x]))
    made = draw(
        folder,
        *more,
        reference=reference,
        x=x,
        variables=variables,
        assumed=assumed,
        encoding=encoding,
        labels=labels,
        baselines=baselines,
    )
    storage.publish(place, made.contents)
    return Report(made.analysis, [place / name for name in made.to_look_at])


def report_run(folder: PathLike, output: PathLike | None = None) -> epath.Path:
    """Writes losses.png, .svg and .pdf for one run, and returns the path of the first."""
    place, figure = storage.path_of(output or folder), training.plot_losses(folder)
    canvas.fix_layout(figure)
    storage.publish(place, {f"losses.{k}": canvas.rendered(figure, k) for k in canvas.KINDS})
    return place / "losses.png"


def draw(
    *studies: PathLike,
    reference: str | None = None,
    x: str = "flops",
    variables: Sequence[str] = (),
    assumed: Mapping[str, Any] | None = None,
    jobs_in: epath.Path | None = None,
    encoding: str = "utf-8",
    labels: Mapping[str, str] | None = None,
    baselines: Baselines | None = None,
) -> Drawn:
    """Returns the report's files, and writes none.

    `assumed` replaces those fields of the ledgers, and `jobs_in` is the study's folder.
    """
    results = load_results(*studies, variables=variables, encoding=encoding)
    results = results.assign(folder=str(jobs_in)) if jobs_in else results
    folders = list(dict.fromkeys(map(_folder_of, studies)))
    ledgers = [Ledger.read(one) for one in folders]
    ledgers = [dataclasses.replace(one, **assumed or {}) for one in ledgers]
    losses = forgetting.read(folders, results)
    notes = StudyNotes.read(folders)
    analysis = Analysis(results, reference, notes, ledgers, losses, labels, baselines)
    main = chart(analysis.points, x, labels=analysis.labels, baselines=baselines)
    figures = {"profiles": curves.of_profiles(analysis.profiles, analysis.labels)}
    figures[layers.NAME] = layers.of_study(results)
    figures[forgetting.FIGURE_NAME] = forgetting.figure_of(losses)
    scores, svg = f"score_vs_{x}", canvas.rendered(main.figure, "svg")
    contents: dict[str, Any] = {
        f"{scores}.png": canvas.rendered(main.figure, "png"),
        f"{scores}.svg": svg,
        f"{scores}.pdf": main.for_paper(),
        **sources.files(analysis, main, x, scores),
    }
    for name, figure in figures.items():
        if figure:
            canvas.fix_layout(figure)
        # An earlier config's figure would be taken for this one's.
        contents |= {
            f"{name}.{k}": canvas.rendered(figure, k) if figure else None for k in canvas.KINDS
        }

    tables = [analysis.multiplier_table(), analysis.score_table(), *analysis.domain_tables]
    tables += [analysis.noise_table(), analysis.ledger_table(), *paradigms.tables(results)]
    tables = [table for table in (*tables, layers.table(results)) if table.rows]
    contents["tables.md"] = "\n".join(table.markdown() for table in tables)
    contents["tables.tex"] = "\n".join(table.latex() for table in tables)
    contents[noise_table.FILE_NAME] = as_csv(noise.as_frame(analysis.signal_to_noise))
    by_paradigm = paradigms.by_paradigm(results)
    contents[paradigms.FILE_NAME] = as_csv(by_paradigm) if len(by_paradigm) else None
    contents[forgetting.FILE_NAME] = as_csv(forgetting.by_seed(losses)) if len(losses) else None
    contents[_SUMMARY_NAME] = storage.as_json(analysis.summary())
    drawn = [name for name, figure in figures.items() if figure]
    pictures = {"scores": svg} | {name: contents[f"{name}.svg"] for name in drawn}
    contents[page.NAME] = page.render(analysis, results, main, pictures)
    return Drawn(analysis, contents, [*(f"{name}.png" for name in (scores, *drawn)), page.NAME])


def names(axes: Sequence[str] = ("flops",), profiles: bool = False) -> list[str]:
    """Returns the names of the files of a report with these x axes, and perhaps `profiles`."""
    figures = [f"score_vs_{x}" for x in axes] + ["profiles"] * profiles
    drawn = [f"{figure}.{kind}" for figure in figures for kind in canvas.KINDS]
    return [*drawn, "tables.md", "tables.tex", *_SINCE_RELEASE, _SUMMARY_NAME, page.NAME]


def every_name() -> list[str]:
    return [
        *names(list(AXES), profiles=True),
        *layers.FILE_NAMES,
        paradigms.FILE_NAME,
        *forgetting.NAMES,
    ]


def adopt_released(folder: epath.Path) -> None:
    """Takes over a report that version 0.1.0 wrote, which is known by its summary.json."""
    if (file := folder / _SUMMARY_NAME).is_file() and not storage.is_recorded(file):
        with contextlib.suppress(DamagedError, KeyError):
            sizes = storage.read_versioned(file, FORMAT_VERSION)["best_sizes"]
            written = names(list(AXES), profiles=bool(sizes))
            storage.adopt(folder, [name for name in written if name not in _SINCE_RELEASE])


def _folder_of(study: PathLike) -> epath.Path:
    path = storage.path_of(study)
    return path if path.is_dir() else path.parent
