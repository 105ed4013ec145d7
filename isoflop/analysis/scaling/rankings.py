"""Which arm is ahead, by draws of their trends on one scale, and where that changes."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from jaxtyping import Float

from isoflop.analysis.terms import flops_text

Draws = Mapping[str, Float[np.ndarray, " draws"]]

# One arm beats another if the 95% interval of their difference excludes 0.
SURE = 0.975


@dataclasses.dataclass(frozen=True)
class Crossing:
    """`overtakes` passes `overtaken` at `flops`, with an interval whose open ends are None."""

    overtakes: str
    overtaken: str
    flops: float
    low: float | None
    high: float | None

    def text(self, label: Callable[[str], str]) -> str:
        first, second = label(self.overtakes), label(self.overtaken)
        where, low, high = (x and flops_text(x) for x in (self.flops, self.low, self.high))
        if low and high:
            return f"{first} passes {second} at {where} FLOPs ({low} to {high})."
        unsure = (
            f"not before {low}, and perhaps never" if low else f"by {high}, if it was ever behind"
        )
        return f"{first} may pass {second} at {where} FLOPs ({unsure})."


def chances(draws: Draws) -> dict[str, float]:
    """Returns the chance that each arm is the best."""
    firsts = np.argmax(list(draws.values()), axis=0)
    return {arm: float(np.mean(firsts == place)) for place, arm in enumerate(draws)}


def beats(draws: Draws, arm: str, other: str) -> bool:
    return bool(np.mean(draws[arm] > draws[other]) >= SURE)


def winner(draws: Draws) -> str | None:
    """Returns the arm that beats every other, if there is one."""
    return next((a for a in draws if all(beats(draws, a, b) for b in draws if b != a)), None)


def crossings(
    flops: Float[np.ndarray, " budgets"], curves: Mapping[str, Float[np.ndarray, "budgets draws"]]
) -> Iterator[Crossing]:
    """Yields each pair's last change of order, unless neither is ever clearly ahead around it.

    Its interval is the budgets around it at which neither is.
    """
    for pair in itertools.combinations(curves, 2):
        ahead = np.mean(curves[pair[0]] > curves[pair[1]], axis=1)
        if ahead[-1] <= 0.5:
            pair, ahead = pair[::-1], 1 - ahead
        if not len(behind := np.flatnonzero(ahead < 0.5)):
            continue
        last = behind[-1]
        before = np.flatnonzero(ahead[: last + 1] <= 1 - SURE)
        after = last + np.flatnonzero(ahead[last:] >= SURE)
        if len(before) or len(after):
            at = np.exp(np.interp(0.5, ahead[last : last + 2], np.log(flops[last : last + 2])))
            low = float(flops[before[-1]]) if len(before) else None
            high = float(flops[after[0]]) if len(after) else None
            yield Crossing(pair[0], pair[1], float(at), low, high)
