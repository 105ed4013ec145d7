"""isoflop infer"""

import contextlib
import io
import itertools
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from etils import epath

from isoflop import storage
from isoflop.config import gin_config, gin_sources
from isoflop.config.gin_flags import GinFlags
from isoflop.data.dataset import Dataset
from isoflop.data.readers import text_files
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError
from isoflop.objectives.downstream.label_heads import Head
from isoflop.objectives.downstream.written_answers import answer_of
from isoflop.tasks.benchmarks import submissions
from isoflop.tasks.catalog import Prepared, Source
from isoflop.tasks.prompts import Prompt, read_prompts
from isoflop.workflows.inference import Answerer, Inference, answerer_for

logger = logging.getLogger(__name__)

# So many batches are sorted by length together, and then written.
_BATCHES_AT_ONCE = 64


def run(
    flags: GinFlags,
    file: str | None,
    checkpoint: list[str] | None,
    output: str | None,
    input_format: str | None,
    score: bool,
    special_tokens: bool,
    submission: str | None,
) -> None:
    flags = flags.binding(CHECKPOINT_PATH=checkpoint)
    resolved = gin_config.resolve(gin_sources.collect(flags, ["runs/infer.gin"]))
    job = resolved.value
    if not isinstance(job, Inference):
        raise UserError("This config does not infer. Use --gin_file=runs/infer.gin alone.")
    gin_config.check_all_used([resolved])
    if job.task and file:
        raise UserError("Name a file or MIXTURE_OR_TASK_NAME, not both.")
    job.catalog.user_tasks()  # The user's module may define the checkpoint's objective.
    if submission:
        _submit(job, storage.path_of(submission), special_tokens)
        return
    dataset = _as_text(job.catalog.named_or_corpus(job.task, None), job) if job.task else None
    answerer = answerer_for(
        job, dataset.declaration.name if dataset else None, score, special_tokens
    )

    typed = not job.task and file in (None, "-") and sys.stdin.isatty()
    read = _reader(job, dataset, answerer, file, input_format, typed)
    notes = ReadWarnings()
    if not typed:  # A broken line should not be found after hours of work.
        for prompt in itertools.islice(read(notes), job.max_examples):
            answerer.check(prompt)
    for message in notes.messages():
        logger.warning("%s", message)

    prompts = itertools.islice(read(ReadWarnings()), job.max_examples)
    at_once = 1 if typed else _BATCHES_AT_ONCE * job.batch_size
    count = cut = 0
    if job.output_dir and not output:
        output = str(storage.path_of(job.output_dir) / "predictions.jsonl")
    with opened(destination_of(output, file)) as out:
        while chunk := list(itertools.islice(prompts, at_once)):
            for prompt in chunk if typed else ():
                answerer.check(prompt)
            for prompt, result in zip(chunk, answerer.answer(chunk, count), strict=True):
                print(as_line(prompt.record | result), file=out)
                cut += "tokens_cut" in result
            out.flush()
            count += len(chunk)
    if cut:
        logger.warning('%d of %d inputs were too long. "tokens_cut" says by how much.', cut, count)


def _reader(
    job: Inference,
    dataset: Dataset | None,
    answerer: Answerer,
    file: str | None,
    input_format: str | None,
    typed: bool,
) -> Callable[[ReadWarnings], Iterator[Prompt]]:
    if dataset:
        return lambda notes: _task_prompts(job, dataset, answerer, notes)
    if file and file != "-":
        if not (path := storage.path_of(file)).exists():
            raise UserError(f"There is no file {file}.")
        with path.open("rb") as stream:  # A pipe can be read only once.
            content = None if stream.seekable() else stream.read()
    elif typed:
        lines = enumerate((line.rstrip("\n") for line in sys.stdin), start=1)
        return lambda _: read_prompts(lines, "standard input", input_format)
    else:
        path, content = epath.Path("standard input"), sys.stdin.buffer.read()

    def read(notes: ReadWarnings) -> Iterator[Prompt]:
        stream = None if content is None else io.BytesIO(content)
        return read_prompts(text_files.read_lines(path, notes, stream), str(path), input_format)

    return read


def _as_text(source: Source, job: Inference) -> Dataset:
    if isinstance(source, Prepared) or source.declaration.kind == "corpus":
        raise UserError("MIXTURE_OR_TASK_NAME has no inputs as text. Name a labelled task.")
    source.require_split(job.split)
    return source


def _task_prompts(
    job: Inference, dataset: Dataset, answerer: Answerer, notes: ReadWarnings
) -> Iterator[Prompt]:
    declaration, head = dataset.declaration, answerer.learner.objective
    if isinstance(head, Head) and head.kind != declaration.kind:
        raise UserError(f"The checkpoint has a {head.kind} head, unlike {declaration.name}.")
    for number, example in enumerate(dataset.read(job.split, notes), start=1):
        place, reference = (
            f"{declaration.name}, example {number}",
            declaration.reference_of(example),
        )
        record = {key: value for key, value in reference.items() if key in ("id", "choices")}
        if isinstance(head, Head):
            record |= {"inputs": example.texts, "targets": reference["target"]}
            yield Prompt(record, example.texts, None, place, example)
        else:
            inputs, targets = declaration.text_of(example)
            yield Prompt(
                record | {"inputs": inputs, "targets": targets}, inputs, targets, place, example
            )


def _submit(job: Inference, folder: epath.Path, special_tokens: bool) -> None:
    sources = [member.source for member in job.catalog.members(job.task)] if job.task else [None]
    for source in sources:
        submissions.require_leaderboard(source)
    if job.max_examples:
        raise UserError("A submission has every example. Unset MAX_EXAMPLES.")
    for dataset in (_as_text(source, job) for source in sources if source):
        declaration, notes = dataset.declaration, ReadWarnings()
        answerer = answerer_for(job, declaration.name, False, special_tokens)
        prompts = list(_task_prompts(job, dataset, answerer, notes))
        if skipped := notes.losses():
            raise UserError(f"A submission has every example. Mend these: {skipped[0]}")
        guesses = [result["prediction"] for result in answerer.answer(prompts, 0)]
        if not isinstance(answerer.learner.objective, Head):
            references = (declaration.reference_of(p.example) for p in prompts if p.example)
            guesses = [
                answer_of(
                    text, reference, declaration.kind, declaration.labels, answerer.vocabulary
                )
                for text, reference in zip(guesses, references, strict=True)
            ]
        ids = [prompt.record["id"] for prompt in prompts]
        name, content, mended = submissions.submission(dataset, ids, guesses)
        storage.write_atomically(folder / name, content)
        logger.info("Wrote %s: the %s split's %d examples.", folder / name, job.split, len(ids))
        for message in notes.messages() + [
            f"{mended} answers were no label, and became the first"
        ] * bool(mended):
            logger.warning("%s: %s", declaration.name, message)


def destination_of(output: str | None, file: str | None) -> epath.Path | None:
    if not output:
        return None
    path = storage.path_of(output)
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file to write.")
    if file and path.resolve() == storage.path_of(file).resolve():
        raise UserError(f"{path} is the input too. Choose another --output.")
    return path


@contextlib.contextmanager
def opened(destination: epath.Path | None) -> Iterator[TextIO]:
    if destination is None:
        yield sys.stdout
        return
    # A pipe or a device is written to, and not replaced.
    special = os.path.exists(destination) and not os.path.isfile(destination)
    place = (
        contextlib.nullcontext(destination) if special else storage.replacing(destination.resolve())
    )
    with place as partial, partial.open("w", encoding="utf-8") as out:
        yield out
    logger.info("Wrote %s.", destination)


def as_line(record: dict[str, object]) -> str:
    """Readable, unless a character would pass for a line's end or could not be written."""
    line = json.dumps(record, ensure_ascii=False)
    return line if line.isprintable() else json.dumps(record)
