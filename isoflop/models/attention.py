"""Multi-head attention and T5's relative position bias."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from isoflop.models.config import TransformerConfig
from isoflop.models.layers import States, dense
from isoflop.models.randomness import KeyStream, dropout

Visible = Bool[Array, "batch #query key"]
Bias = Float[Array, "heads query key"]

# Finite, so that a row with nothing to see gives numbers and not NaN.
_HIDDEN = -1e30


class Attention(nn.Module):
    config: TransformerConfig

    @nn.compact
    def __call__(
        self, x: States, memory: States, visible: Visible, bias: Bias | None, random: KeyStream
    ) -> States:
        config = self.config
        heads, width = config.num_heads, config.head_width

        def project(name: str, source: States, initial_scale: float = 1.0) -> Array:
            projected = dense(config, heads * width, name, initial_scale=initial_scale)(source)
            return projected.reshape(*source.shape[:2], heads, width)

        # T5 folds the 1/√width into the query's initial weights instead.
        if config.scale_attention:
            query = project("query", x) * width**-0.5
        else:
            query = project("query", x, initial_scale=width**-0.5)
        key, value = project("key", memory), project("value", memory)

        logits = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32)
        if bias is not None:
            logits += bias
        weights = jax.nn.softmax(jnp.where(visible[:, None], logits, _HIDDEN)).astype(value.dtype)
        weights = dropout(weights, config.dropout_rate, random)
        attended = jnp.einsum("bhqk,bkhd->bqhd", weights, value)
        return dense(config, config.hidden_size, "out")(attended.reshape(*x.shape[:2], -1))


class RelativeBias(nn.Module):
    """A learned scalar for each head and each bucket of distances, shared by a stack's layers."""

    config: TransformerConfig
    causal: bool

    @nn.compact
    def __call__(self, length: int) -> Bias:
        config = self.config
        init = nn.initializers.variance_scaling(1.0, "fan_avg", "uniform")
        table = self.param("embedding", init, (config.num_heads, config.relative_buckets))
        offsets = np.arange(length)[None, :] - np.arange(length)[:, None]
        buckets = relative_buckets(
            offsets, self.causal, config.relative_buckets, config.relative_max_distance
        )
        return table[:, buckets] * config.relative_bias_scale


def relative_buckets(
    offsets: Int[np.ndarray, "..."], causal: bool, num_buckets: int, max_distance: int
) -> Int[np.ndarray, "..."]:
    """Buckets key − query: half of the buckets are exact distances, the rest grow by a factor."""
    if causal:
        first, distance = np.zeros_like(offsets), np.maximum(-offsets, 0)
    else:
        num_buckets //= 2
        first, distance = (offsets > 0) * num_buckets, np.abs(offsets)
    exact = num_buckets // 2
    growth = np.log2(np.maximum(distance, exact) / exact) / np.log2(max_distance / exact)
    far = np.minimum(exact + (growth * (num_buckets - exact)).astype(int), num_buckets - 1)
    return first + np.where(distance < exact, distance, far)
