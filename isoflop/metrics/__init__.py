"""Plain functions of targets and predictions. Scores run from 0 to 100."""

from isoflop.metrics.classification import accuracy

METRICS = {"accuracy": accuracy}

__all__ = ["METRICS", "accuracy"]
