"""The verdict on each task, and then on their mean, in sentences that can be quoted alone."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from isoflop.analysis.caveat_notes import labels_of
from isoflop.analysis.results import PUBLISHED
from isoflop.analysis.statistics.estimates import weighted_sum
from isoflop.analysis.statistics.multipliers import Multiplier
from isoflop.analysis.statistics.points import MEAN, NORMALISED, Point, curves, gain
from isoflop.analysis.terms import BOUND, flops_text, listed
from isoflop.analysis.verdicts import (
    Comparison,
    estimate_text,
    metric_title,
    multiplier_text,
    task_title,
)
from isoflop.metrics.averages import AVERAGES


def unbeaten(points: Sequence[Point], tasks: Iterable[str]) -> list[str]:
    """Returns the tasks on which no pretrained arm is clearly above the trivial baseline."""
    scored = [p for p in points if p.budget and not (p.diverged or math.isnan(p.trivial))]
    beaten = {point.task for point in scored if point.beats_trivial}
    return [task for task in tasks if task in {p.task for p in scored} - beaten]


def task_verdict(points: Sequence[Point], task: str, more: Sequence[str] = ()) -> str | None:
    """Says which arm is best on a task, at the largest budget that all have.

    Args:
        points: one for each arm, budget and task, and their baselines.
        more: sentences on its multipliers and the like, which go before its caveats.
    """
    if not (rivals := rivals_on(points, task)):
        return None
    subject = f"{task_title(rivals[0])}, by {metric_title(rivals[0])}"
    subject = mean_subject(points) if task == MEAN else subject
    one_budget = len({point.budget for point in rivals}) == 1
    where = f"On {subject}" + f", at {flops_text(rivals[0].budget)} FLOPs" * one_budget

    def name(point: Point) -> str:
        return point.arm if one_budget else f"{point.arm} at {flops_text(point.budget)} FLOPs"

    ranked = sorted((p for p in rivals if not p.diverged), key=lambda p: -p.merit.mean)
    if not ranked:
        return f"{where}, there is no score: {listed(map(name, rivals))} diverged."
    best = ranked[0]
    if unbeaten(points, [task]):
        sentences = [
            f"{where}, no arm clearly beats the trivial baseline of {best.trivial:.1f}.",
            f"The highest score is {estimate_text(best.score)}, by {name(best)}.",
        ]
    else:
        sentences = [
            f"{where}, " + _ranking(best, {name(p): p for p in ranked}),
            *_against_baselines(best, name(best), points),
        ]
    sentences += [*_against_likelihoods(best, name(best), points), *more]
    sentences += [f"A seed of {name(point)} diverged." for point in rivals if point.diverged]
    sentences += collapses([p for its in curves(points, task).values() for p in its])
    if labels := dict.fromkeys(label for point in rivals for label in labels_of(point)):
        sentences.append(f"Caveats: {', '.join(labels)}.")
    return " ".join(sentences)


def savings_sentences(reference: str, multipliers: Mapping[str, Multiplier]) -> list[str]:
    known = {arm: multiplier_text(one) for arm, one in multipliers.items()}
    told = [f"{text} for {arm}" for arm, text in known.items() if text != "unknown"]
    return [f"The compute multiplier over {reference} is {listed(told)}."] * bool(told)


def collapses(points: Sequence[Point]) -> Iterator[str]:
    """Yields a sentence on the runs that predict one answer for all examples, if there are any."""
    counts = []
    for arm in dict.fromkeys(point.arm for point in points if point.collapsed):
        its = [point for point in points if point.arm == arm]
        counts.append(f"{arm} ({sum(p.collapsed for p in its)} of {sum(p.runs for p in its)})")
    if counts:
        yield f"Over all budgets, runs of {listed(counts)} collapsed to one answer, and count."


def mean_subject(points: Sequence[Point]) -> str:
    """Returns what to call the mean of the tasks."""
    counted = {p.task for p in points if p.has_headroom and not p.is_loss}
    count = len(counted - {MEAN, *AVERAGES})
    tasks = f"the mean of {count} task{'s' * (count != 1)}"
    if any(point.metric == NORMALISED for point in points):
        return f"{tasks}, each scaled from 0 at its trivial baseline to 100 at its ceiling"
    return f"{tasks}, by their raw scores"


def unbeaten_sentences(tasks: Sequence[str]) -> list[str]:
    return [f"No arm beat the trivial baseline on {listed(tasks, 'or')}."] * bool(tasks)


def disagreements(comparisons: Sequence[Comparison], tasks: Sequence[str]) -> Iterator[str]:
    """Yields a sentence for each two arms of which each clearly beats the other on some task."""
    wins: dict[tuple[str, str], list[str]] = {}
    for one in comparisons:
        if one.ahead.task in tasks and one.lead and one.lead.excludes_zero:
            wins.setdefault((one.ahead.arm, one.behind.arm), []).append(one.ahead.task)
    for first, second in itertools.combinations(wins, 2):
        if first == second[::-1]:
            yield (
                f"The tasks disagree: {first[0]} is ahead of {first[1]} on {listed(wins[first])}, "
                f"and behind on {listed(wins[second])}."
            )


def rivals_on(points: Sequence[Point], task: str) -> list[Point]:
    """Returns each arm's point at the largest shared budget, or else at its own largest.

    A fixed point had another budget and corpus, so it competes only with its like.
    """
    arms = list(curves(points, task).values())
    arms = [its for its in arms if its[0].convention != PUBLISHED] or arms
    budgets = [{point.budget for point in its} for its in arms]
    if shared := budgets and set.intersection(*budgets):
        return [point for its in arms for point in its if point.budget == max(shared)]
    return [its[-1] for its in arms]


def winner(rivals: Sequence[Point]) -> Point | None:
    """Returns the point that clearly beats the others and the trivial baseline, if one does.

    On one pretraining seed, or on unequal budgets, none does.
    """
    ranked = sorted((p for p in rivals if not p.diverged), key=lambda p: -p.merit.mean)
    if len(ranked) < 2 or min(point.pretrain_seeds for point in ranked) == 1:
        return None
    if len({point.budget for point in ranked}) > 1:
        return None
    best, *others = ranked
    is_clear = all((best.merit - other.merit).excludes_zero for other in others)
    return best if is_clear and (math.isnan(best.trivial) or best.beats_trivial) else None


def _ranking(best: Point, ranked: Mapping[str, Point]) -> str:
    (name, _), *others = ranked.items()
    score = estimate_text(best.score, of=best)
    if not others:
        return f"{name} scores {score}."
    leads = {other: best.merit - point.merit for other, point in others}
    clear = {other: lead for other, lead in leads.items() if lead.excludes_zero}
    beaten = [f"{other} by {estimate_text(lead, of=best)}" for other, lead in clear.items()]
    tied = [other for other in leads if other not in clear]
    one_seed = min(point.seeds for point in ranked.values()) == 1
    wins = f"leads {listed(beaten)}, but on one seed" if one_seed else f"beats {listed(beaten)}"
    is_first = "scores lowest" if best.is_loss else "scores highest"
    if not tied:
        return f"{name} {is_first if one_seed else 'is best'}, with {score}. It {wins}."
    return (
        f"no arm is clearly best. {name} {is_first}, with {score}, but is not distinguishable "
        f"from {listed(tied, 'or')}." + f" It {wins}." * bool(beaten)
    )


def _against_likelihoods(bound: Point, name: str, points: Sequence[Point]) -> Iterator[str]:
    """A bound can show that its arm is better than one with exact bits per byte, never worse."""
    same = bound.quantity, bound.budget
    exact = [p for p in points if (p.quantity, p.budget) == same and p.metric != BOUND]
    if bound.metric == BOUND and (exact := [p for p in exact if p.is_loss and not p.diverged]):
        rival = min(exact, key=lambda point: point.score.mean)
        lead, theirs = rival.score - bound.score, f"{rival.arm}'s {rival.score.mean:.3f}"
        if lead.is_clearly_positive:
            by = estimate_text(lead, of=bound)
            yield f"So {name}'s true bits per byte are below {theirs}, by at least {by}."
        else:
            yield f"This is an upper bound, so it cannot say whether {name} is above {theirs}."


def _against_baselines(best: Point, name: str, points: Sequence[Point]) -> Iterator[str]:
    if not (math.isnan(best.trivial) or best.beats_trivial):
        yield f"{name} is not clearly above the trivial baseline of {best.trivial:.1f}."
    if (lead := gain(best, points)) and not math.isnan(lead.margin):
        what, sign = ("loss", -1) if best.is_loss else ("score", 1)
        change = estimate_text(weighted_sum([lead], [sign]), "+", best)
        if not lead.excludes_zero:
            yield f"{name} is not distinguishable from no pretraining ({change})."
        else:
            yield f"Pretraining changes {name}'s {what} by {change}."
