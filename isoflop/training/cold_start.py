"""Holds the backbone still while a fresh head learns, as GECToR does."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from isoflop.objectives.learner import BACKBONE, Params
from isoflop.training.optimizers import Optimizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class ColdStart(Optimizer):
    """Another optimiser, which neither sees nor moves the backbone in the first `steps`."""

    optimizer: Optimizer
    steps: int

    def rule(self) -> optax.GradientTransformation:
        return self.optimizer.rule()

    def build(self) -> optax.GradientTransformation:
        def update(updates: Params, count: Any, params: Any = None) -> tuple[Params, Any]:
            thawed = count >= self.steps
            gated = jax.tree.map(lambda each: each * thawed, updates[BACKBONE])
            return {**updates, BACKBONE: gated}, count + 1

        gate = optax.GradientTransformation(lambda _: jnp.zeros((), jnp.int32), update)
        # The second gate is for weight decay, which needs no gradient.
        return optax.chain(gate, self.optimizer.build(), gate)
