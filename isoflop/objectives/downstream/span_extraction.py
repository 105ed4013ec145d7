"""Answers a question by pointing at a span of its context, as ELECTRA does for SQuAD."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from isoflop.data.rows import questions
from isoflop.data.rows.examples import Fields, HeadRows
from isoflop.data.token_ids import TokenIds
from isoflop.data.vocabulary import Vocabulary
from isoflop.models import KeyStream, TokenHead, Transformer, TransformerConfig
from isoflop.models.heads import EndHead, LabelHead
from isoflop.models.layers import States
from isoflop.models.stack import Mask
from isoflop.objectives.base import Batch, Outcome
from isoflop.objectives.downstream.base import Answered, framing_of
from isoflop.objectives.downstream.label_heads import LABEL_HEAD, TEXT_COLUMNS, Head
from isoflop.objectives.losses import binary_cross_entropy, cross_entropy

_HIDDEN = -1e9


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpanExtraction(Head):
    """A window without the answer points at its first token.

    Attributes:
        joint: predict the end from the start. BERT predicts them apart.
        answerability: also learn whether a window has an answer. If none has, there is none.
        overlap: how many tokens neighbouring windows share.
        starts_tried: the best so many starts are each given their best end.
    """

    kind = "span"
    by_token = TEXT_COLUMNS

    joint: bool = True
    answerability: bool = False
    overlap: int = 128
    starts_tried: int = 20
    longest_answer: int = 30

    def check(self) -> None:
        self.require_positive("starts_tried", "longest_answer")
        self.require("overlap", self.overlap >= 0, "at least 0")

    def rows(self, store: Fields, model: TransformerConfig, ids: TokenIds) -> HeadRows:
        framing = framing_of(model, ids)
        return questions.span_rows(store, framing, self.input_length, self.overlap)

    def logits(self, model: Transformer, batch: Batch) -> Float[Array, "batch length 2"]:
        return self._pointers(self.states(model, batch))

    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        (first, last), present = batch["labels"].T, batch["length"] > 0
        states, allowed = self.states(model, batch), _in_context(batch).at[:, 0].set(True)
        pointers = self._pointers(states)
        starts = jnp.where(allowed, pointers[..., 0], _HIDDEN)
        ends = self._ends(model.config, states, pointers, first[:, None])[:, 0]
        losses = {
            "start_loss": cross_entropy(starts, first, present),
            "end_loss": cross_entropy(jnp.where(allowed, ends, _HIDDEN), last, present),
        }
        if self.answerability:
            logits = self._answerable(model.config, states, starts)
            losses["answerable_loss"] = binary_cross_entropy(logits, last > 0, present)
        return Outcome(losses, coefficients=dict.fromkeys(losses, 0.5))

    def predict(self, model: Transformer, batch: Batch, random: KeyStream) -> Mapping[str, Array]:
        states, context = self.states(model, batch), _in_context(batch)
        pointers, allowed = self._pointers(states), context.at[:, 0].set(True)
        starts = jnp.where(allowed, pointers[..., 0], _HIDDEN)
        # Joint scores are log probabilities. BERT's are bare logits.
        scale = jax.nn.log_softmax if self.joint else jnp.asarray
        tried = min(self.starts_tried, starts.shape[1])
        start_score, start = jax.lax.top_k(jnp.where(context, scale(starts), _HIDDEN), tried)
        ends = self._ends(model.config, states, pointers, start)
        scores = start_score[..., None] + scale(jnp.where(allowed[:, None], ends, _HIDDEN))
        extent = jnp.arange(starts.shape[1]) - start[..., None]
        possible = context[:, None] & (extent >= 0) & (extent < self.longest_answer)
        scores = jnp.where(possible, scores, -jnp.inf).reshape(len(starts), -1)
        which, end = jnp.divmod(scores.argmax(axis=1), starts.shape[1])
        found = {"start": start[jnp.arange(len(end)), which], "end": end, "score": scores.max(1)}
        if self.answerability:
            found["answerable"] = self._answerable(model.config, states, starts)
        return found

    def read(self, rows: Sequence[Answered], reference: Any, vocabulary: Vocabulary) -> str:
        best = max(rows, key=lambda row: row["score"].item())
        unanswered = self.answerability and all(row["answerable"] < 0 for row in rows)
        if unanswered or best["context"][0] == best["context"][1]:
            return ""
        first, last = (best[end] - best["context"][0] + best["skipped"] for end in ("start", "end"))
        _, offsets = vocabulary.encode_with_offsets(reference["context"])
        return reference["context"][offsets[first][0] : offsets[last][1]].strip()

    def _pointers(self, states: States) -> Float[Array, "batch length pointers"]:
        return LabelHead(1 if self.joint else 2, name=LABEL_HEAD)(states)

    def _ends(
        self, config: TransformerConfig, states: States, pointers: Array, starts: Array
    ) -> Float[Array, "batch #starts length"]:
        if not self.joint:
            return pointers[:, None, :, 1]
        at_start = states[jnp.arange(len(states))[:, None], starts]
        return EndHead(config, name="end_head")(states, at_start)

    def _answerable(
        self, config: TransformerConfig, states: States, starts: Float[Array, "batch length"]
    ) -> Float[Array, " batch"]:
        expected = (jax.nn.softmax(starts)[..., None] * states).sum(axis=1)
        both = jnp.concatenate([states[:, 0], expected], axis=-1)
        return TokenHead(config, name="answerable_head")(both[:, None])[:, 0]


def _in_context(batch: Batch) -> Mask:
    place = jnp.arange(batch["tokens"].shape[1])
    return (place >= batch["context"][:, :1]) & (place < batch["context"][:, 1:])
