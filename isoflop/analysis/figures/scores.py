"""The score-against-FLOPs figure."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from isoflop.analysis import task_verdicts, verdicts
from isoflop.analysis.caveat_notes import labels_of
from isoflop.analysis.figures import canvas, direct_labels
from isoflop.analysis.figures.drawing import AXES, Drawing, place_of
from isoflop.analysis.figures.panel import Mark
from isoflop.analysis.paper.labels import Baselines, Labels, check_baselines, require_known
from isoflop.analysis.statistics.points import MEAN, Point, summarise
from isoflop.analysis.statistics.profiles import baselines_for, frontier
from isoflop.analysis.terms import BASELINE, HELD_OUT_LOSS, listed
from isoflop.errors import UserError, suggest
from isoflop.metrics.averages import AVERAGES

_MOST_CAVEATS = 3  # A longer list of their kinds says nothing without the table's notes.


@dataclasses.dataclass(frozen=True)
class Chart:
    """A figure whose layout is fixed. Its `remarks` stand above the panels, in `heading`."""

    figure: Figure
    marks: Sequence[Mark]
    remarks: Sequence[str]
    heading: Text | None

    def for_paper(self) -> bytes:
        """Returns a PDF without the remarks, which belong in the caption."""
        assert self.heading
        # The renderer that it would otherwise use is the last saved file's, at another resolution.
        renderer = FigureCanvasAgg(self.figure).get_renderer()
        top = self.heading.get_window_extent(renderer).y0 / self.figure.dpi
        part = Bbox.from_extents(0, 0, self.figure.get_figwidth(), top)
        self.heading.set_visible(False)
        pdf = canvas.rendered(self.figure, "pdf", part)
        self.heading.set_visible(True)
        return pdf


def plot(
    results: pd.DataFrame,
    x: str = "flops",
    tasks: Sequence[str] | None = None,
    *,
    arms: Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    colors: Mapping[str, Any] | None = None,
    baselines: Baselines | None = None,
    width: Literal["column", "page"] | float | None = None,
    axes: Axes | Sequence[Axes] | None = None,
    remarks: bool = True,
) -> Figure:
    """Draws score against compute at its printed size, and returns the Matplotlib figure.

        plot(load_results("out/study"), tasks=["mean of tasks"]).savefig("scores.pdf")

    There is a panel for each task and a line for each arm, at its best size for each budget. Bars
    are 95% intervals from the seeds and the validation examples. Thin lines are baselines.

    Args:
        results: as `load_results` returns them.
        x: "flops" as the study counted them, FLOPs by "electra" or "6nd", "tokens", "hours" or
            "parameters".
        tasks: the panels, which may include "mean of tasks". By default all.
        arms: the curves, in the legend's order. Each keeps the colour that it has among all.
        labels: what to call arms, tasks, metrics and models, as in {"rtd": "ELECTRA"}.
        colors: Matplotlib's colours, by arm.
        baselines: further lines, as in {"glue_stsb": {"Word overlap": 75.6}}.
        width: "column" is 3.25 inches and "page" 6.75, or give the inches. By default one panel
            takes a column, and more take the page.
        axes: your own to draw on, one for each panel. They get no remarks, and the first gets the
            legend.
        remarks: whether a line above the panels names the interval and the caveats.
    """
    points = summarise(results)
    figure = chart(
        points, x, tasks, arms=arms, labels=Labels(points, labels), colours=colors,
        baselines=baselines, width=width, axes=axes, has_remarks=remarks,
    ).figure  # fmt: skip
    if axes is None:  # So that it makes room for what the user adds.
        figure.set_layout_engine(canvas.layout())
    return figure


def chart(
    points: Sequence[Point],
    x: str,
    tasks: Sequence[str] | None = None,
    *,
    labels: Labels,
    arms: Sequence[str] | None = None,
    colours: Mapping[str, Any] | None = None,
    baselines: Baselines | None = None,
    width: str | float | None = None,
    axes: Axes | Sequence[Axes] | None = None,
    has_remarks: bool = True,
) -> Chart:
    """Like `plot`, but takes points, and also returns where each is drawn."""
    tasks, styles = _chosen(points, tasks), _styles(points, arms, colours or {})
    check_baselines(baselines or {}, points)
    scored, points = points, _of_arms(points, styles)
    x = _checked(points, x)
    shown = _at_largest_budget(points) if x == "parameters" else _on_curves(points)
    by_task = {task: its for task in tasks if (its := [p for p in shown if p.task == task])}
    if not by_task:
        raise UserError(f"{listed(styles)} have no scores on {listed(tasks, 'or')}.")
    figure, panels = _panels(by_task, labels, width, axes)
    drawing = Drawing(points, shown, x, labels, styles, baselines or {})
    for one, mine in zip(panels, by_task.values(), strict=True):
        drawing.draw(one, mine)

    remarks, heading = _remarks(scored, points, x, list(by_task), labels), None
    if axes is None:
        _name_x_once(panels)
        canvas.add_legend(figure, drawing.legend())
        one_seed = ", from one seed" * all(point.seeds == 1 for point in shown)
        sentences = [f"Bars are 95% intervals{one_seed}.", *remarks]
        heading = canvas.add_remark(figure, " ".join(sentences) * has_remarks)
        canvas.fix_layout(figure)
    elif entries := drawing.legend():
        names = map(canvas.literal, entries)
        panels[0].legend(entries.values(), names, frameon=False, fontsize=canvas.TEXT_SIZE)
    for one, (ends, share) in drawing.to_name.items():
        direct_labels.add(one, ends, share)
    return Chart(figure, drawing.marks, remarks, heading)


def _panels(
    by_task: Mapping[str, Sequence[Point]],
    labels: Labels,
    width: str | float | None,
    axes: Axes | Sequence[Axes] | None,
) -> tuple[Figure, list[Axes]]:
    titles = list(labels.titles([its[0] for its in by_task.values()]))
    if axes is None:
        inches = canvas.WIDTHS.get(width, 0) if isinstance(width, str) else width
        if inches is not None and not 1.5 <= inches < math.inf:
            raise UserError(f"width is 'column', 'page', or 1.5 inches or more, not {width!r}.")
        wide = list(by_task).index(MEAN) if MEAN in by_task else -1
        return canvas.panels(titles, width=inches, wide=wide)
    if width is not None:
        raise UserError("width has no effect on your own axes. Size their figure instead.")
    if len(given := list(np.ravel(np.array(axes, object)))) != len(titles):
        raise UserError(
            f"There are {len(given)} axes for the panels {listed(by_task)}. Give one for each, or "
            "choose `tasks`."
        )
    for one, title in zip(given, titles, strict=True):
        canvas.prepare(one, title)
    return given[0].get_figure(root=True), given


def _name_x_once(panels: Sequence[Axes]) -> None:
    """A panel needs no title on its x axis if one further down has the same."""
    for upper, lower in itertools.combinations(panels, 2):
        above, below = upper.get_subplotspec(), lower.get_subplotspec()
        is_over = above and below and above.colspan[0] in below.colspan
        if is_over and upper.get_xlabel() == lower.get_xlabel():
            upper.set_xlabel("")


def _chosen(points: Sequence[Point], tasks: Sequence[str] | None) -> Sequence[str]:
    known = list(dict.fromkeys(point.task for point in points))
    if not known:
        raise UserError("There are no scores to draw.")
    tasks = [tasks] if isinstance(tasks, str) else tasks
    if tasks and (losses := list(dict.fromkeys(p.task for p in points if p.is_loss))):
        tasks = [one for task in tasks for one in (losses if task == HELD_OUT_LOSS else [task])]
    require_known(tasks or (), known, "task")
    return tasks or known


def _styles(
    points: Sequence[Point], arms: Sequence[str] | None, colours: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Returns the style of each arm to draw."""
    styles = canvas.styles(point.arm for point in points if point.arm != BASELINE)
    arms = [arms] if isinstance(arms, str) else arms
    require_known([*(arms or ()), *colours], styles, "pretrained arm")
    for arm, colour in colours.items():
        if not colors.is_color_like(colour):
            raise UserError(f"The colour of {arm}, {colour!r}, is none that Matplotlib knows.")
        styles[arm]["color"] = colors.to_hex(colour)
    return {arm: styles[arm] for arm in arms or styles}


def _of_arms(points: Sequence[Point], arms: Mapping[str, Any]) -> list[Point]:
    """Returns these arms' points, and all baselines but those of the other arms alone."""
    theirs = {(p.model, p.protocol) for p in points if p.arm in arms}
    others = {(p.model, p.protocol) for p in points if p.arm != BASELINE} - theirs
    return [
        p
        for p in points
        if ((p.model, p.protocol) not in others if p.arm == BASELINE else p.arm in arms)
    ]


def _checked(points: Sequence[Point], x: str) -> str:
    arms = [point for point in points if point.arm != BASELINE]
    if x not in AXES and any(point.convention == x for point in arms):
        return "flops"
    if x not in AXES:
        raise UserError(f"The x axis is one of {', '.join(AXES)}, not {x!r}.{suggest(x, AXES)}")
    if arms and not any(place_of(point, x) > 0 for point in arms):
        where = "in a ledger.json beside them" if x == "hours" else f"in the column {AXES[x][0]}"
        raise UserError(
            f"These results have nothing to put on an axis of {x}: it would be {where}."
        )
    return x


def _at_largest_budget(points: Sequence[Point]) -> list[Point]:
    largest = {point.arm: point.budget for point in sorted(points, key=lambda p: p.budget)}
    return [point for point in points if point.budget == largest[point.arm]]


def _on_curves(points: Sequence[Point]) -> list[Point]:
    """Returns the best sizes, and the baseline of each arm's last. A ladder has too many more."""
    best = frontier(points)
    arms = [point for point in best if point.arm != BASELINE]
    return [*arms, *baselines_for(_at_largest_budget(arms), best)]


def _remarks(
    scored: Sequence[Point], points: Sequence[Point], x: str, tasks: Sequence[str], labels: Labels
) -> list[str]:
    """`scored` are all of the study's points, and `points` those of the arms that are drawn."""
    remarks = ["Toy scale."] * bool(verdicts.toy_scale(points))
    if absent := dict.fromkeys(p.arm for p in points if p.budget and math.isnan(place_of(p, x))):
        remarks.append(f"Not measured on this axis: {', '.join(map(labels.arm, absent))}.")
    if MEAN in tasks:
        names = dict.fromkeys(p.task for p in scored if p.task not in (MEAN, *AVERAGES))
        unbeaten = task_verdicts.unbeaten(frontier(scored), names)
        remarks += task_verdicts.unbeaten_sentences(list(map(labels.task, unbeaten)))
    if kinds := dict.fromkeys(label for p in points if p.task in tasks for label in labels_of(p)):
        told = ", ".join(kinds) if len(kinds) <= _MOST_CAVEATS else "see the table of scores"
        remarks.append(f"Caveats: {told}.")
    return remarks
