"""Forecasts each arm's score and best size at a budget that was not run, and tests the forecast."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from isoflop import storage
from isoflop.analysis import verdicts
from isoflop.analysis.caveat_notes import CaveatNotes
from isoflop.analysis.merging import results_of
from isoflop.analysis.paper.labels import Labels
from isoflop.analysis.results import PUBLISHED
from isoflop.analysis.scaling import rankings, runs
from isoflop.analysis.scaling.back_test import (
    TESTED_DISTANCE,
    TOO_FAR,
    Predicted,
    is_clear_miss,
    require_in_reach,
)
from isoflop.analysis.scaling.best_scores import BestScores, observed
from isoflop.analysis.scaling.forecasts import ArmForecast, Forecast
from isoflop.analysis.scaling.minima import minima_of
from isoflop.analysis.scaling.trend import Observed, Trend
from isoflop.analysis.statistics.points import Point, curves, overall, summarise
from isoflop.analysis.terms import BASELINE, HELD_OUT_LOSS, flops_text, listed
from isoflop.errors import UserError, suggest

# Three fit a curve that bends, and one more tests it.
_LEAST_BUDGETS, _LEAST_WITH_SIGNAL = 4, 3
_DRAWS, _USUAL_DISTANCE = 4000, 10
_NOT_ONE_QUANTITY = "These losses are not known to be one quantity, so the arms are not compared."
_ONE_SEED = "It has one seed, whose luck is guessed from how its budgets scatter."


def forecast(
    study: runs.Source,
    *more: storage.PathLike,
    at: float | None = None,
    task: str | None = None,
    variables: Collection[str] = (),
    encoding: str = "utf-8",
    seed: int = 0,
    labels: Mapping[str, str] | None = None,
) -> Forecast:
    """Forecasts each arm's score and best size, and which arm will be best.

        found = forecast("out/study", at=1e18)
        found.winner, found.arms["mlm"].score, found.arms["mlm"].parameters, found.plot()

    An arm that fails its back-test has a `refusal` in place of a score.

    Args:
        study, more: a study's results, or the folders of one or more.
        at: FLOPs, as the study counts them. By default ten times its largest budget.
        task: by default the mean of the tasks, or the only task.
        variables, encoding: as for `load_results`.
        seed: of the random draws behind the intervals.
        labels: what its sentences and its figure call arms and tasks, as for `plot`.

    Raises:
        UserError: no arm has four budgets. It names budgets to add.
    """
    results = runs.with_losses(results_of(study, more, variables, encoding))
    every = scored = summarise(results)
    has_column = results["held_out_loss"].notna().any()
    if task == HELD_OUT_LOSS and has_column and task not in set(results["task"]):
        every = summarise(runs.losses_as_task(results))
    names = Labels([*scored, *every], labels)
    points = _own(every)
    arms = {name: BestScores.of_points(its) for name, its in _measure(points, task).items()}
    if all(len(arm.points) < _LEAST_BUDGETS for arm in arms.values()):
        whose = {
            refusal: name for name, arm in reversed(arms.items()) if (refusal := _too_few(arm))
        }
        whys = [f"{name}: " * (len(whose) > 1) + refusal for refusal, name in whose.items()]
        raise UserError(f"No forecast can be made. {' '.join(reversed(whys))}")
    budgets = [point.budget for arm in arms.values() for point in arm.points]
    at = _USUAL_DISTANCE * max(budgets) if at is None else runs.positive_flops(at)
    require_in_reach(at, budgets)

    found, trends, earlier = _each_arm(arms, at, np.random.default_rng(seed))
    for name in trends:
        found[name] = _with_size(found[name], arms[name], results, at)
    told = [p for p in points if p.task in {arm.of.task for arm in arms.values()}]
    notes = [*CaveatNotes(told, names).notes(), *verdicts.warnings(points)]
    notes += ["The scores are of part of the split."] * any(point.partial for point in told)
    unlike = len({arm.of.task for arm in arms.values()}) > 1
    notes += [_NOT_ONE_QUANTITY] * unlike
    if absent := dict.fromkeys(p.arm for p in _own(scored) if p.arm not in arms):
        notes.append(f"There is no such score for {listed(map(names.arm, absent))}.")
    bands = {name: _band(arms[name], trend, at) for name, trend in trends.items()}
    made = Forecast(at, found, None, False, None, [], notes, _measured(arms), bands, names)
    return made if unlike or len(trends) < 2 else _compared(made, arms, trends, earlier, names)


def _own(points: Sequence[Point]) -> list[Point]:
    return [p for p in points if p.arm != BASELINE and p.convention != PUBLISHED]


def _measure(points: Sequence[Point], task: str | None) -> dict[str, list[Point]]:
    """Returns each arm's points on the task. Held-out loss is every arm's own quantity of it."""
    tasks = list(dict.fromkeys(point.task for point in points))
    chosen = [p for p in points if p.task == task or (p.is_loss and task == HELD_OUT_LOSS)]
    if task is not None and not chosen:
        raise UserError(
            f"There is no task {task!r}.{suggest(task, tasks)} There are {listed(tasks)}."
        )
    if not (chosen := chosen or overall(points)):
        raise UserError("No forecast can be made, since no arm has all its scores yet.")
    by_arm: dict[str, list[Point]] = {}
    for name in dict.fromkeys(point.task for point in chosen):
        by_arm = curves(chosen, name) | by_arm
    return {arm: by_arm[arm] for arm in dict.fromkeys(point.arm for point in chosen)}


def _each_arm(
    arms: Mapping[str, BestScores], at: float, chance: np.random.Generator
) -> tuple[dict[str, ArmForecast], dict[str, Trend], dict[str, Trend]]:
    """Returns the forecasts, and the trends that stand, with and without the largest budget."""
    found = {
        name: ArmForecast(
            arm.of.task, arm.of.metric, refusal=_too_few(arm) or _too_weak(arm), notes=arm.notes
        )
        for name, arm in arms.items()
    }
    fitted = {name: arm for name, arm in arms.items() if not found[name].refusal}
    seen = observed(list(fitted.values()), _DRAWS, chance) if fitted else []
    trends, earlier = {}, {}
    for (name, arm), its in zip(fitted.items(), seen, strict=True):
        trend, before = its.tested(chance, arm.in_units)
        test = trend.back_test
        assert test
        one = dataclasses.replace(found[name], back_test=test)
        if test.passed:
            trends[name], earlier[name] = trend, before
            score = Predicted.of(arm.in_units(trend(at)[0]))
            limits, notes = _limits(arm, its, trend, at)
            found[name] = dataclasses.replace(
                one, score=score, rests_on=limits, notes=[*arm.notes, *notes]
            )
        else:
            refusal = (
                f"No forecast can be made, since the back-test failed: {test.text(one.digits + 1)}."
                f" Add {_next_budgets(arm, 2)}, to see how the curve goes on."
            )
            found[name] = dataclasses.replace(one, refusal=refusal)
    return found, trends, earlier


def _limits(
    arm: BestScores, seen: Observed, trend: Trend, at: float
) -> tuple[list[str], list[str]]:
    """Returns what a forecast rests on, in a few words each, and notes that say more."""
    curve, errors = np.median(trend(seen.flops), axis=1), seen.errors.std(axis=0)
    missed = is_clear_miss(curve - seen.values, errors, np.ptp(seen.values))
    is_far = at > TESTED_DISTANCE * arm.points[-1].budget
    limits = {
        "one seed": seen.one_seed,
        "one size for an arm": len(arm.sizes) == 1,
        "sizes that may miss the best": arm.is_at_edge,
        "leaving out runs that diverged": arm.has_diverged,
        "a curve that misses some measurements": missed.any(),
        "an extrapolation that is too far to have been tested": is_far,
    }
    notes = [_ONE_SEED] * seen.one_seed + [TOO_FAR] * is_far
    if missed.any():
        budgets = [flops_text(point.budget) for point in itertools.compress(arm.points, missed)]
        notes.append(
            f"The curve misses what was measured at {listed(budgets)} FLOPs. Scores that jump or "
            "stall may do so again, and no interval foresees that."
        )
    return [limit for limit, applies in limits.items() if applies], notes


def _too_few(arm: BestScores) -> str | None:
    if not arm.points:
        return "A seed diverged at every budget. Lower the learning rate."
    if (lacking := _LEAST_BUDGETS - len(arm.points)) <= 0:
        return None
    return (
        f"A forecast and its back-test take {_LEAST_BUDGETS} budgets, and this has "
        f"{len(arm.points)}. Add {_next_budgets(arm, lacking)}."
    )


def _too_weak(arm: BestScores) -> str | None:
    if not arm.of.has_headroom:
        return "The trivial score is already perfect, so there is nothing to forecast."
    clear = len(list(itertools.takewhile(bool, reversed(arm.has_signal))))
    if clear >= _LEAST_WITH_SIGNAL:
        return None
    more = _next_budgets(arm, _LEAST_WITH_SIGNAL - clear)
    return (
        f"A forecast takes scores clearly above the trivial {arm.floor:.1f} at the "
        f"{_LEAST_WITH_SIGNAL} largest budgets. Add {more}, or seeds, or choose an easier task."
    )


def _next_budgets(arm: BestScores, count: int) -> str:
    budgets = [point.budget for point in arm.points]
    step = min(max(budgets[-1] / budgets[-2], 2), 4) if len(budgets) > 1 else 3
    more = [flops_text(budgets[-1] * step**n) for n in range(1, count + 1)]
    return f"the budget{'s' * (count > 1)} {listed(more)}"


def _with_size(
    found: ArmForecast, arm: BestScores, results: pd.DataFrame, at: float
) -> ArmForecast:
    sized: dict[str, Any] = {}
    if len(arm.sizes) == 1:
        costs, name = arm.points[-1].costs, f", {arm.sizes[0]}" * bool(arm.sizes[0])
        notes = [f"The forecast is along one size{name}. Add SIZES to see if another does better."]
        tokens = at * costs["pretrain_tokens"] / arm.points[-1].flops
        if math.isfinite(costs["parameters"] + tokens):
            sized = {"parameters": [costs["parameters"]] * 3, "tokens": [tokens] * 3}
    else:
        try:
            fit = minima_of(runs.of_arm(results, arm.of.arm))
            optimum, notes = fit.optimal(at), list(fit.left_out)
            sized = {"parameters": optimum.parameters, "tokens": optimum.tokens}
        except UserError as refusal:
            notes = [f"The best size is unknown. {refusal}"]
    counts: dict[str, Any] = {name: Predicted(*its) for name, its in sized.items()}
    return dataclasses.replace(found, **counts, notes=[*found.notes, *notes])


def _compared(
    made: Forecast,
    arms: Mapping[str, BestScores],
    trends: Mapping[str, Trend],
    earlier: Mapping[str, Trend],
    labels: Labels,
) -> Forecast:
    held, overturned = _ranking_test(arms, earlier)
    if overturned:
        favourite, victor = map(labels.arm, overturned)
        note = (
            f"No forecast of the ranking can be made: in the back-test, {favourite} was sure to "
            f"beat {victor}, and lost to it."
        )
        return dataclasses.replace(made, ranking_held=held, notes=[note, *made.notes])
    there = {name: trend(made.flops)[0] for name, trend in trends.items()}
    found = dict(made.arms)
    for name, chance in rankings.chances(there).items():
        found[name] = dataclasses.replace(found[name], chance_best=chance)
    first = max(arms[name].flops[0] for name in trends)
    last = max(made.flops, TESTED_DISTANCE * max(trend.largest for trend in trends.values()))
    flops = np.geomspace(first, last, 80)
    crossings = list(rankings.crossings(flops, {n: trend(flops) for n, trend in trends.items()}))
    winner = rankings.winner(there) if len(trends) == len(arms) else None
    return dataclasses.replace(
        made, arms=found, winner=winner, compared=True, ranking_held=held, crossings=crossings
    )


def _ranking_test(
    arms: Mapping[str, BestScores], earlier: Mapping[str, Trend]
) -> tuple[bool | None, tuple[str, str] | None]:
    """Returns whether every pair kept its predicted order, and any sure order that clearly fell."""
    held, overturned = [], None
    for a, b in itertools.permutations(earlier, 2):
        ours, theirs = arms[a].points[-1], arms[b].points[-1]
        draws = {name: earlier[name](ours.budget)[0] for name in (a, b)}
        if ours.budget == theirs.budget and np.median(draws[a] - draws[b]) > 0:
            lead = arms[a].scores[-1] - arms[b].scores[-1]
            held.append((lead.mean > 0) != ours.is_loss)
            if not held[-1] and lead.excludes_zero and rankings.beats(draws, a, b):
                overturned = a, b
    return all(held) if held else None, overturned


def _band(arm: BestScores, trend: Trend, at: float) -> tuple[np.ndarray, np.ndarray]:
    ends = arm.flops[0], max(at, trend.largest)
    flops = np.union1d(np.geomspace(*ends, 30), [trend.largest])
    return flops, np.quantile(arm.in_units(trend(flops)[:, :1000]), [0.5, 0.025, 0.975], axis=1)


def _measured(arms: Mapping[str, BestScores]) -> pd.DataFrame:
    rows = [
        (name, point.task, point.flops, score.mean, score.margin)
        for name, arm in arms.items()
        for point, score in zip(arm.points, arm.scores, strict=True)
    ]
    return pd.DataFrame(rows, columns=["arm", "task", "flops", "score", "margin"])
