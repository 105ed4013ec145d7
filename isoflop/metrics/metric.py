"""A metric in two parts, so that resampling the examples repeats only the cheap one."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Shaped

Units = Shaped[np.ndarray, "units ..."]


@dataclasses.dataclass(frozen=True)
class Metric:
    """`units` makes a row of figures for each independent example, and `total` a score of rows.

    A metric of some examples only is left out where it `applies` to none of the targets.
    """

    units: Callable[[Sequence[Any], Sequence[Any]], Any]
    total: Callable[[Units], float] = lambda units: 100 * units.mean()
    resamples: int = 500
    applies: Callable[[Sequence[Any]], bool] = lambda targets: True

    def __call__(self, targets: Sequence[Any], predictions: Sequence[Any]) -> float:
        return float(self.total(np.asarray(self.units(targets, predictions))))

    def standard_error(self, targets: Sequence[Any], predictions: Sequence[Any]) -> float:
        """From a bootstrap over whole examples, since a sentence's words fail together."""
        units, chance = np.asarray(self.units(targets, predictions)), np.random.default_rng(0)
        draws = (chance.integers(len(units), size=len(units)) for _ in range(self.resamples))
        return float(np.std([self.total(units[draw]) for draw in draws], ddof=1))
