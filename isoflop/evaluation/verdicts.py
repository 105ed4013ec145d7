"""Says in words which differences are real and which are noise."""

import itertools
from collections.abc import Iterator, Sequence

from isoflop.evaluation.results import BASELINE, PUBLISHED
from isoflop.evaluation.statistics import Estimate, Point, baseline_of

# BERT-Small, the smallest model in the papers, took over a hundred times as much.
_TOY_SCALE_BELOW = 1e16


def flops_text(flops: float) -> str:
    """For example "1.5e12"."""
    if flops == 0:
        return "0"
    mantissa, exponent = f"{flops:.2e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def score_text(point: Point) -> str:
    if point.diverged:
        return f"diverged ({point.diverged} of {point.seeds})"
    return f"{point.score.mean:.1f} ± {point.score.margin:.1f}"


def task_title(point: Point) -> str:
    return f"{point.task}{' (partial split)' if point.partial else ''}"


def gain(point: Point, points: Sequence[Point]) -> Estimate | None:
    """The point's lead over its architecture without pretraining."""
    baseline = baseline_of(point, points)
    if point.arm == BASELINE or baseline is None or point.diverged or baseline.diverged:
        return None
    return point.score - baseline.score


def gain_text(difference: Estimate | None) -> str:
    if difference is None:
        return ""
    return f"{difference.mean:+.1f} ± {difference.margin:.1f}" + (
        "" if difference.is_clear_of_zero else " (noise)"
    )


def findings(points: Sequence[Point]) -> Iterator[str]:
    """Each pair of arms on each task, at the largest budget that both reached."""
    pretrained = [point for point in points if point.arm != BASELINE]
    for task in dict.fromkeys(point.task for point in pretrained):
        curves: dict[str, dict[float, Point]] = {}
        for point in pretrained:
            if point.task == task:
                curves.setdefault(point.arm, {})[point.budget] = point
        for first, second in itertools.combinations(curves.values(), 2):
            if shared := first.keys() & second.keys():
                budget = max(shared)
                yield f"{task} at {flops_text(budget)}: {_compared(first[budget], second[budget])}"


def caveats(points: Sequence[Point]) -> Iterator[str]:
    yield (
        "± is a 95% interval from the seeds and the finite validation set, for one comparison at "
        "a time. A difference inside its interval is noise."
    )
    if any(point.seeds == 1 for point in points):
        yield "Where there is only one seed, the interval leaves out the variation between seeds."
    if any(baseline_of(point, points) is None for point in points):
        yield f"Some arms have no {BASELINE} rows, so nothing shows that their pretraining helped."
    if largest := toy_scale(points):
        yield (
            f"This is toy scale: at most {flops_text(largest)} FLOPs, where ELECTRA-Small took "
            "about 1e18. The order of the arms here does not predict their order there."
        )


def toy_scale(points: Sequence[Point]) -> float | None:
    """The largest budget that the study ran itself, if that is too small to generalise from."""
    largest = max((point.budget for point in points if point.convention != PUBLISHED), default=0)
    return largest if largest < _TOY_SCALE_BELOW else None


def _compared(first: Point, second: Point) -> str:
    if first.diverged or second.diverged:
        return f"{first.arm} and {second.arm} cannot be compared, because a seed diverged."
    ahead, behind = sorted((first, second), key=lambda point: -point.score.mean)
    lead = ahead.score - behind.score
    size = f"{lead.mean:.1f} ± {lead.margin:.1f}"
    if lead.is_clear_of_zero:
        return f"{ahead.arm} beats {behind.arm} by {size}."
    return f"{ahead.arm} and {behind.arm} are not distinguishable ({size})."
