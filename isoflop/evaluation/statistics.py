"""Means over seeds, with 95% intervals that count the seeds and the finite validation set."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import special

from isoflop.errors import UserError
from isoflop.evaluation.results import BASELINE, VARIES, completed
from isoflop.metrics.averages import complete_averages


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A mean, and the independent parts of its variance, each with its degrees of freedom."""

    mean: float
    variances: tuple[tuple[float, float], ...]

    def __sub__(self, other: "Estimate") -> "Estimate":
        # As if scored on different examples. Errors on shared ones partly cancel: this errs wide.
        return Estimate(self.mean - other.mean, self.variances + other.variances)

    @property
    def margin(self) -> float:
        """Half of the 95% interval: Student's t, with Welch and Satterthwaite's freedom."""
        total = sum(variance for variance, _ in self.variances)
        if total == 0:
            return 0.0
        inverse_freedom = sum((part / total) ** 2 / freedom for part, freedom in self.variances)
        return float(special.stdtrit(1 / max(inverse_freedom, 1e-12), 0.975)) * math.sqrt(total)

    @property
    def is_clear_of_zero(self) -> bool:
        return abs(self.mean) > self.margin


@dataclasses.dataclass(frozen=True)
class Point:
    """One arm at one budget on one task. A seed that diverged leaves it without a mean."""

    arm: str
    model: str
    protocol: str
    task: str
    metric: str
    budget: float
    flops: float
    score: Estimate
    seeds: int
    diverged: int
    partial: bool
    convention: str


def summarise(results: pd.DataFrame) -> list[Point]:
    """The points of each task's primary metric, which is the first that is listed for it."""
    results = completed(results)
    _refuse_unlike_rows(results)
    results = pd.concat([results, *_averages(results)], ignore_index=True)
    primary = results[results["metric"] == results.groupby("task")["metric"].transform("first")]
    groups = primary.groupby(
        ["task", "arm", "model", "protocol", "budget"], sort=False, dropna=False
    )
    return [_point(rows) for _, rows in groups]


def baseline_of(point: Point, points: Sequence[Point]) -> Point | None:
    """The same architecture on the same task, without pretraining."""
    wanted = BASELINE, point.model, point.protocol, point.task
    return next((p for p in points if (p.arm, p.model, p.protocol, p.task) == wanted), None)


def _averages(results: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """A row for each benchmark average that a pair of seeds has all the scores for."""
    scored = set(zip(results["task"], results["metric"], strict=True))
    for name, weights in complete_averages(scored).items():
        rows = results[
            [score in weights for score in zip(results["task"], results["metric"], strict=True)]
        ]
        seeds = ["arm", "model", "protocol", "budget", "pretrain_seed", "finetune_seed"]
        for _, its in rows.groupby(seeds, sort=False, dropna=False):
            if len(its) == len(weights):
                weight = [weights[score] for score in zip(its["task"], its["metric"], strict=True)]
                # Two metrics of one task are taken to err together, and two tasks apart.
                errors = (its["example_error"] * weight).groupby(its["task"]).sum()
                yield its[:1].assign(
                    task=name,
                    metric="score",
                    value=(its["value"] * weight).sum(skipna=False),
                    example_error=math.hypot(*errors),
                    partial=bool(its["partial"].any()),
                )


def _refuse_unlike_rows(results: pd.DataFrame) -> None:
    """Two studies' rows in one file would otherwise be averaged."""
    point = ["task", "metric", "arm", "model", "protocol", "budget"]
    alike = [] if (results["protocol_key"] == VARIES).all() else [(["task"], "protocol")]
    for among, column in (*alike, (["task"], "examples"), (point, "convention")):
        for key, rows in results.groupby(among, dropna=False):
            if len(kinds := rows[column].unique()) > 1:
                raise UserError(
                    f"The rows for {key[0]} differ in {column} ({', '.join(map(str, kinds))}), so "
                    "they cannot be compared. Keep those of one kind."
                )
    repeated = results[results.duplicated([*point, "pretrain_seed", "finetune_seed"])]
    if not repeated.empty:
        row = repeated.iloc[0]
        raise UserError(
            f"{row['arm']} at {row['budget']:g} has two rows for {row['task']} with the same "
            "seeds, which would count twice. Keep one."
        )


def _point(rows: pd.DataFrame) -> Point:
    # Fine-tunings of one checkpoint are not independent, so they are averaged first.
    unit = "pretrain_seed" if rows["pretrain_seed"].nunique() > 1 else "finetune_seed"
    how = rows["over_finetune_seeds"].iloc[0]
    by_seed = (
        rows.groupby(unit)["value"].agg(lambda values: values.agg(how, skipna=False)).to_numpy()
    )
    # A median of normal values varies π/2 times as much as their mean.
    median = how == "median" and unit == "finetune_seed"
    seeds = len(by_seed)
    variances = [(_example_variance(rows), math.inf)]
    if seeds > 1:
        variances.append(
            (float(by_seed.var(ddof=1)) / seeds * (math.pi / 2 if median else 1), seeds - 1)
        )
    first = rows.iloc[0]
    return Point(
        arm=str(first["arm"]),
        model=str(first["model"]),
        protocol=str(first["protocol"]),
        task=str(first["task"]),
        metric=str(first["metric"]),
        budget=float(first["budget"]),
        flops=float(rows["pretrain_flops"].mean()),
        score=Estimate(float(np.median(by_seed) if median else by_seed.mean()), tuple(variances)),
        seeds=seeds,
        diverged=int(pd.isna(by_seed).sum()),
        partial=bool(rows["partial"].any()),
        convention=str(first["convention"]),
    )


def _example_variance(rows: pd.DataFrame) -> float:
    """Every seed meets the same examples, so more seeds do not shrink this."""
    binomial = rows["value"] * (100 - rows["value"]) / rows["examples"]
    fallback = binomial.where(rows["metric"] == "accuracy", 0)
    return float((rows["example_error"] ** 2).fillna(fallback).mean())
