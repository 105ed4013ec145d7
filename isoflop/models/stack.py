"""A stack of transformer layers: an encoder, a decoder or ELECTRA's generator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from isoflop.models.attention import Attention, Bias, RelativeBias, Visible
from isoflop.models.config import TransformerConfig
from isoflop.models.layers import FeedForward, States, dense, norm
from isoflop.models.randomness import KeyStream, dropout, fold_in

Mask = Bool[Array, "batch length"]

# Every array under this name holds one slice for each layer, along its first axis.
LAYERS = "layers"


class Memory(NamedTuple):
    """The encoder's output, as a decoder attends to it."""

    states: States
    mask: Mask


class StackOutput(NamedTuple):
    final: States
    by_layer: Float[Array, "layers+1 batch length hidden"]  # The input first.


class Layer(nn.Module):
    config: TransformerConfig

    @nn.compact
    def __call__(
        self,
        x: States,
        visible: Visible,
        bias: Bias | None,
        memory: Memory | None,
        random: KeyStream,
    ) -> States:
        config = self.config

        def residual(x: States, name: str, sublayer: Callable[[States], States]) -> States:
            normalise = norm(config, f"{name}_norm")
            if config.norm_position == "pre":
                return x + dropout(sublayer(normalise(x)), config.dropout_rate, random)
            return normalise(x + dropout(sublayer(x), config.dropout_rate, random))

        attend = Attention(config, name="attention")
        x = residual(x, "attention", lambda x: attend(x, x, visible, bias, random))
        if memory is not None:
            states, real = memory.states, memory.mask[:, None, :]
            consult = Attention(config, name="cross_attention")
            x = residual(x, "cross_attention", lambda x: consult(x, states, real, None, random))
        return residual(x, "mlp", lambda x: FeedForward(config, name="mlp")(x, random))


class Stack(nn.Module):
    """Embeddings in, contextual states out."""

    config: TransformerConfig
    depth: int
    random: KeyStream
    causal: bool = False

    @nn.compact
    def __call__(self, embedded: States, mask: Mask, memory: Memory | None = None) -> StackOutput:
        config = self.config
        length = embedded.shape[1]
        x = dropout(embedded, config.dropout_rate, self.random)
        if x.shape[-1] != config.hidden_size:
            x = dense(config, config.hidden_size, "input_projection")(x)

        visible = mask[:, None, :]
        if self.causal:
            visible &= jnp.tri(length, dtype=bool)
        bias = None
        if config.positions == "relative":
            bias = RelativeBias(config, self.causal, name="relative_bias")(length)

        final, outputs = self._through_layers(x, visible, bias, memory)
        if config.norm_position == "pre":
            final = dropout(norm(config, "final_norm")(final), config.dropout_rate, self.random)
        return StackOutput(final, jnp.concatenate([x[None], outputs]))

    def _through_layers(
        self, x: States, visible: Visible, bias: Bias | None, memory: Memory | None
    ) -> tuple[States, Float[Array, "layers batch length hidden"]]:
        layer = Layer(self.config, parent=None)
        keys = self.random.next()

        def initialise() -> Any:
            def one(key: Array) -> Any:
                return layer.init(key, x, visible, bias, memory, KeyStream(keys))["params"]

            return jax.vmap(one)(jax.random.split(self.make_rng("params"), self.depth))

        def apply(x: States, numbered: tuple[Int[Array, ""], Any]) -> tuple[States, States]:
            number, weights = numbered
            random = KeyStream(fold_in(keys, number))
            y: Any = layer.apply({"params": weights}, x, visible, bias, memory, random)
            return y, y

        layers = jnp.arange(self.depth), self.variable("params", LAYERS, initialise).value
        if self.config.scan_layers:
            return jax.lax.scan(apply, x, layers)
        outputs = []
        for number in range(self.depth):
            x, _ = apply(x, jax.tree.map(lambda stacked, n=number: stacked[n], layers))
            outputs.append(x)
        return x, jnp.stack(outputs)
