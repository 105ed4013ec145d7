"""report.html: one file, with no script and nothing to fetch."""

import base64
import importlib.resources
import json
from collections.abc import Iterator
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from isoflop import storage
from isoflop.analysis import verdicts
from isoflop.analysis.figures import canvas
from isoflop.analysis.figures import curves as side_figures
from isoflop.analysis.figures.scores import Chart, chart
from isoflop.analysis.statistics.points import MEAN
from isoflop.analysis.summary import Analysis
from isoflop.analysis.terms import flops_text

NAME = "report.html"


def render(analysis: Analysis, results: pd.DataFrame, x: str, profiles: Figure | None) -> str:
    curves = chart(analysis.points, x, sorted(analysis.tasks, key=lambda task: task != MEAN))
    template = importlib.resources.files(__package__).joinpath(NAME).read_text("utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        analysis=analysis,
        spots=list(_spots(curves)),
        curves=_address(curves.figure),
        profiles=_address(profiles),
        losses=_address(side_figures.of_losses(results)),
        configs=dict(_configs(results)),
    )


def _address(figure: Figure | None) -> str | None:
    if figure is None:
        return None
    canvas.settle(figure)
    return "data:image/svg+xml;base64," + base64.b64encode(canvas.rendered(figure, "svg")).decode()


def _spots(curves: Chart) -> Iterator[dict[str, Any]]:
    """Where each point lies, in percent. Points can hide each other, so each lists its rivals."""
    figure = curves.figure
    canvas.settle(figure)
    for axes, x, point in curves.marks:
        if not point.diverged:
            place = (axes.transData - figure.transFigure).transform((x, point.score.mean))
            rivals = [m.point for m in curves.marks if m.axes is axes]
            yield {
                "left": round(100 * place[0], 2),
                "top": round(100 - 100 * place[1], 2),
                "title": f"{point.task} at {flops_text(point.budget)} FLOPs",
                "lines": [
                    (other is point, other.arm, other.model, verdicts.score_text(other))
                    for other in rivals
                    if other.budget == point.budget
                ],
            }


def _configs(results: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """The largest run of each arm and size, and one job of each read-out."""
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
