"""Multi-head attention: plain, or by cuDNN's fused kernel where that computes the same."""

import dataclasses
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from isoflop.models.activations import softmax
from isoflop.models.config import TransformerConfig
from isoflop.models.layers import States, dense
from isoflop.models.randomness import KeyStream, dropout
from isoflop.models.rotary import Positions, rotated

Lengths = Int[Array, " batch"]
Owners = Int[Array, "batch length"]
Bias = Float[Array, "#batch heads query key"]
Heads = Float[Array, "batch length heads width"]


@dataclasses.dataclass(frozen=True)
class View:
    """Which keys a query sees: its row's first `length`, and if `causal` those up to its own.

    An encoder gives a length, a decoder is causal, and a prefix language model does both. In a
    packed row a query sees only keys of its own example: `owners` numbers the queries' and keys'.
    `positions` are the queries', if they are rotary.
    """

    length: Lengths | None = None
    causal: bool = False
    bias: Bias | None = None
    owners: tuple[Owners, Owners] | None = None
    positions: Positions | None = None

    def visible(self, queries: int, keys: int) -> Bool[Array, "#batch 1 #query key"]:
        visible = jnp.tri(queries, keys, dtype=bool)[None, None] if self.causal else False
        if self.length is not None:
            visible |= jnp.arange(keys) < self.length[:, None, None, None]
        if self.owners is not None:
            visible &= self.owners[0][:, None, :, None] == self.owners[1][:, None, None, :]
        return jnp.asarray(visible)


class KeysAndValues(NamedTuple):
    key: Float[Array, "batch heads slots width"]
    value: Float[Array, "batch heads slots width"]

    def written(self, new: "KeysAndValues", slot: Lengths) -> "KeysAndValues":
        """These, with one more token in each row."""
        rows = jnp.arange(len(slot))
        return jax.tree.map(lambda old, new: old.at[rows, :, slot].set(new[:, :, 0]), self, new)


class Attention(nn.Module):
    config: TransformerConfig

    def setup(self) -> None:
        config = self.config
        features = config.num_heads * config.head_width
        # T5 folds the 1/√width into the query's initial weights instead.
        scale = 1.0 if config.scale_attention else config.head_width**-0.5
        self.query = dense(config, features, "query", initial_scale=scale)
        self.key = dense(config, features, "key")
        self.value = dense(config, features, "value")
        self.out = dense(config, config.hidden_size, "out")

    def remember(self, x: States, positions: Positions | None = None) -> KeysAndValues:
        key, value = (self._split(project(x), len(x)) for project in (self.key, self.value))
        key = key if positions is None else rotated(key, positions, self.config)
        return KeysAndValues(key.swapaxes(1, 2), value.swapaxes(1, 2))

    def __call__(self, x: States, seen: KeysAndValues, view: View, random: KeyStream) -> States:
        config = self.config
        # Beams that share one row of the memory become that row's queries.
        query = self._split(self.query(x), len(seen.key))
        query = query if view.positions is None else rotated(query, view.positions, config)
        scale = config.head_width**-0.5 if config.scale_attention else 1.0
        rate = config.dropout_rate if config.dropout_in_attention else 0
        if config.fused_attention and rate == 0 and _can_fuse(query, seen):
            attended = fused(query, seen, view, scale)
        else:
            attended = plain(query * scale, seen, view, rate, random)
        return self.out(attended.reshape(*x.shape[:2], -1))

    def _split(self, x: States, rows: int) -> Heads:
        return x.reshape(rows, -1, self.config.num_heads, self.config.head_width)


def plain(query: Heads, seen: KeysAndValues, view: View, rate: float, random: KeyStream) -> Heads:
    logits = jnp.matmul(query.swapaxes(1, 2), seen.key.mT, preferred_element_type=jnp.float32)
    if view.bias is not None:
        logits += view.bias
    weights = softmax(logits, view.visible(*logits.shape[2:]))
    weights = dropout(weights.astype(query.dtype), rate, random)
    return (weights @ seen.value).swapaxes(1, 2)


def fused(
    query: Heads,
    seen: KeysAndValues,
    view: View,
    scale: float,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> Heads:
    """Never holds the attention weights. A length or causality alone needs no mask either."""
    key, value = (part.swapaxes(1, 2) for part in seen)
    masking: dict[str, Any]
    if view.owners is not None or (view.causal and view.length is not None):
        masking = {"mask": view.visible(query.shape[1], key.shape[1])}
    elif view.length is None:
        masking = {"is_causal": True}
    else:
        masking = {"key_value_seq_lengths": jnp.maximum(view.length, 1).astype(jnp.int32)}
    bias = None if view.bias is None else view.bias.astype(query.dtype)
    return jax.nn.dot_product_attention(
        query, key, value, bias, scale=scale, implementation=implementation, **masking
    )


def _can_fuse(query: Heads, seen: KeysAndValues) -> bool:
    """cuDNN's limits. Its own dropout is not used: a resumed run could not repeat its masks."""
    capability = str(getattr(jax.devices()[0], "compute_capability", ""))
    (_, queries, _, width), keys = query.shape, seen.key.shape[2]
    return (
        capability.replace(".", "").isdigit()
        and float(capability) >= 8
        and query.dtype == jnp.bfloat16
        and (width % 8, queries % 2, keys % 2) == (0, 0, 0)
        and width <= 128
    )
