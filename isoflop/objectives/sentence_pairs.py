"""Two segments in a row, for BERT's next-sentence prediction and ALBERT's sentence order."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from isoflop.models import KeyStream
from isoflop.objectives import positions
from isoflop.objectives.base import Batch, real_positions

Pairing = Literal["consecutive", "order", "next"]


class Pair(NamedTuple):
    """Rows of two segments, and the labels of the sentence-pair task.

    Attributes:
        batch: the new rows. Its `split` is the length of the first segment.
        altered: the label: the segments are swapped, or the second is from another document.
        asked: whether the row counts in the loss. One with a single sentence does not.
    """

    batch: Batch
    altered: Bool[Array, " batch"]
    asked: Bool[Array, " batch"]


def columns(pairing: Pairing) -> frozenset[str]:
    return frozenset({"sentence_starts", *["other_document"] * (pairing == "next")})


def paired(batch: Batch, pairing: Pairing, random: KeyStream) -> Pair:
    """Splits each row between two of its sentences, and alters half of the rows."""
    length, width = batch["length"], batch["tokens"].shape[1]
    place = jnp.arange(width)
    breaks = batch["sentence_starts"] & (place > 0) & real_positions(length, width)
    asked = breaks.any(axis=1)
    split = jnp.where(asked, random.map(positions.one_of, breaks), length)
    coin = random.map(jax.random.bernoulli)
    text = {name: batch[name] for name in ("tokens", "word_starts")}

    if pairing == "next":
        taken = _sentences_within(batch, width - split)
        asked &= taken > 0
        text = {name: jnp.hstack([own, batch[f"other_{name}"]]) for name, own in text.items()}
        source = jnp.where(place < split[:, None], place, width + place - split[:, None])
        new_length, new_split = split + taken, split
    else:
        source = (place + split[:, None]) % jnp.maximum(length, 1)[:, None]
        new_length, new_split = length, length - split

    altered = coin & asked & (pairing != "consecutive")
    source = jnp.where(altered[:, None], source, place)
    moved = {name: jnp.take_along_axis(column, source, axis=1) for name, column in text.items()}
    moved["length"] = jnp.where(altered, new_length, length)
    moved["split"] = jnp.where(altered, new_split, split)
    return Pair(moved, altered, asked)


def _sentences_within(batch: Batch, room: Int[Array, " batch"]) -> Int[Array, " batch"]:
    """Returns how many tokens of the other document fit into `room` as whole sentences."""
    starts, length = batch["other_sentence_starts"], batch["other_length"]
    place = jnp.arange(starts.shape[1])
    inner = jnp.where(starts & (place <= room[:, None]), place, 0).max(axis=1)
    return jnp.where(length <= room, length, inner) * starts[:, 0]
