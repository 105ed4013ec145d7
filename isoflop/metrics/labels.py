"""Metrics of labels and numbers. A prediction that is no label is wrong."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from isoflop.metrics.metric import Metric, Units


class Grouped(NamedTuple):
    """A target that shares its question with others, as MultiRC's do."""

    label: str
    group: Any


def _label(target: Any) -> Any:
    return target.label if isinstance(target, Grouped) else target


def _right(targets: Sequence[Any], predictions: Sequence[Any]) -> list[bool]:
    return [_label(target) == guess for target, guess in zip(targets, predictions, strict=True)]


def _among_right(targets: Sequence[Any], predictions: Sequence[Any]) -> list[bool]:
    """A target is the right label, or a list of them."""
    return [
        guess in right if isinstance(right, list) else guess == right
        for right, guess in zip(map(_label, targets), predictions, strict=True)
    ]


def _right_words(targets: Sequence[Any], predictions: Sequence[Any]) -> list[tuple[int, int]]:
    return [
        (sum(tag == guess for tag, guess in zip(tags, guesses, strict=False)), len(tags))
        for tags, guesses in zip(targets, predictions, strict=True)
    ]


def _right_groups(targets: Sequence[Any], predictions: Sequence[Any]) -> list[bool]:
    groups: dict[Any, bool] = {}
    for number, target, right in zip(itertools.count(), targets, _right(targets, predictions)):
        group = target.group if isinstance(target, Grouped) else number
        groups[group] = groups.get(group, True) and right
    return list(groups.values())


def _numbered(names: Sequence[str], targets: Sequence[Any], predictions: Sequence[Any]) -> Units:
    numbers = {name: number for number, name in enumerate(names)}
    pairs = zip(map(_label, targets), predictions, strict=True)
    return np.array([(numbers[target], numbers.get(guess, -1)) for target, guess in pairs])


def f1(names: Sequence[str]) -> Metric:
    """Of the second of two labels, with other text as the wrong one. Of more, the mean.

    A label that is neither a target nor predicted has no F1, and is left out of that.
    """

    def total(pairs: Units) -> float:
        import sklearn.metrics

        targets, guesses = pairs.T
        if len(names) == 2:
            guesses = np.where(guesses < 0, 1 - targets, guesses)
        counted = [1] if len(names) == 2 else np.setdiff1d(pairs, -1)
        return 100 * sklearn.metrics.f1_score(
            targets, guesses, labels=counted, average="macro", zero_division=0
        )

    return Metric(lambda *both: _numbered(names, *both), total)


def matthews(names: Sequence[str]) -> Metric:
    def total(pairs: Units) -> float:
        import sklearn.metrics

        with warnings.catch_warnings(action="ignore"):  # One label throughout scores 0.
            return 100 * sklearn.metrics.matthews_corrcoef(*pairs.T)

    return Metric(lambda *both: _numbered(names, *both), total)


def _correlation(name: str) -> Metric:
    def total(pairs: Units) -> float:
        import scipy.stats

        # One answer throughout has no correlation, and must not pass for a diverged run.
        if (pairs == pairs[0]).all(axis=0).any():
            return 0.0
        return 100 * getattr(scipy.stats, name)(*pairs.T).statistic

    return Metric(lambda *both: np.column_stack(both), total)


accuracy = Metric(_right)
any_right = Metric(_among_right)
word_accuracy = Metric(_right_words, lambda counts: 100 * counts[:, 0].sum() / counts[:, 1].sum())
whole_groups = Metric(_right_groups)
pearson, spearman = _correlation("pearsonr"), _correlation("spearmanr")
