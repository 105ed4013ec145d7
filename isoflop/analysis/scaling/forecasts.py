"""A study's forecast, as sentences, a table, a figure and JSON."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from isoflop.analysis.paper.labels import Labels
from isoflop.analysis.report.tables import ReportTable
from isoflop.analysis.scaling import figures
from isoflop.analysis.scaling.back_test import BackTest, Predicted
from isoflop.analysis.scaling.rankings import Crossing
from isoflop.analysis.scaling.runs import STUDY_COUNTS
from isoflop.analysis.statistics.points import MEAN
from isoflop.analysis.terms import HELD_OUT_LOSS, flops_text, listed

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class ArmForecast:
    """One arm at the forecast's budget. What cannot be forecast is None.

    Attributes:
        score: the mean over many seeds. One run also has its own luck.
        parameters, tokens: the best size and its tokens, or those of an arm's only size.
        chance_best: among the arms that have a score, if their measure is one.
        refusal: why there is no score, and the runs that would mend that.
        rests_on: what a reader of the score alone must know, such as "one seed".
    """

    task: str
    metric: str
    score: Predicted | None = None
    parameters: Predicted | None = None
    tokens: Predicted | None = None
    chance_best: float | None = None
    back_test: BackTest | None = None
    refusal: str | None = None
    rests_on: Sequence[str] = ()
    notes: Sequence[str] = ()

    @property
    def digits(self) -> int:
        return 3 if self.task.startswith(HELD_OUT_LOSS) else 1

    def as_json(self) -> dict[str, Any]:
        fields = {n: x._asdict() if isinstance(x, Predicted) else x for n, x in vars(self).items()}
        return fields | {"back_test": self.back_test and self.back_test.as_json()}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """What a study predicts at `flops`. Print it for the verdict.

    Attributes:
        arms: each arm's forecast, by name.
        winner: the arm that clearly beats every other, or None.
        compared: whether two arms or more have a forecast of one measure.
        ranking_held: whether a fit without the largest budget put the arms in the order that was
            measured there. None if they share no such budget.
        crossings: where one arm passes another, up to `flops` or 100 times the largest budget.
        measured: the `score` and `margin` of each `arm` at its best size, by `flops`.
    """

    flops: float
    arms: Mapping[str, ArmForecast]
    winner: str | None
    compared: bool
    ranking_held: bool | None
    crossings: Sequence[Crossing]
    notes: Sequence[str]
    measured: pd.DataFrame
    _bands: Mapping[str, tuple[np.ndarray, figures.Band]]
    _labels: Labels

    @property
    def verdict(self) -> str:
        """A paragraph that can be quoted alone."""
        made = {name: arm for name, arm in self._labelled.items() if arm.score}
        if not made:
            return f"No forecast can be made for {flops_text(self.flops)} FLOPs."
        scores = [f"{n} {arm.score.text(arm.digits)}" for n, arm in made.items() if arm.score]
        farther = self.flops / self.measured["flops"].max()
        distance = f", {farther:,.{int(farther < 9.95)}f} times the largest budget" * int(
            farther > 1.05
        )
        sentences = [
            f"At {flops_text(self.flops)} FLOPs{distance}, the forecast of {self._measure} is: "
            f"{listed(scores)}."
        ]
        if lacking := [name for name in self._labelled if name not in made]:
            sentences.append(f"No forecast can be made for {listed(lacking)}.")
        if self.compared:
            leader = max(made, key=lambda name: made[name].chance_best or 0)
            chance = f"a chance of {_percent(made[leader].chance_best)}"
            among = " of those with a forecast" * bool(lacking)
            sentences.append(
                f"{leader} is forecast to be best, with {chance}." if self.winner
                else f"No arm is a clear winner. {leader} has {chance} to be the best{among}."
            )  # fmt: skip
        if self.ranking_held is False:
            sentences.append("The back-test put some of the arms in the wrong order.")
        if limits := dict.fromkeys(limit for arm in made.values() for limit in arm.rests_on):
            sentences.append(f"This rests on {listed(limits)}.")
        return " ".join(sentences)

    @property
    def remarks(self) -> list[str]:
        """Refusals, crossings, the back-tests, caveats, and what is counted."""
        lines = [f"{name}: {arm.refusal}" for name, arm in self._labelled.items() if arm.refusal]
        lines += [crossing.text(self._labels.arm) for crossing in self.crossings]
        for name, arm in self._labelled.items():
            if (test := arm.back_test) and test.passed:
                lines.append(f"Back-test of {name}: {test.text(arm.digits + 1)}.")
        if self.ranking_held is not None:
            lines.append(f"The back-test's ranking {'held' if self.ranking_held else 'was wrong'}.")
        whose: dict[str, list[str]] = {}
        for name, arm in self._labelled.items():
            for note in arm.notes:
                whose.setdefault(note, []).append(name)
        lines += [f"{listed(names)}: {note}" for note, names in whose.items()]
        return [*lines, *self.notes, STUDY_COUNTS]

    def table(self) -> ReportTable:
        """A row for each arm, with the `remarks` as notes."""
        columns = (
            "arm",
            "forecast",
            "chance to be best",
            "parameters",
            "tokens",
            "back-test's error",
        )
        rows = [
            (name, arm.score.text(arm.digits) if arm.score else "none", _percent(arm.chance_best),
             _count(arm.parameters), _count(arm.tokens),
             f"{arm.back_test.error:+.{arm.digits + 1}f}" if arm.back_test else "")
            for name, arm in self._labelled.items()
        ]  # fmt: skip
        title = f"Forecast of {self._measure} at {flops_text(self.flops)} FLOPs, with 95% intervals"
        return ReportTable(title, columns, rows, self.remarks).without_empty_columns()

    def plot(self) -> Figure:
        """Draws the measurements as filled markers, and the forecast dashed, in its interval."""
        metrics = {arm.task: arm.metric for arm in self.arms.values()}
        remark = "" if self._bands else self.verdict
        return figures.of_forecast(self.measured, self._bands, metrics, self._labels, remark)

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "flops": self.flops,
            "arms": {name: arm.as_json() for name, arm in self.arms.items()},
            "winner": self.winner,
            "ranking_held": self.ranking_held,
            "crossings": list(map(dataclasses.asdict, self.crossings)),
            "verdict": self.verdict,
            "notes": [*self.notes, STUDY_COUNTS],
        }

    def __repr__(self) -> str:
        sizes = [
            f"{name}: train {_count(arm.parameters)} parameters on {_count(arm.tokens)} tokens."
            for name, arm in self._labelled.items()
            if arm.parameters
        ]
        return "\n".join([self.verdict, *sizes, *self.remarks])

    @property
    def _labelled(self) -> dict[str, ArmForecast]:
        return {self._labels.arm(name): arm for name, arm in self.arms.items()}

    @property
    def _measure(self) -> str:
        (task, metric), *others = {(arm.task, arm.metric) for arm in self.arms.values()}
        task = f"the {MEAN}" if task == MEAN else self._labels.task(task)
        return "each arm's own held-out loss" if others else f"{task} ({metric})"


def _percent(chance: float | None) -> str:
    if chance is None:
        return ""
    return "over 99%" if chance > 0.99 else "under 1%" if chance < 0.01 else f"{chance:.0%}"


def _count(count: Predicted | None) -> str:
    return "" if not count else flops_text(count.low) if count.low == count.high else count.text()
