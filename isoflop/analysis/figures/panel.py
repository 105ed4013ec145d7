"""One panel of scores: its curves, their intervals, and the baselines behind them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from isoflop.analysis import published
from isoflop.analysis.figures import canvas
from isoflop.analysis.statistics.points import Point

# Under the dashes of an untrained model, which often scores the same.
TRIVIAL: dict[str, Any] = {"color": "#D98C8C", "lw": 0.5, "zorder": 1.9}
UNTRAINED: dict[str, Any] = {"color": "0.4", "lw": 0.6}
_MARKER = 3.6  # Its size, in points.
_STEP, _MOST_STEPS = 1.0, 12  # By which markers move aside, in points.
_PAD = 0.05  # Of an axis, at each end.


class Mark(NamedTuple):
    """A point's marker. Its curve goes through `x`, and it may be drawn a little `aside`."""

    axes: Axes
    x: float
    point: Point
    aside: float


def set_heights(axes: Axes, points: Sequence[Point], levels: Sequence[float]) -> bool:
    """Shows every mean and level, and intervals unless they would flatten the curves.

    Returns whether the trivial baseline is in view. Far below the curves, it is not.
    """
    scores = [point.score for point in points if not point.diverged]
    if not scores:
        return False
    means, margins = np.nan_to_num([(score.mean, score.margin) for score in scores]).T
    low, high = min([*means, *levels]), max([*means, *levels])
    reach, trivial = max(np.median(margins), (high - low) / 5), points[0].trivial
    is_bounded = not points[0].is_loss and high <= points[0].ceiling
    low = min(low, max((means - margins).min(), low - reach))
    high = max(high, min((means + margins).max(), high + reach))
    high = min(high, points[0].ceiling) if is_bounded else high
    if shows_trivial := trivial > low - (high - low) / 2:
        low, high = min(low, trivial), max(high, trivial)
    pad = _PAD * (high - low) or max(abs(high) / 50, 0.01)
    foot = 2.5 * pad * any(point.diverged for point in points)
    axes.set_ylim(low - pad - foot, high + pad)
    return bool(shows_trivial)


def set_widths(axes: Axes, places: Sequence[float], arms: int, width: float) -> None:
    """Sets the x axis' limits, with room for a row of markers. `width` is its own, in points."""
    if places:
        low, high = min(places), max(places)
        edge = min((arms + 2) * _MARKER * 0.4 / width, 0.1)
        pad = (high / low) ** (edge / (1 - 2 * edge)) if high > 1.2 * low else 2
        axes.set_xlim(low / pad, high * pad)


def marks_of(axes: Axes, placed: Sequence[tuple[float, Point]], width: float) -> list[Mark]:
    """Returns a mark for each (x, point), just far enough aside to hide no other, nor its bar.

    The curves stay where they are, since the distance between two is the compute that one saves.
    """
    (left, right), (low, high) = axes.get_xlim(), axes.get_ylim()
    across, up = width / math.log(right / left), canvas.room(axes)[1] / (high - low)
    step = _STEP if len({point.budget for _, point in placed}) > 1 else 3 * _MARKER
    shifts = sorted((step * n for n in range(-_MOST_STEPS, _MOST_STEPS + 1)), key=abs)
    taken: list[tuple[float, float, float]] = []  # In points: x, y, and how far the bar reaches.

    def clashes(x: float, y: float, reach: float) -> bool:
        return any(
            math.hypot(x - u, y - v) < 0.8 * _MARKER
            or (abs(x - u) < 0.9 * _STEP and abs(y - v) < reach + other)
            for u, v, other in taken
        )

    marks, start = [], across * math.log(left) + _MARKER / 2
    for x, point in placed:
        at, y = across * math.log(x), up * (low if point.diverged else point.score.mean)
        reach = up * point.score.margin if point.score.margin > 0 else 0
        inside = (one for one in shifts if start < at + one < start + width - _MARKER)
        shift = next((one for one in inside if not clashes(at + one, y, reach)), 0)
        taken.append((at + shift, y, reach))
        marks.append(Mark(axes, x, point, x * math.exp(shift / across)))
    return marks


def draw_arm(marks: Sequence[Mark], style: Mapping[str, Any]) -> tuple[Line2D, dict[str, Any]]:
    """Draws its curve, markers and bars. Returns a legend's line, and entries for its signs."""
    axes, colour = marks[0].axes, style["color"]
    rows = sorted((m.x, m.aside, m.point.score.mean, m.point.score.margin) for m in marks)
    xs, asides, means, margins = np.array(rows).T
    axes.plot(xs, means, color=colour, lw=0.9, zorder=2.5)
    axes.vlines(asides, means - margins, means + margins, colour, lw=0.6, alpha=0.6)
    size = _MARKER * (1.2 if style["marker"] in "^v<>*" else 0.9 if style["marker"] == "D" else 1)
    axes.scatter(asides, means, size**2, **style, edgecolors="white", lw=0.3, zorder=3)

    signs, (low, high) = {}, axes.get_ylim()
    for _, _, point, x in marks:
        sign: dict[str, Any] = {"ls": "", "zorder": 4}
        if point.diverged:
            sign |= {"marker": "x", "ms": _MARKER, "mew": 0.8}
            axes.plot(x, low + _PAD * (high - low), color=colour, **sign)
            signs["A seed diverged"] = Line2D([], [], color="0.2", **sign)
        elif point.collapsed:
            sign |= {"marker": "o", "color": "0.2", **canvas.RING}
            (signs["Some runs collapsed"],) = axes.plot(x, point.score.mean, **sign)
    return Line2D([], [], **style, ms=size, mec="white", mew=0.3, lw=0.9), signs


def draw_given(axes: Axes, name: str, score: float, share: float) -> None:
    """Draws a baseline from elsewhere across `share` of the panel, with its name on it."""
    axes.axhline(score, xmax=share, color="black", lw=0.6)
    low, high = axes.get_ylim()
    side = -1 if score > high - 0.12 * (high - low) else 1
    axes.annotate(
        canvas.wrapped(name, share * canvas.room(axes)[0]), (0, score), (2, 1.5 * side),
        axes.get_yaxis_transform(), "offset points", size=canvas.TEXT_SIZE - 1, zorder=5,
        va="bottom" if side > 0 else "top", in_layout=False,
    )  # fmt: skip


def draw_published(axes: Axes) -> Line2D:
    for name, scores in published.ELECTRA_TABLE_1.items():
        (line,) = axes.plot(*np.transpose(scores), "o:", color="0.3", mfc="white", ms=3, lw=0.6)
        axes.annotate(name, scores[-1], (0, 3), textcoords="offset points", size=6, ha="center")
    return line
