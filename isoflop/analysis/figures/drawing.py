"""Fills the panels of the score figure, and gathers what its legend must explain."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from isoflop.analysis import published
from isoflop.analysis.figures import canvas, direct_labels, panel
from isoflop.analysis.figures.panel import Mark
from isoflop.analysis.paper.labels import Baselines, Labels
from isoflop.analysis.results import PUBLISHED
from isoflop.analysis.statistics.points import Point, curves
from isoflop.analysis.terms import BASELINE

# For each x axis, its column and its title.
AXES = {
    "flops": ("pretrain_flops", "Pretraining FLOPs"),
    "electra": ("flops_electra", "Pretraining FLOPs"),
    "6nd": ("flops_6nd", "Pretraining FLOPs"),
    "tokens": ("pretrain_tokens", "Pretraining tokens"),
    "hours": ("pretrain_hours", "Pretraining time (device-hours)"),
    "parameters": ("parameters", "Weights, at the largest budget"),
}
_DASHES = ((0, (5, 2)), (0, (1, 1.5)), (0, (5, 1.5, 1, 1.5)), (0, (10, 2)), (0, (2.5, 2.5)))


@dataclasses.dataclass
class Drawing:
    """Of `points`, those that are `shown` lie on the curves. The rest are other sizes."""

    points: Sequence[Point]
    shown: Sequence[Point]
    x: str
    labels: Labels
    styles: Mapping[str, Mapping[str, Any]]
    given: Baselines

    def __post_init__(self) -> None:
        self.marks: list[Mark] = []
        self.to_name: dict[Axes, tuple[list[direct_labels.End], float]] = {}
        self._unnamed: dict[str, Any] = {}
        self._signs: dict[str, Any] = {}
        untrained = (self.labels.untrained(p, self.shown) for p in self.shown if p.arm == BASELINE)
        self._dashes = dict(zip(dict.fromkeys(untrained), itertools.cycle(_DASHES)))

    def legend(self) -> dict[str, Any]:
        arms = (arm for arm in self.styles if arm in self._unnamed)
        signs = sorted(self._signs, key=lambda name: name not in self._dashes)
        lines = {self.labels.arm(arm): self._unnamed[arm] for arm in arms}
        return lines | {name: self._signs[name] for name in signs}

    def draw(self, axes: Axes, mine: Sequence[Point]) -> None:
        x, task, convention = self.x, mine[0].task, _convention(mine, self.x)
        placed = {
            a: [p for p in its if place_of(p, x) > 0] for a, its in curves(mine, task).items()
        }
        placed = {arm: placed[arm] for arm in self.styles if placed.get(arm)}
        drawn = [point for its in placed.values() for point in its]
        untrained = [p for p in mine if p.arm == BASELINE and not p.diverged]
        levels = [*(p.score.mean for p in untrained), *self.given.get(task, {}).values()]
        places = [place_of(point, x) for point in drawn]
        ticks = [p.budget if x == "flops" else place_of(p, x) for p in drawn]
        ticks = ticks if x in ("flops", "parameters") else []
        if is_published := published.matches_electras(mine, convention):
            flops, scores = np.concatenate([*published.ELECTRA_TABLE_1.values()]).T
            places, ticks = [*places, flops.min(), 3 * flops.max()], []
            levels += [scores.min(), scores.max() + 1]

        named = [arm for arm, its in placed.items() if not all(p.diverged for p in its)]
        share = direct_labels.share_left(axes, list(map(self.labels.arm, named)))
        share = 1 if is_published else share
        width = share * canvas.room(axes)[0]
        shows_trivial = panel.set_heights(axes, drawn or untrained, levels)
        panel.set_widths(axes, places, len(placed), width)
        canvas.tick_at(axes, ticks, width)
        axes.xaxis.set_minor_locator(ticker.FixedLocator(sorted(set(ticks))))
        axes.tick_params(which="minor", length=1.5)

        marks, ends = panel.marks_of(axes, [(place_of(p, x), p) for p in drawn], width), []
        self.marks += marks
        for arm in placed:
            own = [mark for mark in marks if mark.point.arm == arm]
            line, signs = panel.draw_arm(own, self.styles[arm])
            self._signs |= signs
            if share < 1 and arm in named:
                last = max((m.aside, m.point.score.mean) for m in own if not m.point.diverged)
                ends.append(direct_labels.End(self.labels.arm(arm), last, line.get_color()))
            else:
                self._unnamed[arm] = line
        for point in untrained:
            name = self.labels.untrained(point, self.shown)
            style: dict[str, Any] = panel.UNTRAINED | {"ls": self._dashes[name]}
            self._signs[name] = axes.axhline(point.score.mean, xmax=share, **style)
        if shows_trivial:
            line = axes.axhline(mine[0].trivial, xmax=share, **panel.TRIVIAL)
            self._signs["Trivial baseline"] = line
        for name, score in self.given.get(task, {}).items():
            panel.draw_given(axes, name, score, share)
        beaten = [p for p in self.points if p.task == task and p.arm in placed and p not in mine]
        for point in beaten if x != "parameters" else ():
            faint = {**self.styles[point.arm], "ms": 2, "alpha": 0.3, "ls": ""}
            at = place_of(point, x), point.score.mean
            (self._signs["Other sizes"],) = axes.plot(*at, **faint)
        if is_published:
            self._signs[published.ELECTRA_SOURCE] = panel.draw_published(axes)

        unit = _convention(mine, x, drawn)
        title = AXES[x][1] + f" ({unit})" * (unit not in ("", "executed"))
        metric = self.labels.metric(mine[0].metric) + " (lower is better)" * mine[0].is_loss
        axes.set_xlabel(canvas.wrapped(title, width + 15))
        axes.set_ylabel(canvas.wrapped(metric, canvas.room(axes)[1] + 15))
        if ends:
            direct_labels.make_room(axes, share)
            self.to_name[axes] = ends, share


def place_of(point: Point, x: str) -> float:
    as_given = ("flops", point.convention, *("electra", "6nd") * (point.convention == PUBLISHED))
    return point.flops if x in as_given else point.costs[AXES[x][0]]


def _convention(points: Sequence[Point], x: str, drawn: Sequence[Point] = ()) -> str:
    """Returns how a FLOPs axis is counted, with "or published" if any of `drawn` is."""
    if x not in ("flops", "electra", "6nd"):
        return ""
    counted = [p.convention for p in points if p.budget and p.convention != PUBLISHED]
    names = counted[:1] if x == "flops" else [x]
    return " or ".join(names + [PUBLISHED] * any(p.convention == PUBLISHED for p in drawn))
