"""The gradient of a batch's loss, taken at once or one microbatch at a time."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from isoflop.objectives.base import Mean, Outcome
from isoflop.objectives.learner import Params
from isoflop.training.sharding import Placement
from isoflop.training.tally import Sums

OutcomeOf = Callable[[Params, Any], Outcome]


def total_loss(losses: Mapping[str, Mean], coefficients: Mapping[str, float]) -> Float[Array, ""]:
    terms = [coefficients.get(name, 1.0) * term.value for name, term in losses.items()]
    return jnp.stack(terms).sum()


def at_once(outcome_of: OutcomeOf, weights: Params, examples: Any) -> tuple[Params, Sums]:
    def loss(weights: Params) -> tuple[Float[Array, ""], Sums]:
        outcome = outcome_of(weights, examples)
        return total_loss(outcome.losses, outcome.coefficients), Sums.of(outcome)

    return jax.grad(loss, has_aux=True)(weights)


def accumulated(
    outcome_of: OutcomeOf, weights: Params, examples: Any, placement: Placement
) -> tuple[Params, Sums]:
    """The chain rule, through each term's total and weight over the whole batch.

    A first pass finds those. Where weights only count positions, the totals go unused, and the
    compiler drops the network from that pass.
    """
    microbatches = placement.in_microbatches(examples)
    whole = _summed(jax.lax.map(lambda one: _terms(outcome_of(weights, one)), microbatches))

    def share_of_loss(weights: Params, microbatch: Any) -> tuple[Float[Array, ""], Sums]:
        outcome = outcome_of(weights, microbatch)
        slopes = jax.grad(total_loss)(whole, outcome.coefficients)
        shares = jax.tree.map(operator.mul, slopes, _terms(outcome))
        return sum(jax.tree.leaves(shares), jnp.zeros(())), Sums.of(outcome)

    def add(so_far: Params, microbatch: Any) -> tuple[Params, Sums]:
        gradients, sums = jax.grad(share_of_loss, has_aux=True)(weights, microbatch)
        return placement.constrained(jax.tree.map(operator.add, so_far, gradients)), sums

    gradients, sums = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, weights), microbatches)
    return gradients, _summed(sums)


def _terms(outcome: Outcome) -> dict[str, Mean]:
    return jax.tree.map(lambda number: jnp.asarray(number, jnp.float32), dict(outcome.losses))


def _summed(stacked: Any) -> Any:
    return jax.tree.map(lambda each: each.sum(axis=0), stacked)
