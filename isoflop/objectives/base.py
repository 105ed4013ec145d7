"""What the trainer asks of an objective."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from isoflop.models import KeyStream, Transformer
from isoflop.models.config import Stacks
from isoflop.settings import Settings

Batch = Mapping[str, Array]


class Mean(NamedTuple):
    """A sum and what to divide it by, kept apart so that batches of any size add up exactly."""

    total: Float[Array, ""]
    weight: Float[Array, ""]

    @property
    def value(self) -> Float[Array, ""]:
        return self.total / jnp.where(self.weight > 0, self.weight, 1)


class Shown(NamedTuple):
    """Tokens for `isoflop show`: the `real` ones are printed, the `marked` ones in colour."""

    tokens: Int[Array, "batch length"]
    real: Bool[Array, "batch length"]
    marked: Bool[Array, "batch length"]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What an objective makes of a batch.

    Attributes:
        losses: the terms of the loss. Their means are added up, times their `coefficients`.
        coefficients: 1 for a term that is not named.
        metrics: other figures to log.
        shown: the examples as the model saw them. Costs nothing in training.
    """

    losses: Mapping[str, Mean]
    coefficients: Mapping[str, float] = dataclasses.field(default_factory=dict)
    metrics: Mapping[str, Mean] = dataclasses.field(default_factory=dict)
    shown: Mapping[str, Shown] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Objective(Settings, abc.ABC):
    """A frozen dataclass with a `loss` method.

    Attributes:
        stacks: the architectures it can train.
        continues_text: its models take a prompt as the start of a text, with no EOS after it.
    """

    stacks: ClassVar[tuple[Stacks, ...]] = ("encoder", "decoder", "encoder_decoder")
    continues_text: ClassVar[bool] = False

    @abc.abstractmethod
    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        """Runs inside the compiled step. Flax modules made here are trained with the model."""

    def trains(self, path: tuple[str, ...]) -> bool:
        """Whether the weights at this path learn."""
        return True

    def diagnose(self, figures: Mapping[str, float]) -> str | None:
        """Returns a warning if figures logged well into a run show that it is going wrong."""
        return None


@dataclasses.dataclass(frozen=True)
class PretrainingObjective(Objective):
    """Learns from raw text: `batch["tokens"]`, of which `batch["length"]` in each row are real."""

    def window(self, input_length: int) -> int:
        """How many raw tokens make an input of `input_length`."""
        return input_length


def real_positions(length: Int[Array, "*batch"], width: int) -> Bool[Array, "*batch width"]:
    return jnp.arange(width) < length[..., None]
