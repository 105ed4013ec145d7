"""T5's relative position bias."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from isoflop.models.attention import Bias, Lengths
from isoflop.models.config import TransformerConfig


class RelativeBias(nn.Module):
    """A learned scalar for each head and each bucket of distances, shared by a stack's layers."""

    config: TransformerConfig
    causal: bool

    @nn.compact
    def __call__(self, keys: int, position: Lengths | None = None) -> Bias:
        """Returns the bias between all `keys` positions, or for a query at each `position`."""
        config = self.config
        init = nn.initializers.variance_scaling(1.0, "fan_avg", "uniform")
        table = self.param("embedding", init, (config.num_heads, config.relative_buckets))
        buckets = relative_buckets(
            np.arange(1 - keys, keys + 1),
            self.causal,
            config.relative_buckets,
            config.relative_max_distance,
        )
        by_offset = jnp.asarray(table)[:, buckets] * config.relative_bias_scale
        if position is not None:
            rows = by_offset[:, jnp.arange(keys) - position[:, None] + keys - 1]
            return rows.swapaxes(0, 1)[:, :, None]
        # Copies laid end to end and cut one short shift by one in each row. Unlike a gather's,
        # the gradient of this is a plain sum.
        copies = jnp.tile(by_offset, keys)[:, keys - 1 : -1]
        return copies.reshape(1, -1, keys, 2 * keys - 1)[..., :keys]


def relative_buckets(
    offsets: Int[np.ndarray, "..."], causal: bool, num_buckets: int, max_distance: int
) -> Int[np.ndarray, "..."]:
    """Returns the bucket of each offset (key − query): exact when near, logarithmic when far."""
    if causal:
        first, distance = np.zeros_like(offsets), np.maximum(-offsets, 0)
    else:
        num_buckets //= 2
        first, distance = (offsets > 0) * num_buckets, np.abs(offsets)
    exact = num_buckets // 2
    growth = np.log2(np.maximum(distance, exact) / exact) / np.log2(max_distance / exact)
    far = np.minimum(exact + (growth * (num_buckets - exact)).astype(int), num_buckets - 1)
    return first + np.where(distance < exact, distance, far)
