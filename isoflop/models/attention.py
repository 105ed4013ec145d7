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
SegmentIds = Int[Array, "batch length"]
Bias = Float[Array, "#batch heads query key"]
Heads = Float[Array, "batch length heads width"]

_MASKED = -(2.0**41)  # As JAX masks for cuDNN, which miscomputes with much larger numbers.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionMask:
    """Which keys each query attends to, and the position information that goes with them.

    A query attends to a key that is among its row's first `length`, or, if `causal`, at or before
    its own position. So an encoder gives a length, a decoder is causal, and a prefix language model
    does both.

    Attributes:
        bias: added to the attention logits.
        segment_ids: for packed rows, the example of each query and of each key. Attention stays
            within an example.
        positions: the queries' positions, if the model's are rotary.
    """

    length: Lengths | None = None
    causal: bool = dataclasses.field(default=False, metadata={"static": True})
    bias: Bias | None = None
    segment_ids: tuple[SegmentIds, SegmentIds] | None = None
    positions: Positions | None = None

    def visible(self, queries: int, keys: int) -> Bool[Array, "#batch 1 #query key"]:
        """Returns the dense mask: True where a query attends to a key."""
        visible = jnp.tri(queries, keys, dtype=bool)[None, None] if self.causal else False
        if self.length is not None:
            visible |= jnp.arange(keys) < self.length[:, None, None, None]
        if self.segment_ids is not None:
            visible &= (
                self.segment_ids[0][:, None, :, None] == self.segment_ids[1][:, None, None, :]
            )
        return jnp.asarray(visible)

    def for_kernel(self, query: Heads, kv: "KeysAndValues") -> "AttentionMask":
        """Returns this mask as cuDNN takes it: a length, or causality, or else all in the bias."""
        bias = None if self.bias is None else self.bias.astype(query.dtype)
        if self.segment_ids is None and not (self.causal and self.length is not None):
            bias = None if bias is None else _pad_to_even(bias, 2, 3)
            return AttentionMask(self.length, self.causal, bias)
        visible = self.visible(query.shape[1], kv.key.shape[2])
        as_bias = jnp.where(visible, 0, _MASKED).astype(query.dtype)
        return AttentionMask(
            bias=_pad_to_even(
                _pad_to_even(as_bias if bias is None else bias + as_bias, 3, fill=_MASKED), 2
            )
        )


class KeysAndValues(NamedTuple):
    key: Float[Array, "batch heads slots width"]
    value: Float[Array, "batch heads slots width"]

    def with_token(self, new: "KeysAndValues", slot: Lengths) -> "KeysAndValues":
        """Returns this cache with the one token of `new` written at each row's `slot`."""
        rows = jnp.arange(len(slot))
        return jax.tree.map(lambda old, new: old.at[rows, :, slot].set(new[:, :, 0]), self, new)


class Attention(nn.Module):
    """Multi-head attention. Keys and values are projected separately, so they can be cached."""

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

    def project_kv(self, x: States, positions: Positions | None = None) -> KeysAndValues:
        """Returns the keys and values of `x`. With `positions`, the keys are rotated."""
        key, value = (self._split(project(x), len(x)) for project in (self.key, self.value))
        key = key if positions is None else rotated(key, positions, self.config)
        return KeysAndValues(key.swapaxes(1, 2), value.swapaxes(1, 2))

    def __call__(
        self, x: States, kv: KeysAndValues, mask: AttentionMask, random: KeyStream
    ) -> States:
        config = self.config
        # Beams that share one row of the memory become that row's queries.
        query = self._split(self.query(x), len(kv.key))
        query = query if mask.positions is None else rotated(query, mask.positions, config)
        if why_plain(config, query):
            scaled = query * config.attention_scale
            attended = plain(scaled, kv, mask, config.attention_dropout_rate, random)
        else:
            attended = self.fuse(query, kv, mask)
        return self.out(attended.reshape(*x.shape[:2], -1))

    def fuse(self, query: Heads, kv: KeysAndValues, mask: AttentionMask) -> Heads:
        """Calls the kernel. It is a method so that sharding can intercept it, to run per shard."""
        return fused(query, kv, mask, self.config.attention_scale)

    def _split(self, x: States, rows: int) -> Heads:
        return x.reshape(rows, -1, self.config.num_heads, self.config.head_width)


def plain(
    query: Heads, kv: KeysAndValues, mask: AttentionMask, rate: float, random: KeyStream
) -> Heads:
    """Attention in plain JAX, for a `query` that is scaled already. `rate` is the dropout's."""
    logits = jnp.matmul(query.swapaxes(1, 2), kv.key.mT, preferred_element_type=jnp.float32)
    if mask.bias is not None:
        logits += mask.bias
    weights = softmax(logits, mask.visible(*logits.shape[2:]))
    weights = dropout(weights.astype(query.dtype), rate, random)
    return (weights @ kv.value).swapaxes(1, 2)


def fused(
    query: Heads,
    kv: KeysAndValues,
    mask: AttentionMask,
    scale: float,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> Heads:
    """Attention by a kernel that stores no weights. Odd lengths are padded, as cuDNN needs."""
    key, value = (_pad_to_even(part.swapaxes(1, 2), 1) for part in kv)
    mask = mask.for_kernel(query, kv)
    length = None if mask.length is None else jnp.maximum(mask.length, 1).astype(jnp.int32)
    attended = jax.nn.dot_product_attention(
        _pad_to_even(query, 1), key, value, mask.bias, scale=scale, is_causal=mask.causal,
        key_value_seq_lengths=length, implementation=implementation,
    )  # fmt: skip
    return attended[:, : query.shape[1]]


def _pad_to_even(x: Float[Array, "..."], *axes: int, fill: float = 0) -> Float[Array, "..."]:
    """Appends one `fill` to each of these axes whose length is odd."""
    padding = [(0, size % 2 if axis in axes else 0) for axis, size in enumerate(x.shape)]
    return jnp.pad(x, padding, constant_values=fill) if any(map(any, padding)) else x


def why_plain(config: TransformerConfig, query: Heads) -> str | None:
    """Returns why this attention cannot use cuDNN's kernel, or None if it does use it."""
    if not config.fused_attention:
        return "TransformerConfig.fused_attention is off"
    if not _can_fuse(query):
        return _unmet_limit(query) or "cuDNN's kernel is not available"
    if config.attention_dropout_rate:  # A resumed run could not repeat the masks of cuDNN's own.
        return "attention weights are dropped out (TransformerConfig.dropout_in_attention)"
    return None


def _can_fuse(query: Heads) -> bool:
    return _unmet_limit(query) is None


def _unmet_limit(query: Heads) -> str | None:
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    _, queries, _, width = query.shape
    is_ampere_or_later = capability.replace(".", "").isdigit() and float(capability) >= 8
    limits = {
        "an NVIDIA GPU of compute capability 8 or more": is_ampere_or_later,
        "bfloat16": query.dtype == jnp.bfloat16,
        "a head size of up to 128, in multiples of 8": width <= 128 and width % 8 == 0,
        "more than one token to read": queries > 1,
    }
    return next((f"cuDNN's kernel needs {need}" for need, met in limits.items() if not met), None)


def is_under_vmap(*trees: Any) -> bool:
    """Whether a `vmap` maps any of these arrays. JAX's rule for mapping cuDNN's kernel fails."""
    sizes = []
    probe = jax.custom_batching.custom_vmap(lambda *trees: ())

    @probe.def_vmap
    def note(size: int, *_: Any) -> tuple[Any, Any]:
        sizes.append(size)
        return (), ()

    probe(*jax.lax.stop_gradient(trees))
    return bool(sizes)
