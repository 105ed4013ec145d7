"""Says in words which differences are real and which are noise."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from isoflop.analysis.results import PUBLISHED
from isoflop.analysis.statistics.estimates import Estimate
from isoflop.analysis.statistics.multipliers import Multiplier
from isoflop.analysis.statistics.points import (
    MEAN,
    Point,
    arms_in_fractions,
    baseline_of,
    curves,
    in_fractions,
)
from isoflop.analysis.statistics.profiles import Profile
from isoflop.analysis.terms import BASELINE, flops_text, listed
from isoflop.metrics.averages import AVERAGES

# BERT-Small, the smallest model in the papers, took over a hundred times as much.
_TOY_SCALE_BELOW = 1e16
_WITHOUT_PREDICTIONS = {
    "unpaired": "Some scores have no predictions behind them. Their differences are not paired by "
    "example, and those intervals err on the wide side.",
    "guessed": "Some accuracies have neither predictions nor an example_error. Each is taken as "
    "binomial, but a difference leaves out most of what another set of examples would change.",
    "none": "Some scores have neither predictions nor an example_error, so their intervals leave "
    "out the finite validation set.",
}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Two arms on one task. `lead` is how far `ahead` is ahead, or None if a seed diverged."""

    ahead: Point
    behind: Point
    lead: Estimate | None

    def __str__(self) -> str:
        first, second = (
            p.arm + f" at {flops_text(p.budget)}" * (self.ahead.budget != self.behind.budget)
            for p in (self.ahead, self.behind)
        )
        where = f" at {flops_text(self.ahead.budget)}" * (self.ahead.budget == self.behind.budget)
        lead = estimate_text(self.lead, of=self.ahead) if self.lead else ""
        if self.lead is None:
            verdict = f"{first} and {second} cannot be compared, because a seed diverged."
        elif not self.lead.excludes_zero:
            verdict = f"{first} and {second} are not distinguishable ({lead})."
        elif min(self.ahead.seeds, self.behind.seeds) == 1:
            verdict = f"{first} leads {second} by {lead}, but on one seed."
        else:
            verdict = f"{first} beats {second} by {lead}."
        for point in (self.ahead, self.behind):
            if point.collapsed:
                verdict += f" {point.collapsed} of {point.arm}'s {point.runs} runs collapsed."
        return f"{self.ahead.task}{where}: {verdict}"


def comparisons(points: Sequence[Point]) -> Iterator[Comparison]:
    """Yields a comparison for each pair of arms on each task.

    It is at the largest budget that both have or, if they share none, at each one's largest.
    """
    for task in dict.fromkeys(point.task for point in points):
        for ones, others in itertools.combinations(curves(points, task).values(), 2):
            shared = [(a, b) for a in ones for b in others if a.budget == b.budget]
            pair = shared[-1] if shared else (ones[-1], others[-1])
            if any(point.diverged for point in pair):
                yield Comparison(*pair, lead=None)
            else:
                ahead, behind = sorted(pair, key=lambda point: -point.merit.mean)
                yield Comparison(ahead, behind, ahead.merit - behind.merit)


def estimate_text(estimate: Estimate, sign: str = "", of: Point | None = None) -> str:
    """For example "76.7 ± 2.4". If it is `of` a loss, it has two more decimals."""
    digits = 3 if of and of.is_loss else 1
    digits += 0 < estimate.margin < 0.95 / 10**digits
    margin = "" if math.isnan(estimate.margin) else f" ± {estimate.margin:.{digits}f}"
    return f"{estimate.mean:{sign}.{digits}f}{margin}"


def score_text(point: Point) -> str:
    if point.diverged:
        return f"diverged ({point.diverged} of {point.seeds})"
    collapsed = f" ({point.collapsed} of {point.runs} collapsed)" * bool(point.collapsed)
    return estimate_text(point.score, of=point) + collapsed


def gain_text(difference: Estimate | None, of: Point | None = None) -> str:
    if difference is None:
        return ""
    is_noise = not (difference.excludes_zero or math.isnan(difference.margin))
    return estimate_text(difference, "+", of) + " (noise)" * is_noise


def task_title(point: Point) -> str:
    return f"{point.task}{' (partial split)' if point.partial else ''}"


def metric_title(point: Point) -> str:
    return point.metric + " (lower is better)" * point.is_loss


def multiplier_text(multiplier: Multiplier) -> str:
    """For example "4.1 (3.2 to 5.6)", "above 8" or "unknown"."""
    estimate, bounds = multiplier_parts(multiplier)
    return f"{estimate} ({bounds or 'no bounds'})" if estimate else bounds or "unknown"


def multiplier_parts(multiplier: Multiplier) -> tuple[str, str]:
    """Returns its estimate and its interval. Either may be empty."""
    estimate, low, high = map(times, (multiplier.estimate, multiplier.low, multiplier.high))
    bounds = f"{low} to {high}" if low and high else f"above {low}" if low else f"below {high}"
    return estimate, bounds * bool(low or high)


def multiplier_verdict(arm: str, reference: str, multiplier: Multiplier, seeds: int) -> str:
    """Returns a multiplier in words. `seeds` is the fewest that any point of either arm has."""
    size = multiplier_text(multiplier)
    if size == "unknown":
        return f"{arm} has no multiplier: {multiplier.why}."
    if not multiplier.excludes_one:
        verdict = f"Over their budgets, {arm} is not distinguishable from {reference}"
    elif (multiplier.low or 0) > 1:
        verdict = f"{arm} saves compute over {reference}"
    else:
        verdict = f"{arm} needs more compute than {reference}"
    only_bounded = f" This is only a bound: {multiplier.why}." * bool(multiplier.why)
    return f"{verdict}{' on one seed' * (seeds == 1)}. Its multiplier is {size}.{only_bounded}"


def size_verdict(profile: Profile) -> str:
    best = profile.best
    where = f"{best.arm} at {flops_text(best.budget)}"
    if best.diverged:
        return f"{where}: every size diverged."
    rivals = listed((point.model for point in profile.rivals), "or")
    return (
        f"{where}: the best size is {best.model}"
        + f" by held-out loss ({best.held_out_loss:.3f})" * profile.has_losses
        + f", though it does not clearly beat {rivals}" * bool(rivals)
        + " on the tasks" * (bool(rivals) and profile.has_losses)
        + "."
        + " It is at the edge of those tried." * profile.is_at_edge
    )


def caveats(points: Sequence[Point], profiles: Sequence[Profile] = ()) -> Iterator[str]:
    """Yields sentences on what the intervals leave out, and how far the results generalise."""
    yield (
        "± is a 95% interval from the seeds and the finite validation set, for one comparison at "
        "a time. A difference inside its interval is noise."
    )
    own = [point for point in points if point.convention != PUBLISHED]
    if any(point.seeds == 1 for point in points):
        yield "Where there is only one seed, the interval leaves out the variation between seeds."
    if any(point.pretrain_seeds == 1 < point.seeds and point.budget for point in own):
        yield "Where there is one pretraining seed, the interval leaves out how pretraining varies."
    if sampled := list(dict.fromkeys(point.task for point in points if point.paradigms)):
        yield (
            f"On {listed(sampled)}, the interval takes the paradigms to be a sample too. Arms are "
            "compared paradigm by paradigm, so a difference is surer than its two scores."
        )
    scores = [point for point in points if not point.is_loss]
    tuned = (point for point in scores if not point.scorer and point.task != MEAN)
    if any(point.finetune_seeds == 1 < point.seeds for point in tuned):
        yield (
            "With one fine-tuning seed, the interval leaves out what its order of examples does to "
            "all checkpoints alike."
        )
    known = {point.evidence for point in points if not point.diverged}
    yield from (text for evidence, text in _WITHOUT_PREDICTIONS.items() if evidence in known)
    if any(point.diverged for point in points):
        yield "A point with a diverged seed has no mean, and is no part of a multiplier."
    if any(point.collapsed for point in points):
        yield "A collapsed run predicts one answer for every example. Its score counts in the mean."
    if any(baseline_of(point, points) is None for point in scores):
        yield f"Some arms have no {BASELINE} rows, so nothing shows that their pretraining helped."
    if len({point.task for point in points if point.is_loss}) > 1:
        yield "Held-out losses under different names are unlike quantities, and are never compared."
    if len(scores) < len(points) and any(point.task == MEAN for point in scores):
        yield f"Held-out loss is no part of the {MEAN}."
    if not all(profile.is_held_out for profile in profiles):
        yield "Without held-out scores, the best size is chosen on the reported ones, and flatters."
    if largest := toy_scale(points):
        yield (
            f"This is toy scale: at most {flops_text(largest)} FLOPs, where ELECTRA-Small took "
            "about 1e18. The order of the arms here does not predict their order there."
        )


def warnings(points: Sequence[Point]) -> Iterator[str]:
    """Yields sentences on scores that seem to be fractions, and on tasks that cannot be scaled."""
    tasks = {p.task: p for p in points if p.task not in (MEAN, *AVERAGES) and not p.is_loss}
    has_mean = any(point.task == MEAN for point in points)
    unknown = [task for task, point in tasks.items() if math.isnan(point.trivial)]
    if has_mean and len(unknown) == len(tasks):
        yield (
            f"These results have no trivial baselines, so the {MEAN} is of raw scores, and the "
            "task with the widest range decides it. Quote the tasks, or add the column "
            "trivial_score."
        )
    elif has_mean and unknown:
        yield f"No trivial baseline is known for {listed(unknown)}. The {MEAN} takes it as 0."
    for task in (task for task, point in tasks.items() if not point.has_headroom):
        yield f"One answer is right for all of {task}, so it is no part of any {MEAN}."
    for point in in_fractions(points) if has_mean else ():
        yield (
            f"Every score on {point.task} is at most 1, so it hardly counts in the {MEAN}. If its "
            f"{point.metric} is a fraction, multiply it by 100."
        )
    for point in arms_in_fractions(points):
        yield (
            f"Every score of {point.arm} on {point.task} is at most 1, unlike other arms'. If its "
            f"{point.metric} is a fraction, multiply it by 100."
        )


def toy_scale(points: Sequence[Point]) -> float | None:
    """Returns the study's largest own budget if it is too small to generalise from, or None."""
    largest = max((point.budget for point in points if point.convention != PUBLISHED), default=0)
    return largest if largest < _TOY_SCALE_BELOW else None


def times(ratio: float | None) -> str:
    """Two digits, or three where those would hide which side of 1 it is on."""
    if ratio is None:
        return ""
    if 0.9 < ratio < 1.1:
        return f"{ratio:.2f}"
    rounded = float(f"{ratio:.2g}")
    return f"{rounded:g}" if rounded >= 10 else f"{rounded:#.2g}"
