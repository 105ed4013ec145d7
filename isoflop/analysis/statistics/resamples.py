"""Bootstrap resamples of a score. All models get the same draws, so differences are paired."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from isoflop.errors import UserError
from isoflop.metrics import Metric

_STORED_AS = "<f2"


def scored(metric: Metric, targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, Any]:
    """Returns the columns `value`, `example_error` and `resamples`, by resampling examples."""
    units, chance = np.asarray(metric.units(targets, predictions)), np.random.default_rng(0)
    draws = (chance.integers(len(units), size=len(units)) for _ in range(metric.resamples))
    scores = np.array([metric.total(units[draw]) for draw in draws])
    return {
        "value": float(metric.total(units)),
        "example_error": float(scores.std(ddof=1)),
        "resamples": packed(scores),
    }


def packed(scores: Float[np.ndarray, " draws"]) -> str:
    """Returns the scores' deviations from their mean, as float16 in base64."""
    return base64.b64encode((scores - scores.mean()).astype(_STORED_AS).tobytes()).decode()


def errors(text: str) -> Float[np.ndarray, " draws"]:
    """Unpacks `packed` deviations, scaled so that their squares add up to the score's variance."""
    try:
        deviations = np.frombuffer(base64.b64decode(text, validate=True), _STORED_AS)
    except ValueError:
        raise UserError(f"The resamples {text[:12]!r}… are damaged. Remove them.") from None
    return deviations.astype(float) / np.sqrt(max(len(deviations) - 1, 1))
