"""Tagging: an example's texts are words. Each has a label, or None if it is not scored."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from isoflop.data.dataset import Declaration, Example
from isoflop.data.rows.examples import (
    UNLABELLED,
    ExampleRows,
    Fields,
    HeadRows,
    joined_columns,
    padded,
)
from isoflop.data.rows.framing import Framing
from isoflop.data.rows.truncation import split_between_words
from isoflop.data.store import Record
from isoflop.data.token_ids import TokenIds
from isoflop.data.vocabulary import Vocabulary
from isoflop.metrics import Metric
from isoflop.metrics.labels import (
    word_accuracy,
)
from isoflop.models import KeyStream, Transformer, TransformerConfig
from isoflop.models.heads import LabelHead
from isoflop.models.randomness import dropout
from isoflop.objectives.base import Batch, Outcome
from isoflop.objectives.downstream.base import PredictedRow, framing_of
from isoflop.objectives.downstream.head import (
    LABEL_HEAD,
    TEXT_COLUMNS,
    Head,
    label_outcome,
)
from isoflop.tasks.kinds.base import (
    HeadContext,
    Kind,
    Reference,
    label_ids,
    word_fields,
)
from isoflop.tasks.prompts import Prompt

_NO_TAG = "_"


class TaggingKind(Kind):
    name = "tagging"
    as_text = False

    def record(self, task: Declaration, example: Example, vocabulary: Vocabulary) -> Record:
        return word_fields(example.texts, vocabulary) | {"labels": label_ids(task, example)}

    def text(self, task: Declaration, example: Example) -> tuple[str, str]:
        tags = " ".join(label or _NO_TAG for label in example.labels)
        return super().text(
            task, example._replace(texts=tuple(self.passages(example)), labels=(tags,))
        )

    def reference(self, task: Declaration, example: Example) -> dict[str, Any]:
        return {"target": example.known_labels, **example.about}

    def passages(self, example: Example) -> Sequence[str]:
        return [" ".join(example.texts)]

    def head(self, context: HeadContext) -> Head:
        return Tagging(labels=context.store.about["labels"], **context.common)

    def read_text(
        self, text: str, reference: Reference, labels: Sequence[str], vocabulary: Vocabulary
    ) -> Any:
        """Only a seqio Task has tags written, and it adds its "targets" to the reference."""
        pairs = zip(text.split(), reference["targets"].split(), strict=False)
        return [guess for guess, tag in pairs if tag != _NO_TAG]

    def example_of(self, prompt: Prompt, head: Head) -> Example:
        assert isinstance(head, Tagging)
        words = tuple(prompt.texts.split()) if isinstance(prompt.texts, str) else prompt.texts
        # Only a word with a label is tagged, and any label will do.
        scored = prompt.example.labels if prompt.example else words
        return Example(words, tuple(label and head.labels[0] for label in scored))

    def metrics(self, labels: Sequence[str]) -> Mapping[str, Metric]:
        return {"accuracy": word_accuracy}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tagging(Head):
    """A label on each word's first piece."""

    kind = "tagging"
    label_shape = (1,)
    token_columns = TEXT_COLUMNS | {"labels"}

    labels: tuple[str, ...]

    def rows(self, store: Fields, model: TransformerConfig, ids: TokenIds) -> ExampleRows:
        return word_rows(store, framing_of(model, ids), self.input_length)

    def logits(self, model: Transformer, batch: Batch) -> Float[Array, "batch length labels"]:
        states = dropout(self.states(model, batch), model.config.dropout_rate, model.random)
        return LabelHead(len(self.labels), name=LABEL_HEAD)(states)

    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        present = batch["length"][:, None] > 0
        return label_outcome(self.logits(model, batch), batch["labels"], present)

    def predict(self, model: Transformer, batch: Batch, random: KeyStream) -> Mapping[str, Array]:
        return {"best": self.logits(model, batch).argmax(axis=-1)}

    def read(
        self, rows: Sequence[PredictedRow], reference: Any, vocabulary: Vocabulary
    ) -> list[str]:
        return [self.labels[n] for row in rows for n in row["best"][row["labels"] != UNLABELLED]]


def word_rows(store: Fields, framing: Framing, max_length: int) -> HeadRows:
    """A label on each word's first piece. A long example takes several rows, and loses no word."""
    room, shift = framing.room(max_length), len(framing.opening)
    rows, labels, example_ids = [], [], []
    fields = store["first"], store["word_starts"], store["labels"]
    for example, (pieces, starts, word_labels) in enumerate(zip(*fields, strict=True)):
        by_piece = np.full(len(pieces), UNLABELLED)
        by_piece[starts] = word_labels
        for start, stop in split_between_words(starts, len(pieces), room):
            rows.append(framing.join(pieces[start:stop]))
            labels.append([UNLABELLED] * shift + [*by_piece[start:stop], UNLABELLED])
            example_ids.append(example)
    columns = joined_columns(rows, framing, max_length)
    columns["labels"] = padded(labels, UNLABELLED, columns["tokens"].shape[1])
    return HeadRows(columns, example_ids, np.zeros(len(fields[0]), int))
