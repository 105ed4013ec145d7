"""Metrics of labels. `weights` counts each item that many times, which is how one resamples."""

import numpy as np
from jaxtyping import Real, Shaped


def accuracy(
    targets: Shaped[np.ndarray, " n"],
    predictions: Shaped[np.ndarray, " n"],
    weights: Real[np.ndarray, " n"] | None = None,
) -> float:
    return 100 * float(np.average(np.asarray(targets) == np.asarray(predictions), weights=weights))
