"""What the trainer asks of an objective."""

import abc
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from isoflop.errors import UserError
from isoflop.models import KeyStream, Transformer, TransformerConfig
from isoflop.models.config import Stacks
from isoflop.settings import Settings

Batch = Mapping[str, Array]
Params = dict[str, Any]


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

    def __post_init__(self) -> None:
        for name, figure in (*self.losses.items(), *self.metrics.items()):
            if not isinstance(figure, Mean) or any(map(np.ndim, figure)):
                raise UserError(
                    f"The objective's {name!r} must be a Mean of two scalars, such as "
                    "Mean((losses * counted).sum(), counted.sum())."
                )


@dataclasses.dataclass(frozen=True)
class Objective(Settings, abc.ABC):
    """A frozen dataclass with a `loss` method.

    Attributes:
        stacks: the architectures it can train.
        because: why it cannot train the others.
        continues_text: its models take a prompt as the start of a text, with no EOS after it.
    """

    stacks: ClassVar[tuple[Stacks, ...]] = ("encoder", "decoder", "encoder_decoder")
    because: ClassVar[str] = ""
    continues_text: ClassVar[bool] = False

    @abc.abstractmethod
    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        """Runs inside the compiled step. Flax modules made here are trained with the model."""

    def require_fit(self, model: TransformerConfig) -> None:
        """Refuses an architecture that it cannot train."""
        if model.stacks not in self.stacks:
            raise UserError(
                f"{type(self).__name__} cannot train a model whose TransformerConfig.stacks is "
                f"{model.stacks!r}{self.because and ': '}{self.because}. It needs "
                f"{' or '.join(map(repr, self.stacks))}."
            )

    def padded_columns(self, columns: Collection[str]) -> frozenset[str]:
        """Those of a batch's columns that may be cut to its longest `length`, to no effect."""
        return frozenset()

    def trains(self, path: tuple[str, ...]) -> bool:
        """Whether the weights at this path learn."""
        return True

    def begin(self, params: Params) -> Params:
        """Adjusts weights that it did not train: fresh, a checkpoint's or another turn's."""
        return params

    def derive(self, params: Params) -> Params:
        """Works out the weights that follow from others, before each loss and after each update."""
        return params

    def diagnose(self, figures: Mapping[str, float]) -> str | None:
        """Returns a warning if figures logged well into a run show that it is going wrong."""
        return None

    # Only objectives that take turns override the rest.

    def components(self) -> tuple["Objective", ...]:
        """Each step trains one of these."""
        return (self,)

    def step_shares(self, costs: Sequence[int]) -> list[float]:
        """Each turn's share of the steps, given the FLOPs of one step of each."""
        return [1.0]

    def steps_taken(self, step: int, steps: int, costs: Sequence[int]) -> list[int]:
        """How many of the first `step` of a run's `steps` went to each turn."""
        return [step]

    def tokens_read(self, length: Int[np.ndarray, " batch"], width: int) -> int:
        """How many tokens a turn reads of rows that are `width` wide."""
        return int(length.sum())


@dataclasses.dataclass(frozen=True)
class PretrainingObjective(Objective):
    """Learns from raw text: `batch["tokens"]`, of which `batch["length"]` in each row are real."""

    @property
    def columns(self) -> frozenset[str]:
        """What else it wants in a batch, of what data/rows/annotated_windows.py offers."""
        return frozenset()

    def window(self, input_length: int) -> int:
        """How many raw tokens make an input of `input_length`."""
        return input_length

    def fill_logits(
        self, model: Transformer, batch: Batch, random: KeyStream
    ) -> Float[Array, "batch vocabulary"]:
        """Optional, for `Model.fill`: the logits of the token at each row's `position`.

        `batch` has framed `tokens`, their `length`, and `blanks`, which marks the hidden ones.
        """
        raise UserError(f"A model trained by {type(self).__name__} cannot fill a [MASK].")


def real_positions(length: Int[Array, "*batch"], width: int) -> Bool[Array, "*batch width"]:
    return jnp.arange(width) < length[..., None]
