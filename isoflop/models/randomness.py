"""Randomness that belongs to examples, so that how a batch is split changes nothing."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

T = TypeVar("T")


class KeyStream:
    """Hands out fresh random keys, one for each example of a batch."""

    def __init__(self, keys: Key[Array, " batch"]) -> None:
        self._keys = keys
        self._drawn = 0

    def next(self) -> Key[Array, " batch"]:
        self._drawn += 1
        return fold_in(self._keys, self._drawn)

    def map(self, function: Callable[..., T], *batched: Array) -> T:
        """Calls `function(key, *row)` for each example, with a key of its own."""
        return jax.vmap(function)(self.next(), *batched)


def fold_in(keys: Key[Array, " batch"], number: int | Int[Array, ""]) -> Key[Array, " batch"]:
    return jax.vmap(jax.random.fold_in, in_axes=(0, None))(keys, number)


def dropout(
    x: Float[Array, "batch ..."], rate: float, random: KeyStream
) -> Float[Array, "batch ..."]:
    if rate == 0:
        return x
    kept = random.map(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))
    return jnp.where(kept, x / (1 - rate), 0)
