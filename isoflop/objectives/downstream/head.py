"""What heads have in common. Each kind of task defines its own, in tasks/kinds."""

import abc
import dataclasses
from collections.abc import Collection, Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from isoflop.data.rows import examples
from isoflop.data.rows.examples import UNLABELLED, Fields, HeadRows
from isoflop.data.token_ids import TokenIds
from isoflop.models import KeyStream, Transformer, TransformerConfig
from isoflop.models.heads import LabelHead, LayerMix, Pooler
from isoflop.models.layers import States
from isoflop.models.randomness import dropout
from isoflop.objectives.base import Batch, Outcome, real_positions
from isoflop.objectives.downstream.base import DownstreamObjective, framing_of
from isoflop.objectives.losses import accuracy, cross_entropy

LABEL_HEAD = "label_head"
TEXT_COLUMNS = frozenset({"tokens", "segments"})
_BERTS_STD = 0.02


@dataclasses.dataclass(frozen=True, kw_only=True)
class Head(DownstreamObjective):
    """Layers on top of the backbone that answer one kind of task.

    They read the last layer, or in a probe a learned mix of the frozen model's layers.

    Attributes:
        kind: the name of that kind.
        label_shape: of one row's "labels", with 1 for an axis of any length.
        token_columns: the columns that have an entry for each token of a row, if the head gives the
            same with less padding.
    """

    kind: ClassVar[str]
    label_shape: ClassVar[tuple[int, ...]] = ()
    token_columns: ClassVar[frozenset[str]] = frozenset()

    @abc.abstractmethod
    def logits(self, model: Transformer, batch: Batch) -> Float[Array, "batch ..."]: ...

    def predict(self, model: Transformer, batch: Batch, random: KeyStream) -> Mapping[str, Array]:
        return {"logits": self.logits(model, batch)}

    def padded_columns(self, columns: Collection[str]) -> frozenset[str]:
        return self.token_columns

    def states(self, model: Transformer, batch: Batch) -> States:
        read = model.encode(batch["tokens"], batch["length"], batch.get("segments"))
        if self.method == "probe":
            return LayerMix(name="layer_mix")(jax.lax.stop_gradient(read.by_layer))
        return read.final

    def pooled(self, model: Transformer, batch: Batch) -> Float[Array, "batch hidden"]:
        """The mean over the text, or [CLS] if the model pools so and may learn to use it."""
        config, states, length = model.config, self.states(model, batch), batch["length"]
        if config.reads_cls and config.pooler != "mean" and self.method != "probe":
            x = Pooler(config, name="pooler")(states[:, 0]) if config.pooler else states[:, 0]
        else:
            real = real_positions(length, states.shape[1])
            x = (states * real[..., None]).sum(axis=1) / jnp.maximum(length, 1)[:, None]
        return dropout(x, config.dropout_rate, model.random)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PooledHead(Head):
    """A head on one vector for the whole text, or pair of texts."""

    token_columns = TEXT_COLUMNS

    def rows(
        self, store: Fields, model: TransformerConfig, ids: TokenIds, swap: bool = False
    ) -> HeadRows:
        return examples.segment_rows(store, framing_of(model, ids), self.input_length, swap)

    def outputs(self, count: int, model: Transformer, batch: Batch) -> Float[Array, "batch count"]:
        """The head starts as BERT's does. From zero, a short run falls 3 points short on STS-B."""
        std = _BERTS_STD if model.config.pooler == "mean" else model.config.weight_std
        std = None if self.method == "probe" else std
        return LabelHead(count, std, name=LABEL_HEAD)(self.pooled(model, batch))


def label_outcome(logits: Array, labels: Array, present: Array) -> Outcome:
    """Cross-entropy and accuracy, over the labels that are `present` and not UNLABELLED."""
    counted = (labels != UNLABELLED) & present
    return Outcome(
        losses={"label_loss": cross_entropy(logits, labels, counted)},
        metrics={"label_accuracy": accuracy(logits, labels, counted)},
    )
