"""Losses and metrics as sums over the positions that count."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, Shaped

from isoflop.objectives.base import Mean


def mean(values: Shaped[Array, "*shape"], counted: Bool[Array, "*shape"]) -> Mean:
    total = jnp.where(counted, values, 0).sum(dtype=jnp.float32)
    return Mean(total, counted.sum(dtype=jnp.float32))


def cross_entropy(
    logits: Float[Array, "*shape classes"],
    targets: Int[Array, "*shape"],
    counted: Bool[Array, "*shape"],
    z_loss: float = 0.0,
) -> Mean:
    """`z_loss` times (log Z)² keeps the logits' normaliser near 1, as in T5."""
    log_z = jax.nn.logsumexp(logits, axis=-1)
    return mean(log_z - _logits_of(logits, targets) + z_loss * log_z**2, counted)


def token_log_probabilities(
    logits: Float[Array, "*shape classes"], tokens: Int[Array, "*shape"]
) -> Float[Array, "*shape"]:
    return _logits_of(logits, tokens) - jax.nn.logsumexp(logits, axis=-1)


def binary_cross_entropy(
    logits: Float[Array, "*shape"], targets: Bool[Array, "*shape"], counted: Bool[Array, "*shape"]
) -> Mean:
    return mean(optax.sigmoid_binary_cross_entropy(logits, targets), counted)


def accuracy(
    logits: Float[Array, "*shape classes"],
    targets: Int[Array, "*shape"],
    counted: Bool[Array, "*shape"],
) -> Mean:
    return mean(logits.argmax(axis=-1) == targets, counted)


def _logits_of(
    logits: Float[Array, "*shape classes"], targets: Int[Array, "*shape"]
) -> Float[Array, "*shape"]:
    # A comparison fuses into the softmax's gradient, where a gather's would be a scatter.
    return jnp.where(targets[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(axis=-1)
