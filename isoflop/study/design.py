"""A study: arms × budgets × seeds × tasks."""

import dataclasses
from typing import Literal

from isoflop.analysis.terms import BASELINE, Variable
from isoflop.errors import UserError
from isoflop.settings import Settings
from isoflop.workflows.jobs.finetuning import FineTuning


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study(Settings):
    """Whatever an arm does not set, all arms share.

    Attributes:
        arms: for each name, the gin files and lines of gin that make the arm.
        fixed_points: for each name, a checkpoint and the FLOPs that are published for it.
        sizes: the gin of each model size that every arm is run at.
        variables: what the arms may differ in, besides objective, architecture and size.
        budgets: in executed pretraining FLOPs.
        readout: how every checkpoint learns every task.
        learning_rates, finetune_learning_rates: grids that every arm is tried on, at
            `search_budget` and with `search_seeds`.
        watts: the power of one device.
        parallel_jobs: how many jobs share a CPU at once. Only tiny models gain.
    """

    arms: dict[str, tuple[str, ...]]
    budgets: tuple[float, ...]
    seeds: tuple[int, ...]
    finetune_seeds: tuple[int, ...]
    tasks: tuple[str, ...]
    readout: FineTuning
    model_dir: str
    fixed_points: dict[str, tuple[str, float]] | None = None
    sizes: tuple[tuple[str, ...], ...] = ()
    variables: tuple[Variable, ...] = ()
    learning_rates: tuple[float, ...] = ()
    finetune_learning_rates: tuple[float, ...] = ()
    search_budget: float | None = None
    search_seeds: tuple[int, ...] = (1000,)
    watts: float | None = None
    split: str = "validation"
    max_examples: int | None = None
    parallel_jobs: int = 1
    over_finetune_seeds: Literal["mean", "median"] = "mean"

    def check(self) -> None:
        for name in ("arms", "budgets", "seeds", "finetune_seeds", "search_seeds", "tasks"):
            values = getattr(self, name)
            self.require(name, 0 < len(values) == len(set(values)), "one or more, all different")
        self.require("budgets", min(self.budgets) > 0, "above 0")
        self.require("arms", all(name and name == name.strip() for name in self.arms), "named")
        self.require_positive("max_examples", "parallel_jobs", "search_budget", "watts")
        self._check_search()
        for name, (_, flops) in (self.fixed_points or {}).items():
            free = name.strip() == name and name not in ("", BASELINE, *self.arms)
            self.require("fixed_points", free and flops > 0, "named unlike any arm, with FLOPs")
        if BASELINE in self.arms:
            raise UserError(f"Every study has the arm {BASELINE} already. Remove it from ARMS.")

    def _check_search(self) -> None:
        for name in ("learning_rates", "finetune_learning_rates"):
            rates = getattr(self, name)
            fit = len(rates) == len(set(rates)) != 1 and min(rates, default=1) > 0
            self.require(name, fit, "two or more different rates above 0, or none")
        searches = bool(self.learning_rates or self.finetune_learning_rates)
        if searches != bool(self.search_budget):
            raise UserError(
                "A search needs both SEARCH_BUDGET, in FLOPs, and LEARNING_RATES or "
                "FINETUNE_LEARNING_RATES."
            )
        if searches:
            self.require("search_seeds", not {*self.search_seeds} & {*self.seeds}, "unlike SEEDS")
