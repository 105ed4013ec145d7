"""Plans a study in two steps: the search's jobs, and then the grid's at the rates it picked."""

import dataclasses
import functools
import math
import time
from collections.abc import Sequence

from isoflop import storage
from isoflop.analysis import layers, paradigms
from isoflop.analysis.report.tables import ReportTable
from isoflop.analysis.terms import HELD_OUT_LOSS, flops_text
from isoflop.storage import PathLike
from isoflop.study import notes
from isoflop.study.design import Design
from isoflop.study.folder import StudyFolder
from isoflop.study.grid import (
    Grid,
    GridPoint,
    Measurement,
    Rates,
    Readout,
    added_flops,
    along_trunks,
    stages_of,
)
from isoflop.study.jobs.graph import JobGraph
from isoflop.study.jobs.job import Job, run_folders
from isoflop.study.jobs.listing import JobListing
from isoflop.study.ladder.rounds import LadderRounds
from isoflop.study.reasons import Reason, in_words, why_they_run
from isoflop.study.runs import RunBuilder
from isoflop.study.search.choice import SweepResult
from isoflop.study.search.rounds import Search
from isoflop.study.search.sweep import Sweep
from isoflop.tasks import preparation
from isoflop.training.checkpointing import bucket_checkpoints
from isoflop.training.distributed import hosts


@dataclasses.dataclass(frozen=True)
class PlanSummary:
    """What a study takes. Printed, it is what `isoflop compare --dry_run` shows.

    Attributes:
        table: the steps, FLOPs and epochs of each arm at each budget.
        notes: what else differs between the arms, and what to know of the tasks.
        flops: what it takes to pretrain, to search and to read out, with a trunk counted once.
        pretraining_jobs, readouts: how many are left to run, and how many there are.
        reasons: why each of those is to run, if the folder has jobs already.
        most_added_flops: what the search may take besides, if it extends its grids all it can.
        outlook: of a ladder, its budgets, the most that it takes, and its time.
    """

    table: ReportTable
    notes: Sequence[str]
    flops: dict[str, float]
    pretraining_jobs: tuple[int, int]
    readouts: tuple[int, int]
    folder: str | None
    reasons: Sequence[Reason] = ()
    most_added_flops: float = 0
    outlook: str = ""

    @property
    def text(self) -> str:
        """All but the table."""
        parts = ", ".join(f"{flops_text(flops)} to {what}" for what, flops in self.flops.items())
        total = f"Total: {flops_text(sum(self.flops.values()))} FLOPs ({parts})."
        if most := self.most_added_flops:
            total += (
                "\nIf a best learning rate is at the edge of its grid, the search tries more for "
                f"all arms, for at most {flops_text(most)} FLOPs. SEARCH_EXTENSIONS limits that."
            )
        left = "To run: {} of {} pretraining jobs and {} of {} read-outs".format(
            *self.pretraining_jobs, *self.readouts
        )
        left += f", in {self.folder}." if self.folder else "."
        lines = [*self.notes, total, left, *in_words(self.reasons), self.outlook]
        return "\n".join(filter(None, lines))

    def __repr__(self) -> str:
        rows = [self.table.columns, *self.table.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([self.table.title, *lines, "", self.text])


def plan_study(design: Design, output: PathLike, dry_run: bool = False) -> "Plan":
    """Prepares the study's data, and returns its plan. A dry run leaves `output` alone."""
    folder = StudyFolder(output, design.keep_pretraining)
    if dry_run:
        return Plan(design, folder, RunBuilder())
    bucket_checkpoints.require_writable(folder.path)
    has_sizes = design.num_sizes > 1 or bool(design.allowance)
    hosts.on_first(lambda: folder.claim(has_sizes, design.has_domains))
    with preparation.shared_in(folder.path):
        plan = Plan(design, folder, RunBuilder())
    hosts.on_first(lambda: storage.require_own(folder.path, _outputs_of_tasks(plan.outline)))
    return plan


def _outputs_of_tasks(points: Sequence[GridPoint]) -> list[str]:
    """Returns the report's files that only some tasks and read-outs bring."""
    readouts = [one for point in points for one in point.readouts]
    probes = (one.spec.settings for one in readouts if isinstance(one, Readout))
    by_layer = any(one.probe_layer == "best" for one in probes)
    by_paradigm = any(one.built.has_paradigms for one in readouts if isinstance(one, Measurement))
    return [*layers.FILE_NAMES * by_layer, *[paradigms.FILE_NAME] * by_paradigm]


class Plan:
    """A study's jobs, as far as the sweeps that are finished in its folder decide them.

    Attributes:
        outline: the whole grid with no swept rate. It tells the sizes of the runs, which no rate
            changes, before the sweep has run.
        started: when planning began, by `time.monotonic`.
        design: with a `ladder`, that of the round that it has reached.
    """

    def __init__(self, design: Design, folder: StudyFolder, builder: RunBuilder) -> None:
        self.folder, self.builder, self.started = folder, builder, time.monotonic()
        self.ladder = LadderRounds(design, builder) if design.allowance else None
        self._open(self.ladder.design if self.ladder else design)
        self.design_key = design.key()
        while self.extend():
            pass

    def extend(self) -> bool:
        """Goes on to a ladder's next round, if this one is finished. Returns whether it did."""
        if not self.ladder or self.graph().unfinished():
            return False
        if extended := self.ladder.extend(self.points(), self.held_out_loss):
            self._open(self.ladder.design)
        return extended

    def _open(self, design: Design) -> None:
        self.design, folder = design, self.folder
        vars(self).pop("notes", None)
        self._grid = Grid(design, self.builder)
        self.outline = self._grid.expand(dict.fromkeys(self._grid.series, Rates()))
        self._listing = JobListing(self._grid, folder)
        self._search = Search(self._grid, folder, self._listing.of_trial)
        self._picked = 0  # How many sweeps had ended when the points were made.
        self._points: list[GridPoint] | None = None
        self._awaited = self.outline
        self._grid_jobs: list[Job] | None = None

    @property
    def sweeps(self) -> list[Sweep]:
        """Each with its trials so far. They stay the same objects once any has a result."""
        self._search.refresh()
        return self._search.sweeps

    @property
    def sweep_jobs(self) -> list[Job]:
        """Step one: the trials, and the jobs that extend the grids and pick the rates."""
        self._search.refresh()
        return self._search.jobs()

    def grid_jobs(self) -> list[Job]:
        """Step two: the jobs of the grid. Those whose sweep is unfinished are only announced."""
        points = self.points()
        if self._grid_jobs is None:
            awaited = self.awaited_points()
            self._grid_jobs = self._listing.of_grid(points, awaited, self._search.key_of)
        return self._grid_jobs

    def graph(self) -> JobGraph:
        """Returns the jobs of both steps."""
        return JobGraph(self.folder, [*self.sweep_jobs, *self.grid_jobs()])

    def sweep_results(self) -> dict[Sweep, SweepResult]:
        """Returns those of the sweeps that are finished."""
        self._search.refresh()
        return self._search.results

    def points(self) -> list[GridPoint]:
        """Returns the grid at the picked rates, without the series that wait for a sweep."""
        picked = len(self.sweep_results())
        if self._points is None or picked != self._picked:
            rates = {one: self._search.rates_of(one) for one in self._grid.series}
            self._points = self._grid.expand({one: its for one, its in rates.items() if its})
            self._picked, self._grid_jobs = picked, None
            self._awaited = [point for point in self.outline if not rates[point.series]]
        return self._points

    def awaited_points(self) -> list[GridPoint]:
        """Returns the part of the outline that the last call of `points` left out."""
        return self._awaited

    def ranking(self, point: GridPoint) -> Measurement | None:
        """Returns the held-out loss that ranks the point among its arm's sizes, if one does."""
        return self._grid.ranking_of(point)

    def held_out_loss(self, point: GridPoint) -> float:
        """Returns the value of that loss, or NaN."""
        saved = (one := self.ranking(point)) and self.folder.scores(self.folder.readout(point, one))
        if not (saved and saved["scores"]):
            return math.nan
        return saved["scores"][self._grid.ranked_by[point.series.arm]]["value"]

    @functools.cached_property
    def notes(self) -> list[str]:
        return notes.about(self._grid, self.outline)

    @functools.cached_property
    def variable_keys(self) -> dict[str, str]:
        """For each variable, what another study must have too to be merged with this one."""
        return notes.variable_keys(self.design, self.outline[0].runs)

    def summary(self) -> PlanSummary:
        design = self.design
        table = ReportTable(
            f"Plan: seeds {', '.join(map(str, design.seeds))}; {self._tasks_in_words()}",
            ("arm", "model", "budget", "FLOPs", "steps", "epochs"),
            [_row(p) for p in self.outline if p.spec.seed == design.seeds[0] or not p.run]
            + [*(self.ladder.expected_rows() if self.ladder else ())],
        )
        trials = [point for sweep in self.sweeps for point in sweep.points]
        unstaged = [point for point in self.outline if not point.stages]
        added = [pair for group in along_trunks(unstaged) for pair in added_flops(group)]
        stages = stages_of(self.outline)
        flops = {
            "pretrain": sum(map(sum, added)) + sum(stage.flops for stage in stages),
            "search": sum(point.flops for point in trials if point.run) + _readout_flops(trials),
            design.readout.method: _readout_flops(self.outline, Readout),
            "score": _readout_flops([*self.outline, *stages], Measurement),
        }
        known, awaited = [*trials, *self.points()], self.awaited_points()
        known, awaited = ([*points, *stages_of(points)] for points in (known, awaited))
        # A point with stages is trained by theirs, and a baseline has a job only to be tuned.
        runs, later = (
            [p for p in its if p.run and not p.stages and (p.spec.budget or p.tunings)]
            for its in (known, awaited)
        )
        left = run_folders(self.graph().unfinished())
        runs_left = len(later) + sum(
            self._listing.branch(point).is_needed(self.folder)
            if point.spec.stage is None
            else self.folder.pretraining(point) in left
            for point in runs
        )
        return PlanSummary(
            table,
            self.notes,
            {what: amount for what, amount in flops.items() if amount},
            (runs_left, len(runs) + len(later)),
            (
                self.unscored(known) + sum(len(point.readouts) for point in awaited),
                sum(len(point.readouts) for point in (*known, *awaited)),
            ),
            str(self.folder.path),
            why_they_run(self.folder, known, awaited, left),
            self._search.most_added_flops(),
            self.ladder.outlook(self.folder, runs_left) if self.ladder else "",
        )

    def _tasks_in_words(self) -> str:
        measured = [r.spec.task for r in self.outline[0].readouts if isinstance(r, Measurement)]
        learned = [task for task in self.design.tasks if task not in measured]
        zero_shot = [task for task in dict.fromkeys(measured) if task != HELD_OUT_LOSS]
        ways = {self.design.readout.method: learned, "zero-shot": zero_shot}
        told = [f"{way} on {', '.join(tasks)}" for way, tasks in ways.items() if tasks]
        return "; ".join(told + [HELD_OUT_LOSS] * (HELD_OUT_LOSS in measured))

    def unscored(self, points: Sequence[GridPoint]) -> int:
        """Counts the read-outs of these points that are still to run."""
        names = (self.folder.readout(point, r) for point in points for r in point.readouts)
        return sum(self.folder.scores(name) is None for name in names)


def _readout_flops(points: Sequence[GridPoint], kind: type = object) -> float:
    return sum(one.flops for point in points for one in point.readouts if isinstance(one, kind))


def _row(point: GridPoint) -> tuple[str, ...]:
    runs, flops = point.runs, map(flops_text, (point.spec.budget, point.flops))
    steps = " + ".join(f"{run.steps:,}" for run in runs)
    epochs = " + ".join(f"{run.epochs:.3f}" for run in runs)
    steps = steps or ("published" if point.spec.budget else "0")
    return point.arm, point.series.model, *flops, steps, epochs
