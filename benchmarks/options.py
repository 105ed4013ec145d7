"""What the command line tells every part of the speed benchmark."""

import dataclasses

import jax

from benchmarks.configs import job_from
from isoflop.workflows.jobs import Pretraining


@dataclasses.dataclass(frozen=True)
class Options:
    recipes: tuple[str, ...]
    bindings: tuple[str, ...]
    corpus: str | None
    data: str | None
    rounds: int
    alone: bool

    def recipes_or_usual(self) -> tuple[str, ...]:
        small = ("electra_small", "bert_small", "t5_small")
        return self.recipes or (small if on_cpu() else ("electra_base", "t5_base"))

    def lines(self, *more: str) -> tuple[str, ...]:
        """Of gin, for a recipe: 16 rows of 128 on a CPU, and 32 of its own length elsewhere."""
        small = ("BATCH_SIZE = 16", "TASK_FEATURE_LENGTHS = {'inputs': 128}")
        return (*(small if on_cpu() else ("BATCH_SIZE = 32",)), *self.bindings, *more)

    def job(self, recipe: str, *more: str) -> Pretraining:
        return job_from(f"recipes/{recipe}.gin", lines=self.lines(*more))


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"
