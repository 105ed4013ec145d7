"""T5's span corruption (Raffel et al. 2020)."""

import dataclasses
import itertools
from typing import NamedTuple

from isoflop.data.token_ids import TokenIds
from isoflop.models import KeyStream, Transformer
from isoflop.models.embeddings import Tokens
from isoflop.models.stack import Mask
from isoflop.objectives import corruption, positions
from isoflop.objectives.base import Batch, Outcome, PretrainingObjective, Shown, real_positions
from isoflop.objectives.losses import accuracy, cross_entropy


class Spans(NamedTuple):
    real: Mask
    noise: Mask
    inputs: Tokens
    input_mask: Mask
    targets: Tokens
    target_mask: Mask


@dataclasses.dataclass(frozen=True)
class SpanCorruption(PretrainingObjective):
    """Cuts spans out of the text, and has a decoder write them.

        text     the cook salted the soup and served it cold
        inputs   the cook <0> soup and served <1> [EOS]
        targets  <0> salted the <1> it cold [EOS]

    Attributes:
        spans_anywhere: let spans fall anywhere. In T5's code the last one always ends the row.
    """

    stacks = ("encoder_decoder", "decoder")

    noise_density: float = 0.15
    mean_span_length: float = 3.0
    spans_anywhere: bool = False
    z_loss: float = 1e-4

    def check(self) -> None:
        self.require("noise_density", 0 < self.noise_density < 1, "between 0 and 1")
        self.require("mean_span_length", self.mean_span_length >= 1, "at least 1")

    def window(self, input_length: int) -> int:
        return next(n for n in itertools.count() if self.lengths(n + 1)[0] > input_length)

    def lengths(self, window: int) -> tuple[int, int, int]:
        """The lengths of the inputs and targets that `window` tokens give, and their spans."""
        noise, spans = positions.span_counts(window, self.noise_density, self.mean_span_length)
        return int(window - noise + spans + 1), int(noise + spans + 1), int(spans)

    def corrupt(self, batch: Batch, ids: TokenIds, random: KeyStream) -> Spans:
        tokens = batch["tokens"]
        real = real_positions(batch["length"], tokens.shape[1])
        input_length, target_length, num_spans = self.lengths(tokens.shape[1])
        ids.require_sentinels(num_spans)

        noise = random.map(
            lambda key, real: positions.spans(
                key, real, self.noise_density, self.mean_span_length, self.spans_anywhere
            ),
            real,
        )
        inputs = corruption.spans_to_sentinels(tokens, real, noise, ids, input_length)
        targets = corruption.spans_as_targets(tokens, noise, ids, target_length)
        return Spans(real, noise, *inputs, *targets)

    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        tokens, ids = batch["tokens"], model.ids
        real, noise, inputs, input_mask, targets, target_mask = self.corrupt(batch, ids, random)

        logits = model.target_logits(inputs, input_mask.sum(axis=1), targets)

        return Outcome(
            losses={"span_loss": cross_entropy(logits, targets, target_mask, self.z_loss)},
            metrics={"span_accuracy": accuracy(logits, targets, target_mask)},
            shown={
                "text": Shown(tokens, real, noise),
                "inputs": Shown(inputs, input_mask, inputs >= ids.ordinary[1]),
                "targets": Shown(targets, target_mask, targets < ids.ordinary[1]),
            },
        )
