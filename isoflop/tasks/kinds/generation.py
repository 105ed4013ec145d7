"""Generation: an example has one text or two, and its label is the text to write."""

from collections.abc import Mapping, Sequence

from isoflop.data.dataset import Example
from isoflop.metrics import Metric
from isoflop.metrics.official import SQUAD_METRICS
from isoflop.metrics.text import TEXT_METRICS
from isoflop.tasks.kinds.base import Kind


class GenerationKind(Kind):
    """It has no head. `TextToText` has the rows and the loss of every task that is written."""

    name = "generation"
    has_head = False
    longest_answer = 256
    table_labels = "text"
    table_metrics = ("bleu", "em", "f1", "rouge1", "rouge2", "rougeLsum")

    def vocabulary_texts(self, example: Example) -> Sequence[str]:
        return [*example.texts, *filter(None, example.labels)]

    def metrics(self, labels: Sequence[str]) -> Mapping[str, Metric]:
        return TEXT_METRICS | SQUAD_METRICS
