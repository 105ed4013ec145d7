"""The tables of scores and multipliers for a paper, with captions that stand on their own."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

from isoflop.analysis import task_verdicts, verdicts
from isoflop.analysis.caveat_notes import CaveatNotes, labels_of, shared_labels
from isoflop.analysis.paper.labels import Baselines, Labels
from isoflop.analysis.report.tables import Reading, ReportTable
from isoflop.analysis.results import PUBLISHED
from isoflop.analysis.statistics.multipliers import Multiplier
from isoflop.analysis.statistics.points import MEAN, NORMALISED, Point
from isoflop.analysis.statistics.profiles import baselines_for
from isoflop.analysis.terms import counted, listed, power_text
from isoflop.metrics.averages import AVERAGES

# By a protocol's first word.
READ_OUTS = {
    "finetune": "fine-tuning", "probe": "training a probe on the frozen model",
    "adapters": "tuning adapters",
}  # fmt: skip
_NONE = 1e-6  # A margin below this is rounding.
_BOLD = (
    "Bold marks an arm that clearly beats every other at its budget. That is judged on the "
    "difference, which can be clear though two intervals overlap."
)


def reading(
    point: Point, column: Sequence[Point], marks: str = "", is_best: bool = False
) -> Reading | str:
    """Returns its score, with the digits that its `column`'s intervals support if its own do."""
    if point.diverged:
        return verdicts.score_text(point) + f" [{marks}]" * bool(marks)
    margins = [one.score.margin for one in column if not one.diverged and one.score.margin > _NONE]
    usual = _decimals(statistics.median(margins)) if margins else 3 if point.is_loss else 1
    mean, margin = point.score.mean, point.score.margin
    fits = 1.5 <= margin * 10**usual < 99.5
    collapsed = f"{point.collapsed} of {point.runs}" * bool(point.collapsed)
    return Reading(*rounded(mean, margin, usual, always=fits), collapsed, marks, is_best)


def rounded(mean: float, margin: float, decimals: int, always: bool = False) -> tuple[str, str]:
    """Rounds a margin to one digit, or two if the first is 1, and the mean to the same place.

    (76.68, 1.44) gives 76.7 and 1.4, and (12.04, 6.4) gives 12 and 6. `decimals` are for a mean
    without a margin, unless they are to hold `always`.
    """
    decimals = _decimals(margin) if margin > _NONE and not always else decimals
    return f"{mean:z.{decimals}f}", "" if math.isnan(margin) else f"{margin:.{decimals}f}"


def _decimals(margin: float) -> int:
    return max(-math.floor(math.log10(margin / 1.95)), 0)


def main_table(
    points: Sequence[Point], labels: Labels, baselines: Baselines, notes: CaveatNotes
) -> ReportTable:
    """Returns the arms at the largest budget that all have, and below them what to compare with.

    `points` are one for each arm, budget and task, and their baselines. `notes` are the study's.
    """
    tasks = list(dict.fromkeys(point.task for point in points))
    rivals = [point for task in tasks for point in task_verdicts.rivals_on(points, task)]
    fixed = [p for p in points if p.convention == PUBLISHED and p.budget and p not in rivals]
    shown = [*rivals, *fixed, *baselines_for([*rivals, *fixed], points)]
    of_task = {task: its for task in tasks if (its := [p for p in shown if p.task == task])}
    best = {task_verdicts.winner([p for p in rivals if p.task == task]) for task in tasks}
    notes = notes.among([p for p in shown if p.task not in (MEAN, *AVERAGES)])
    # The mean has all the caveats of the columns beside it.
    shared = {task: shared_labels(its) * (task != MEAN) for task, its in of_task.items()}
    budgets = {point.budget for point in rivals}
    by_row: dict[tuple, dict[str, Point]] = {}
    for point in shown:
        key = point.arm, point.model, point.protocol, point.budget
        by_row.setdefault(key, {})[point.task] = point

    def cell(point: Point | None) -> Reading | str:
        if point is None:
            return ""
        own = notes.letters(labels_of(point, shared[point.task])) * (point.task != MEAN)
        return reading(point, of_task[point.task], own, point in best)

    def head(point: Point, task: str) -> str:
        task = task.replace("Mean of tasks", "Mean", point.task == MEAN)
        metric = "Normalised" if point.metric == NORMALISED else labels.metric(point.metric)
        return f"{task}{notes.marks(shared[point.task])}\n{metric}{' ↓' * point.is_loss}"

    rows: list[list[Reading | str]] = []
    for (arm, _, _, budget), row in by_row.items():
        name = labels.arm(arm) + f" ({power_text(budget)} FLOPs)" * ({budget} != budgets)
        name = name if budget else labels.untrained(next(iter(row.values())), shown)
        rows.append([name, *(cell(row.get(task)) for task in of_task)])
    levels = {"Trivial baseline": {task: its[0].trivial for task, its in of_task.items()}}
    for task, scores in baselines.items():
        for name, score in scores.items():
            levels.setdefault(name, {})[task] = score
    for name, by_task in levels.items():
        known = {t: f"{score:.{3 if of_task[t][0].is_loss else 1}f}" for t, score in by_task.items()
                 if t in of_task and not math.isnan(score)}  # fmt: skip
        rows += [[name, *(Reading(known[t]) if t in known else "" for t in of_task)]] * bool(known)

    where = f"after {power_text(*budgets)} FLOPs of pretraining" if len(budgets) == 1 else ""
    firsts = [its[0] for its in of_task.values()]
    return ReportTable(
        f"Scores {where or 'at the largest budgets'}",
        ["", *map(head, firsts, labels.titles(firsts))],
        rows,
        notes.notes(in_short=True),
        " ".join([*caption(shown, labels, "± gives"), _BOLD]),
        rules=[len({(p.arm, p.model, p.protocol, p.budget) for p in rivals})],
        label="tab:scores",
    )


def multiplier_table(
    task: str, found: Mapping[str, Multiplier], reference: str, labels: Labels
) -> ReportTable:
    rows = []
    for arm, one in found.items():
        estimate, bounds = verdicts.multiplier_parts(one)
        number = Reading(estimate, is_best=one.excludes_one and (one.estimate or 0) > 1)
        rows.append([labels.arm(arm), number if estimate else "", bounds or "unknown"])
    name = labels.arm(reference)
    task = "the mean of the tasks" if task == MEAN else labels.task(task)
    text = (
        f"How many times an arm's FLOPs {name} needs to reach the same score on {task}, averaged "
        "over the scores that both reach. Above 1 the arm saves compute, and bold marks where its "
        "whole interval does."
    )
    if any(one.estimate is None for one in found.values()):
        text += " Nothing is extrapolated, so some are only bounded, or unknown."
    columns = "", "Multiplier", "95% interval"
    return ReportTable(
        f"Compute multipliers over {name}", columns, rows, caption=text, label="tab:multipliers"
    )


def full_caption(points: Sequence[Point], labels: Labels) -> str:
    """For the table of every budget, whose columns name no metric."""
    tasks: dict[str, dict[str, None]] = {}
    for point in (point for point in points if point.task != MEAN and not point.is_loss):
        tasks.setdefault(labels.metric(point.metric), {})[labels.task(point.task)] = None
    metrics = "; ".join(f"{metric} on {listed(its)}" for metric, its in tasks.items())
    sentences = [f"The metric is {metrics}."] * bool(metrics)
    sentences += caption([point for point in points if point.task != MEAN], labels, "± gives")
    return " ".join([*sentences, _BOLD])


def caption(points: Sequence[Point], labels: Labels, interval: str) -> Iterator[str]:
    """Yields sentences on the protocol, the seeds and the interval, as in "± gives" one."""
    own = [p for p in points if p.budget and p.convention != PUBLISHED] or points
    tasks = [point for point in own if point.task not in (MEAN, *AVERAGES) and not point.is_loss]
    zero_shot = list(dict.fromkeys(labels.task(point.task) for point in tasks if point.scorer))
    ways = dict.fromkeys(p.protocol.partition(" ")[0] for p in tasks if not p.scorer)
    how = listed((READ_OUTS.get(way, way) for way in ways if way), "or")
    if zero_shot:
        others = f", and the other tasks after {how}" * bool(how)
        verb = "is" if len(zero_shot) == 1 else "are"
        yield f"{listed(zero_shot)} {verb} scored zero-shot{others}."
    elif how:
        yield f"Tasks are scored after {how}."
    yield seeds_sentence(own, interval)
    if any(point.task == MEAN for point in points):
        is_scaled = any(point.metric == NORMALISED for point in points)
        scale = "scales each task from 0 at its trivial baseline to 100 at its ceiling"
        yield f"The mean {scale if is_scaled else 'is of the raw scores'}."


def seeds_sentence(points: Sequence[Point], interval: str) -> str:
    def count(numbers: set[int], noun: str) -> str:
        return f"{min(numbers)} to " * (len(numbers) > 1) + counted(max(numbers), noun)

    pretraining = {point.pretrain_seeds for point in points}
    tuning = {point.finetune_seeds for point in points if not (point.scorer or point.is_loss)}
    seeds = count(pretraining, "pretraining seed")
    if max(tuning, default=1) > 1:
        joined = "of the median over" if any(point.is_median for point in points) else "and"
        seeds += f" {joined} {count(tuning, 'fine-tuning seed')}"
    has_seeds = any(point.seeds > 1 for point in points)
    has_examples = all(point.evidence != "none" for point in points)
    sources = ["seeds"] * has_seeds + ["evaluation examples"] * has_examples
    scores = f"Scores are {'means over' if has_seeds else 'from'} {seeds}"
    if not sources:
        return f"{scores}."
    return f"{scores}, and {interval} a 95% interval over {listed(sources)}."
