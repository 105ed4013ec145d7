"""Accuracy for each of STAR's types of question, beside what two baselines would get.

A target's group has its "type", and the chance that each baseline is right.
"""

from collections.abc import Sequence
from typing import Any

from isoflop.extend.data import Grouped, Metric

TYPES = ("interaction", "sequence", "prediction", "feasibility")


def _metric(name: str, among: Sequence[str]) -> Metric:
    def units(targets: Sequence[Grouped], predictions: Sequence[Any]) -> list[float]:
        return [
            float(guess in target.label) if name == "accuracy" else target.group[name]
            for target, guess in zip(targets, predictions, strict=True)
            if target.group["type"] in among
        ]

    return Metric(units, applies=lambda targets: any(t.group["type"] in among for t in targets))


METRICS = {
    name + suffix: _metric(name, among)
    for suffix, among in [("", TYPES), *((f"_{kind}", (kind,)) for kind in TYPES)]
    for name in ("accuracy", "random", "frequent")
}
