"""Functions of targets and predictions. Scores run from 0 to 100."""

from isoflop.metrics.metric import Metric

__all__ = ["Metric"]
