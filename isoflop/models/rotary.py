"""Rotary positions (Su et al. 2021), laid out as in GPT-NeoX."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from isoflop.models.config import TransformerConfig

Positions = Int[Array, "#batch length"]


def rotated(
    x: Float[Array, "batch length heads width"], positions: Positions, config: TransformerConfig
) -> Float[Array, "batch length heads width"]:
    """Turns pairs of features by angles that grow with position, so products see only distance."""
    pairs = config.rotary_pairs
    frequencies = np.float32(config.rotary_base ** (-np.arange(pairs) / pairs))
    angles = positions[:, :, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second, unturned = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate([*turned, unturned], axis=-1, dtype=x.dtype)
