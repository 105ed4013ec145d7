"""Learning-rate schedules. They run on the host, so one compiled step serves them all."""

import abc
import dataclasses
import math

from isoflop.settings import Settings


@dataclasses.dataclass(frozen=True)
class Schedule(Settings, abc.ABC):
    """Base class of learning-rate schedules, whose highest rate is at most `peak`.

    A job gives a schedule without a `peak` the default rate of its optimiser.
    """

    peak: float | None = None

    def check(self) -> None:
        self.require_positive("peak")

    @property
    def peak_rate(self) -> float:
        """`peak`, which a job has set by the time it trains."""
        assert self.peak
        return self.peak

    @abc.abstractmethod
    def rate(self, step: int, total_steps: int) -> float:
        """Returns the learning rate of update number `step`, counted from 0."""

    def trunk(self, total_steps: int) -> tuple["Schedule", int] | None:
        """Returns the schedule that runs of all lengths start with, and how long this one does.

        A study trains that shared start once. None means that there is none.
        """
        return None


@dataclasses.dataclass(frozen=True)
class Constant(Schedule):
    """The rate is `peak` throughout."""

    def rate(self, step: int, total_steps: int) -> float:
        return self.peak_rate


@dataclasses.dataclass(frozen=True)
class InverseSqrt(Schedule):
    """T5's schedule: `peak` for `plateau_steps`, then falling as 1/√step. T5's peak is 0.01."""

    plateau_steps: int = 10_000

    def check(self) -> None:
        self.require_positive("peak", "plateau_steps")

    def rate(self, step: int, total_steps: int) -> float:
        return self.peak_rate * math.sqrt(self.plateau_steps / max(step, self.plateau_steps))


@dataclasses.dataclass(frozen=True)
class LinearDecay(Schedule):
    """ELECTRA's: a line from the peak down to 0 over the whole run, times a linear warm-up.

    The warm-up takes `warmup_steps`, or `warmup_share` of the run if that is not set.
    """

    warmup_steps: int | None = None
    warmup_share: float = 0.1

    def check(self) -> None:
        super().check()
        self.require("warmup_share", 0 <= self.warmup_share <= 1, "from 0 to 1")

    def rate(self, step: int, total_steps: int) -> float:
        warmup = self.warmup_share * total_steps if self.warmup_steps is None else self.warmup_steps
        return self.peak_rate * min(1, (step + 1) / max(warmup, 1)) * (1 - step / total_steps)


@dataclasses.dataclass(frozen=True)
class Trapezoid(Schedule):
    """Warmup-stable-decay: a linear warm-up, a plateau, and a linear fall to 0.

    The fall takes the last `decay_share` of the run. Until then, nothing depends on the run's
    length.
    """

    warmup_steps: int = 100
    decay_share: float = 0.2

    def check(self) -> None:
        super().check()
        self.require("warmup_steps", self.warmup_steps >= 0, "at least 0")
        self.require("decay_share", 0 <= self.decay_share <= 1, "from 0 to 1")

    def rate(self, step: int, total_steps: int) -> float:
        rising = (step + 1) / max(self.warmup_steps, 1)
        falling = (total_steps - step) / self._decay_steps(total_steps)
        return self.peak_rate * min(1, rising) * min(1, falling)

    def trunk(self, total_steps: int) -> tuple[Schedule, int] | None:
        shared = total_steps - self._decay_steps(total_steps)
        return (dataclasses.replace(self, decay_share=0), shared) if shared > 0 else None

    def _decay_steps(self, total_steps: int) -> int:
        return max(1, round(self.decay_share * total_steps))
