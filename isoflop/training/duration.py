"""The length of a run, in whichever unit it was given."""

import dataclasses

from isoflop.errors import UserError
from isoflop.settings import Settings


@dataclasses.dataclass(frozen=True)
class Duration(Settings):
    """How long to train. Set exactly one field.

    Attributes:
        flops: executed FLOPs, as counted from the step's trace.
        tokens: tokens of raw text, before corruption.
    """

    steps: int | None = None
    flops: float | None = None
    tokens: float | None = None
    epochs: float | None = None

    def check(self) -> None:
        self.require_positive("flops", "tokens", "epochs")
        self.require("steps", self.steps is None or self.steps >= 0, "at least 0")

    def in_steps(self, step_flops: int, step_tokens: float, steps_per_epoch: float | None) -> int:
        """Returns the nearest whole number of steps, given what one step takes."""
        given = {unit: n for unit, n in dataclasses.asdict(self).items() if n is not None}
        if len(given) != 1:
            raise UserError("Set one of TRAIN_STEPS, TRAIN_FLOPS, TRAIN_TOKENS and TRAIN_EPOCHS.")
        ((unit, amount),) = given.items()
        if unit == "steps":
            return amount
        if unit == "epochs":
            if steps_per_epoch is None:
                raise UserError("TRAIN_EPOCHS depends on the data. Set TRAIN_STEPS instead.")
            return max(1, round(amount * steps_per_epoch))
        cost, name = (step_flops, "FLOPs") if unit == "flops" else (step_tokens, "tokens")
        if amount < cost:
            raise UserError(
                f"A budget of {amount:.3g} {name} is below one step, which takes {cost:.3g}. "
                "Raise the budget, or lower BATCH_SIZE."
            )
        return round(amount / cost)
