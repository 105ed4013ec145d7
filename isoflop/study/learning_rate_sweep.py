"""How a study picks learning rates: the same grid for every arm, judged on held-out examples."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from isoflop import settings
from isoflop.study.grid import Grid, GridPoint, Rates, Series, merged
from isoflop.study.runs import PretrainingSpec


@dataclasses.dataclass(frozen=True)
class Choice:
    """The rates that were tried, lowest first, and their scores. A run that diverged has None."""

    rates: Sequence[float]
    scores: Sequence[float | None]

    @property
    def rate(self) -> float:
        """The best. A tie goes to the lower."""
        merits = [-math.inf if score is None else score for score in self.scores]
        return self.rates[int(np.argmax(merits))]

    @property
    def score(self) -> float | None:
        return self.scores[self.rates.index(self.rate)]

    @property
    def is_at_edge(self) -> bool:
        return len(self.rates) > 1 and self.rate in (self.rates[0], self.rates[-1])

    def __str__(self) -> str:
        tried = [
            f"{rate:g}: {'diverged' if score is None else f'{score:.1f}'}"
            for rate, score in zip(self.rates, self.scores, strict=True)
        ]
        return f"{self.rate:g} (held-out scores at {', '.join(tried)})"


@dataclasses.dataclass(frozen=True)
class SweepResult:
    """What rates.json holds: the choice for pretraining, and for each read-out by its name."""

    pretraining: Choice | None
    readouts: Mapping[str, Choice]

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "SweepResult":
        readouts = {name: Choice(**choice) for name, choice in saved["readouts"].items()}
        return cls(saved["pretraining"] and Choice(**saved["pretraining"]), readouts)

    @property
    def rates(self) -> Rates:
        readouts = {name: choice.rate for name, choice in self.readouts.items()}
        return Rates(self.pretraining.rate if self.pretraining else None, readouts)

    def choices(self) -> Iterator[tuple[str, str, Choice]]:
        """Yields what each choice is for, the macro that lists its rates, and the choice."""
        if self.pretraining:
            yield "pretraining", "LEARNING_RATES", self.pretraining
        for name, choice in self.readouts.items():
            yield name, "FINETUNE_LEARNING_RATES", choice


@dataclasses.dataclass(frozen=True)
class Trial:
    """One read-out of a sweep, by its name and its two rates. A rate that is not swept is 0."""

    pretraining_rate: float
    readout: str
    readout_rate: float


def pick_rates(scores: Iterable[tuple[Trial, float]]) -> SweepResult:
    """Gives each read-out its best rate, and pretraining the rate with the best mean of those.

    `scores` has each trial once for each seed. A trial that diverged scores NaN.
    """
    table: dict[float, dict[str, dict[float, list[float]]]] = {}
    for trial, score in scores:
        by_rate = table.setdefault(trial.pretraining_rate, {}).setdefault(trial.readout, {})
        by_rate.setdefault(trial.readout_rate, []).append(score)
    best_readouts = {
        rate: {
            name: Choice(sorted(by_rate), [_mean(by_rate[own]) for own in sorted(by_rate)])
            for name, by_rate in table[rate].items()
        }
        for rate in sorted(table)
    }
    means = [_mean(choice.score for choice in best.values()) for best in best_readouts.values()]
    pretraining = Choice(sorted(table), means)
    readouts = best_readouts[pretraining.rate]
    return SweepResult(
        pretraining if pretraining.rate else None,
        {name: choice for name, choice in readouts.items() if choice.rate},
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Sweep:
    """The runs that choose the rates of `series`, which share their pretraining."""

    series: Sequence[Series]
    points: Sequence[GridPoint]

    @property
    def title(self) -> str:
        return f"{self.points[0].arm} ({self.series[0].model})"

    @functools.cached_property
    def key(self) -> str:
        readouts = [(r.name, r.built.key) for point in self.points for r in point.readouts]
        return settings.fingerprint(sorted(readouts))


def plan_sweeps(grid: Grid) -> list[Sweep]:
    """Returns a sweep for each distinct pretraining that has any rate to choose."""
    design = grid.design
    if not design.search_budget:
        return []
    groups: dict[str, list[Series]] = {}
    for series in grid.series:
        groups.setdefault(grid.points(series, Rates())[0].arm_key, []).append(series)
    sweeps = []
    for group in groups.values():
        rates = sorted(design.learning_rates) if group[0].is_arm else []
        if rates or design.finetune_learning_rates:
            pairs = itertools.product(_or_unswept(rates), group)
            points = [point for rate, series in pairs for point in _trials(grid, series, rate)]
            sweeps.append(Sweep(group, merged(points)))
    return sweeps


def _trials(grid: Grid, series: Series, rate: float | None) -> Iterator[GridPoint]:
    """They have seeds of their own, so that no reported run was picked for its luck."""
    design = grid.design
    assert design.search_budget
    budget = design.search_budget if series.is_arm else series.budgets[0]
    readout_rates = _or_unswept(sorted(design.finetune_learning_rates))
    for seed in design.search_seeds:
        spec = PretrainingSpec(series.settings, budget, 0 if series.is_fixed_point else seed, rate)
        yield grid.point(series, spec, [seed], lambda _: readout_rates, is_trial=True)


def _or_unswept(rates: Sequence[float]) -> Sequence[float | None]:
    return rates or [None]


def _mean(scores: Iterable[float | None]) -> float | None:
    mean = float(np.array(list(scores), float).mean())
    return None if math.isnan(mean) else mean
