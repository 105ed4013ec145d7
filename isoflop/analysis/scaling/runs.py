"""The runs that a fit is made on, from a study or from any table, and what they count."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from isoflop import caveats, storage
from isoflop.analysis.losses import by_quantity
from isoflop.analysis.merging import load_results, refuse_unlike_rows
from isoflop.analysis.results import COUNTED, PUBLISHED, completed
from isoflop.analysis.scaling import run_table
from isoflop.analysis.terms import BASELINE, HELD_OUT_LOSS, OWN_LOSS, flops_text, listed
from isoflop.data.readers.tables import normal
from isoflop.errors import UserError, suggest

Source = pd.DataFrame | storage.PathLike

STUDY_COUNTS = (
    "Parameters are all the weights that are trained, with the embeddings and any generator. "
    "FLOPs are the study's own counts."
)
_RUN = ["arm", "model", "budget", "pretrain_seed"]
_OF_A_STUDY = {"arm", "pretrainflops", "task", "metric", "value"}
# Runs whose FLOPs are this close have one budget. Whole steps, and rounding, set them apart.
_SAME_BUDGET = 1.1


@dataclasses.dataclass(frozen=True)
class TokenCost:
    """The FLOPs of training on a token: N × (`factor` + `overhead` × ∛(`smallest` / N)).

    Attention and embeddings matter less as a model widens, so the cost nears a multiple of N.
    Below the smallest size it is in proportion to N.
    """

    factor: float = 6.0
    overhead: float = 0.0
    smallest: float = 1.0

    def __call__(self, parameters: Any) -> Any:
        return parameters * (self.factor + self._overhead(parameters))

    def power(self, parameters: Any) -> Any:
        """Near this size, the cost grows as the parameters to this power."""
        return 1 - self._overhead(parameters) / (self.factor + self._overhead(parameters)) / 3

    @classmethod
    def through(cls, parameters: Any, costs: Any) -> "TokenCost":
        """Returns the nearest curve to these sizes' FLOPs for a token that stays positive."""
        parameters = np.asarray(parameters, float)
        smallest, ratios = float(parameters.min()), np.asarray(costs, float) / parameters
        x = np.cbrt(smallest / parameters)
        slope = np.polyfit(x - x.mean(), ratios, 1)[0] if np.ptp(x) > 0.05 else 0.0
        room = 0.9 * ratios.mean()
        slope = np.clip(slope, -room / max(1 - x.mean(), 1e-9), room / x.mean())
        return cls(float(np.mean(ratios - slope * x)), float(slope), smallest)

    def _overhead(self, parameters: Any) -> Any:
        return self.overhead * np.minimum(np.cbrt(self.smallest / parameters), 1)


@dataclasses.dataclass(frozen=True, eq=False)
class MeasuredRuns:
    """One arm's runs, averaged over their seeds.

    Attributes:
        table: `parameters`, `tokens`, `flops`, `budget` and `loss`, for each size and length.
        seed_errors: each seed's deviations from `loss`, whose squares add up to its variance.
        counts: says which parameters and FLOPs these are.
        notes: caveats, and the runs that were left out.
    """

    table: pd.DataFrame
    seed_errors: Float[np.ndarray, "seeds runs"]
    counts: str = ""
    notes: Sequence[str] = ()

    @property
    def cost(self) -> TokenCost:
        table = self.table
        return TokenCost.through(table["parameters"], table["flops"] / table["tokens"])


def read_runs(
    source: Source,
    arm: str | None = None,
    where: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str = "utf-8",
) -> MeasuredRuns:
    """Takes a study's folder or results, a DataFrame or a file. `fit_scaling_law` says more."""
    place = "row "
    if isinstance(source, str | os.PathLike):
        path = storage.path_of(source)
        cells = None if path.is_dir() else run_table.read_cells(path, encoding)
        table = (
            load_results(path, encoding=encoding) if cells is None or _is_study(cells) else cells
        )
        place = f"{path}:"
    else:
        table = pd.DataFrame(source)
    for name, value in (where or {}).items():
        table = _chosen(table, name, value)
    if _is_study(table):
        if columns:
            raise UserError("A study's columns are known. Name columns only for another table.")
        return of_arm(with_losses(table), arm)
    return _of_table(table if arm is None else _chosen(table, "arm", arm), columns or {}, place)


def of_arm(results: pd.DataFrame, arm: str | None) -> MeasuredRuns:
    """Returns an arm's runs from results `with_losses`. Without a name there must be one arm."""
    results = results[(results["arm"] != BASELINE) & (results["convention"] != PUBLISHED)]
    arms = list(dict.fromkeys(results["arm"]))
    if not arms:
        raise UserError("The study has no pretrained arm with results yet.")
    if arm is None and len(arms) > 1:
        raise UserError(
            f"A law is fitted to one arm's loss, and the study has {listed(arms)}. Choose with "
            f"--arm={arms[0]}, or arm={arms[0]!r}. `isoflop forecast` compares arms."
        )
    if arm is not None and arm not in arms:
        raise UserError(f"There is no arm {arm!r}.{suggest(arm, arms)} There are {listed(arms)}.")
    rows = results[results["arm"] == (arm or arms[0])]
    for column in ("held_out_loss", "parameters", "pretrain_tokens"):
        if rows[column].isna().all():
            raise UserError(
                f"These results have no {column}. Run the study with several SIZES, on a corpus "
                "with a validation split."
            )
    cells = rows["caveats"][rows["task"] == HELD_OUT_LOSS].unique()
    found = caveats.distinct(*map(caveats.from_cell, cells))
    names = {"pretrain_tokens": "tokens", "pretrain_flops": "flops", "pretrain_seed": "seed"}
    runs = rows.drop_duplicates(["model", "budget", "pretrain_seed"])
    runs = runs.rename(columns=names | {"held_out_loss": "loss"})
    return _averaged(runs, ["model", "budget"], STUDY_COUNTS, [one.text for one in found])


def with_losses(results: pd.DataFrame) -> pd.DataFrame:
    """Returns results in which a run that has the task `held_out_loss` has the column too."""
    results = completed(results).reset_index(drop=True)
    losses = by_quantity(results)
    refuse_unlike_rows(losses)
    # An arm's losses must be one quantity, so neither they nor their two sources are mixed.
    losses = losses[losses["is_loss"] & losses["arm"].isin(_arms_without_losses(results))]
    losses = losses[losses.groupby("arm")["task"].transform("nunique") == 1]
    measured = dict(zip(map(tuple, losses[_RUN].to_numpy()), losses["value"], strict=True))
    own = zip(map(tuple, results[_RUN].to_numpy()), results["held_out_loss"], strict=True)
    return results.assign(held_out_loss=[measured.get(key, loss) for key, loss in own])


def losses_as_task(results: pd.DataFrame) -> pd.DataFrame:
    """Returns a score for each run's `held_out_loss`, which a study of sizes has as a column."""
    is_known = results["held_out_loss"].notna() | (results["status"] == "diverged")
    runs = results[is_known].drop_duplicates(_RUN)
    kept = runs[[*_RUN, "pretrain_flops", "convention", "held_out_loss", *COUNTED]]
    scores = kept.assign(task=HELD_OUT_LOSS, metric=OWN_LOSS, value=runs["held_out_loss"])
    status = np.where(scores["value"].isna(), "diverged", "ok")
    return completed(scores.assign(status=status, finetune_seed=0, examples=1))


def _arms_without_losses(results: pd.DataFrame) -> set[str]:
    return set(results["arm"]) - set(results["arm"][results["held_out_loss"].notna()])


def run_text(parameters: float, tokens: float, flops: float) -> str:
    """For example "2e6 parameters on 4e7 tokens (4.8e14 FLOPs)"."""
    size, length, cost = map(flops_text, (parameters, tokens, flops))
    return f"{size} parameters on {length} tokens ({cost} FLOPs)"


def positive_flops(flops: float) -> float:
    if not 0 < flops < math.inf:
        raise UserError(f"A budget is a positive number of FLOPs, such as 1e18, and not {flops}.")
    return float(flops)


def _is_study(table: pd.DataFrame) -> bool:
    return set(map(normal, table)) >= _OF_A_STUDY


def _chosen(table: pd.DataFrame, name: str, value: Any) -> pd.DataFrame:
    cells = table[run_table.column_named(table, name)].map(run_table.text_of)
    text = run_table.text_of(value)
    kept = (cells == text) | (cells.map(run_table.number_in) == run_table.number_in(text))
    if not kept.any():
        some = list(cells.unique())
        raise UserError(
            f"No row has {name}={text}.{suggest(text, some)} Some have {listed(some[:8], 'or')}."
        )
    return table[kept]


def _of_table(table: pd.DataFrame, given: Mapping[str, str], place: str) -> MeasuredRuns:
    found = run_table.find_columns(table, given)
    if table.empty:
        raise UserError("The table has no runs.")
    for row, label in table.iloc[:, 0].items():
        if normal(label) in ("total", "totals", "sum", "mean", "average"):
            raise UserError(f"{place}{row}: {label!r} is not a run. Remove that row.")
    runs = pd.DataFrame(
        {
            role: run_table.numbers(table[found[role]], role, place)
            for role in found.keys() - {"seed"}
        }
    )
    counts = f"Parameters are the column {found['parameters']}, whatever that counts. "
    if counted := next((role for role in ("flops", "budget") if role in runs), None):
        runs["flops"] = runs[counted]
        counts += f"FLOPs are the column {found[counted]}."
    else:
        runs["flops"] = 6 * runs["parameters"] * runs["tokens"]
        counts += "FLOPs are 6ND."
    if "tokens" not in runs:
        runs["tokens"] = runs["flops"] / (6 * runs["parameters"])
        counts += " Tokens are FLOPs / 6N."
    if "budget" not in runs:
        runs["budget"] = _budgets(runs["flops"].to_numpy())
    same = ["parameters", "tokens"]
    runs["seed"] = list(map(run_table.text_of, table[found["seed"]])) if "seed" in found else ""
    others = table.drop(columns=list(set(found.values()))).reset_index(drop=True)
    _refuse_several_families(runs[[*same, "seed"]], others.map(run_table.text_of))
    runs["seed"] += " " + runs.groupby([*same, "seed"]).cumcount().astype(str)
    return _averaged(runs, same, counts, [])


def _refuse_several_families(runs: pd.DataFrame, others: pd.DataFrame) -> None:
    """Runs that seem repeated may be of different corpora or recipes, which no one law fits."""
    for name, cells in others.items():
        repeats = runs.duplicated().sum()
        told_apart = runs.assign(family=cells).duplicated().sum() < repeats
        is_named = normal(name) in ("arm", "objective", "corpus", "dataset")
        if cells.nunique() > 1 and (is_named or (told_apart and 3 * cells.nunique() <= len(cells))):
            raise UserError(
                f"The runs differ in {name} ({listed(cells.unique()[:8])}), and a law is fitted to "
                f"one kind. Choose with --where {name}={cells[0]}, or where={{{name!r}: "
                f"{cells[0]!r}}}. If these are repeats, name it with --column seed={name}."
            )


def _budgets(flops: Float[np.ndarray, " runs"]) -> Float[np.ndarray, " runs"]:
    budgets = np.zeros_like(flops)
    while (left := budgets == 0).any():
        alike = left & (flops <= _SAME_BUDGET * flops[left].min())
        budgets[alike] = np.median(flops[alike])
    return budgets


def _averaged(runs: pd.DataFrame, same: list[str], counts: str, notes: list[str]) -> MeasuredRuns:
    """A size and length with a seed that has no loss is left out whole, as the rest flatter it."""
    groups = runs.groupby(same, sort=False).ngroup().to_numpy()
    columns = ["parameters", "tokens", "flops", "budget", "loss"]
    values, repeats = runs[columns].to_numpy(float), np.bincount(groups)
    means = np.stack([np.bincount(groups, column) / repeats for column in values.T], axis=1)
    seeds, names = pd.factorize(runs["seed"])
    errors = np.zeros((len(names), len(means)))
    scale = np.sqrt(np.maximum(repeats * (repeats - 1), 1))
    errors[seeds, groups] = (values[:, -1] - means[groups, -1]) / scale[groups]
    sound = np.isfinite(means.sum(axis=1))
    if not sound.any():
        raise UserError("No run has a loss.")
    if lost := [run_text(*run[:3]) for run in means[~sound] if np.isfinite(run[:3]).all()]:
        notes = [*notes, f"Left out, for a run that diverged or has no loss: {listed(lost)}."]
    order = [n for n in np.lexsort((means[:, 1], means[:, 0], means[:, 3])) if sound[n]]
    return MeasuredRuns(
        pd.DataFrame(means[order], columns=columns), errors[:, order], counts, notes
    )
