"""Objectives that learn a labelled task: a fine-tuned head, a frozen probe, or label text."""

import abc
import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from isoflop.data import examples
from isoflop.data.examples import UNLABELLED, ExampleRows, Fields, Framing
from isoflop.data.token_ids import TokenIds
from isoflop.data.vocabulary import Vocabulary
from isoflop.models import KeyStream, Transformer, TransformerConfig
from isoflop.models.decoding import Greedy, generate
from isoflop.models.heads import LabelHead, LayerMix, Pooler
from isoflop.models.randomness import dropout
from isoflop.objectives.base import Batch, Objective, Outcome, real_positions
from isoflop.objectives.losses import accuracy, cross_entropy

LABEL_HEAD = "label_head"


@dataclasses.dataclass(frozen=True)
class DownstreamObjective(Objective):
    """An objective whose predictions can be scored.

    Attributes:
        labels: the names of the task's labels.
        input_length: inputs are cut to this many tokens.
    """

    labels: tuple[str, ...]
    input_length: int

    @abc.abstractmethod
    def rows(self, store: Fields, model: TransformerConfig, ids: TokenIds) -> ExampleRows:
        """The store's examples as this objective reads them."""

    @abc.abstractmethod
    def predict(
        self, model: Transformer, batch: Batch, random: KeyStream
    ) -> Int[Array, "batch ..."]:
        """Runs inside a compiled function."""

    @abc.abstractmethod
    def read(self, predicted: np.ndarray, row: Batch, vocabulary: Vocabulary) -> list[str]:
        """One row's prediction as label names: one, or one for each labelled word."""


@dataclasses.dataclass(frozen=True)
class LabelObjective(DownstreamObjective):
    """Predicts labels from states: one for each example, or one for each word."""

    per_word: bool = False

    @abc.abstractmethod
    def features(self, model: Transformer, batch: Batch) -> Float[Array, "... hidden"]:
        """What the classifier reads."""

    def rows(self, store: Fields, model: TransformerConfig, ids: TokenIds) -> ExampleRows:
        # Text is framed as the architecture's pretraining framed it.
        framing = Framing.t5(ids) if model.has_decoder else Framing.bert(ids)
        build = examples.word_rows if self.per_word else examples.segment_rows
        return build(store, framing, self.input_length)

    def logits(self, model: Transformer, batch: Batch) -> Float[Array, "... labels"]:
        return LabelHead(len(self.labels), name=LABEL_HEAD)(self.features(model, batch))

    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        logits, labels = self.logits(model, batch), batch["labels"]
        present = batch["length"] > 0
        counted = (labels != UNLABELLED) & (present[:, None] if self.per_word else present)
        return Outcome(
            losses={"label_loss": cross_entropy(logits, labels, counted)},
            metrics={"label_accuracy": accuracy(logits, labels, counted)},
        )

    def predict(
        self, model: Transformer, batch: Batch, random: KeyStream
    ) -> Int[Array, "batch ..."]:
        return self.logits(model, batch).argmax(axis=-1)

    def read(self, predicted: np.ndarray, row: Batch, vocabulary: Vocabulary) -> list[str]:
        return [self.labels[label] for label in predicted[row["labels"] != UNLABELLED]]


@dataclasses.dataclass(frozen=True)
class TunedHead(LabelObjective):
    """A classifier on [CLS] or on each word, trained with the whole model."""

    def features(self, model: Transformer, batch: Batch) -> Float[Array, "... hidden"]:
        states = model.encode(batch["tokens"], batch["length"], batch.get("segments")).final
        if not self.per_word:
            states = states[:, 0]
            states = Pooler(model.config, name="pooler")(states) if model.config.pooler else states
        return dropout(states, model.config.dropout_rate, model.random)


@dataclasses.dataclass(frozen=True)
class Probe(LabelObjective):
    """A classifier on a learned mix of a frozen model's layers, averaged over the example."""

    trains_backbone: ClassVar[bool] = False

    def features(self, model: Transformer, batch: Batch) -> Float[Array, "... hidden"]:
        by_layer = model.encode(batch["tokens"], batch["length"], batch.get("segments")).by_layer
        states = LayerMix(name="layer_mix")(jax.lax.stop_gradient(by_layer))
        if self.per_word:
            return states
        real = real_positions(batch["length"], states.shape[1])
        return (states * real[..., None]).sum(axis=1) / jnp.maximum(batch["length"], 1)[:, None]


@dataclasses.dataclass(frozen=True)
class LabelText(DownstreamObjective):
    """T5's way: the decoder writes the label's name. Any other text is a wrong answer.

        inputs   sst2 sentence: a warm and funny film [EOS]
        targets  positive [EOS]

    Attributes:
        target_length: the most tokens that are generated.
    """

    stacks = ("encoder_decoder", "decoder")

    target_length: int = 8
    z_loss: float = 1e-4

    def rows(self, store: Fields, model: TransformerConfig, ids: TokenIds) -> ExampleRows:
        return examples.text_rows(store, ids, self.input_length, self.target_length)

    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        length, targets = batch["length"], batch["targets"]
        counted = real_positions(batch["target_length"], targets.shape[1]) & (length > 0)[:, None]
        logits = model.target_logits(batch["tokens"], length, targets)
        return Outcome(
            losses={"text_loss": cross_entropy(logits, targets, counted, self.z_loss)},
            metrics={"text_accuracy": accuracy(logits, targets, counted)},
        )

    def predict(
        self, model: Transformer, batch: Batch, random: KeyStream
    ) -> Int[Array, "batch ..."]:
        inputs, length = batch["tokens"], batch["length"]
        return generate([model], inputs, length, self.target_length, Greedy(), random.next()).tokens

    def read(self, predicted: np.ndarray, row: Batch, vocabulary: Vocabulary) -> list[str]:
        text = vocabulary.decode(predicted[predicted != vocabulary.ids.eos])
        # Tokenising may respell a name, as it does "…" or a double space.
        respelt = map(vocabulary.decode, vocabulary.encode(self.labels))
        return [dict(zip(respelt, self.labels, strict=True)).get(text, text)]
