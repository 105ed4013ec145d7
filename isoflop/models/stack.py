"""A stack of transformer layers: an encoder, a decoder or ELECTRA's generator."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from isoflop.models.attention import (
    Attention,
    AttentionMask,
    Bias,
    KeysAndValues,
    Lengths,
    SegmentIds,
    is_under_vmap,
)
from isoflop.models.config import TransformerConfig
from isoflop.models.layers import Adapter, FeedForward, States, dense
from isoflop.models.norms import Norm
from isoflop.models.randomness import KeyStream, dropout, fold_in
from isoflop.models.relative_bias import RelativeBias
from isoflop.models.rotary import Positions
from isoflop.models.sharing import sets_used

Mask = Bool[Array, "batch length"]

# Every array under this name holds one slice for each set of weights, along its first axis.
LAYERS = "layers"

_KEPT_FOR_BACKWARD = {
    "all_but_projections": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "everything": jax.checkpoint_policies.nothing_saveable,
}


class Memory(NamedTuple):
    """What cross-attention reads: the encoder's output, or one layer's keys and values of it."""

    states: States | KeysAndValues
    length: Lengths
    segment_ids: tuple[SegmentIds, SegmentIds] | None = None  # The decoder's, and the encoder's.


class LayerCache(NamedTuple):
    """One layer's keys and values: `own` for self-attention, `memory` for cross-attention."""

    own: KeysAndValues
    memory: Memory | None


class StackOutput(NamedTuple):
    """A stack's hidden states.

    Attributes:
        final: the output, after the final norm if there is one.
        by_layer: the input, and then each layer's output.
        caches: the layers' keys and values, stacked on the first axis.
    """

    final: States
    by_layer: Float[Array, "layers+1 batch length hidden"]
    caches: LayerCache


class Layer(nn.Module):
    """One transformer block: self-attention, cross-attention if there is a memory, and an MLP."""

    config: TransformerConfig

    @nn.compact
    def __call__(
        self,
        x: States,
        mask: AttentionMask,
        memory: Memory | None,
        random: KeyStream,
        past: KeysAndValues | None = None,
    ) -> tuple[States, LayerCache]:
        """Returns the new states and the layer's keys and values.

        With a `past` cache, `x` is one token in each row, at position `mask.length - 1`.
        """
        config, block_input = self.config, x

        def sublayer(name: str, x: States) -> tuple[States, Callable[[States], States]]:
            """Returns a sublayer's input, and a function that adds its output to the residual."""
            normalise = Norm(config, name=f"{name}_norm")
            if config.norm_position == "pre":
                inputs = normalise(block_input if config.parallel_block else x)
                return inputs, lambda y: x + dropout(y, config.dropout_rate, random)
            return x, lambda y: normalise(x + dropout(y, config.dropout_rate, random))

        inputs, add_residual = sublayer("attention", x)
        attention = Attention(config, name="attention")
        own = attention.project_kv(inputs, mask.positions)
        if past is not None and mask.length is not None:
            own = past.with_token(own, mask.length - 1)
        x = add_residual(attention(inputs, own, mask, random))

        if memory is not None:
            inputs, add_residual = sublayer("cross_attention", x)
            attention, kv = Attention(config, name="cross_attention"), memory.states
            kv = kv if isinstance(kv, KeysAndValues) else attention.project_kv(kv)
            memory = memory._replace(states=kv)
            x = add_residual(
                attention(
                    inputs,
                    kv,
                    AttentionMask(memory.length, segment_ids=memory.segment_ids),
                    random,
                )
            )

        inputs, add_residual = sublayer("mlp", x)
        x = FeedForward(config, name="mlp")(inputs, random)
        x = Adapter(config, name="adapter")(x) if config.adapter_size else x
        return add_residual(x), LayerCache(own, memory)


class Stack(nn.Module):
    """`depth` transformer layers: embeddings in, contextual states out.

    Attributes:
        shared_layers: returns another stack's layer weights, for this one to share. It then has
            weights of its own only for the modules that those lack.
    """

    config: TransformerConfig
    depth: int
    random: KeyStream
    causal: bool = False
    shared_layers: Callable[[], dict[str, Any]] = dict

    def setup(self) -> None:
        self.input_projection = dense(self.config, self.config.hidden_size, "input_projection")
        self.relative_bias = RelativeBias(self.config, self.causal)
        self.final_norm = Norm(self.config, name="final_norm")

    @nn.compact
    def __call__(
        self,
        embedded: States,
        length: Lengths | None,
        memory: Memory | None = None,
        segment_ids: SegmentIds | None = None,
    ) -> StackOutput:
        """Runs all layers over whole rows.

        Args:
            length: every token attends to so many leading tokens. A causal stack needs none.
            memory: the encoder's output, for cross-attention.
            segment_ids: each token's example, in packed rows.
        """
        x = self._before_layers(embedded)
        mask = AttentionMask(
            length,
            self.causal,
            self._bias(x.shape[1]),
            None if segment_ids is None else (segment_ids, segment_ids),
            self._rotary(jnp.arange(x.shape[1])[None]),
        )
        keys = self.random.next()
        # For use under a vmap, which cuDNN's kernel does not survive.
        plain = Layer(dataclasses.replace(self.config, fused_attention=False), parent=None)

        def initialise() -> Any:
            def one(key: Array) -> Any:
                return plain.init(key, x, mask, memory, KeyStream(keys))["params"]

            def kept(module: str, stacked: Any) -> Any:
                return jax.tree.map(lambda w: w[: self._sets_used(module).max() + 1], stacked)

            most = max(self._sets_used(part).max() + 1 for part in ("attention", "mlp"))
            modules = jax.vmap(one)(jax.random.split(self.make_rng("params"), most))
            return {
                name: kept(name, modules[name])
                for name in modules
                if name not in self.shared_layers()
            }

        self.variable("params", LAYERS, initialise)
        stored = self.stored_layers()
        layer = plain if is_under_vmap(x, mask, memory, stored) else Layer(self.config, parent=None)
        unshared = {n: w for n, w in stored.items() if self._sets_used(n).max() + 1 == self.depth}

        def apply(x: States, numbered: tuple[Any, Any]) -> tuple[States, tuple[States, LayerCache]]:
            number, weights = numbered
            shared = {n: self._set_of(number, n, w) for n, w in stored.items() if n not in weights}
            params = {"params": weights | shared}
            result: Any = layer.apply(params, x, mask, memory, KeyStream(fold_in(keys, number)))
            return result[0], result

        scans = self.config.scans(self.depth)
        if policy := _KEPT_FOR_BACKWARD.get(self.config.recompute):
            apply = jax.checkpoint(apply, policy=policy, prevent_cse=not scans)
        if scans:
            last, outputs = jax.lax.scan(apply, x, (jnp.arange(self.depth), unshared))
        else:
            apply = jax.jit(apply)  # One trace serves every layer.
            last, each = x, []
            for numbered in enumerate(self.layer_weights()):
                last, output = apply(last, numbered)
                each.append(output)
            outputs = jax.tree.map(lambda *arrays: jnp.stack(arrays), *each)
        states, caches = outputs
        return StackOutput(self._after_layers(last), jnp.concatenate([x[None], states]), caches)

    def stored_layers(self) -> dict[str, Any]:
        """Returns the layers' weights by module, stacked on the first axis as they are stored."""
        return self.shared_layers() | dict(self.variables["params"][LAYERS])

    def layer_weights(self) -> list[Any]:
        """Returns a tree of weights for each layer."""
        layers: list[dict[str, Any]] = [{} for _ in range(self.depth)]
        for module, stacked in self.stored_layers().items():
            leaves, structure = jax.tree.flatten(stacked)
            sets = list(zip(*map(jnp.unstack, leaves), strict=True))
            for layer, used in zip(layers, self._sets_used(module), strict=True):
                layer[module] = jax.tree.unflatten(structure, sets[used])
        return layers

    def extend(
        self, embedded: States, position: Lengths, weights: list[Any], past: list[LayerCache]
    ) -> tuple[States, list[LayerCache]]:
        """One decoding step: returns the states of one new token a row, and the updated caches."""
        x = self._before_layers(embedded)
        mask = AttentionMask(
            position + 1,
            bias=self._bias(past[0].own.key.shape[2], position),
            positions=self._rotary(position[:, None]),
        )
        layer, present = Layer(self.config, parent=None), []
        for params, (own, memory) in zip(weights, past, strict=True):
            result: Any = layer.apply({"params": params}, x, mask, memory, self.random, own)
            x = result[0]
            present.append(result[1])
        return self._after_layers(x), present

    def _sets_used(self, module: str) -> Int[np.ndarray, " depth"]:
        return sets_used(self.config, module, self.depth)

    def _set_of(self, number: Int[Array, ""], module: str, stacked: Any) -> Any:
        used = jnp.asarray(self._sets_used(module))[number]
        return jax.tree.map(lambda weights: jnp.asarray(weights)[used], stacked)

    def _rotary(self, positions: Positions) -> Positions | None:
        return positions if self.config.positions == "rotary" else None

    def _before_layers(self, embedded: States) -> States:
        x = dropout(embedded, self.config.dropout_rate, self.random)
        return self.input_projection(x) if self.config.projects_embeddings else x

    def _bias(self, keys: int, position: Lengths | None = None) -> Bias | None:
        return self.relative_bias(keys, position) if self.config.positions == "relative" else None

    def _after_layers(self, x: States) -> States:
        if self.config.norm_position == "post":
            return x
        return dropout(self.final_norm(x), self.config.dropout_rate, self.random)
