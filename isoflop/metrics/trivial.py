"""Parts of the trivial baseline: what a model scores without reading its input."""

import collections
import json
import math
from collections.abc import Callable, Iterable
from typing import Any

# Takes a prediction for each scored example, and returns one metric's score, or NaN.
Scorer = Callable[[list[Any]], float]


def best_constant(answers: Iterable[Any], score: Callable[[Any], float]) -> float:
    """Returns the `score` of the commonest answer, or of the next if that repeats and scores more.

    The rarer answer can win under a metric of one class, as F1 is. Answers are JSON values.
    """
    ranked = collections.Counter(map(json.dumps, answers)).most_common(2)
    tried = (json.loads(text) for rank, (text, count) in enumerate(ranked) if not rank or count > 1)
    return max(filter(math.isfinite, map(score, tried)), default=math.nan)
