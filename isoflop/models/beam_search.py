"""Beam search, with the length penalty that T5 takes from Wu et al. (2016)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from isoflop.models.decoding import Decoded, Keys, Prefill, Strategy
from isoflop.models.transformer import Cache


class _Beams(NamedTuple):
    length: Int[Array, ""]
    tokens: Int[Array, "batch beams max_length"]
    log_probability: Float[Array, "batch beams"]  # The best first.
    caches: list[Cache]
    best: Decoded  # Of the sequences that have ended.


@dataclasses.dataclass(frozen=True)
class BeamSearch(Strategy):
    """Beam search with `size` beams. The defaults are T5's.

    Finished sequences are ranked by log probability / ((5 + length) / 6) ^ `length_penalty`. If
    none finishes within the maximum length, the likeliest unfinished one is returned.
    """

    size: int = 4
    length_penalty: float = 0.6

    def check(self) -> None:
        self.require_positive("size")
        self.require("length_penalty", self.length_penalty >= 0, "at least 0")

    def score(self, log_probability: Array, length: Array | int) -> Array:
        return log_probability / ((5 + length) / 6) ** self.length_penalty

    def search(self, prefill: Prefill, keys: Keys) -> Decoded:
        def open_rows(beams: _Beams) -> Bool[Array, " batch"]:
            # A beam's probability can only fall, and its penalty is greatest at the limit.
            best_possible = self.score(beams.log_probability[:, 0], prefill.max_length)
            return prefill.wanted & (best_possible > self._best_score(beams))

        def unfinished(beams: _Beams) -> Bool[Array, ""]:
            return (beams.length < prefill.max_length) & open_rows(beams).any()

        def step(beams: _Beams) -> _Beams:
            last = beams.tokens[:, :, beams.length - 1].reshape(-1)
            logits, caches = prefill.extend(last, beams.caches)
            return self._grow(beams._replace(caches=caches), logits, prefill.eos)

        blank, rows = prefill.blank(), len(prefill.wanted)
        none_ended = blank._replace(log_probability=jnp.full(rows, -jnp.inf, jnp.float32))
        root = _Beams(
            jnp.array(0), blank.tokens[:, None], jnp.zeros((rows, 1)), prefill.caches, none_ended
        )
        beams = jax.lax.while_loop(unfinished, step, self._grow(root, prefill.logits, prefill.eos))
        cut_off = Decoded(
            beams.tokens[:, 0], jnp.full(rows, beams.length), beams.log_probability[:, 0]
        )
        return _where(prefill.wanted, _where(beams.best.length > 0, beams.best, cut_off), blank)

    def _best_score(self, beams: _Beams) -> Float[Array, " batch"]:
        return self.score(beams.best.log_probability, beams.best.length)

    def _grow(self, beams: _Beams, logits: Float[Array, "rows vocabulary"], eos: int) -> _Beams:
        """Extends every beam by one token, keeps the best `size`, and notes any that finished."""
        (batch, parents), width = beams.log_probability.shape, logits.shape[-1]
        steps = jax.nn.log_softmax(logits).reshape(batch, parents, width)
        totals = (beams.log_probability[..., None] + steps).reshape(batch, -1)
        # At most half of these end, which leaves a full beam to go on with.
        count = 2 * self.size
        lacking = ((0, 0), (0, max(0, count - parents * width)))
        total, index = jax.lax.top_k(jnp.pad(totals, lacking, constant_values=-jnp.inf), count)
        parent, token = jnp.minimum(index // width, parents - 1), index % width
        row, length = jnp.arange(batch), beams.length + 1
        tokens = beams.tokens[row[:, None], parent].at[:, :, beams.length].set(token)

        ended = jnp.where(token == eos, total, -jnp.inf)
        newest = Decoded(tokens[row, ended.argmax(axis=1)], jnp.full(batch, length), ended.max(1))
        better = self.score(newest.log_probability, length) > self._best_score(beams)

        total, kept = jax.lax.top_k(jnp.where(token == eos, -jnp.inf, total), self.size)
        source = (row[:, None] * parents + parent[row[:, None], kept]).reshape(-1)
        caches = jax.tree.map(lambda array: array[source], beams.caches)
        best = _where(better, newest, beams.best)
        return _Beams(length, tokens[row[:, None], kept], total, caches, best)


def _where(rows: Bool[Array, " batch"], chosen: Decoded, other: Decoded) -> Decoded:
    return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(rows, a, b), chosen, other)
