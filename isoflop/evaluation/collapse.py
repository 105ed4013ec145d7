"""Whether a model has collapsed: it gives one answer, whatever it is asked."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from isoflop.metrics.labels import Grouped

# Predictions count as constant if they vary by this share of what the targets do, or less.
_VARIATION_LEFT = 0.02


def has_collapsed(targets: Sequence[Any], predictions: Sequence[Any]) -> bool:
    """Whether the predictions are all but constant, though the targets are not.

    A prediction may be a label, a text, a number, or a list with one of those for each word.
    """
    targets = [target.label if isinstance(target, Grouped) else target for target in targets]
    if _is_constant(targets, predictions):
        return True
    pairs = zip(targets, predictions, strict=True)
    by_word = all(_is_list(one) and _is_list(own) and len(one) == len(own) for one, own in pairs)
    return by_word and _is_constant(_flat(targets), _flat(predictions))


def _is_constant(targets: Sequence[Any], predictions: Sequence[Any]) -> bool:
    if not (varied := _share_unlike_commonest(targets)):
        return False
    if _share_unlike_commonest(predictions) <= _VARIATION_LEFT * varied:
        return True
    if not all(isinstance(number, float) for number in (*targets, *predictions)):
        return False
    # A model may rank well and still be far too timid for targets in the thousands.
    scale = min(float(np.std(targets)), max(1.0, abs(float(np.mean(predictions)))))
    return bool(np.std(predictions) <= _VARIATION_LEFT * scale)


def _share_unlike_commonest(values: Sequence[Any]) -> float:
    counts = collections.Counter(map(repr, values))
    return 1 - max(counts.values()) / len(values) if values else 0.0


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _flat(lists: Sequence[Sequence[Any]]) -> list[Any]:
    return [value for values in lists for value in values]
