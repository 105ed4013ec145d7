"""Fine-tuning and scoring on GLUE's real lengths. Both libraries get the same batches of tokens."""

import functools
import itertools
import tempfile
from collections.abc import Iterator

import jax
import numpy as np

from benchmarks import timing
from benchmarks.configs import job_from
from benchmarks.options import Options
from benchmarks.timing import OURS, Work
from isoflop.cli import main as cli
from isoflop.cli import runtime, terminal
from isoflop.data.batching import HostBatch, ordered_batches, training_batches
from isoflop.evaluation.evaluator import Evaluator
from isoflop.tasks.sources import open_store
from isoflop.tasks.training_data import TaskData
from isoflop.training import step
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.training.run import Run

VOCABULARY_FROM = "google/bert_uncased_L-2_H-128_A-2"
TASKS = ("glue_sst2", "glue_mrpc")
STEPS, ROWS_SCORED_AT_ONCE = 3, 64


class Task:
    """As runs/finetune.gin has it, for an untrained model of ELECTRA-Small's size."""

    def __init__(self, name: str, imported: str, options: Options) -> None:
        self._imported, self._model = imported, options.job("bert_small").architecture
        self._lines = (
            f"MIXTURE_OR_TASK_NAME = {name!r}", f"DATA_DIR = {options.data!r}",
            f"INITIAL_CHECKPOINT_PATH = {imported!r}",
        )  # fmt: skip

    def open(self) -> tuple[Run, Evaluator]:
        job = job_from("runs/finetune.gin", lines=self._lines)
        start = Checkpoint.find(self._imported)
        data = TaskData.open(job.catalog, job.members(), start.vocabulary)
        run, source = job.plan(data, self._model, start.vocabulary, None).run, data.parts[0].source
        store = open_store(source, "validation", start.vocabulary)
        return run, Evaluator.of(run.learner, source, store, None)


def batches_of(run: Run) -> Iterator[HostBatch]:
    return training_batches(run.rows, run.training.batch_size, seed=0, start=0)


def ours(task: Task, scoring: bool) -> Work:
    runtime.set_up()
    run, exam = task.open()
    placement, batches = run.placement(), batches_of(run)
    initialise, train_step = step.compiled(run.learner, run.training.optimizer, 0, placement)
    state = initialise(0, next(batches_of(run)))
    if scoring:
        return lambda _: exam.predict(state.params, run.vocabulary, ROWS_SCORED_AT_ONCE)

    def steps(count: int) -> object:
        nonlocal state
        for number, batch in enumerate(itertools.islice(batches, count)):
            state, _ = train_step(state, placement.put(batch), 0, number, 1e-4)
        return jax.block_until_ready(state)

    return steps


def theirs(task: Task, scoring: bool, by_length: bool = False) -> Work:
    from benchmarks import transformers_steps

    run, exam = task.open()
    if not scoring:
        return transformers_steps.finetuning(run.learner, batches_of(run))
    order = np.arange(len(exam.rows))
    order = np.argsort(-exam.rows.take(order)["length"]) if by_length else order
    batches = ordered_batches(exam.rows, ROWS_SCORED_AT_ONCE, order)
    return transformers_steps.scoring(run.learner, list(batches))


def report(options: Options) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if status := cli.run(["import", VOCABULARY_FROM, f"--output={folder}/model"]):
            raise SystemExit(status)
        for name, scoring in itertools.product(TASKS, (False, True)):
            task = Task(name, f"{folder}/model", options)
            task.open()  # Tokenises once, for all.
            peers = {"Transformers": functools.partial(theirs, task, scoring)}
            if scoring:
                peers["Transformers, sorted by length"] = functools.partial(
                    theirs, task, True, True
                )
            contenders = {OURS: functools.partial(ours, task, scoring)}
            contenders |= {} if options.alone else peers
            terminal.print_table(
                f"{name}, {'scoring' if scoring else 'fine-tuning'}",
                ("", "ms for the split" if scoring else "ms a step", "isoflop's speed"),
                timing.rows_of(
                    timing.in_turns(contenders, min(options.rounds, 3), 1 if scoring else STEPS)
                ),
            )
