"""ELECTRA's replaced-token detection (Clark et al. 2020)."""

import dataclasses
from collections.abc import Mapping

from isoflop.models import KeyStream, TokenHead, Transformer, TransformerConfig, VocabularyHead
from isoflop.models.stack import Stack
from isoflop.objectives import corruption
from isoflop.objectives.base import Batch, Outcome, Shown
from isoflop.objectives.losses import accuracy, binary_cross_entropy, cross_entropy, mean
from isoflop.objectives.mlm import Masking


@dataclasses.dataclass(frozen=True)
class ReplacedTokenDetection(Masking):
    """A small MLM fills in the masks, and the model says which tokens are not the original.

        text       [CLS] the cook   salted the soup   and served it cold [SEP]
        masked     [CLS] the [MASK] salted the [MASK] and served it cold [SEP]
        inputs     [CLS] the cook   salted the road   and served it cold [SEP]
        replaced     no  no  no     no     no  yes    no  no     no no    no

    The generator has the model's depth, and shares its embeddings.

    Attributes:
        generator_width: the generator's share of the model's width, heads and feed-forward size.
    """

    random_share: float = 0.0
    kept_share: float = 0.15
    generator_width: float = 0.25
    discriminator_weight: float = 50.0

    def check(self) -> None:
        super().check()
        self.require_positive("generator_width", "discriminator_weight")

    def generator_config(self, model: TransformerConfig) -> TransformerConfig:
        def narrowed(size: int) -> int:
            return max(1, round(size * self.generator_width))

        hidden_size, num_heads = narrowed(model.hidden_size), narrowed(model.num_heads)
        return dataclasses.replace(
            model,
            hidden_size=hidden_size,
            num_heads=num_heads,
            head_size=max(1, narrowed(model.num_heads * model.head_width) // num_heads),
            mlp_size=narrowed(model.mlp_size),
            embedding_size=model.embedding_width,
        )

    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        original, masked, chosen, slots = self.corrupt(batch, model.ids, random)
        real, segments = original.real, original.segments

        small = self.generator_config(model.config)
        generator = Stack(small, small.num_layers, model.random, name="generator")
        states = generator(model.embeddings(masked, segments), original.length).final
        guesses = VocabularyHead(small, name="generator_head")(slots.take(states), model.embeddings)
        inputs = slots.put(original.tokens, corruption.sample(random, guesses))

        states = model.encode(inputs, original.length, segments).final
        logits = TokenHead(model.config, name="discriminator_head")(states)

        targets = slots.take(original.tokens)
        replaced = inputs != original.tokens  # A lucky guess counts as original.
        flagged = (logits > 0) & real
        return Outcome(
            losses={
                "generator_loss": cross_entropy(guesses, targets, slots.filled),
                "discriminator_loss": binary_cross_entropy(logits, replaced, real),
            },
            coefficients={"discriminator_loss": self.discriminator_weight},
            metrics={
                "generator_accuracy": accuracy(guesses, targets, slots.filled),
                "replaced_share": mean(replaced, real),
                "precision": mean(replaced, flagged),
                "recall": mean(flagged, replaced),
            },
            shown={
                "text": Shown(original.tokens, real, chosen),
                "masked": Shown(masked, real, chosen),
                "inputs": Shown(inputs, real, replaced),
                "replaced": Shown(inputs, replaced, replaced),
            },
        )

    def diagnose(self, figures: Mapping[str, float]) -> str | None:
        if figures["replaced_share"] == 0 or figures["recall"] >= 0.001:
            return None
        return (
            'the discriminator answers "original" almost everywhere. A short run may not have '
            "begun to learn; in a long one this is collapse, so lower LEARNING_RATE."
        )
