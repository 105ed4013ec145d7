"""Several objectives for one model: mixed step by step, or one after another."""

import abc
import bisect
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from isoflop.errors import UserError
from isoflop.models import KeyStream, Transformer, TransformerConfig
from isoflop.objectives.base import (
    Batch,
    Objective,
    Outcome,
    Params,
    PretrainingObjective,
    real_positions,
)


@dataclasses.dataclass(frozen=True)
class CompositeObjective(PretrainingObjective):
    """Base class of mixtures and schedules. Each step trains one of `objectives`, at its own cost.

    Heads with the same name are shared. Each objective's metrics are logged under its number, as in
    "2/mlm_loss".

    Attributes:
        weights: each objective's share of the run. By default the shares are equal.
        unit: whether those are shares of the steps or of the FLOPs.
    """

    objectives: tuple[PretrainingObjective, ...]
    weights: tuple[float, ...] | None = None
    unit: Literal["steps", "flops"] = "steps"

    def check(self) -> None:
        self.require("objectives", len(self.objectives) > 1, "two or more")
        fit = len(self._weights) == len(self.objectives) and min(self._weights) > 0
        self.require("weights", fit, "one number above 0 for each objective")

    @abc.abstractmethod
    def divide(self, step: int, steps: int, shares: Sequence[float]) -> list[int]:
        """Returns how many of the first `step` of `steps` steps each objective gets."""

    @property
    def continues_text(self) -> bool | None:  # type: ignore[override]
        return self.objectives[-1].continues_text

    @property
    def columns(self) -> frozenset[str]:
        return frozenset().union(*(objective.columns for objective in self.objectives))

    def window(self, input_length: int) -> int:
        return max(objective.window(input_length) for objective in self.objectives)

    def trains(self, path: tuple[str, ...]) -> bool:
        return any(objective.trains(path) for objective in self.objectives)

    def fill_logits(
        self, model: Transformer, batch: Batch, random: KeyStream
    ) -> Float[Array, "batch vocabulary"]:
        """Uses the last of the objectives that can fill a blank."""
        for objective in reversed(self.objectives):
            with contextlib.suppress(UserError):
                return objective.fill_logits(model, batch, random)
        return super().fill_logits(model, batch, random)

    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        raise NotImplementedError("Each of components() has its own loss.")

    def components(self) -> tuple[Objective, ...]:
        return tuple(
            _Component(self, inner, number)
            for number, objective in enumerate(self.objectives)
            for inner in objective.components()
        )

    def step_shares(self, costs: Sequence[int]) -> list[float]:
        return [
            share * inner
            for share, (objective, own) in zip(
                self._shares(costs), self._with_costs(costs), strict=True
            )
            for inner in objective.step_shares(own)
        ]

    def steps_taken(self, step: int, steps: int, costs: Sequence[int]) -> list[int]:
        shares = self._shares(costs)
        so_far, in_all = self.divide(step, steps, shares), self.divide(steps, steps, shares)
        return [
            count
            for number, (objective, own) in enumerate(self._with_costs(costs))
            for count in objective.steps_taken(so_far[number], in_all[number], own)
        ]

    def diagnose(self, figures: Mapping[str, float]) -> str | None:
        for number, objective in enumerate(self.objectives):
            prefix = _prefix(number)
            own = {k.removeprefix(prefix): v for k, v in figures.items() if k.startswith(prefix)}
            if own and (warning := objective.diagnose(own)):
                return warning
        return None

    @property
    def _weights(self) -> Sequence[float]:
        return self.weights or [1.0] * len(self.objectives)

    def _with_costs(self, costs: Sequence[int]) -> Iterator[tuple[Objective, list[int]]]:
        """Pairs each objective with the `costs` of its own components."""
        left = iter(costs)
        for objective in self.objectives:
            yield objective, list(itertools.islice(left, len(objective.components())))

    def _shares(self, costs: Sequence[int]) -> list[float]:
        weights = np.array(self._weights)
        if self.unit == "flops":
            weights /= [np.dot(part.step_shares(own), own) for part, own in self._with_costs(costs)]
        return (weights / weights.sum()).tolist()


@dataclasses.dataclass(frozen=True)
class ObjectiveMixture(CompositeObjective):
    """Interleaves objectives, with each one's steps spread evenly over the run.

    ObjectiveMixture((a, b, c), weights=(2, 1, 1))  # Of every four steps, two train a.
    """

    def divide(self, step: int, steps: int, shares: Sequence[float]) -> list[int]:
        counts: list[int] = []
        for number, share in enumerate(shares):
            counts.append(int((step - sum(counts)) * (share / sum(shares[number:])) + 0.5))
        return counts


@dataclasses.dataclass(frozen=True)
class ObjectiveSchedule(CompositeObjective):
    """Trains objectives one after another. The optimiser and the learning rate carry on.

    ObjectiveSchedule((a, b), weights=(3, 1))  # a for 3/4 of the FLOPs, then b.
    """

    unit: Literal["steps", "flops"] = "flops"

    def divide(self, step: int, steps: int, shares: Sequence[float]) -> list[int]:
        ends = np.round(np.cumsum([0, *shares]) * steps).astype(int)
        return np.diff(ends.clip(max=step)).tolist()


@dataclasses.dataclass(frozen=True)
class _Component(Objective):
    """One objective of `whole`. It cuts rows to its own window, and numbers its metrics."""

    whole: CompositeObjective
    inner: Objective
    number: int

    @property
    def continues_text(self) -> bool | None:  # type: ignore[override]
        return self.inner.continues_text

    @property
    def columns(self) -> frozenset[str]:
        return self.whole.columns

    def require_fit(self, model: TransformerConfig) -> None:
        self.inner.require_fit(model)

    def tokens_read(self, length: Int[np.ndarray, " batch"], width: int) -> int:
        window = self._window(width)
        return self.inner.tokens_read(length.clip(max=window), window)

    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        window = self._window(batch["tokens"].shape[1])
        beside_language_model = any(o.continues_text is not False for o in self.whole.components())
        if self.continues_text is False and beside_language_model and not model.config.has_encoder:
            batch = _without(model.ids.eos, batch)  # To this objective, EOS ends a sequence.
        cut = {k: v[:, :window] if v.ndim > 1 else v.clip(max=window) for k, v in batch.items()}
        outcome = self.inner.loss(model, cut, random)

        def numbered(figures: Mapping[str, Any]) -> dict[str, Any]:
            return {_prefix(self.number) + name: value for name, value in figures.items()}

        return Outcome(**{part: numbered(figures) for part, figures in vars(outcome).items()})

    def trains(self, path: tuple[str, ...]) -> bool:
        return self.inner.trains(path)

    def begin(self, params: Params) -> Params:
        return self.inner.begin(params)

    def derive(self, params: Params) -> Params:
        return self.inner.derive(params)

    def _window(self, width: int) -> int:
        return self.whole.objectives[self.number].window(input_length_for(self.whole, width))


@functools.cache
def input_length_for(objective: PretrainingObjective, width: int) -> int:
    """Inverts `window`, which is at least half of its argument."""
    return bisect.bisect_left(range(2 * width + 8), width, lo=4, key=objective.window)


def _without(token: int, batch: Batch) -> Batch:
    """Returns the batch with that token taken out of each row, and the rest moved up."""
    tokens, length = batch["tokens"], batch["length"]
    gone = (tokens == token) & real_positions(length, tokens.shape[1])
    order = jnp.argsort(gone, axis=1, stable=True)
    own = [name for name in ("tokens", "word_starts", "sentence_starts") if name in batch]
    moved = {name: jnp.take_along_axis(batch[name], order, axis=1) for name in own}
    return {**batch, **moved, "length": length - gone.sum(axis=1)}


def _prefix(number: int) -> str:
    return f"{number + 1}/"
