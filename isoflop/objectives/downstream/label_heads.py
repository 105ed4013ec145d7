"""Heads that label a text, each of its words, or one of several choices."""

import abc
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from isoflop.data.rows import examples, questions
from isoflop.data.rows.examples import UNLABELLED, ExampleRows, Fields, HeadRows
from isoflop.data.token_ids import TokenIds
from isoflop.data.vocabulary import Vocabulary
from isoflop.models import KeyStream, Transformer, TransformerConfig
from isoflop.models.heads import LabelHead, LayerMix, Pooler
from isoflop.models.layers import States
from isoflop.models.randomness import dropout
from isoflop.objectives.base import Batch, Outcome, real_positions
from isoflop.objectives.downstream.base import Answered, DownstreamObjective, framing_of
from isoflop.objectives.losses import accuracy, cross_entropy, mean

LABEL_HEAD = "label_head"
TEXT_COLUMNS = frozenset({"tokens", "segments"})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Head(DownstreamObjective):
    """Reads a tuned model's last layer, or as a probe a learned mix of a frozen model's layers.

    Attributes:
        kind: of the tasks that it answers.
        by_token: the columns that have an entry for each token of a row, if the head gives the
            same with less padding.
    """

    kind: ClassVar[str]
    by_token: ClassVar[frozenset[str]] = frozenset()

    @abc.abstractmethod
    def logits(self, model: Transformer, batch: Batch) -> Float[Array, "batch ..."]: ...

    def predict(self, model: Transformer, batch: Batch, random: KeyStream) -> Mapping[str, Array]:
        return {"logits": self.logits(model, batch)}

    def padded_columns(self, columns: Collection[str]) -> frozenset[str]:
        return self.by_token

    def states(self, model: Transformer, batch: Batch) -> States:
        read = model.encode(batch["tokens"], batch["length"], batch.get("segments"))
        if self.method == "probe":
            return LayerMix(name="layer_mix")(jax.lax.stop_gradient(read.by_layer))
        return read.final

    def pooled(self, model: Transformer, batch: Batch) -> Float[Array, "batch hidden"]:
        """[CLS] if the model has one and may learn to use it, or else the mean over the text."""
        config, states, length = model.config, self.states(model, batch), batch["length"]
        if config.reads_cls and self.method != "probe":
            x = Pooler(config, name="pooler")(states[:, 0]) if config.pooler else states[:, 0]
        else:
            real = real_positions(length, states.shape[1])
            x = (states * real[..., None]).sum(axis=1) / jnp.maximum(length, 1)[:, None]
        return dropout(x, config.dropout_rate, model.random)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OfSegments(Head):
    by_token = TEXT_COLUMNS

    def rows(
        self, store: Fields, model: TransformerConfig, ids: TokenIds, swap: bool = False
    ) -> HeadRows:
        return examples.segment_rows(store, framing_of(model, ids), self.input_length, swap)

    def outputs(self, count: int, model: Transformer, batch: Batch) -> Float[Array, "batch count"]:
        """The head starts as BERT's does. From zero, a short run falls 3 points short on STS-B."""
        std = None if self.method == "probe" else model.config.weight_std
        return LabelHead(count, std, name=LABEL_HEAD)(self.pooled(model, batch))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classification(_OfSegments):
    kind = "classification"

    labels: tuple[str, ...]

    def logits(self, model: Transformer, batch: Batch) -> Float[Array, "batch labels"]:
        return self.outputs(len(self.labels), model, batch)

    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        return _label_outcome(self.logits(model, batch), batch["labels"], batch["length"] > 0)

    def read(self, rows: Sequence[Answered], reference: Any, vocabulary: Vocabulary) -> str:
        return self.labels[rows[0]["logits"].argmax()]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regression(_OfSegments):
    """Squared error. The store holds each number as the bits of a float32."""

    kind = "regression"

    def logits(self, model: Transformer, batch: Batch) -> Float[Array, "batch 1"]:
        return self.outputs(1, model, batch)

    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        error = self.logits(model, batch)[:, 0] - batch["labels"].view(jnp.float32)
        return Outcome(losses={"squared_error": mean(error**2, batch["length"] > 0)})

    def read(self, rows: Sequence[Answered], reference: Any, vocabulary: Vocabulary) -> float:
        return float(rows[0]["logits"][0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tagging(Head):
    """A label on each word's first piece."""

    kind = "tagging"
    by_token = TEXT_COLUMNS | {"labels"}

    labels: tuple[str, ...]

    def rows(self, store: Fields, model: TransformerConfig, ids: TokenIds) -> ExampleRows:
        return examples.word_rows(store, framing_of(model, ids), self.input_length)

    def logits(self, model: Transformer, batch: Batch) -> Float[Array, "batch length labels"]:
        states = dropout(self.states(model, batch), model.config.dropout_rate, model.random)
        return LabelHead(len(self.labels), name=LABEL_HEAD)(states)

    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        present = batch["length"][:, None] > 0
        return _label_outcome(self.logits(model, batch), batch["labels"], present)

    def predict(self, model: Transformer, batch: Batch, random: KeyStream) -> Mapping[str, Array]:
        return {"best": self.logits(model, batch).argmax(axis=-1)}

    def read(self, rows: Sequence[Answered], reference: Any, vocabulary: Vocabulary) -> list[str]:
        return [self.labels[n] for row in rows for n in row["best"][row["labels"] != UNLABELLED]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultipleChoice(Head):
    """Scores the text beside each choice. The loss is that of picking any right one."""

    kind = "multiple_choice"

    def rows(self, store: Fields, model: TransformerConfig, ids: TokenIds) -> HeadRows:
        return questions.choice_rows(store, framing_of(model, ids), self.input_length)

    def logits(self, model: Transformer, batch: Batch) -> Float[Array, "batch choices"]:
        columns = batch["tokens"], batch["choice_length"], batch["segments"]
        flat = (column.reshape(-1, *column.shape[2:]) for column in columns)
        pairs = dict(zip(("tokens", "length", "segments"), flat, strict=True))
        scores = LabelHead(1, name=LABEL_HEAD)(self.pooled(model, pairs))
        return jnp.where(batch["choices"] >= 0, scores.reshape(batch["choices"].shape), -1e9)

    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        logits, right = self.logits(model, batch), batch["labels"] > 0
        counted = (batch["length"] > 0) & right.any(axis=1)
        loss = jax.nn.logsumexp(logits, 1) - jax.nn.logsumexp(jnp.where(right, logits, -1e9), 1)
        picked = right[jnp.arange(len(right)), logits.argmax(axis=1)]
        return Outcome(
            losses={"choice_loss": mean(loss, counted)},
            metrics={"choice_accuracy": mean(picked, counted)},
        )

    def read(self, rows: Sequence[Answered], reference: Any, vocabulary: Vocabulary) -> str:
        # A right choice is in every row, so it must not win by coming first, or by coming often.
        scores = np.full(len(reference["choices"]) + 1, -np.inf)
        for row in rows:
            scores[row["choices"]] = row["logits"]
        return reference["choices"][scores[:-1].argmax()]


def _label_outcome(logits: Array, labels: Array, present: Array) -> Outcome:
    counted = (labels != UNLABELLED) & present
    return Outcome(
        losses={"label_loss": cross_entropy(logits, labels, counted)},
        metrics={"label_accuracy": accuracy(logits, labels, counted)},
    )
