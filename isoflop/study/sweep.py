"""The search for learning rates: the same grid for every arm, judged on held-out examples."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from isoflop import settings
from isoflop.study.cells import Cell, Readout, merged
from isoflop.study.design import Study


@dataclasses.dataclass(frozen=True)
class Choice:
    """The best of some rates. A score is None where a run diverged."""

    rates: Sequence[float]
    scores: Sequence[float | None]

    @property
    def rate(self) -> float:
        """A tie goes to the lower."""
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
    """The rate of pretraining and, by `_slot`, of each read-out, where they were searched."""

    pretraining: Choice | None
    readouts: Mapping[str, Choice]

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "SweepResult":
        readouts = {slot: Choice(**choice) for slot, choice in saved["readouts"].items()}
        return cls(saved["pretraining"] and Choice(**saved["pretraining"]), readouts)

    def applied_to(self, cell: Cell) -> Cell:
        rates = {slot: choice.rate for slot, choice in self.readouts.items()}
        readouts = [readout.at(rates.get(_slot(readout))) for readout in cell.readouts]
        return cell.at(self.pretraining.rate if self.pretraining else None, readouts)

    def choices(self) -> Iterator[tuple[str, str, Choice]]:
        """What was chosen, and the macro with its grid."""
        if self.pretraining:
            yield "pretraining", "LEARNING_RATES", self.pretraining
        for slot, choice in self.readouts.items():
            yield slot, "FINETUNE_LEARNING_RATES", choice


@dataclasses.dataclass(frozen=True, eq=False)
class Sweep:
    """For one family of cells. `samples` has one for each seed, examined on held-out examples."""

    samples: Sequence[Cell]
    rates: Sequence[float]
    readout_rates: Sequence[float]

    @property
    def title(self) -> str:
        return f"{self.samples[0].arm} ({self.samples[0].model})"

    @functools.cached_property
    def trials(self) -> list[Cell]:
        return [
            cell.at(
                rate, (r.at(own) for r in cell.readouts for own in _or_none(self.readout_rates))
            )
            for rate in _or_none(self.rates)
            for cell in self.samples
        ]

    @functools.cached_property
    def key(self) -> str:
        asked = [(_slot(r), r.key) for trial in self.trials for r in trial.readouts]
        return settings.fingerprint(sorted(asked))

    def outcome(self, score: Callable[[Cell, Readout], float]) -> SweepResult:
        """Each task gets its best rate, and pretraining the rate with the best mean of those."""
        by_rate = []
        for start in range(0, len(self.trials), len(self.samples)):
            scores: dict[str, dict[float, list[float]]] = {}
            for trial in self.trials[start : start + len(self.samples)]:
                for readout in trial.readouts:
                    its = scores.setdefault(_slot(readout), {})
                    rate = readout.run.training.schedule.peak
                    its.setdefault(rate, []).append(score(trial, readout))
            by_rate.append(
                {slot: Choice([*its], [*map(_mean, its.values())]) for slot, its in scores.items()}
            )
        means = [_mean(choice.score for choice in its.values()) for its in by_rate]
        pretraining = Choice(self.rates, means) if self.rates else None
        readouts = by_rate[self.rates.index(pretraining.rate) if pretraining else 0]
        return SweepResult(pretraining, readouts if self.readout_rates else {})


def searches(study: Study, samples: Iterable[Cell]) -> dict[str, Sweep]:
    """By family. What is not pretrained here has only its read-outs' rates to choose."""
    families: dict[str, list[Cell]] = {}
    for cell in merged(samples):
        families.setdefault(cell.family, []).append(cell)
    found = {}
    for family, cells in families.items():
        rates = study.learning_rates if cells[0].run and cells[0].budget else ()
        if rates or study.finetune_learning_rates:
            found[family] = Sweep(cells, sorted(rates), sorted(study.finetune_learning_rates))
    return found


def _or_none(rates: Sequence[float]) -> Sequence[float | None]:
    return rates or [None]


def _slot(readout: Readout) -> str:
    return f"{readout.task} by {readout.protocol}"


def _mean(scores: Iterable[float | None]) -> float | None:
    mean = float(np.array(list(scores), float).mean())
    return None if math.isnan(mean) else mean
