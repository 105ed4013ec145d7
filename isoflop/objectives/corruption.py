"""What happens to the chosen positions of a batch. Which they are is in positions.py."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from isoflop.data.token_ids import TokenIds
from isoflop.models import KeyStream
from isoflop.models.attention import Lengths
from isoflop.models.embeddings import Tokens
from isoflop.models.stack import Mask
from isoflop.objectives.base import Batch, Mean, real_positions
from isoflop.objectives.losses import mean

_BLOCK = 128


class Framed(NamedTuple):
    """Text as an encoder reads it. `text` is `real` without [CLS] and [SEP]."""

    tokens: Tokens
    real: Mask
    text: Mask
    segments: Tokens
    word_starts: Mask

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
    """Gives "[CLS] text [SEP]", or "[CLS] first [SEP] second [SEP]".

    The first segment is half of the text, unless the batch has a `split`.
    """
    tokens, length = batch["tokens"], batch["length"][:, None]
    place = jnp.arange(tokens.shape[1] + 2 + two_segments)
    last = length + 1 + two_segments
    middle = batch.get("split", (batch["length"] + 1) // 2)[:, None] + 1 if two_segments else last
    real = (place <= last) & (length > 0)
    text = real & (place != 0) & (place != middle) & (place != last)
    second = (place > middle) & real
    source = jnp.maximum(place - 1 - second, 0)
    moved, word_starts = (
        jnp.take_along_axis(column, source, axis=1, mode="clip")
        for column in (tokens, batch.get("word_starts", jnp.ones(tokens.shape, bool)))
    )
    special = jnp.where(real, jnp.where(place == 0, ids.cls, ids.sep), ids.pad)
    return Framed(
        jnp.where(text, moved, special), real, text, second.astype(jnp.int32), word_starts
    )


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


def shuffle(random: KeyStream, tokens: Tokens, chosen: Mask) -> Tokens:
    """The chosen tokens change places among themselves, at random."""
    draw = random.map(lambda key: jax.random.uniform(key, tokens.shape[1:]))
    mixed = jnp.take_along_axis(tokens, jnp.argsort(jnp.where(chosen, draw, 2)), axis=1)
    return jnp.where(chosen, jnp.take_along_axis(mixed, chosen.cumsum(axis=1) - 1, axis=1), tokens)


def spans_to_sentinels(
    tokens: Tokens, real: Mask, noise: Mask, ids: TokenIds
) -> tuple[Tokens, Mask]:
    """The text with one sentinel in place of each run of `noise`: tokens, and which are kept."""
    return jnp.where(noise, _sentinels(noise, ids), tokens), real & (starts(noise) | ~noise)


def spans_as_targets(tokens: Tokens, noise: Mask, ids: TokenIds) -> tuple[Tokens, Mask]:
    """Each run of `noise` after the sentinel that stands for it: tokens, and which are kept."""

    def interleave(first: Array, second: Array) -> Array:
        return jnp.stack([first, second], axis=-1).reshape(len(tokens), -1)

    return interleave(_sentinels(noise, ids), tokens), interleave(starts(noise), noise)


def pack(
    tokens: Tokens, kept: Mask, has_text: Bool[Array, " batch"], ids: TokenIds, width: int
) -> tuple[Tokens, Mask]:
    """Moves the `kept` tokens to the front of `width` places, and ends them with EOS."""
    slots = Slots.of(kept, width)
    real = real_positions(kept.sum(axis=1) + has_text, width)
    return jnp.where(slots.filled, slots.take(tokens), jnp.where(real, ids.eos, ids.pad)), real


def padding(real: Mask) -> Mean:
    """The share of places that cost FLOPs and hold nothing. Filler rows do not count."""
    return mean(~real, jnp.broadcast_to(real.any(axis=1, keepdims=True), real.shape))


def starts(noise: Mask) -> Mask:
    """The first position of each run."""
    return noise & ~jnp.pad(noise[:, :-1], ((0, 0), (1, 0)))


def sample(
    random: KeyStream, logits: Float[Array, "batch slots vocabulary"]
) -> Int[Array, "batch slots"]:
    """Draws from each softmax, at temperature 1. No gradient passes.

    It inverts the cumulative distribution, which takes one random number for each draw where
    the Gumbel trick takes one for each entry of the vocabulary. Running sums are slow, so it
    draws a block of the vocabulary first, and then a token of that block.
    """
    logits, size = jax.lax.stop_gradient(logits), logits.shape[-1]
    weights = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
    blocks = jnp.pad(weights, ((0, 0), (0, 0), (0, -size % _BLOCK)))
    blocks = blocks.reshape(*logits.shape[:2], -1, _BLOCK)
    draws = random.map(lambda key: jax.random.uniform(key, (logits.shape[1], 2)))
    block = _inverted(blocks.sum(axis=-1), draws[..., 0])
    within = jnp.take_along_axis(blocks, block[..., None, None], axis=2)[:, :, 0]
    return jnp.minimum(block * _BLOCK + _inverted(within, draws[..., 1]), size - 1)


def _inverted(
    weights: Float[Array, "*shape n"], draw: Float[Array, "*shape"]
) -> Int[Array, "*shape"]:
    cumulative = jnp.cumsum(weights, axis=-1)
    return (cumulative[..., :-1] <= draw[..., None] * cumulative[..., -1:]).sum(axis=-1)


def _sentinels(noise: Mask, ids: TokenIds) -> Tokens:
    return ids.first_sentinel - (jnp.cumsum(starts(noise), axis=1) - 1) % ids.num_sentinels
