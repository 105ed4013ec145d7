"""What happens to the chosen positions of a batch. Which they are is in positions.py."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from isoflop.data.token_ids import TokenIds
from isoflop.models import KeyStream
from isoflop.models.attention import Lengths
from isoflop.models.embeddings import Tokens
from isoflop.models.stack import Mask
from isoflop.objectives.base import Batch, real_positions


class Framed(NamedTuple):
    """Text as an encoder reads it. `text` is `real` without [CLS] and [SEP]."""

    tokens: Tokens
    real: Mask
    text: Mask
    segments: Tokens

    @property
    def length(self) -> Lengths:
        return self.real.sum(axis=1)


class Slots(NamedTuple):
    """The chosen positions of each row, in order, in a fixed number of slots."""

    positions: Int[Array, "batch slots"]
    filled: Mask

    @classmethod
    def of(cls, chosen: Mask, slots: int) -> "Slots":
        rank = jnp.cumsum(chosen, axis=1)
        index = (rank[:, None, :] <= jnp.arange(slots)[:, None]).sum(axis=-1)
        return cls(jnp.minimum(index, chosen.shape[1] - 1), real_positions(rank[:, -1], slots))

    def take(self, x: Shaped[Array, "batch length *rest"]) -> Shaped[Array, "batch slots *rest"]:
        return jax.vmap(lambda row, index: row[index])(x, self.positions)

    def put(self, tokens: Tokens, values: Int[Array, "batch slots"]) -> Tokens:
        index = jnp.where(self.filled, self.positions, tokens.shape[1])
        return tokens.at[jnp.arange(len(tokens))[:, None], index].set(values, mode="drop")


def frame(batch: Batch, ids: TokenIds, two_segments: bool = False) -> Framed:
    """Gives "[CLS] text [SEP]", or "[CLS] first half [SEP] second half [SEP]"."""
    tokens, length = batch["tokens"], batch["length"][:, None]
    place = jnp.arange(tokens.shape[1] + 2 + two_segments)
    last = length + 1 + two_segments
    middle = (length + 1) // 2 + 1 if two_segments else last
    real = (place <= last) & (length > 0)
    text = real & (place != 0) & (place != middle) & (place != last)
    second = (place > middle) & real
    moved = jnp.take_along_axis(tokens, jnp.maximum(place - 1 - second, 0), axis=1, mode="clip")
    special = jnp.where(real, jnp.where(place == 0, ids.cls, ids.sep), ids.pad)
    return Framed(jnp.where(text, moved, special), real, text, second.astype(jnp.int32))


def mask(
    random: KeyStream,
    tokens: Tokens,
    chosen: Mask,
    ids: TokenIds,
    random_share: float = 0.0,
    kept_share: float = 0.0,
) -> Tokens:
    """Chosen tokens become [MASK], but for a share that get a random token and one that stay."""
    shape = tokens.shape[1:]
    draw = random.map(lambda key: jax.random.uniform(key, shape))
    anything = random.map(lambda key: jax.random.randint(key, shape, *ids.ordinary))
    replacement = jnp.where(draw < kept_share + random_share, anything, ids.require_mask())
    return jnp.where(chosen & (draw >= kept_share), replacement, tokens)


def spans_to_sentinels(
    tokens: Tokens, real: Mask, noise: Mask, ids: TokenIds, width: int
) -> tuple[Tokens, Mask]:
    """The text with one sentinel in place of each run of `noise`, then EOS."""
    starts, sentinels = _number_spans(noise, ids)
    return pack(jnp.where(starts, sentinels, tokens), real & (starts | ~noise), ids, width)


def spans_as_targets(tokens: Tokens, noise: Mask, ids: TokenIds, width: int) -> tuple[Tokens, Mask]:
    """Each run of `noise` after the sentinel that stands for it, then EOS."""
    starts, sentinels = _number_spans(noise, ids)

    def interleave(first: Array, second: Array) -> Array:
        return jnp.stack([first, second], axis=-1).reshape(len(tokens), -1)

    return pack(interleave(sentinels, tokens), interleave(starts, noise), ids, width)


def pack(tokens: Tokens, kept: Mask, ids: TokenIds, width: int) -> tuple[Tokens, Mask]:
    """Moves the `kept` tokens to the front of `width` places, and ends them with EOS."""
    slots = Slots.of(kept, width)
    real = real_positions(kept.sum(axis=1) + kept.any(axis=1), width)
    return jnp.where(slots.filled, slots.take(tokens), jnp.where(real, ids.eos, ids.pad)), real


def sample(
    random: KeyStream, logits: Float[Array, "batch slots vocabulary"]
) -> Int[Array, "batch slots"]:
    """Draws from each softmax, at temperature 1. No gradient passes.

    It inverts the cumulative distribution, which takes one random number for each draw where
    the Gumbel trick takes one for each entry of the vocabulary.
    """
    cumulative = jnp.cumsum(jax.nn.softmax(jax.lax.stop_gradient(logits)), axis=-1)
    draw = random.map(lambda key: jax.random.uniform(key, (logits.shape[1], 1)))
    return (cumulative[..., :-1] <= draw * cumulative[..., -1:]).sum(axis=-1)


def _number_spans(noise: Mask, ids: TokenIds) -> tuple[Mask, Tokens]:
    starts = noise & ~jnp.pad(noise[:, :-1], ((0, 0), (1, 0)))
    return starts, ids.first_sentinel + 1 - jnp.cumsum(starts, axis=1)
