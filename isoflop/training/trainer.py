"""The training loop, for every objective."""

import collections
import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from etils import epath

from isoflop.data.batching import Stream, prefetch, training_batches
from isoflop.errors import DivergedError, Stopped
from isoflop.objectives.base import Batch
from isoflop.objectives.learner import Params, overlaid
from isoflop.training import checkpoints, run_folder, sharding, stopping
from isoflop.training.checkpoints import Checkpoint
from isoflop.training.logs import Logs
from isoflop.training.run import Run
from isoflop.training.step import State, compiled
from isoflop.training.tally import Sums, Tally

logger = logging.getLogger(__name__)

# How far the host may run ahead of the device before it waits for the oldest step.
_MOST_STEPS_IN_FLIGHT = 16
_STEPS_BEFORE_DIAGNOSIS = 5_000


class Progress(NamedTuple):
    """Totals after a finished step."""

    step: int
    tokens: int
    flops: int
    loss: float


def train(
    run: Run,
    folder: epath.Path,
    *,
    gin_text: str | None = None,
    on_step: Callable[[Progress], None] = lambda progress: None,
    save_last: bool = True,
) -> Params:
    """Trains to the end, from the folder's newest checkpoint if it has one."""
    training = run.training
    if run.steps:
        sharding.check_batch_size(training.batch_size)
    turns = range(len(run.learner.turns()))
    train_steps = [compiled(run.learner, training.optimizer, turn)[1] for turn in turns]

    with run_folder.claim(folder, run, gin_text), contextlib.ExitStack() as opened:
        resumed = Checkpoint.newest(folder)
        state = _starting_state(run, resumed)
        books = opened.enter_context(contextlib.closing(_Books(run, folder, resumed, on_step)))
        batches = opened.enter_context(
            contextlib.closing(prefetch(_batches(run, books.step, folder)))
        )

        def save() -> None:
            books.settle()  # Raises if a step diverged, so that only good states are saved.
            checkpoints.save(
                folder, books.step, state._asdict(), run.learner, run.vocabulary, books.carried(),
                training.checkpoints_kept,
            )  # fmt: skip

        opened.enter_context(stopping.deferred())
        poll = stopping.Poll()
        for step in range(books.step, run.steps):
            batch, tokens = next(batches)
            rate = training.schedule.rate(step, run.steps)
            state, sums = train_steps[run.turn_at(step)](state, batch, training.seed, step, rate)
            books.expect(sums, tokens, rate)
            stop = poll.says_stop()
            if (stop or (step + 1) % training.checkpoint_period == 0) and step + 1 < run.steps:
                save()
                if stop:
                    raise Stopped

        books.settle()
        if save_last and not (resumed and resumed.step == run.steps):
            save()
        return state.params


def _starting_state(run: Run, resumed: Checkpoint | None) -> State:
    initialise, _ = compiled(run.learner, run.training.optimizer, 0)
    if resumed:
        return resumed.restore_state(jax.eval_shape(initialise, 0, run.batch_shape))
    blank = {name: np.zeros(part.shape, part.dtype) for name, part in run.batch_shape.items()}
    state = initialise(run.training.seed, blank)
    if run.start is None:
        return state
    inherited = run.start.restore_params(run.start.inheritance(run.learner, state.params))
    return state._replace(params=run.learner.begin(overlaid(state.params, inherited)))


def _batches(run: Run, start: int, folder: epath.Path) -> Iterator[tuple[Batch, int]]:
    """Batches on the devices, each with its number of real tokens."""
    size, seed = run.training.batch_size, run.training.seed
    if isinstance(run.rows, Stream):
        batches = run.rows.batches(size, seed, start, folder, run.training.checkpoint_period)
    else:
        batches = training_batches(run.rows, size, seed, start)
    turns, width = run.learner.objective.turns(), run.batch_shape["tokens"].shape[-1]
    for step, batch in enumerate(batches, start):
        tokens = turns[run.turn_at(step)].tokens_read(batch["length"], width)
        yield jax.device_put(batch, sharding.by_example()), tokens


class _Books:
    """Takes in the steps' results as the device finishes them, and logs their means."""

    def __init__(
        self,
        run: Run,
        folder: epath.Path,
        resumed: Checkpoint | None,
        on_step: Callable[[Progress], None],
    ) -> None:
        self.step = resumed.step if resumed else 0
        self._tokens = resumed.about["tokens"] if resumed else 0
        self._tally = Tally(resumed.about["unlogged"] if resumed else None)
        self._run, self._folder, self._on_step = run, folder, on_step
        self._logs = Logs(folder, self.step)
        self._in_flight: collections.deque[tuple[Sums, int, float]] = collections.deque()
        self._warned = False

    def expect(self, sums: Sums, tokens: int, rate: float) -> None:
        waiting = self._in_flight
        waiting.append((sums, tokens, rate))
        while waiting and (len(waiting) > _MOST_STEPS_IN_FLIGHT or waiting[0][0].is_ready()):
            self._enter(*waiting.popleft())

    def settle(self) -> None:
        while self._in_flight:
            self._enter(*self._in_flight.popleft())

    def carried(self) -> dict[str, object]:
        """Where a checkpoint comes from, and what lets the log go on as if unbroken."""
        return {
            "run": self._run.key,
            "total_steps": self._run.steps,
            "provenance": self._run.provenance,
            "tokens": self._tokens,
            "unlogged": self._tally.sums,
        }

    def close(self) -> None:
        self._logs.close()

    def _enter(self, sums: Sums, tokens: int, rate: float) -> None:
        run = self._run
        self.step += 1
        self._tokens += tokens
        self._tally.add(sums)
        figures = self._tally.figures()
        if not math.isfinite(figures["loss"] + figures["gradient_norm"]):
            kept = Checkpoint.newest(self._folder)
            raise DivergedError(
                f"The loss or its gradient is not finite at step {self.step}. "
                + (f"The last good checkpoint is {kept.folder}. " if kept else "")
                + "Try a lower LEARNING_RATE."
            )
        flops = run.flops_until(self.step)
        self._on_step(Progress(self.step, self._tokens, flops, figures["loss"]))
        if self.step % run.training.log_period == 0 or self.step == run.steps:
            totals = {"flops": flops, "tokens": self._tokens, "learning_rate": rate}
            self._logs.write(self.step, figures | totals)
            self._tally = Tally()
            self._diagnose(figures)

    def _diagnose(self, figures: dict[str, float]) -> None:
        due = self.step >= min(_STEPS_BEFORE_DIAGNOSIS, self._run.steps)
        if due and not self._warned and (warning := self._run.learner.objective.diagnose(figures)):
            logger.warning("%s, step %d: %s", self._folder, self.step, warning)
            self._warned = True
