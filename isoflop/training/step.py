"""The training step: corruption, loss, gradient and update, as one compiled program."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from isoflop.objectives.base import Batch, Mean
from isoflop.objectives.learner import Learner, Params, chosen, example_keys, overlaid
from isoflop.training import sharding
from isoflop.training.optimizers import Optimizer
from isoflop.training.tally import Sums

Scalar = Int[Array, ""] | Any


class State(NamedTuple):
    params: Params
    optimizer: optax.OptState


def initial_state(learner: Learner, optimizer: Optimizer, seed: Scalar, batch: Batch) -> State:
    params = learner.initialise(jax.random.fold_in(jax.random.key(seed), 0), batch)
    return State(params, optimizer.build().init(chosen(params, learner.objective.trains)))


def train_step(
    learner: Learner,
    optimizer: Optimizer,
    state: State,
    batch: Batch,
    seed: Scalar,
    step: Scalar,
    learning_rate: Float[Array, ""] | Any,
    turn: int = 0,
) -> tuple[State, Sums]:
    """Seed, step and rate are arguments, so all of a study's seeds and budgets share a compile."""
    key = jax.random.fold_in(jax.random.key(seed), step + 1)
    keys = example_keys(key, 0, len(batch["length"]))
    current = learner.turns()[turn]

    def loss_of(weights: Params) -> tuple[Float[Array, ""], Sums]:
        outcome = current.outcome(overlaid(state.params, weights), batch, keys)
        terms = [
            outcome.coefficients.get(name, 1.0) * term.value
            for name, term in outcome.losses.items()
        ]
        return jnp.stack(terms).sum(), Sums.of(outcome)

    weights = chosen(state.params, learner.objective.trains)
    gradients, sums = jax.grad(loss_of, has_aux=True)(weights)
    updates, statistics = optimizer.build().update(gradients, state.optimizer, weights)
    weights = jax.tree.map(lambda old, update: old + learning_rate * update, weights, updates)
    params = overlaid(state.params, chosen(weights, current.objective.trains))

    sums = sums.adding(gradient_norm=Mean(optax.tree.norm(gradients), jnp.ones(())))
    return State(learner.settled(params, turn), statistics), sums


@functools.lru_cache(maxsize=32)
def compiled(
    learner: Learner, optimizer: Optimizer, turn: int = 0
) -> tuple[Callable[..., State], Callable[..., tuple[State, Sums]]]:
    """`initial_state` and `train_step` for the mesh. The step reuses its state's memory."""
    everywhere, split = sharding.replicated(), sharding.by_example()
    initialise = jax.jit(
        functools.partial(initial_state, learner, optimizer),
        out_shardings=everywhere,
        compiler_options={"xla_backend_optimization_level": 0},  # It runs once.
    )
    step = jax.jit(
        functools.partial(train_step, learner, optimizer, turn=turn),
        in_shardings=(everywhere, split, None, None, None),
        out_shardings=everywhere,
        donate_argnums=0,
    )
    return initialise, step
