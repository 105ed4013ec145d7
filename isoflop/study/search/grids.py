"""The rates that every arm is tried at, and how they grow when a best one is at an edge."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from isoflop.study.search.choice import Choice, Score, Trial, pick_rates

_LEAST_STEP, _LARGEST_STEP = 1.5, 10.0  # Factors between a grid's last rate and a new one.


@dataclasses.dataclass(frozen=True)
class RateGrids:
    """Rates, lowest first, for pretraining and for each task. What is not searched has none."""

    pretraining: tuple[float, ...]
    tasks: Mapping[str, tuple[float, ...]]

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "RateGrids":
        tasks = {task: tuple(rates) for task, rates in saved["tasks"].items()}
        return cls(tuple(saved["pretraining"]), tasks)

    def __str__(self) -> str:
        named = [("pretraining", self.pretraining), *self.tasks.items()]
        return ", ".join(f"{its[0]:g} to {its[-1]:g} for {what}" for what, its in named if its)


def extended(sweeps: Iterable[Sequence[tuple[Trial, Score]]]) -> RateGrids:
    """Returns the grids of these sweeps, with one more rate at each end that any of them chose."""
    pretraining: list[Choice] = []
    tasks: dict[str, list[Choice]] = {}
    for scores in sweeps:
        result, task_of = pick_rates(scores), {trial.readout: trial.task for trial, _ in scores}
        pretraining += [result.pretraining] if result.pretraining else []
        for name, task in task_of.items():
            tasks.setdefault(task, []).extend(filter(None, [result.readouts.get(name)]))
    return RateGrids(_widened(pretraining), {task: _widened(its) for task, its in tasks.items()})


def _widened(choices: Sequence[Choice]) -> tuple[float, ...]:
    if not choices:
        return ()
    rates = choices[0].rates
    lower = [rates[0] / _step(*rates[:2])] * any(one.rate == rates[0] for one in choices)
    higher = [rates[-1] * _step(*rates[-2:])] * any(map(_wants_higher, choices))
    return tuple(sorted({*rates, *(float(f"{rate:.2g}") for rate in lower + higher)}))


def _wants_higher(choice: Choice) -> bool:
    """Where every rate collapses, and none diverges, they may as well be too low as too high."""
    all_collapse = min(choice.collapsed) > 0 and not any(choice.diverged)
    return choice.rate == choice.rates[-1] or (all_collapse and choice.rate == choice.rates[0])


def _step(lower: float, higher: float) -> float:
    return min(max(higher / lower, _LEAST_STEP), _LARGEST_STEP)
