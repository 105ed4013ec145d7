"""Any model as an encoder, so that one read-out serves every architecture."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from isoflop.models.config import TransformerConfig

Weights = dict[str, Any]


def as_encoder(model: TransformerConfig) -> TransformerConfig:
    """Returns the model's encoder, or its lone decoder with attention in both directions.

    A decoder's relative positions all lie to the left. It gets as many again for the right.
    """
    changes: dict[str, Any] = {"stacks": "encoder", "num_decoder_layers": None, "grafted": False}
    changes |= {"share_stacks": False, "prefix_attention": False}
    if not model.has_encoder:
        changes["num_layers"] = model.decoder_depth
        changes["relative_buckets"] = model.relative_buckets * (1 + (model.positions == "relative"))
    return dataclasses.replace(model, **changes)


def encoder_weights(decoder: Weights, model: TransformerConfig) -> Weights:
    """Returns the stack of `as_encoder(model)`, given that of the lone decoder `model`.

    A prefix LM keeps the bias that it gave the words to the right. A causal model starts by taking
    them to be far away: that leaves its local heads alone, and a mirror image would hide the order.
    """
    if "relative_bias" not in decoder:
        return decoder
    left = decoder["relative_bias"]["embedding"]
    right = jnp.broadcast_to(left[:, :1] if model.prefix_attention else left[:, -1:], left.shape)
    return decoder | {"relative_bias": {"embedding": jnp.concatenate([left, right], axis=1)}}


def decoder_shapes(encoder: Weights) -> Weights:
    """Returns the shapes of the weights that `encoder_weights` needs, given those that it gives."""
    if "relative_bias" not in encoder:
        return encoder
    both = encoder["relative_bias"]["embedding"]
    left = jax.ShapeDtypeStruct((len(both), both.shape[1] // 2), both.dtype)
    return encoder | {"relative_bias": {"embedding": left}}
