"""The IsoFLOP method: a parabola for each budget, and a power law through their minima."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.figure import Figure

from isoflop.analysis.scaling import figures
from isoflop.analysis.scaling.back_test import TESTED_DISTANCE, Predicted, require_in_reach
from isoflop.analysis.scaling.law import Optimum
from isoflop.analysis.scaling.parabolas import LEAST_SIZES, Parabola
from isoflop.analysis.scaling.runs import (
    MeasuredRuns,
    Source,
    TokenCost,
    positive_flops,
    read_runs,
    run_text,
)
from isoflop.analysis.scaling.trend import Observed, Trend, normal_draws
from isoflop.analysis.terms import flops_text, listed
from isoflop.errors import UserError

_LEAST_BUDGETS, _DRAWS = 3, 4000
# In ln N. A profile is not quite a parabola, so even without noise its minimum is a little off.
_SCATTER = 0.005, 0.5


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class IsoFlopFit:
    """The best size as a power of FLOPs. Print it for a summary.

    Attributes:
        minima: each budget's `flops`, and the `parameters`, `tokens` and `loss` at its minimum.
        runs: the runs, averaged over seeds.
        cost: the FLOPs of a token, as a function of the parameters.
        counts: says which parameters and FLOPs are meant.
        notes: caveats, and the runs that diverged.
        left_out: why each budget without a minimum has none, and the runs that would mend it.
    """

    minima: pd.DataFrame
    runs: pd.DataFrame
    cost: TokenCost
    counts: str
    notes: Sequence[str]
    left_out: Sequence[str]
    _parabolas: Mapping[float, Parabola]
    _trend: Trend

    @property
    def size_exponent(self) -> Predicted:
        """The best size grows as FLOPs to this power."""
        return Predicted.of(self._trend.slopes)

    @property
    def token_exponent(self) -> Predicted:
        power = self.cost.power(self.minima["parameters"].median())
        return Predicted.of(1 - power * self._trend.slopes)

    def optimal(self, flops: float) -> Optimum:
        """Returns the best size and its tokens for `flops`."""
        flops, test = positive_flops(flops), self._trend.back_test
        require_in_reach(flops, self.minima["flops"], below=TESTED_DISTANCE)
        if test and not test.passed and flops > test.flops:
            raise UserError(
                f"No forecast of the best size can be made, since it failed its back-test: "
                f"{test.text()}. Add seeds there, or the budget {flops_text(2 * test.flops)}."
            )
        sizes = self._sizes(flops)[0]
        best = Predicted.of(sizes), Predicted.of(flops / self.cost(sizes))
        return Optimum(flops, *best, is_far=flops > TESTED_DISTANCE * self._trend.largest)

    def plot(self, at: float | None = None) -> Figure:
        """Draws the profiles with their parabolas, and the power law, forecast as far as `at`."""
        budgets = self.minima["flops"]
        last = max(self.optimal(at).flops if at else 0, budgets.max())
        flops = np.union1d(np.geomspace(budgets.min(), last, 40), [budgets.max()])
        band = np.quantile(self._sizes(flops), [0.5, 0.025, 0.975], axis=1)
        title = f"Best size ∝ FLOPs^{self.size_exponent.text(2)}"
        return figures.of_minima(self.runs, self._parabolas, flops, band, title, self.counts)

    def as_json(self) -> dict[str, Any]:
        test = self._trend.back_test
        return {
            "size_exponent": self.size_exponent._asdict(),
            "token_exponent": self.token_exponent._asdict(),
            "minima": self.minima.to_dict("records"),
            "back_test": test and test.as_json(),
            "counts": self.counts,
            "notes": list(self.notes),
            "left_out": list(self.left_out),
        }

    def __repr__(self) -> str:
        test = self._trend.back_test
        assert test
        return "\n".join([
            "IsoFLOP minima:",
            *(f"  {run_text(m['parameters'], m['tokens'], m['flops'])}: loss {m['loss']:.3f}"
              for m in self.minima.to_dict("records")),
            f"The best size grows as FLOPs to the power {self.size_exponent.text(3)}, and its "
            f"tokens to {self.token_exponent.text(3)}.",
            f"Back-test of the size {'passed' if test.passed else 'failed'}: {test.text()}.",
            self.counts,
            *self.notes,
            *self.left_out,
        ])  # fmt: skip

    def _sizes(self, flops: Any) -> Float[np.ndarray, "budgets draws"]:
        return np.exp(self._trend(flops).clip(0, 100))


def fit_isoflop_profiles(
    table: Source,
    *,
    arm: str | None = None,
    where: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str = "utf-8",
    seed: int = 0,
) -> IsoFlopFit:
    """Finds each budget's best size with a parabola, and fits a power law through those.

        fit = fit_isoflop_profiles("out/study", arm="mlm")
        fit.size_exponent, fit.optimal(1e18).parameters, fit.plot()

    It takes what `fit_scaling_law` does. Without a column `budget`, runs within 10% in FLOPs have
    the same one.

    Raises:
        UserError: fewer than three budgets have a minimum among their sizes. It names runs to add.
    """
    return minima_of(read_runs(table, arm, where, columns, encoding), seed)


def minima_of(runs: MeasuredRuns, seed: int = 0) -> IsoFlopFit:
    table, cost = runs.table, runs.cost
    budgets, sizes, losses = (table[name].to_numpy() for name in ("budget", "parameters", "loss"))
    every = {
        float(budget): Parabola.through(sizes[budgets == budget], losses[budgets == budget])
        for budget in np.unique(budgets)
    }
    found = {budget: one for budget, one in every.items() if one.is_inside}
    faults = [_fault(budget, one, cost) for budget, one in every.items() if budget not in found]
    if len(found) < _LEAST_BUDGETS:
        more = [flops_text(max(every) * 3**n) for n in range(1, _LEAST_BUDGETS - len(every) + 1)]
        faults = faults[len(found) - _LEAST_BUDGETS :]
        faults += [f"Add {LEAST_SIZES} sizes or more at {listed(more)} FLOPs."] * bool(more)
        raise UserError(
            f"The IsoFLOP method needs {_LEAST_BUDGETS} budgets with a minimum among their sizes, "
            f"and has {len(found)}. {' '.join(faults)}"
        )
    # Each minimum moves with its losses, so a seed that favours one size moves several at once.
    moves = np.zeros((len(found), len(table)))
    for row, (budget, one) in zip(moves, found.items(), strict=True):
        row[budgets == budget] = one.sensitivity
    by_seed, independent = runs.seed_errors @ moves.T, moves @ moves.T
    if by_seed.any():  # So few seeds' own covariance is steadied by that of independent runs.
        variance = np.square(runs.seed_errors).sum(axis=0)[runs.seed_errors.any(axis=0)].mean()
        covariance = (by_seed.T @ by_seed + variance * independent) / 2
    else:
        freedom = max(sum(one.freedom for one in found.values()), 1)
        covariance = sum(one.misfit for one in found.values()) / freedom * independent
    chance, flops = np.random.default_rng(seed), np.array(list(found))
    best = np.array([one.best for one in found.values()])
    errors = normal_draws(covariance, _DRAWS, chance)
    observed = Observed(flops, np.log(best), covariance, errors, _SCATTER)
    trend, _ = observed.tested(chance, math.exp)
    minima = pd.DataFrame({
        "flops": flops, "parameters": best, "tokens": flops / cost(best),
        "loss": [one(one.best) for one in found.values()],
    })  # fmt: skip
    return IsoFlopFit(minima, table, cost, runs.counts, runs.notes, faults, found, trend)


def _fault(budget: float, parabola: Parabola, cost: TokenCost) -> str:
    """Says why a budget has no minimum, and which runs would give it one."""
    wanted = listed(run_text(size, budget / cost(size), budget) for size in parabola.wanted)
    return f"At {flops_text(budget)} FLOPs there is no minimum, as {parabola.fault}. Add {wanted}."
