"""BERT's masked language modelling (Devlin et al. 2019)."""

import dataclasses
from typing import NamedTuple

from isoflop.data.token_ids import TokenIds
from isoflop.models import KeyStream, Transformer, VocabularyHead
from isoflop.models.embeddings import Tokens
from isoflop.models.stack import Mask
from isoflop.objectives import corruption, positions
from isoflop.objectives.base import Batch, Outcome, PretrainingObjective, Shown
from isoflop.objectives.losses import accuracy, cross_entropy


class Masked(NamedTuple):
    original: corruption.Framed
    inputs: Tokens
    chosen: Mask
    slots: corruption.Slots


@dataclasses.dataclass(frozen=True)
class Masking(PretrainingObjective):
    """The corruption that MLM and ELECTRA's generator share.

    Attributes:
        noise_density: the share of each row's text that is chosen.
        random_share: the share of chosen tokens that become a random token, not [MASK].
        kept_share: the share of chosen tokens that stay as they are.
        two_segments: put a [SEP] in the middle, so that the second segment's embedding learns.
    """

    stacks = ("encoder",)

    noise_density: float = 0.15
    random_share: float = 0.1
    kept_share: float = 0.1
    two_segments: bool = False

    def check(self) -> None:
        self.require("noise_density", 0 < self.noise_density <= 1, "above 0 and at most 1")
        self.require("random_share", 0 <= self.random_share <= 1, "from 0 to 1")
        self.require(
            "kept_share",
            0 <= self.kept_share <= 1 - self.random_share,
            "from 0 to 1 − random_share",
        )

    def window(self, input_length: int) -> int:
        return input_length - 2 - self.two_segments

    def corrupt(self, batch: Batch, ids: TokenIds, random: KeyStream) -> Masked:
        original = corruption.frame(batch, ids, self.two_segments)
        chosen = random.map(
            lambda key, text: positions.scattered(key, text, self.noise_density), original.text
        )
        inputs = corruption.mask(
            random, original.tokens, chosen, ids, self.random_share, self.kept_share
        )
        most = int(positions.noise_count(batch["tokens"].shape[1], self.noise_density))
        return Masked(original, inputs, chosen, corruption.Slots.of(chosen, most))


@dataclasses.dataclass(frozen=True)
class MaskedLanguageModel(Masking):
    """Hides some tokens, and has an encoder name them.

    text     [CLS] the cook   salted the soup   and served it cold [SEP]
    inputs   [CLS] the [MASK] salted the violin and served it cold [SEP]
    targets            cook              soup
    """

    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        original, inputs, chosen, slots = self.corrupt(batch, model.ids, random)

        states = model.encode(inputs, original.length, original.segments).final
        logits = VocabularyHead(model.config, name="mlm_head")(slots.take(states), model.embeddings)

        targets = slots.take(original.tokens)
        return Outcome(
            losses={"mlm_loss": cross_entropy(logits, targets, slots.filled)},
            metrics={"mlm_accuracy": accuracy(logits, targets, slots.filled)},
            shown={
                "text": Shown(original.tokens, original.real, chosen),
                "inputs": Shown(inputs, original.real, chosen),
                "targets": Shown(targets, slots.filled, slots.filled),
            },
        )
