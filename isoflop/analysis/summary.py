"""All that a report says of a study's results: as sentences, as tables and as JSON."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from isoflop import caveats
from isoflop.analysis import forgetting, ledger, task_verdicts, verdicts
from isoflop.analysis.caveat_notes import CaveatNotes, labels_of, shared_labels
from isoflop.analysis.ledger import Ledger
from isoflop.analysis.notes import StudyNotes
from isoflop.analysis.paper import tables as paper_tables
from isoflop.analysis.paper.labels import Baselines, Labels, check_baselines
from isoflop.analysis.paper.methods import Methods, methods
from isoflop.analysis.report import noise_table
from isoflop.analysis.report.headline import Headline, headline
from isoflop.analysis.report.tables import Reading, ReportTable
from isoflop.analysis.results import COUNTED, PUBLISHED, RELEASED_PROTOCOL, completed
from isoflop.analysis.statistics import noise
from isoflop.analysis.statistics.estimates import Estimate
from isoflop.analysis.statistics.multipliers import Multiplier, multipliers
from isoflop.analysis.statistics.points import MEAN, NORMALISED, Point, gain, summarise
from isoflop.analysis.statistics.profiles import frontier, profiles
from isoflop.analysis.terms import BASELINE, HELD_OUT_LOSS, flops_text
from isoflop.analysis.verdicts import Comparison
from isoflop.errors import UserError, suggest

FORMAT_VERSION = 1
# With more arms, only each one's difference from the reference is put into words.
_MOST_ARMS_IN_PAIRS = 4
_UNSTORED = ("measuring", "is_median")  # How the fields of a point start that summary.json lacks.
_RELEASED = (
    "These results are from isoflop 0.1.0, whose arms did not all get one read-out. It stored no "
    "caveats or trivial baselines, and did not mark collapsed runs. `isoflop compare` runs the "
    "study again under today's protocol."
)


class Analysis:
    """Everything that a report says about a results table. It writes nothing.

    Args:
        results: as `load_results` returns them.
        reference: the arm that multipliers refer to. By default, the first.
        notes, ledgers: the studies' study.json and ledger.json.
        domain_losses: those of arms with domains, as `forgetting.read` returns them.
        labels, baselines: as for `plot`.
    """

    def __init__(
        self,
        results: pd.DataFrame,
        reference: str | None = None,
        notes: StudyNotes | None = None,
        ledgers: Sequence[Ledger] = (),
        domain_losses: pd.DataFrame | None = None,
        labels: Mapping[str, str] | None = None,
        baselines: Baselines | None = None,
    ) -> None:
        self.domain_tables = [] if domain_losses is None else forgetting.tables(domain_losses)
        self.points, self._notes = summarise(results), notes or StudyNotes()
        self.labels, self.baselines = Labels(self.points, labels), baselines or {}
        check_baselines(self.baselines, self.points)
        self.profiles, self.frontier = profiles(self.points), frontier(self.points)
        self.tasks = list(dict.fromkeys(point.task for point in self.points))
        # The tasks, without any averages or losses.
        self._scored = [task for task in dict.fromkeys(results["task"]) if task != HELD_OUT_LOSS]
        self.overall_task = MEAN if len(self._scored) > 1 else self.tasks[0]
        self.unbeaten = task_verdicts.unbeaten(self.frontier, self._scored)
        self._knows_trivial = any(not math.isnan(point.trivial) for point in self.points)
        self.arms = list(dict.fromkeys(p.arm for p in self.points if p.arm != BASELINE))
        if reference is not None and reference not in self.arms:
            raise UserError(
                f"The reference must be a pretrained arm with scores, and {reference!r} is not."
                f"{suggest(reference, self.arms)} These are: {', '.join(self.arms) or 'none yet'}."
            )
        counted = (p.arm for p in self.points if p.arm != BASELINE and p.convention != PUBLISHED)
        self.reference = reference or next(counted, next(iter(self.arms), ""))
        self.caveats = [*verdicts.caveats(self.points, self.profiles), *self._notes.notes]
        self.warnings = [
            *[_RELEASED] * (RELEASED_PROTOCOL in set(completed(results)["protocol_version"])),
            *verdicts.warnings(self.points),
            *self._notes.warnings,
        ]
        # An average has the caveats of its tasks, which would otherwise be told twice.
        self._caveat_notes = CaveatNotes(
            [p for p in self.points if p.task in self._scored or p.is_loss], self.labels
        )
        self.caveat_notes = self._caveat_notes.notes()
        self._ledgers, self.spent = ledgers, ledger.totals(ledgers)
        self.signal_to_noise = noise.of_points(self.frontier)

    @functools.cached_property
    def headline(self) -> Headline:
        return headline(self.frontier, self.overall_task, self.labels, self._notes.is_unfinished)

    @functools.cached_property
    def methods(self) -> Methods:
        return methods(self.points, self._notes.methods, self.labels, self.spent)

    @functools.cached_property
    def multipliers(self) -> dict[str, dict[str, Multiplier]]:
        """By task and arm."""
        tasks = dict.fromkeys([*self.tasks, self.overall_task])
        return {task: multipliers(self.frontier, task, self.reference) for task in tasks}

    @functools.cached_property
    def comparisons(self) -> list[Comparison]:
        return list(verdicts.comparisons(self.frontier))

    @functools.cached_property
    def verdict(self) -> list[str]:
        """A paragraph on each task, and then on each benchmark's average and on their mean."""
        paragraphs = []
        for task in self.tasks:
            sharing = [p.arm for p in self.frontier if p.task == task and p.is_loss]
            if sharing and self.reference not in sharing:
                found = multipliers(self.frontier, task, sharing[0])
                more = task_verdicts.savings_sentences(sharing[0], found)
            elif task == self.overall_task:
                more = [*self._on_the_mean(), *self.verdicts]
            else:
                more = task_verdicts.savings_sentences(self.reference, self.multipliers[task])
            paragraphs.append(task_verdicts.task_verdict(self.frontier, task, more))
        return list(filter(None, paragraphs))

    @property
    def verdicts(self) -> list[str]:
        """A sentence for each arm, on its overall multiplier."""

        def seeds(arm: str) -> int:
            return min(p.seeds for p in self.frontier if p.arm in (arm, self.reference))

        return [
            verdicts.multiplier_verdict(arm, self.reference, multiplier, seeds(arm))
            for arm, multiplier in self.multipliers[self.overall_task].items()
        ]

    @property
    def findings(self) -> list[str]:
        """A sentence for each comparison of two arms, and for each best size."""
        # Results without trivial baselines keep the order that their summary.json has had.
        pairs = sorted(self._told, key=lambda c: (c.ahead.task == MEAN) == self._knows_trivial)
        return [*map(str, pairs), *map(verdicts.size_verdict, self.profiles)]

    @property
    def _told(self) -> list[Comparison]:
        few = len(self.arms) <= _MOST_ARMS_IN_PAIRS
        return [c for c in self.comparisons if few or self.reference in (c.ahead.arm, c.behind.arm)]

    def _on_the_mean(self) -> list[str]:
        if self.overall_task != MEAN:
            return []
        disagreements = task_verdicts.disagreements(self._told, self._scored)
        return [*task_verdicts.unbeaten_sentences(self.unbeaten), *disagreements]

    def _mean_notes(self) -> list[str]:
        """For below a table that has the mean of the tasks."""
        if MEAN not in self.tasks:
            return []
        meaning = f'"{MEAN.capitalize()}" is {task_verdicts.mean_subject(self.points)}.'
        unbeaten = list(map(self.labels.task, self.unbeaten))
        return [" ".join([meaning, *task_verdicts.unbeaten_sentences(unbeaten)])]

    def task_tables(self) -> Iterator[ReportTable]:
        columns = (
            "arm",
            "model",
            "read-out",
            "FLOPs",
            "seeds",
            "scorer",
            "score",
            "gain over no pretraining",
            "caveats",
        )
        for task in self.tasks:
            mine = [point for point in self.points if point.task == task]
            shared = shared_labels(mine)
            rows = [
                (*self._name(p), str(p.seeds), p.scorer, verdicts.score_text(p),
                 verdicts.gain_text(gain(p, mine), p), ", ".join(labels_of(p, but=shared)))
                for p in mine
            ]  # fmt: skip
            title = f"{verdicts.task_title(mine[0])}: {verdicts.metric_title(mine[0])}"
            if not (task == MEAN or math.isnan(mine[0].trivial)):
                title += f", with a trivial baseline of {mine[0].trivial:.1f}"
            notes = [f"Caveats of every row: {', '.join(shared)}."] * bool(shared)
            notes += self._mean_notes() if task == MEAN else []
            yield ReportTable(title, columns, rows, notes).without_empty_columns()

    def main_table(self) -> ReportTable:
        return paper_tables.main_table(
            self.frontier, self.labels, self.baselines, self._caveat_notes
        )

    def main_multiplier_table(self) -> ReportTable:
        found, task = self.multipliers[self.overall_task], self.overall_task
        return paper_tables.multiplier_table(task, found, self.reference, self.labels)

    def score_table(self) -> ReportTable:
        """Every budget and size, with all tasks side by side."""
        marks, letters = self._caveat_notes.marks, self._caveat_notes.letters
        columns = {task: [p for p in self.points if p.task == task] for task in self.tasks}
        shared, labels = {task: shared_labels(its) for task, its in columns.items()}, self.labels
        rivals: dict[tuple, list[Point]] = {}
        for point in (p for p in self.frontier if p.budget):
            rivals.setdefault((point.task, point.budget), []).append(point)
        best = set(map(task_verdicts.winner, rivals.values()))

        def cell(point: Point) -> Reading | str:
            own = letters(labels_of(point, but=shared[point.task]))
            return paper_tables.reading(point, columns[point.task], own, point in best)

        titles, models = {}, dict[tuple, dict[str, Point]]()
        for point in self.points:
            title = labels.task(point.task) + " (partial split)" * point.partial
            title += f": {labels.metric(point.metric)} (lower is better)" * point.is_loss
            titles[point.task] = title + marks(shared[point.task])
            key = point.arm, point.model, point.protocol, point.budget
            models.setdefault(key, {})[point.task] = point
        rows = [
            (labels.arm(arm), *self._name(next(iter(its.values())))[1:],
             *(cell(its[task]) if task in its else "" for task in titles))
            for (arm, *_), its in models.items()
        ]  # fmt: skip
        if self._knows_trivial:
            trivial = {point.task: _known(point.trivial) for point in self.points}.values()
            cells = ("" if score is None else Reading(f"{score:.1f}") for score in trivial)
            rows.append(("Trivial baseline", "", "", "", *cells))
        return ReportTable(
            "Scores at every budget",
            ("arm", "model", "read-out", "FLOPs", *titles.values()),
            rows,
            [*self._mean_notes(), *self.caveat_notes],
            paper_tables.full_caption(self.points, labels),
            keys=4,
            rules=[n for n in range(1, len(rows)) if rows[n][0] != rows[n - 1][0]],
        ).without_empty_columns()

    def multiplier_table(self) -> ReportTable:
        arms = list(dict.fromkeys(arm for by_arm in self.multipliers.values() for arm in by_arm))
        rows = [
            (self.labels.task(task),
             *(verdicts.multiplier_text(its[arm]) if arm in its else "" for arm in arms))
            for task, its in self.multipliers.items()
            if its
        ]  # fmt: skip
        reference = self.labels.arm(self.reference)
        caption = (
            f"How many times an arm's compute {reference} needs to reach the same score, with a "
            "95% interval. Above 1, the arm saves compute. Each is over the scores that those two "
            "reach, so dividing one by another compares no pair."
        )
        title, columns = f"Compute multipliers over {reference}", map(self.labels.arm, arms)
        return ReportTable(title, ("task", *columns), rows, self._mean_notes(), caption)

    def noise_table(self) -> ReportTable:
        return noise_table.table(self.signal_to_noise, self.labels.task)

    def ledger_table(self) -> ReportTable:
        return ledger.table(self._ledgers)

    def summary(self) -> dict[str, Any]:
        """Returns the content of summary.json. It has no times, so that a rerun gives the same."""
        by_task = {
            task: {arm: {"estimate": m.estimate, "low": m.low, "high": m.high} for arm, m in its}
            for task, its in ((task, its.items()) for task, its in self.multipliers.items())
        }
        differences = [
            {"task": c.ahead.task, "ahead": c.ahead.arm, "behind": c.behind.arm,
             "budgets": [c.ahead.budget, c.behind.budget], "lead": _interval(c.lead),
             "distinguishable": bool(c.lead and c.lead.excludes_zero)}
            for c in self.comparisons
        ]  # fmt: skip
        best_sizes = [
            {"arm": one.best.arm, "budget": one.best.budget, "model": one.best.model,
             "at_edge": one.is_at_edge, "rivals": [point.model for point in one.rivals]}
            for one in self.profiles
        ]  # fmt: skip
        return {
            "format_version": FORMAT_VERSION,
            "reference": self.reference or None,
            "multipliers": by_task[self.overall_task],
            "multipliers_by_task": by_task,
            "points": list(map(self._as_json, self.points)),
            "differences": differences,
            "best_sizes": best_sizes,
            "normalised": any(point.metric == NORMALISED for point in self.points),
            "unbeaten_tasks": self.unbeaten,
            "headline": self.headline.sentences,
            "main_caveats": self.headline.caveats,
            "verdict": self.verdict,
            "findings": [*(self.verdict if self._knows_trivial else self.verdicts), *self.findings],
            "warnings": self.warnings,
            "caveats": self.caveats,
        }

    def _name(self, point: Point) -> tuple[str, ...]:
        varies = any(other.protocol != point.protocol for other in self.points)
        is_on_budget = math.isclose(point.flops, point.budget, rel_tol=0.02)
        flops = point.budget if is_on_budget else point.flops
        return point.arm, point.model, point.protocol * varies, flops_text(flops)

    def _as_json(self, point: Point) -> dict[str, Any]:
        names = (field.name for field in dataclasses.fields(point))
        fields = {name: getattr(point, name) for name in names if not name.startswith(_UNSTORED)}
        return fields | {
            "costs": {name: _known(point.costs[name]) for name in COUNTED},
            "held_out": _known(point.held_out),
            "trivial": _known(point.trivial),
            "held_out_loss": _known(point.held_out_loss),
            "score": _interval(point.score),
            "gain": _interval(gain(point, self.points)),
            "caveats": caveats.to_json(point.caveats),
        }


def _known(number: float) -> float | None:
    return None if math.isnan(number) else number


def _interval(estimate: Estimate | None) -> dict[str, float | None] | None:
    if estimate is None or math.isnan(estimate.mean):
        return None
    mean, margin = estimate.mean, estimate.margin
    return {"estimate": mean, "low": _known(mean - margin), "high": _known(mean + margin)}
