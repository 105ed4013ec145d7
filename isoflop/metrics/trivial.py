"""The trivial baseline: the best that a model can score without reading its input."""

import collections
import contextlib
import json
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from isoflop.metrics.metric import Metric


def commonest(values: Iterable[Any]) -> list[Any]:
    """Returns the commonest of some JSON values, and the next if it repeats too.

    The second is for a metric of one class, as F1 is, where the rarer answer can score more.
    """
    ranked = collections.Counter(map(json.dumps, values)).most_common(2)
    return [json.loads(text) for rank, (text, count) in enumerate(ranked) if not rank or count > 1]


def trivial_score(metric: Metric, attempts: Iterable[tuple[Sequence[Any], Sequence[Any]]]) -> float:
    """Returns the metric's best over pairs of targets and predictions, or NaN if it has none."""
    scores = []
    for targets, predictions in attempts:
        # A user's metric may not take a target as a prediction, and its real scores still stand.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            scores.append(metric(targets, predictions))
    return max(filter(math.isfinite, scores), default=math.nan)
