"""T5's way to learn any task: a decoder writes the answer."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from isoflop.data.rows.examples import Fields
from isoflop.data.rows.named_fields import FieldNames, FieldTruncator, Truncation
from isoflop.data.rows.text_to_text import TextRows
from isoflop.data.store import TokenStore
from isoflop.data.token_ids import TokenIds
from isoflop.data.vocabulary import Vocabulary
from isoflop.models import KeyStream, Transformer, TransformerConfig
from isoflop.models.decoding import Greedy, Strategy, generate, target_log_probabilities
from isoflop.models.transformer import Packing
from isoflop.objectives.base import Batch, Outcome, real_positions
from isoflop.objectives.denoising import Denoising
from isoflop.objectives.downstream.base import DownstreamObjective, PredictedRow, framing_of
from isoflop.objectives.losses import accuracy, cross_entropy
from isoflop.settings import revised

_GREEDY = Greedy()


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextToText(DownstreamObjective):
    """Learns rows of inputs and targets, which may be packed.

        inputs   sst2 sentence: a warm and funny film [EOS]
        targets  positive [EOS]

    Attributes:
        target_length: targets are cut to so many tokens, and no more are generated.
        corruption: makes inputs and targets of the rows of a mixture that come without any.
        truncation: what inputs that are too long lose: the end of their longest field, or their
            own end, as in T5.
        field_names: for each task whose fields are not named as T5's, their names.
    """

    stacks = ("encoder_decoder", "decoder")

    target_length: int
    z_loss: float = 1e-4
    label_smoothing: float = 0.0
    decoding: Strategy = _GREEDY
    corruption: Denoising | None = None
    truncation: Truncation = revised("longest_field", released="end")
    field_names: tuple[FieldNames, ...] = ()

    def truncator(self, vocabulary: Vocabulary) -> FieldTruncator | None:
        return None if self.truncation == "end" else FieldTruncator(vocabulary, self.field_names)

    def rows(self, store: Fields, model: TransformerConfig, ids: TokenIds) -> TextRows:
        framing = framing_of(model, ids)
        truncator = None
        if isinstance(store, TokenStore):
            truncator = self.truncator(Vocabulary.load(store.folder))
        return TextRows(store, framing, ids.eos, self.input_length, self.target_length, truncator)

    def padded_columns(self, columns: Collection[str]) -> frozenset[str]:
        are_full = self.corruption or "input_segment_ids" in columns
        return frozenset() if are_full else frozenset({"tokens"})

    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        if self.corruption:
            batch = self._with_text_corrupted(self.corruption, batch, model.ids, random)
        length, targets = batch["length"], batch["targets"]
        counted = real_positions(batch["target_length"], targets.shape[1]) & (length > 0)[:, None]
        packed = "input_segment_ids" in batch
        packing = (
            Packing(batch["input_segment_ids"], batch["target_segment_ids"]) if packed else None
        )
        logits = model.target_logits(batch["tokens"], length, targets, packing)
        loss = cross_entropy(logits, targets, counted, self.z_loss, self.label_smoothing)
        return Outcome(
            losses={"text_loss": loss},
            metrics={"text_accuracy": accuracy(logits, targets, counted)},
        )

    def predict(self, model: Transformer, batch: Batch, random: KeyStream) -> Mapping[str, Array]:
        inputs, length, targets = batch["tokens"], batch["length"], batch["targets"]
        each = target_log_probabilities([model], inputs, length, targets)
        real = real_positions(batch["target_length"], targets.shape[1])
        written = generate(
            [model], inputs, length, self.target_length, self.decoding, random.next()
        )
        return {"written": written.tokens, "target_score": each.sum(axis=1, where=real)}

    def read(self, rows: Sequence[PredictedRow], reference: Any, vocabulary: Vocabulary) -> str:
        written = rows[0]["written"]
        return vocabulary.decode(written[written != vocabulary.ids.eos])

    def _with_text_corrupted(
        self, corruption: Denoising, batch: Batch, ids: TokenIds, random: KeyStream
    ) -> Batch:
        window = corruption.window(self.input_length)
        text = {"tokens": batch["tokens"][:, :window], "length": batch["length"].clip(max=window)}
        spans = corruption.corrupt(text, ids, random)
        made = {
            "tokens": spans.inputs,
            "length": spans.input_mask.sum(axis=1),
            "targets": spans.targets,
            "target_length": spans.target_mask.sum(axis=1),
            "input_segment_ids": spans.input_mask,
            "target_segment_ids": spans.target_mask,
        }
        given = {**batch, "tokens": batch["tokens"][:, : self.input_length]}
        is_text, chosen = batch["target_length"] == 0, {}
        for name, column in given.items():
            wide = jnp.zeros_like(column).at[tuple(map(slice, made[name].shape))].set(made[name])
            chosen[name] = jax.vmap(jnp.where)(is_text, wide, column)
        return chosen
