"""Chooses learning rates from the held-out scores of a sweep's trials."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

# Rates this many standard errors below the best may be as good.
_TOLERANCE = 2
# The next lower rate, a rate itself, and the next higher, where instability begins.
_NEIGHBOURHOOD = (0.15, 0.5, 0.35)
# Just below a rate that fails, this share of runs is taken to fail too, unseen by a few seeds.
_HIDDEN_RISK = 0.05
# Among tasks, a failed trial counts as this many standard deviations below the worst of the others.
_FAILURE = 3


@dataclasses.dataclass(frozen=True)
class Trial:
    """One read-out of a sweep, by its task, its name and its two rates. One not swept is 0."""

    pretraining_rate: float
    task: str
    readout: str
    readout_rate: float


class Score(NamedTuple):
    """A trial's primary metric with one seed. `error` is from the finite held-out set."""

    value: float
    error: float = 0.0
    status: str = "ok"

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "Score":
        """Reads the content of a scores.json."""
        primary = next(iter(saved["scores"].values()), {"value": math.nan, "example_error": 0.0})
        return cls(primary["value"], primary["example_error"], saved["status"])

    @property
    def is_healthy(self) -> bool:
        return self.status == "ok" and math.isfinite(self.value)


@dataclasses.dataclass(frozen=True)
class Choice:
    """The chosen `rate`, and the `rates` that were tried, lowest first.

    Attributes:
        scores: each rate's mean over its trials that did not diverge, or None if all did.
        diverged, collapsed: how many of each rate's trials did.
    """

    rate: float
    rates: Sequence[float]
    scores: Sequence[float | None]
    diverged: Sequence[int]
    collapsed: Sequence[int]

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "Choice":
        """Version 0.1.0 stored only the rates and their scores, and took the highest."""
        rates, scores = saved["rates"], saved["scores"]
        best = rates[np.argmax([-math.inf if score is None else score for score in scores])]
        then = {"diverged": [int(score is None) for score in scores], "collapsed": [0] * len(rates)}
        return cls(**{"rate": best, **then, **saved})

    @property
    def is_at_edge(self) -> bool:
        return len(self.rates) > 1 and self.rate in (self.rates[0], self.rates[-1])

    def __str__(self) -> str:
        def outcome(score: float | None, diverged: int, collapsed: int) -> str:
            counts = {"diverged": diverged, "collapsed": collapsed}
            failures = "".join(f" with {count} {how}" for how, count in counts.items() if count)
            return "diverged" if score is None else f"{score:.1f}{failures}"

        outcomes = map(outcome, self.scores, self.diverged, self.collapsed)
        tried = [f"{rate:g}: {text}" for rate, text in zip(self.rates, outcomes, strict=True)]
        return f"{self.rate:g} (held-out scores at {', '.join(tried)})"


@dataclasses.dataclass(frozen=True)
class SweepResult:
    """What rates.json holds: the choice for pretraining, and for each read-out by its name."""

    pretraining: Choice | None
    readouts: Mapping[str, Choice]

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "SweepResult":
        readouts = {name: Choice.of(choice) for name, choice in saved["readouts"].items()}
        return cls(saved["pretraining"] and Choice.of(saved["pretraining"]), readouts)

    def choices(self) -> Iterator[tuple[str, str, Choice]]:
        """Yields what each choice is for, the macro that lists its rates, and the choice."""
        if self.pretraining:
            yield "pretraining", "LEARNING_RATES", self.pretraining
        for name, choice in self.readouts.items():
            yield name, "FINETUNE_LEARNING_RATES", choice


def pick_rates(scores: Iterable[tuple[Trial, Score]]) -> SweepResult:
    """Gives each read-out its rate, and pretraining the rate at which those do best together.

    `scores` has each trial once for each seed, with the seeds always in one order.
    """
    table: dict[float, dict[str, dict[float, list[Score]]]] = {}
    for trial, score in scores:
        by_rate = table.setdefault(trial.pretraining_rate, {}).setdefault(trial.readout, {})
        by_rate.setdefault(trial.readout_rate, []).append(score)
    rates = sorted(table)
    own = {rate: {name: choose(its) for name, its in table[rate].items()} for rate in rates}
    tasks = [
        [table[rate][name][own[rate][name].rate] for rate in rates] for name in table[rates[0]]
    ]
    pretraining = _choose_over_tasks(rates, tasks)
    return SweepResult(
        pretraining if pretraining.rate else None,
        {name: choice for name, choice in own[pretraining.rate].items() if choice.rate},
    )


def choose(by_rate: Mapping[float, Sequence[Score]]) -> Choice:
    """Chooses one task's rate, given each rate's scores by seed. A failed trial counts as 0."""
    rates = sorted(by_rate)
    trials = [by_rate[rate] for rate in rates]
    values, healthy, error = _arrays(trials)
    merits = np.where(healthy, values, values[healthy].min(initial=0))
    return _choice(rates, _steadiest(merits, healthy, error), trials)


def _choose_over_tasks(rates: list[float], tasks: Sequence[Sequence[Sequence[Score]]]) -> Choice:
    """Each task counts in units of its own spread, so that no metric's scale decides."""
    merits, errors, health = [], [], []
    for values, healthy, error in map(_arrays, tasks):
        good = values[healthy] if healthy.any() else np.zeros(1)
        unit = max(good.std(), error) or 1.0
        merits.append(np.where(healthy, (values - good.min()) / unit, -_FAILURE))
        errors.append(error / unit)
        health += [healthy] * bool(healthy.any())  # A task that no rate learns tells nothing.
    everywhere = np.all(health, axis=0) if health else np.zeros_like(healthy)
    best = _steadiest(np.mean(merits, axis=0), everywhere, math.hypot(*errors) / len(tasks))
    trials = [[score for task in tasks for score in task[place]] for place in range(len(rates))]
    choice = _choice(rates, best, trials)
    # A mean that lacks a task would not compare with the others.
    each = [_choice(rates, best, task).scores for task in tasks]
    means = [None if None in its else float(np.mean(its)) for its in zip(*each, strict=True)]
    return dataclasses.replace(choice, scores=means)


def _steadiest(
    merits: Float[np.ndarray, "rates seeds"], healthy: Bool[np.ndarray, "rates seeds"], error: float
) -> int:
    """Of the rates that may be as good as the best, returns the one with the best neighbourhood.

    `error` stands in for the standard error where too few trials are healthy to show it.
    """
    means, sound = merits.mean(axis=1), healthy.sum(axis=1)
    if not sound.any():
        return int(means.argmax())
    if (measured := _standard_error(merits, healthy)) is not None:
        error = measured
    places = range(len(means))
    best = max(places, key=lambda place: (means[place], sound[place]))
    near = (means >= means[best] - _TOLERANCE * error - 1e-9) & (sound >= sound[best])
    # Beyond an edge, falling scores are taken to go on falling, and rising ones to level off.
    level, onwards = np.pad(means, 1, "edge"), np.pad(means, 1, "reflect", reflect_type="odd")
    around = np.correlate(np.minimum(level, onwards), _NEIGHBOURHOOD).round(9)
    # A tie goes to the lowest that is not at an edge, so that a flat grid is not extended.
    return max((n for n in places if near[n]), key=lambda n: (around[n], n in places[1:-1]))


def _standard_error(
    merits: Float[np.ndarray, "rates seeds"], healthy: Bool[np.ndarray, "rates seeds"]
) -> float | None:
    """Of a rate's mean, without what a seed's luck does to all rates alike."""
    rates, seeds = (np.eye(n)[at] for n, at in zip(healthy.shape, healthy.nonzero(), strict=True))
    effects = np.hstack([rates, seeds])
    fit, _, rank, _ = np.linalg.lstsq(effects, merits[healthy])
    left, freedom = merits[healthy] - effects @ fit, len(effects) - rank
    return math.sqrt(left @ left / freedom / healthy.shape[1]) if freedom else None


def _arrays(
    trials: Sequence[Sequence[Score]],
) -> tuple[Float[np.ndarray, "rates seeds"], Bool[np.ndarray, "rates seeds"], float]:
    """Returns the values less their hidden risk, which trials are healthy, and their mean error."""
    values = np.array([[score.value for score in row] for row in trials], float)
    healthy = np.array([[score.is_healthy for score in row] for row in trials])
    fails_above = np.append(1 - healthy.mean(axis=1)[1:], 0)
    values -= _HIDDEN_RISK * fails_above[:, None] * np.abs(values)
    errors = [score.error for row in trials for score in row if score.is_healthy]
    return values, healthy, float(np.nan_to_num(errors).mean()) if errors else 0.0


def _choice(rates: list[float], best: int, trials: Sequence[Sequence[Score]]) -> Choice:
    known = [[score.value for score in row if math.isfinite(score.value)] for row in trials]
    return Choice(
        rates[best],
        rates,
        [float(np.mean(values)) if values else None for values in known],
        [len(row) - len(values) for row, values in zip(trials, known, strict=True)],
        [sum(score.status == "collapsed" for score in row) for row in trials],
    )
