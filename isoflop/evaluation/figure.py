"""The score-against-FLOPs figure."""

import io
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from isoflop.evaluation import verdicts
from isoflop.evaluation.results import BASELINE
from isoflop.evaluation.statistics import Point, summarise

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers differ as well.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv<>PX*"
_DASHES = ("--", ":", "-.")
_MOST_COLUMNS = 3


class _Figure(Figure):
    """Shows itself in a notebook without pyplot, whose global state a library should not touch."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def plot(results: pd.DataFrame) -> Figure:
    """A panel for each task, a line for each arm, and a grey band for no pretraining.

    Bands are 95% intervals from the seeds and the validation examples.
    """
    points = summarise(results)
    tasks = list(dict.fromkeys(point.task for point in points))
    columns = min(len(tasks), _MOST_COLUMNS)
    rows = math.ceil(len(tasks) / columns)
    size = (max(4.4 * columns, 6), 3.3 * rows + 0.9)
    figure = _Figure(figsize=size, dpi=120, layout="constrained")
    FigureCanvasAgg(figure)

    arms = dict.fromkeys((p.arm, p.model) for p in points if p.arm != BASELINE)
    looks = zip(itertools.cycle(_COLOURS), itertools.cycle(_MARKERS))
    look_of = dict(zip(arms, looks, strict=False))
    legend: dict[str, Any] = {}
    for number, task in enumerate(tasks, start=1):
        axes = figure.add_subplot(rows, columns, number)
        mine = [point for point in points if point.task == task]
        for arm, (colour, marker) in look_of.items():
            if curve := [point for point in mine if (point.arm, point.model) == arm]:
                legend[_label(curve[0])] = _draw_arm(axes, curve, colour, marker)
        baselines = [point for point in mine if point.arm == BASELINE]
        for point, dashes in zip(baselines, itertools.cycle(_DASHES)):
            legend[_label(point)] = _draw_baseline(axes, point, dashes)
        _dress(axes, mine)

    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=2, frameon=False, fontsize=9
    )
    if verdicts.toy_scale(points):
        figure.suptitle("Toy scale. Bands are 95% intervals.", fontsize=9, color="0.35")
    return figure


def _draw_arm(axes: Axes, curve: Sequence[Point], colour: str, marker: str) -> object:
    curve = sorted(curve, key=lambda point: point.flops)
    flops, mean, margin = np.array([(p.flops, p.score.mean, p.score.margin) for p in curve]).T
    (line,) = axes.plot(flops, mean, color=colour, marker=marker, markersize=5, zorder=3)
    axes.fill_between(flops, mean - margin, mean + margin, color=colour, alpha=0.15, linewidth=0)
    if np.isfinite(mean).sum() < max(len(curve), 2):  # A lone point has no band to show.
        axes.vlines(flops, mean - margin, mean + margin, color=colour, alpha=0.5)
    for point in curve:
        if point.diverged:
            at_foot = axes.get_xaxis_transform()
            axes.plot(point.flops, 0.03, "x", color=colour, transform=at_foot)
            axes.text(
                point.flops, 0.06, "diverged", color=colour, transform=at_foot, ha="center", size=7
            )
    return line


def _draw_baseline(axes: Axes, point: Point, dashes: str) -> object:
    mean, margin = point.score.mean, point.score.margin
    band = axes.axhspan(mean - margin, mean + margin, color="0.5", alpha=0.15, linewidth=0)
    return band, axes.axhline(mean, color="0.35", linestyle=dashes, linewidth=1)


def _dress(axes: Axes, points: Sequence[Point]) -> None:
    axes.set_xscale("log")
    budgets = sorted({point.budget for point in points if point.budget > 0})
    if 0 < len(budgets) <= 6 and budgets[-1] <= 1000 * budgets[0]:
        axes.set_xticks(budgets, [verdicts.flops_text(budget) for budget in budgets])
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.set_title(_literal(verdicts.task_title(points[0])), fontsize=11)
    convention = " or ".join(dict.fromkeys(point.convention for point in points))
    axes.set_xlabel(_literal(f"Pretraining FLOPs ({convention})"))
    axes.set_ylabel(_literal(points[0].metric))
    axes.grid(alpha=0.25, linewidth=0.5)
    axes.spines[["top", "right"]].set_visible(False)


def _label(point: Point) -> str:
    name = "no pretraining" if point.arm == BASELINE else point.arm
    return _literal(f"{name} ({point.model})" if point.model else name)


def _literal(text: str) -> str:
    """Matplotlib would read what stands between two dollar signs as mathematics."""
    return text.replace("$", r"\$")
