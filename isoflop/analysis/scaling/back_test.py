"""A forecast's test of itself, and the intervals that it widens."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from isoflop.analysis.terms import flops_text
from isoflop.errors import UserError

_Z = 1.96
# A test fails on a miss that is beyond both: these standard errors, and this share of the gain.
_MOST_ERRORS, _MOST_OF_THE_GAIN = 3.0, 0.1
# As multiples of the largest budget: how far intervals were checked, and how far any is given.
TESTED_DISTANCE, _FARTHEST = 100, 1e9
TOO_FAR = f"Intervals are not tested beyond {TESTED_DISTANCE} times the largest budget."


class Predicted(NamedTuple):
    """An estimate with its 95% interval."""

    estimate: float
    low: float
    high: float

    @classmethod
    def of(cls, draws: Float[np.ndarray, " draws"], estimate: float | None = None) -> "Predicted":
        """The estimate is the median, unless it is given."""
        low, middle, high = map(float, np.quantile(draws, [0.025, 0.5, 0.975]))
        middle = middle if estimate is None else float(estimate)
        return cls(middle, min(low, middle), max(high, middle))

    def text(self, digits: int | None = None) -> str:
        """For example "0.34 (0.31 to 0.37)", with `digits` decimals or else three figures."""
        return "{} ({} to {})".format(*(figures(x, digits) for x in self))


def figures(number: float, digits: int | None = None) -> str:
    """Formats a number with `digits` decimals, or else to three significant figures."""
    if digits is not None:
        return f"{number:.{digits}f}"
    return f"{number:.3g}" if abs(number) < 999.5 or math.isinf(number) else flops_text(number)


def require_in_reach(flops: float, budgets: Any, below: float = 1) -> None:
    """Refuses what must be a slip, such as 18 for 1e18. It may be `below` times under them all."""
    if not min(budgets) / below <= flops <= _FARTHEST * max(budgets):
        raise UserError(
            f"{flops_text(flops)} FLOPs is out of reach of the budgets that were run, "
            f"{flops_text(min(budgets))} to {flops_text(max(budgets))}. Write it as in "
            f"{flops_text(10 * max(budgets))}."
        )


def is_clear_miss(miss: Any, noise: Any, gain: float) -> Any:
    """Whether a miss is both beyond its standard error and large beside the measure's gain."""
    return np.abs(miss) > np.maximum(_MOST_ERRORS * noise, _MOST_OF_THE_GAIN * gain)


@dataclasses.dataclass(frozen=True)
class BackTest:
    """What a fit without the largest budget predicted for it.

    Attributes:
        flops, fitted_up_to: the budget that was left out, and the largest that was not.
        predicted, measured: in the measure's own units.
        miss, noise, gain: on the scale of the fit, the error, the standard error that it would have
            if the form were right, and how far the measure moved over all budgets.
    """

    flops: float
    fitted_up_to: float
    predicted: float
    measured: float
    miss: float
    noise: float
    gain: float

    @property
    def error(self) -> float:
        return self.predicted - self.measured

    @property
    def passed(self) -> bool:
        return math.isfinite(self.miss) and not is_clear_miss(self.miss, self.noise, self.gain)

    def spread(self, flops: Any) -> Any:
        """Returns the standard deviation that the miss adds at `flops`, on the scale of the fit.

        A 95% interval then holds the miss once for each step of the test's length. The part of it
        that noise cannot explain shows a wrong form, whose error grows faster.
        """
        steps = np.log(np.maximum(flops / self.flops, 1)) / math.log(self.flops / self.fitted_up_to)
        unexplained = math.sqrt(max(self.miss**2 - (_Z * self.noise) ** 2, 0))
        return np.hypot(self.miss * steps, unexplained * steps * (steps + 1)) / _Z

    def text(self, digits: int | None = None) -> str:
        predicted, measured = (figures(x, digits) for x in (self.predicted, self.measured))
        return (
            f"without {flops_text(self.flops)} FLOPs, the fit predicts {predicted} there, and "
            f"{measured} was measured"
        )

    def as_json(self) -> dict[str, Any]:
        names = "flops", "fitted_up_to", "predicted", "measured", "error", "passed"
        return {name: getattr(self, name) for name in names}
