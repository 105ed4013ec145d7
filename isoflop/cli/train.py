"""isoflop train"""

import dataclasses
import logging
import re

from isoflop import storage
from isoflop.analysis.terms import flops_text
from isoflop.cli import terminal
from isoflop.config import gin_config, gin_sources
from isoflop.config.gin_flags import GinFlags
from isoflop.errors import UserError
from isoflop.objectives.learner import BACKBONE
from isoflop.tasks import preparation
from isoflop.tasks.training_data import TaskData
from isoflop.training import trainer
from isoflop.training.checkpointing import bucket_checkpoints
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.training.distributed import stopping
from isoflop.training.run import Run
from isoflop.workflows import jobs
from isoflop.workflows.finetuning import FineTuning, Tuning
from isoflop.workflows.progress import ProgressBars

logger = logging.getLogger(__name__)


@stopping.on_sigterm()
def run(flags: GinFlags) -> None:
    resolved = gin_config.resolve(gin_sources.collect(flags))
    job = resolved.value
    if not isinstance(job, jobs.TrainingJob):
        raise UserError("This config does not train one model. Use `isoflop compare` or `eval`.")
    gin_config.check_all_used([resolved])
    folder = storage.path_of(job.model_dir)
    bucket_checkpoints.require_writable(folder)
    with preparation.shared_in(folder):
        if isinstance(job, jobs.Pretraining):
            tuning = Tuning(job.plan(*job.open_corpus()), choosers={})
        else:
            assert isinstance(job, FineTuning)
            tuning = _tuning(job)
    planned = tuning.run

    title = type(planned.learner.objective).__name__
    terminal.say(
        f"{title} on the {planned.learner.model.summary()} ({planned.cost.total_parameters:,} "
        f"weights): {planned.steps:,} steps, {flops_text(planned.total_flops)} FLOPs"
        + (f", {planned.epochs:.3g} epochs." if len(planned.rows) else ", streamed.")
    )
    if planned.start:
        _say_what_is_new(planned, planned.start)
        _warn_of_t5x_steps(planned, planned.start)
    if isinstance(job, jobs.Pretraining):
        jobs.warn_of_repeats("This run", planned)
    if resumed := Checkpoint.newest(folder):
        logger.info("Found the checkpoint %s", resumed.folder)
    with ProgressBars() as bars, bars.following(title, planned) as show:
        trainer.train(planned, folder, gin_text=resolved.text, on_step=show)
    if bars.speed:
        terminal.say(f"It trained at {bars.speed}.")
    if bars.loss is not None:
        terminal.say(f"Over its last steps the loss was {bars.loss:.3f}.")
    tuning.choose_best(folder)
    for task, best in Checkpoint.best_in(folder).items():
        terminal.say(
            f"The best for {task} is step {best['step']}: {best['metric']} {best['value']:.2f}."
        )
    terminal.say(f"Finished. The last checkpoint is {Checkpoint.all_in(folder)[-1].folder}.")


def _say_what_is_new(planned: Run, start: Checkpoint) -> None:
    shapes = planned.learner.shapes(planned.batch_shape)
    kept = start.inheritance(planned.learner, shapes)
    new = sorted((shapes.keys() - kept.keys()) | (shapes[BACKBONE].keys() - kept[BACKBONE].keys()))
    terminal.say(f"It starts from {start.folder}, with {', '.join(new) or 'nothing'} untrained.")


def _warn_of_t5x_steps(planned: Run, start: Checkpoint) -> None:
    source = start.about["provenance"].get("imported_from", "")
    found, steps = re.search(r"checkpoint_(\d+)/?$", source), planned.training.duration.steps
    if found and steps and 0 < (before := int(found[1])) < steps:
        logger.warning(
            "TRAIN_STEPS counts from 0 here, and in T5X from this checkpoint's step %d. For T5X's "
            "length, set TRAIN_STEPS = %d.",
            before, steps - before,
        )  # fmt: skip


def _tuning(job: FineTuning) -> Tuning:
    members = job.members()
    checkpoint = Checkpoint.find(job.checkpoint)
    vocabulary = jobs.vocabulary_of(checkpoint, job.catalog)
    data = TaskData.open(job.catalog, members, vocabulary)
    tuning = job.plan(data, checkpoint.model, vocabulary, checkpoint.identity)
    return dataclasses.replace(tuning, run=dataclasses.replace(tuning.run, start=checkpoint))
