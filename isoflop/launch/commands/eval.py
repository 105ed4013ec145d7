"""isoflop eval"""

import dataclasses
import json
from typing import Any

from etils import epath

from isoflop import storage
from isoflop.data.store import TokenStore
from isoflop.errors import UserError
from isoflop.evaluation import scoring
from isoflop.launch import gin_config, gin_sources, jobs, terminal
from isoflop.launch.gin_flags import GinFlags
from isoflop.objectives.downstream import DownstreamObjective, LabelObjective
from isoflop.objectives.learner import Learner
from isoflop.tasks.catalog import open_store
from isoflop.training.checkpoints import Checkpoint


def run(flags: GinFlags) -> None:
    resolved = gin_config.resolve(gin_sources.collect(flags, ["runs/eval.gin"]))
    job = resolved.value
    if not isinstance(job, jobs.Evaluation):
        raise UserError("This config does not evaluate. Use --gin_file=runs/eval.gin alone.")
    gin_config.check_all_used([resolved])

    source = job.catalog.named_or_corpus(job.task, job.corpus)
    checkpoint = Checkpoint.find(job.checkpoint)
    vocabulary = jobs.vocabulary_of(checkpoint, job.catalog)
    job.catalog.user_tasks()  # The user's module may define the checkpoint's objective.
    learner = checkpoint.learner()
    store = open_store(source, job.split, vocabulary)
    output = storage.path_of(job.output_dir)
    learner = _fitted(checkpoint, learner, store)
    if isinstance(learner.objective, DownstreamObjective):
        figures = _on_task(job, checkpoint, learner, store, output)
    else:
        figures = _on_text(job, checkpoint, learner, store)

    name = store.about["name"]
    file = output / "metrics.json"
    earlier = json.loads(file.read_bytes()) if file.exists() else {}
    storage.write_json(file, earlier | {name: figures})
    rows = [(key, f"{value:.6g}") for key, value in figures.items()]
    terminal.print_table(f"{name} ({job.split})", ("metric", "value"), rows)
    terminal.say(f"\nWrote {output / 'metrics.json'}.")


def _fitted(checkpoint: Checkpoint, learner: Learner, store: TokenStore) -> Learner:
    """The learner, with its labels spelt as the task spells them."""
    objective, name = learner.objective, store.about["name"]
    if not isinstance(objective, DownstreamObjective):
        if store.about["kind"] != "corpus":
            raise UserError(
                f"{checkpoint.folder} is only pretrained, so it cannot answer {name}. Train it "
                "with runs/finetune.gin or runs/probe.gin first."
            )
        return learner
    per_word = isinstance(objective, LabelObjective) and objective.per_word
    ours, theirs = (
        list(map(str.lower, names)) for names in (objective.labels, store.about["labels"])
    )
    if (ours, per_word) != (theirs, store.about["kind"] == "tagging"):
        raise UserError(
            f"{checkpoint.folder} was trained on the labels {', '.join(objective.labels)}, which "
            f"are not those of {name}."
        )
    objective = dataclasses.replace(objective, labels=store.about["labels"])
    return dataclasses.replace(learner, objective=objective)


def _on_task(
    job: jobs.Evaluation,
    checkpoint: Checkpoint,
    learner: Learner,
    store: TokenStore,
    output: epath.Path,
) -> dict[str, Any]:
    rows = jobs.example_rows(learner, store)
    params = jobs.params_of(checkpoint, learner, rows)
    scores = scoring.score(
        learner, params, checkpoint.vocabulary, store, rows, job.batch_size, job.max_examples
    )
    scores.write_predictions(output / f"{store.about['name']}.predictions.jsonl")
    values = {metric: scores.value(metric) for metric in store.about["metrics"]}
    return {"examples": len(scores.targets), **values, "loss": scores.loss}


def _on_text(
    job: jobs.Evaluation, checkpoint: Checkpoint, learner: Learner, store: TokenStore
) -> dict[str, Any]:
    rows = jobs.windows_as_trained(checkpoint, store)
    count = min(len(rows), job.max_examples or len(rows))
    params = jobs.params_of(checkpoint, learner, rows)
    return {"examples": count} | scoring.held_out_figures(
        learner, params, rows, job.batch_size, count
    )
