"""report.html: one file, with no script and nothing to fetch."""

import base64
import functools
import importlib.resources
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2
import pandas as pd

from isoflop import storage
from isoflop.analysis import forgetting, layers, paradigms, verdicts
from isoflop.analysis.figures import canvas, training
from isoflop.analysis.figures.scores import Chart
from isoflop.analysis.notes import AT_EDGE
from isoflop.analysis.report.tables import Reading
from isoflop.analysis.scaling.forecasting import forecast
from isoflop.analysis.scaling.forecasts import Forecast
from isoflop.analysis.statistics.points import MEAN
from isoflop.analysis.summary import Analysis
from isoflop.analysis.terms import counted, listed, power_text, with_powers
from isoflop.errors import UserError

NAME = "report.html"

_PIXELS_PER_POINT = 2  # Print is read from nearer than a screen is.


def render(
    analysis: Analysis, results: pd.DataFrame, main: Chart, pictures: Mapping[str, bytes]
) -> str:
    """Returns the text of report.html. `pictures` are SVGs by name, with `main` as "scores"."""
    if losses := training.of_study(results):
        canvas.fix_layout(losses)
        pictures = {**pictures, "losses": canvas.rendered(losses, "svg")}
    shown = {name: _picture(svg) for name, svg in pictures.items()}
    return _template().render(
        analysis=analysis,
        subject=_subject(analysis),
        edges=[warning for warning in analysis.warnings if warning.startswith(AT_EDGE)],
        forecast=_forecast(results, analysis.labels.given),
        spots=list(_tooltips(main, analysis)),
        pictures=shown,
        depth=shown.get(layers.NAME),
        matrix=shown.get(forgetting.FIGURE_NAME),
        by_paradigm=list(paradigms.tables(results)),
        layers=layers.table(results),
        configs=dict(_configs(results)),
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.filters["with_powers"] = with_powers
    environment.tests["reading"] = lambda cell: isinstance(cell, Reading)
    text = importlib.resources.files(__package__).joinpath(NAME).read_text("utf-8")
    return environment.from_string(text)


def _subject(analysis: Analysis) -> str:
    """Says what was compared, for a reader who knows nothing of the study."""
    if not analysis.arms:
        return ""
    budgets = [point.budget for point in analysis.points if point.budget]
    span = " to ".join(dict.fromkeys(map(power_text, (min(budgets), max(budgets)))))
    arms = [analysis.methods.arms.get(arm) or analysis.labels.arm(arm) for arm in analysis.arms]
    tasks = [analysis.labels.explained(task) for task in analysis.tasks if task != MEAN]
    return (
        f"This study has {counted(len(arms), 'way')} to pretrain a language model, called arms: "
        f"{listed(arms)}. Their budgets of compute are {span} floating-point operations (FLOPs). "
        f"The models are then tested on {listed(tasks)}."
    )


def _forecast(results: pd.DataFrame, labels: Mapping[str, str]) -> Forecast | str:
    """Returns the forecast at ten times the largest budget, or why there is none."""
    try:
        return forecast(results, labels=labels)
    except UserError as refusal:
        return str(refusal)


def _picture(svg: bytes) -> dict[str, Any]:
    """Returns its data URL, and its width on the page in pixels."""
    width = re.search(rb'width="([\d.]+)pt"', svg)
    assert width
    url = "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
    return {"url": url, "width": round(_PIXELS_PER_POINT * float(width[1]))}


def _tooltips(main: Chart, analysis: Analysis) -> Iterator[dict[str, Any]]:
    """Yields each point's tooltip, with its position in percent. It lists every arm there."""
    labels = analysis.labels
    for axes, _, point, x in main.marks:
        if not point.diverged:
            left, bottom = axes.transData.transform((x, point.score.mean)) / main.figure.bbox.size
            rivals = [m.point for m in main.marks if m.axes is axes]
            yield {
                "left": round(100 * left, 2),
                "top": round(100 - 100 * bottom, 2),
                "title": f"{labels.task(point.task)} at {power_text(point.budget)} FLOPs",
                "lines": [
                    (other is point, labels.arm(other.arm), other.model, verdicts.score_text(other))
                    for other in rivals
                    if other.budget == point.budget
                ],
            }


def _configs(results: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """Yields (title, config) for the largest run of each arm and size, and for each read-out."""
    largest_first = results[results["budget"] > 0].sort_values(
        "budget", ascending=False, kind="stable"
    )
    for row in largest_first.drop_duplicates(["arm", "model"]).sort_index().to_dict("records"):
        file = storage.path_of(row["folder"]) / row["pretrain_run"] / "config.gin"
        if row["pretrain_run"] and file.exists():
            yield f"{row['arm']} ({row['model']})", file.read_text()
    for row in largest_first.drop_duplicates(["protocol", "task"]).to_dict("records"):
        file = storage.path_of(row["folder"]) / row["finetune_run"] / "run.json"
        if row["finetune_run"] and file.exists():
            record = json.loads(file.read_text())
            shown = {name: record["config"][name] for name in ("objective", "training")}
            title = f"Read-out of {row['arm']} on {row['task']} ({row['protocol']})"
            yield title, json.dumps(shown | {"versions": record["versions"]}, indent=2)
