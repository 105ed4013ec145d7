"""Generates targets from inputs."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from isoflop.models.embeddings import Tokens
from isoflop.models.stack import Mask
from isoflop.models.transformer import Transformer

_Progress = tuple[Int[Array, ""], Tokens, Bool[Array, " batch"]]


def greedy_decode(model: Transformer, inputs: Tokens, mask: Mask, max_length: int) -> Tokens:
    """Takes the likeliest token until every row has ended. Rows are filled up with EOS.

    The inputs are encoded once, and the decoder rereads its whole output for each token, which
    suits targets as short as labels.
    """
    eos = model.ids.eos
    memory = model.remember(inputs, mask)
    unbound, variables = model.unbind()

    def unfinished(progress: _Progress) -> Bool[Array, ""]:
        position, _, ended = progress
        return (position < max_length) & ~ended.all()

    def extend(progress: _Progress) -> _Progress:
        position, targets, ended = progress
        logits = unbound.bind(variables).decode(inputs, mask, memory, targets)
        token = jnp.where(ended, eos, logits[:, position].argmax(axis=-1))
        return position + 1, targets.at[:, position].set(token), token == eos

    empty = jnp.full((len(inputs), max_length), eos)
    return jax.lax.while_loop(unfinished, extend, (jnp.array(0), empty, ~mask.any(axis=1)))[1]
