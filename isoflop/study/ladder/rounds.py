"""A ladder as a row of ordinary studies, each of which adds to the one before.

Nothing is stored but the jobs. The same losses lead to the same rounds again, so it resumes.
"""

import collections
import math
import os
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
import pandas as pd

from isoflop.analysis.notes import UNFINISHED
from isoflop.analysis.terms import flops_text, listed
from isoflop.errors import UserError
from isoflop.study.design import Design
from isoflop.study.folder import StudyFolder
from isoflop.study.grid import GridPoint
from isoflop.study.jobs import cost
from isoflop.study.ladder import confirmation
from isoflop.study.ladder.climb import Climb, Rung
from isoflop.study.ladder.prices import CountedPrices
from isoflop.study.ladder.sizes import ScaledArms
from isoflop.study.runs import RunBuilder
from isoflop.training.distributed import hosts

# Until a job has been timed: the FLOPs a second of a core, and the share of an accelerator's peak.
_CORE_FLOPS, _SHARE_OF_PEAK = 3.5e10, 0.2


class LadderRounds:
    """The round that a design with an allowance has reached."""

    def __init__(self, design: Design, builder: RunBuilder) -> None:
        assert design.allowance
        self._design, self._allowance, self._arms = design, design.allowance, ScaledArms(design)
        self._prices = CountedPrices(design, self._arms, builder)
        names, budgets = design.arm_names, design.arms[0].budgets
        self._climb = Climb(design.ladder, design.allowance, names, self._prices, budgets)
        self._number, self._has_ended = 1, False
        self._confirming: list[Rung] = []
        self._refusals: list[str] = []
        if design.confirm_at and design.confirm_at <= (top := self._climb.budgets[-1]):
            raise UserError(f"CONFIRM_AT must be above the largest budget, {flops_text(top)}.")

    @property
    def rungs(self) -> list[Rung]:
        """With the proxy of the search first."""
        climb = self._climb
        rungs = sorted(climb.rungs, key=lambda rung: rung[1:] != (climb.proxy, climb.budgets[0]))
        return [*rungs, *self._confirming]

    @property
    def design(self) -> Design:
        return self._arms.design(self.rungs)

    def extend(self, points: Sequence[GridPoint], loss_of: Callable[[GridPoint], float]) -> bool:
        """Given the finished round's points, goes on to the next. Returns whether there is one."""
        if self._has_ended:
            return False
        by_rung = collections.defaultdict(list)
        for point in (point for point in points if point.series.is_arm):
            assert point.run
            for arm in {readout.arm for readout in point.readouts}:
                width = point.run.learner.model.hidden_size
                by_rung[Rung(arm, width, point.spec.budget)].append(point)
        climb = self._climb
        means = hosts.on_first(
            lambda: [float(np.mean([*map(loss_of, by_rung[rung])])) for rung in climb.rungs]
        )
        if climb.extend(dict(zip(climb.rungs, means, strict=True))):
            self._number += 1
            return True
        self._has_ended = True
        if at := self._design.confirm_at:
            self._confirming, self._refusals = confirmation.rungs(climb, self._prices, at)
        return bool(self._confirming)

    def expected_rows(self) -> Iterator[tuple[str, ...]]:
        """Yields rows of the plan's table for the budgets that are still to come."""
        for arm in () if self._has_ended else self._design.arm_names:
            for rung in self._climb.expected(arm):
                run = self._prices.run(rung)
                flops = map(flops_text, (rung.budget, run.total_flops))
                model = f"{self._arms.arm(arm, rung.width).pretraining.architecture.summary()}?"
                yield arm, model, *flops, f"{run.steps:,}", f"{run.epochs:.3f}"

    def outlook(self, folder: StudyFolder, runs_left: int) -> str:
        """Returns what the plan says of the rounds to come, and of their time."""
        climb, design = self._climb, self._design
        search = f", after at most {flops_text(climb.search)} for the search" * design.searches
        lines = [
            f"The ladder has the budgets {listed(map(flops_text, climb.budgets))}. It takes at "
            f"most {flops_text(self._allowance)} FLOPs: {flops_text(climb.share)} an arm{search}."
        ]
        most = 0 if self._has_ended else self._allowance
        if at := design.confirm_at:
            extra = at * len(design.seeds) * len(design.arm_names)
            lines.append(f"CONFIRM_AT takes up to {flops_text(extra)} besides, and its read-outs.")
            most += extra
        if not self._has_ended:
            lines.append(
                f"The totals above are up to round {self._number}. Sizes with a ? are guesses, "
                "which the held-out losses will move and add to."
            )
        if not self._has_ended or runs_left:
            lines.append(self._time(most, folder))
        return "\n".join(lines)

    def notes(self, results: pd.DataFrame) -> list[str]:
        """Returns the sentences for the report."""
        climb = self._climb
        spent = listed(f"{flops_text(flops)} for {arm}" for arm, flops in climb.spent.items())
        notes = [
            f"A ladder chose the sizes on held-out loss, so arms and budgets differ in theirs. "
            f"Of {flops_text(climb.share)} FLOPs allowed for each arm, it planned {spent}."
        ]
        return (
            notes + confirmation.verdicts(results, self._confirming) if self._confirming else notes
        )

    def warnings(self) -> list[str]:
        if self._has_ended:
            return [*self._climb.faults(), *self._refusals]
        return [f"{UNFINISHED}: its ladder is in round {self._number}, and may add more."]

    def _time(self, flops: float, folder: StudyFolder) -> str:
        spent = [one for n in folder.subfolders() for one in cost.read(folder.path / n).values()]
        done, hours = sum(one.flops for one in spent), sum(one.device_hours for one in spent)
        if done and hours:
            speed, basis = done / hours / 3600, "on one device, at this folder's speed so far"
        elif peak := self._prices.run(self.rungs[0]).peak_flops:
            speed, basis = _SHARE_OF_PEAK * peak, f"at an assumed {_SHARE_OF_PEAK:.0%} of the peak"
        elif jax.default_backend() == "cpu":
            cores = os.cpu_count() or 1
            speed = _CORE_FLOPS * cores
            basis = f"on {cores} cores, at an assumed {_CORE_FLOPS / 1e9:g} GFLOP/s each"
        else:
            return "For an estimate of its time, set Training.peak_flops."
        minutes = math.ceil(flops / speed / 60)
        time = f"{minutes} min" if minutes < 120 else f"{minutes / 60:,.0f} h"
        return (
            f"{'The rest' if self._has_ended else 'All'} of it would take roughly {time} {basis}."
        )
