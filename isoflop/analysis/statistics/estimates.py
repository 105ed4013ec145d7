"""Estimates that track each source of their error, so that shared error cancels in a difference."""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

# A difference below this is rounding.
TINY = 1e-9


class Term(NamedTuple):
    """Names one component of error. Estimates are correlated through the terms that they share.

    Attributes:
        source: what was sampled, such as an arm's seeds or a task's examples.
        part: which component of that source, such as one seed.
        double_counted: another source includes this variance too, so it is subtracted here.
    """

    source: Hashable
    part: Hashable = None
    double_counted: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Estimate:
    """A mean with its errors. `a - b` gives the Estimate of a difference, paired where it can be.

    Attributes:
        errors: a vector for each term. Their squares add up to the variance.
        freedom: the degrees of freedom of each source that has few samples, such as seeds.
    """

    mean: float
    errors: Mapping[Term, Float[np.ndarray, " n"]]
    freedom: Mapping[Hashable, int]

    def __sub__(self, other: "Estimate") -> "Estimate":
        return weighted_sum([self, other], [1, -1])

    @functools.cached_property
    def margin(self) -> float:
        """Half of the 95% interval, or NaN if nothing is known of the error."""
        return float(margins([self], np.ones((1, 1)))[0])

    @property
    def is_clearly_positive(self) -> bool:
        return self.mean > 0 and self.excludes_zero

    @property
    def excludes_zero(self) -> bool:
        """Whether the 95% interval excludes 0."""
        return abs(self.mean) > self.margin + TINY


def weighted_sum(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    """Returns the Estimate of a linear combination of estimates."""
    errors: dict[Term, np.ndarray] = {}
    for estimate, weight in zip(estimates, weights, strict=True):
        for term, error in estimate.errors.items():
            errors[term] = errors.get(term, 0) + weight * error
    mean = float(np.dot(weights, [estimate.mean for estimate in estimates]))
    return Estimate(mean, errors, _least_freedom(estimates))


def margins(
    estimates: Sequence[Estimate], weights: Float[np.ndarray, "sums estimates"]
) -> Float[np.ndarray, " sums"]:
    """Returns half the width of the 95% interval for each row of `weights`' linear combination.

    It uses Student's t, with Welch–Satterthwaite degrees of freedom. NaN if no error is known.
    """
    if not any(estimate.errors for estimate in estimates):
        return np.full(len(weights), math.nan)
    gross, twice = (
        _variances(estimates, weights, double_counted) for double_counted in (False, True)
    )
    net = {source: (whole - twice.get(source, 0)).clip(min=0) for source, whole in gross.items()}
    total, freedom = np.sum(list(net.values()), axis=0), _least_freedom(estimates)
    inverse_freedom = TINY + sum(
        (net[source] / total.clip(min=TINY**2)) ** 2 / its for source, its in freedom.items()
    )
    students = special.stdtrit(1 / inverse_freedom, 0.975) * np.sqrt(total)
    # A few seeds can agree by luck, but that never makes the examples' own error smaller.
    certain = sum(whole for source, whole in gross.items() if source not in freedom)
    return np.maximum(students, special.ndtri(0.975) * np.sqrt(certain))


def covariances(estimates: Sequence[Estimate]) -> dict[Hashable, Float[np.ndarray, "n n"]]:
    """Returns the covariance of the estimates from each source, less what counts twice."""
    gross, twice = (_covariances(estimates, double_counted) for double_counted in (False, True))
    return {source: whole - twice.get(source, 0) for source, whole in gross.items()}


def _variances(
    estimates: Sequence[Estimate], weights: np.ndarray, double_counted: bool
) -> dict[Hashable, np.ndarray]:
    return {
        source: ((weights @ covariance) * weights).sum(axis=1).clip(min=0)
        for source, covariance in _covariances(estimates, double_counted).items()
    }


def _covariances(estimates: Sequence[Estimate], double_counted: bool) -> dict[Hashable, np.ndarray]:
    holders: dict[Term, list[int]] = collections.defaultdict(list)
    for number, estimate in enumerate(estimates):
        for term in estimate.errors:
            if term.double_counted == double_counted:
                holders[term].append(number)
    by_source: dict[Hashable, np.ndarray] = {}
    for term, numbers in holders.items():
        errors = np.array([estimates[number].errors[term] for number in numbers])
        covariance = by_source.setdefault(term.source, np.zeros((len(estimates),) * 2))
        covariance[np.ix_(numbers, numbers)] += errors @ errors.T
    return by_source


def _least_freedom(estimates: Sequence[Estimate]) -> dict[Hashable, int]:
    least: dict[Hashable, int] = {}
    for estimate in estimates:
        for source, freedom in estimate.freedom.items():
            least[source] = min(freedom, least.get(source, freedom))
    return least
