"""The report's first lines, for a stranger: who wins, by how much compute, and how surely."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from isoflop.analysis import task_verdicts, verdicts
from isoflop.analysis.paper.labels import Labels
from isoflop.analysis.paper.tables import rounded
from isoflop.analysis.results import PUBLISHED
from isoflop.analysis.statistics.multipliers import multipliers
from isoflop.analysis.statistics.points import MEAN, NORMALISED, Point, baseline_of, gain
from isoflop.analysis.terms import BASELINE, counted, listed
from isoflop.metrics.averages import AVERAGES

_ELECTRA_SMALL = 1e18  # About what it took, in FLOPs.


@dataclasses.dataclass(frozen=True)
class Headline:
    """`sentences` are three if two arms can be compared. The gravest of `caveats` is first."""

    sentences: Sequence[str]
    caveats: Sequence[str] = ()


def headline(points: Sequence[Point], task: str, labels: Labels, is_unfinished: bool) -> Headline:
    """Returns the verdict on `task`. Give one point for each arm, budget and task."""
    rivals = task_verdicts.rivals_on(points, task)
    ranked = sorted((p for p in rivals if not p.diverged), key=lambda p: -p.merit.mean)
    caveats = ["The study is unfinished, so all of this may change."] * is_unfinished
    if lost := [labels.arm(point.arm) for point in rivals if point.diverged]:
        caveats.append(f"The ranking leaves out {listed(lost)}, where a run diverged.")
    own = dict.fromkeys(p.arm for p in points if p.budget and p.convention != PUBLISHED)
    what = "a score on every task" if task == MEAN else f"a score on {labels.task(task)}"
    if not ranked:
        return Headline([f"There is no verdict: no pretrained model has {what}."], caveats)
    if absent := [labels.arm(arm) for arm in own if arm not in {point.arm for point in rivals}]:
        caveats.append(f"The ranking leaves out {listed(absent)}, for lack of {what}.")
    if len({point.budget for point in ranked}) > 1:
        caveats.append("The arms have no budget in common, so each counts at its own largest.")
    best, *others = ranked
    caveats += _caveats(best, points, labels)
    if not others:
        score = " ± ".join(filter(None, _rounded(best.score.mean, best.score.margin, best)))
        only = (
            f"Only {labels.arm(best.arm)} has a score {_on(best, points, labels)}, which is {score}"
        )
        return Headline([f"{only}, so there is nothing to compare it with."], caveats)
    tied = [point for point in others if not (best.merit - point.merit).excludes_zero]
    rival = (tied or others)[0]
    sentences = [
        _who(best, rival, tied, len(others) - len(tied), points, labels),
        _compute(best, rival, points, labels, is_tied=bool(tied)),
        _certainty(best, rival, labels),
    ]
    if task_verdicts.unbeaten(points, [task]):
        sentences = [
            f"Nothing wins: no model is clearly better than guessing {_on(best, points, labels)}.",
            "So the study cannot say what saves compute.",
            "Any order among these scores says little: try larger budgets, or easier tasks.",
        ]
        learned = (p for p in points if p.budget and p.task not in AVERAGES and p.beats_trivial)
        if names := dict.fromkeys(labels.task(point.task) for point in learned):
            sentences[2] = f"Some model does beat guessing on {listed(names)}: go task by task."
    return Headline(sentences, caveats)


def _rounded(mean: float, margin: float, of: Point) -> tuple[str, str]:
    """To the place of the scores beside it, unless the margin would vanish there."""
    decimals = 3 if of.is_loss else 1
    return rounded(mean, margin, decimals, always=margin * 10**decimals >= 1.5)


def _on(point: Point, points: Sequence[Point], labels: Labels) -> str:
    if point.task != MEAN:
        lower = ", where lower is better" * point.is_loss
        return f"on {labels.task(point.task)} ({labels.metric(point.metric)}{lower})"
    tasks = {p.task for p in points if p.has_headroom and not p.is_loss} - {MEAN, *AVERAGES}
    scale = " (0 is guessing, 100 is perfect)" * (point.metric == NORMALISED)
    return f"on the mean of {counted(len(tasks), 'task')}{scale}"


def _who(
    best: Point,
    rival: Point,
    tied: Sequence[Point],
    beaten: int,
    points: Sequence[Point],
    labels: Labels,
) -> str:
    name, on, digits = labels.arm(best.arm), _on(best, points, labels), 3 if best.is_loss else 1
    mine, theirs = (f"{point.score.mean:z.{digits}f}" for point in (best, rival))
    own = [p for p in points if p.task == best.task and p.convention == best.convention]
    shared = " that all have" * any(point.budget > best.budget for point in own)
    is_equal = best.budget == rival.budget
    given = f"at the largest budget of compute{shared}" if is_equal else "on unequal compute"
    if tied:
        others = listed(labels.arm(point.arm) for point in tied)
        rest = f" and clearly beats {counted(beaten, 'other')}" * bool(beaten)
        return (
            f"There is no clear winner: {given}, {name} scores {mine} {on}{rest}, but {others} "
            f"{'is' if len(tied) == 1 else 'are'} too close to tell apart from it."
        )
    verb = "wins" if is_equal and min(best.pretrain_seeds, rival.pretrain_seeds) > 1 else "is ahead"
    return (
        f"{name} {verb}: {given} it scores {mine} {on}, against {theirs} for the runner-up, "
        f"{labels.arm(rival.arm)}."
    )


def _compute(
    best: Point, rival: Point, points: Sequence[Point], labels: Labels, is_tied: bool
) -> str:
    name, other = labels.arm(best.arm), labels.arm(rival.arm)
    pair = [p for p in points if p.task == best.task and p.arm in (best.arm, rival.arm, BASELINE)]
    if len({point.budget for point in pair} - {0}) == 1:
        return "It takes more than one budget to say how much compute a lead is worth."
    found = multipliers(pair, best.task, rival.arm)[best.arm]
    estimate, low, high = map(verdicts.times, (found.estimate, found.low, found.high))
    needs = f"To reach the same scores as {name}, {other} needs"
    if not estimate:
        if (found.low or 0) > 1:
            return f"{needs} more than {low} times as much compute; how much more is not known."
        return f"The budgets that were tried cannot say whether {name} saves compute over {other}."
    bounds = f"{low} to {high}" if low and high else f"at least {low}" if low else f"at most {high}"
    needs += f" about {estimate} times as much compute" + f" ({bounds})" * bool(low or high)
    if not found.excludes_one:
        return f"Taking all budgets together, neither clearly saves compute: t{needs[1:]}."
    if is_tied and (found.estimate or 0) > 1:
        return f"Taking all budgets together, though, {name} is the cheaper: t{needs[1:]}."
    return (
        needs + f", so over all budgets {other} is the cheaper" * ((found.estimate or 0) < 1) + "."
    )


def _certainty(best: Point, rival: Point, labels: Labels) -> str:
    lead = best.merit - rival.merit
    size, margin = _rounded(lead.mean, lead.margin, best)
    gap = f"{labels.arm(best.arm)}'s lead of {size} over {labels.arm(rival.arm)}"
    if (runs := min(best.pretrain_seeds, rival.pretrain_seeds)) == 1 or math.isnan(lead.margin):
        return f"This is not sure: {gap} rests on one pretraining run, and another could undo it."
    count = "at least " * (best.pretrain_seeds != rival.pretrain_seeds) + str(runs)
    error = f"margin of error of {margin} (95%, from {count} pretraining runs of each)"
    if lead.excludes_zero:
        return f"The order is unlikely to be chance: {gap} is beyond the {error}."
    where = " at the largest budget" * (best.budget == rival.budget)
    return f"The order may be chance: {gap}{where} is within the {error}."


def _gains_nothing(point: Point, points: Sequence[Point]) -> bool:
    """Whether it has a baseline, and is not clearly above it."""
    return (lead := gain(point, points)) is not None and not lead.is_clearly_positive


def _caveats(best: Point, points: Sequence[Point], labels: Labels) -> Iterator[str]:
    name = labels.arm(best.arm)
    if _gains_nothing(best, points):
        start = baseline_of(best, points)
        if start and any(one.kind == "starting_model" for one in start.caveats):
            yield f"Even {name} is not clearly better than the model that it started from."
        else:
            yield f"Even {name} is not clearly better than the same model with no pretraining."
    tasks = dict.fromkeys(
        p.task for p in points if not p.is_loss and p.task not in (MEAN, *AVERAGES)
    )
    behind, is_idle = _behind(best, points, list(tasks) * (best.task == MEAN), labels)
    yield from behind * (not is_idle)
    at_budget = [p for p in points if p.task in tasks and p.budget == best.budget]
    if fell := dict.fromkeys(labels.arm(point.arm) for point in at_budget if point.collapsed):
        yield f"Some runs of {listed(fell)} gave nearly all examples one answer, and still count."
    if largest := verdicts.toy_scale(points):
        yield (
            f"These budgets are tiny: ELECTRA-Small, a small published model, took about "
            f"{float(f'{_ELECTRA_SMALL / largest:.1g}'):,.0f} times the compute of the largest. "
            "The order may be different at that scale."
        )
    edge = [p for p in at_budget if any(one.kind == "rate_at_edge" for one in p.caveats)]
    if held_back := dict.fromkeys(labels.arm(point.arm) for point in edge):
        who = "Every arm" if 2 < len(held_back) == len({p.arm for p in at_budget}) else ""
        on = listed(dict.fromkeys(labels.task(point.task) for point in edge), "or")
        yield (
            f"{who or listed(held_back)} might do better on {on} at a learning rate beyond those "
            "tried."
        )
    yield from behind * is_idle
    if best.task == MEAN and (unlearned := task_verdicts.unbeaten(points, tasks)):
        yield f"No model clearly beats guessing on {listed(map(labels.task, unlearned), 'or')}."


def _behind(
    best: Point, points: Sequence[Point], tasks: Sequence[str], labels: Labels
) -> tuple[list[str], bool]:
    """Returns a sentence if another arm clearly beats it on some task, and whether that is idle.

    It is if, on every such task, neither of the two gains from its pretraining.
    """
    losses: dict[str, list[str]] = {}
    is_idle = True
    for task in tasks:
        rivals = [point for point in task_verdicts.rivals_on(points, task) if not point.diverged]
        for mine in (point for point in rivals if point.arm == best.arm):
            ahead = [p for p in rivals if (p.merit - mine.merit).is_clearly_positive]
            if ahead:
                leader = max(ahead, key=lambda point: point.merit.mean)
                is_idle &= all(_gains_nothing(point, points) for point in (mine, *ahead))
                losses.setdefault(labels.arm(leader.arm), []).append(labels.task(task))
    told = [f"to {arm} on {listed(its)}" for arm, its in losses.items()]
    sentence = (
        f"It depends on the task. On {sum(map(len, losses.values()))} of the {len(tasks)}, "
        f"another does clearly better: {labels.arm(best.arm)} loses {'; '.join(told)}"
    )
    though = ", though neither clearly gains from pretraining there" * is_idle
    return [f"{sentence}{though}."] * bool(told), is_idle
