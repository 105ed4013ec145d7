"""isoflop eval"""

import dataclasses
import json
import logging
from typing import Any

from etils import epath

from isoflop import storage
from isoflop.cli import terminal
from isoflop.config import gin_config, gin_sources
from isoflop.config.gin_flags import GinFlags
from isoflop.data.store import TokenStore
from isoflop.errors import UserError
from isoflop.evaluation import scoring
from isoflop.evaluation.evaluator import Evaluator
from isoflop.metrics.averages import AVERAGES, complete_averages
from isoflop.objectives import Denoising
from isoflop.objectives.downstream.base import DownstreamObjective
from isoflop.objectives.downstream.label_heads import Head
from isoflop.objectives.downstream.text_to_text import TextToText
from isoflop.objectives.edit_tagging import EditTagging
from isoflop.objectives.learner import Learner
from isoflop.tasks import training_data
from isoflop.tasks.catalog import Source, open_store
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.training.distributed import hosts
from isoflop.workflows import jobs

logger = logging.getLogger(__name__)

Figures = dict[str, Any]

_T5S_INPUTS = 512
_USUAL_SPLIT = "validation"


def run(flags: GinFlags) -> None:
    resolved = gin_config.resolve(gin_sources.collect(flags, ["runs/eval.gin"]))
    job = resolved.value
    if not isinstance(job, jobs.Evaluation):
        raise UserError("This config does not evaluate. Use --gin_file=runs/eval.gin alone.")
    gin_config.check_all_used([resolved])
    output = storage.path_of(job.output_dir)
    storage.require_writable(output)
    if job.task:
        sources = [member.source for member in job.catalog.members(job.task, job.feature_lengths)]
    else:
        sources = [job.catalog.named_or_corpus(None, job.corpus)]

    # Whatever can be refused is refused before anything is scored.
    sittings = [_prepare(job, source) for source in sources]
    file = output / "metrics.json"
    scores: dict[str, Figures] = json.loads(file.read_bytes()) if file.exists() else {}
    fresh = {}
    for checkpoint, store, exam in sittings:
        name = store.about["name"]
        fresh[name] = (
            _on_task(job, checkpoint, exam, output) if exam else _on_text(job, checkpoint, store)
        )
        _print(f"{name} ({job.split})", fresh[name])
        fresh[name] |= {} if job.split == _USUAL_SPLIT else {"split": job.split}
        hosts.on_first(lambda: storage.write_json(file, scores | fresh))
    # An encoder has a checkpoint for each task, so its scores come from several commands.
    scores = {name: figures for name, figures in (scores | fresh).items() if name not in AVERAGES}
    averages = _averages(
        {name: one for name, one in scores.items() if one.get("split", _USUAL_SPLIT) == job.split}
    )
    for name, figures in averages.items():
        _print(name, figures)
    hosts.on_first(lambda: storage.write_json(file, scores | averages))
    terminal.say(f"\nWrote {file}.")


def _prepare(
    job: jobs.Evaluation, source: Source
) -> tuple[Checkpoint, TokenStore, Evaluator | None]:
    vocabulary = jobs.vocabulary_of(Checkpoint.find(job.checkpoint), job.catalog)
    store = open_store(source, job.split, vocabulary)
    checkpoint = Checkpoint.find(job.checkpoint, store.about["name"])
    learner = checkpoint.learner().with_model(**{"dtype": job.dtype} if job.dtype != "auto" else {})
    if store.about["kind"] == "corpus":
        return checkpoint, store, None
    learner = dataclasses.replace(learner, objective=_objective(job, checkpoint, learner, store))
    return checkpoint, store, Evaluator.of(learner, source, store, job.max_examples)


def _objective(
    job: jobs.Evaluation, checkpoint: Checkpoint, learner: Learner, store: TokenStore
) -> DownstreamObjective:
    objective, about, lengths = learner.objective, store.about, job.feature_lengths
    if isinstance(objective, Head):
        ours = getattr(objective, "labels", None) if about["labels"] else None
        theirs = ours and about["labels"]
        if (
            objective.kind != about["kind"]
            or str(list(ours or ())).lower() != str(theirs or []).lower()
        ):
            trained = f"the labels {', '.join(ours)}" if ours else f"a {objective.kind} task"
            raise UserError(
                f"{checkpoint.folder} was trained on {trained}, unlike {about['name']}."
            )
        changes: dict[str, Any] = {"labels": theirs} if ours else {}
        if isinstance(objective, EditTagging):
            changes["tweaks"] = job.tweaks.over(objective.tweaks)
        return dataclasses.replace(
            objective, input_length=lengths.get("inputs", objective.input_length), **changes
        )
    if about["kind"] == "tagging" or not isinstance(objective, TextToText | Denoising):
        raise UserError(
            f"{checkpoint.folder} is only pretrained, or has no head for {about['name']}. Train it "
            "with runs/finetune.gin or runs/probe.gin first."
        )
    if isinstance(objective, TextToText):
        usual = {"inputs": objective.input_length, "targets": objective.target_length}
    else:
        longest = training_data.LONGEST_TEXT.get(about["kind"], 1)
        usual = {"inputs": _T5S_INPUTS, "targets": longest}
    lengths = usual | lengths
    written = TextToText(
        input_length=lengths["inputs"], target_length=lengths["targets"], decoding=job.decoding
    )
    return training_data.fitted(written, learner.model)


def _on_task(
    job: jobs.Evaluation, checkpoint: Checkpoint, exam: Evaluator, output: epath.Path
) -> Figures:
    name = exam.store.about["name"]
    if Checkpoint.best_in(storage.path_of(job.checkpoint)).get(name, {}).get("split") == job.split:
        logger.warning("%s: the checkpoint was chosen on this split, which flatters it.", name)
    params = jobs.params_of(checkpoint, exam.learner, exam.rows)
    answers = exam.predict(params, checkpoint.vocabulary, job.batch_size)
    hosts.on_first(lambda: answers.write(output / f"{name}.predictions.jsonl"))
    partial = {"partial": True} if exam.partial else {}
    return {"examples": exam.examples, **exam.values(answers), "loss": answers.loss, **partial}


def _on_text(job: jobs.Evaluation, checkpoint: Checkpoint, store: TokenStore) -> Figures:
    rows, learner = jobs.windows_as_trained(checkpoint, store), checkpoint.learner()
    count = min(len(rows), job.max_examples or len(rows))
    params = jobs.params_of(checkpoint, learner, rows)
    figures = scoring.held_out_figures(learner, params, rows, job.batch_size, count)
    return {"examples": count} | figures


def _averages(scores: dict[str, Figures]) -> dict[str, Figures]:
    averages: dict[str, Figures] = {}
    scored = {(task, metric) for task, figures in scores.items() for metric in figures}
    for name, weights in complete_averages(scored).items():
        tasks = [scores[task] for task in {task for task, _ in weights}]
        averages[name] = {
            "examples": sum(figures["examples"] for figures in tasks),
            "score": sum(
                weight * scores[task][metric] for (task, metric), weight in weights.items()
            ),
            **({"partial": True} if any("partial" in figures for figures in tasks) else {}),
        }
    return averages


def _print(title: str, figures: Figures) -> None:
    rows = [(key, f"{value:.6g}") for key, value in figures.items() if key != "partial"]
    remark = ": a partial split, not comparable with published scores" * ("partial" in figures)
    terminal.print_table(title + remark, ("metric", "value"), rows)
