"""isoflop train"""

import dataclasses
import logging

from isoflop import storage
from isoflop.errors import UserError
from isoflop.evaluation.verdicts import flops_text
from isoflop.launch import gin_config, gin_sources, jobs, terminal
from isoflop.launch.gin_flags import GinFlags
from isoflop.launch.progress import ProgressBars
from isoflop.tasks.catalog import open_store
from isoflop.training import trainer
from isoflop.training.checkpoints import Checkpoint
from isoflop.training.run import Run

logger = logging.getLogger(__name__)


def run(flags: GinFlags) -> None:
    resolved = gin_config.resolve(gin_sources.collect(flags))
    job = resolved.value
    if not isinstance(job, jobs.Pretraining | jobs.FineTuning):
        raise UserError("This config does not train one model. Use `isoflop compare` or `eval`.")
    gin_config.check_all_used([resolved])
    planned = job.plan(*job.open_corpus()) if isinstance(job, jobs.Pretraining) else _tuning(job)

    folder = storage.path_of(job.model_dir)
    title = type(planned.learner.objective).__name__
    terminal.say(
        f"{title} on the {planned.learner.model.summary()} ({planned.cost.total_parameters:,} "
        f"weights): {planned.steps:,} steps, {flops_text(planned.total_flops)} FLOPs, "
        f"{planned.epochs:.3g} epochs."
    )
    if planned.start:
        _say_what_is_new(planned, planned.start)
    if isinstance(job, jobs.Pretraining):
        jobs.warn_of_repeats("This run", planned)
    if resumed := Checkpoint.newest(folder):
        logger.info("Found the checkpoint %s", resumed.folder)
    with ProgressBars() as bars, bars.following(title, planned) as show:
        trainer.train(planned, folder, gin_text=resolved.text, on_step=show)
    terminal.say(f"Finished. The last checkpoint is {Checkpoint.find(folder).folder}.")


def _say_what_is_new(planned: Run, start: Checkpoint) -> None:
    shapes = planned.learner.shapes(planned.batch_shape)
    new = sorted(shapes.keys() - start.inheritance(planned.learner, shapes).keys())
    terminal.say(f"It starts from {start.folder}, with {', '.join(new) or 'nothing'} untrained.")


def _tuning(job: jobs.FineTuning) -> Run:
    source = job.catalog.task(job.task)
    checkpoint = Checkpoint.find(job.checkpoint)
    vocabulary = jobs.vocabulary_of(checkpoint, job.catalog)
    store = open_store(source, "train", vocabulary, labelled=True)
    planned = job.plan(store, checkpoint.model, vocabulary, checkpoint.identity)
    return dataclasses.replace(planned, start=checkpoint)
