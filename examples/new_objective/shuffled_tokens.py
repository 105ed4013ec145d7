"""A new objective, outside the package: some tokens change places, and the model finds them."""

import dataclasses

import gin
import jax
import jax.numpy as jnp

from isoflop.models import KeyStream, TokenHead, Transformer
from isoflop.objectives import (
    Batch,
    Outcome,
    PretrainingObjective,
    Shown,
    binary_cross_entropy,
    corruption,
    positions,
)


@gin.register
@dataclasses.dataclass(frozen=True)
class ShuffledTokenDetection(PretrainingObjective):
    """Each chosen token moves to the place of the next chosen one.

    text     [CLS] the cook salted the soup and served it   cold [SEP]
    inputs   [CLS] the it   salted the cook and served soup cold [SEP]
    """

    stacks = ("encoder",)

    noise_density: float = 0.15

    def window(self, input_length: int) -> int:
        return input_length - 2  # Room for [CLS] and [SEP].

    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        text = corruption.frame(batch, model.ids)
        chosen = random.map(
            lambda key, words: positions.scattered(key, words, self.noise_density), text.text
        )
        slots = corruption.Slots.of(chosen, text.tokens.shape[1])
        previous = (jnp.arange(slots.positions.shape[1]) - 1) % chosen.sum(axis=1, keepdims=True)
        inputs = slots.put(text.tokens, jax.vmap(jnp.take)(slots.take(text.tokens), previous))

        states = model.encode(inputs, text.length).final
        logits = TokenHead(model.config, name="shuffle_head")(states)

        moved = inputs != text.tokens
        return Outcome(
            losses={"shuffle_loss": binary_cross_entropy(logits, moved, text.real)},
            shown={
                "text": Shown(text.tokens, text.real, moved),
                "inputs": Shown(inputs, text.real, moved),
            },
        )
