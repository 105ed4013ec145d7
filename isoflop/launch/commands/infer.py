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
from isoflop.errors import UserError
from isoflop.launch import gin_config, gin_sources
from isoflop.launch.gin_flags import GinFlags
from isoflop.launch.inference import Answerer, Inference, answerer_for
from isoflop.objectives.downstream import LabelObjective
from isoflop.tasks import text_files
from isoflop.tasks.catalog import Prepared
from isoflop.tasks.prompts import Prompt, read_prompts
from isoflop.tasks.text_files import Notes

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
    answerer = answerer_for(job, score, special_tokens)

    typed = not job.task and file in (None, "-") and sys.stdin.isatty()
    read = _reader(job, answerer, file, input_format, typed)
    notes = Notes()
    if not typed:  # A broken line should not be found after hours of work.
        for prompt in itertools.islice(read(notes), job.max_examples):
            answerer.check(prompt)
    for message in notes.messages():
        logger.warning("%s", message)

    prompts = itertools.islice(read(Notes()), job.max_examples)
    at_once = 1 if typed else _BATCHES_AT_ONCE * job.batch_size
    count = cut = 0
    with _opened(_destination(job, output, file)) as out:
        while chunk := list(itertools.islice(prompts, at_once)):
            for prompt in chunk if typed else ():
                answerer.check(prompt)
            for prompt, result in zip(chunk, answerer.answer(chunk, count), strict=True):
                print(_as_line(prompt.record | result), file=out)
                cut += "tokens_cut" in result
            out.flush()
            count += len(chunk)
    if cut:
        logger.warning('%d of %d inputs were too long. "tokens_cut" says by how much.', cut, count)


def _reader(
    job: Inference, answerer: Answerer, file: str | None, input_format: str | None, typed: bool
) -> Callable[[Notes], Iterator[Prompt]]:
    if job.task:
        return lambda notes: _task_prompts(job, answerer, notes)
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

    def read(notes: Notes) -> Iterator[Prompt]:
        stream = None if content is None else io.BytesIO(content)
        return read_prompts(text_files.read_lines(path, notes, stream), str(path), input_format)

    return read


def _task_prompts(job: Inference, answerer: Answerer, notes: Notes) -> Iterator[Prompt]:
    dataset = job.catalog.task(job.task or "")
    if isinstance(dataset, Prepared) or dataset.declaration.kind == "corpus":
        raise UserError(f"{job.task} has no inputs as text. Name a labelled task.")
    dataset.require_split(job.split)
    by_head = isinstance(answerer.learner.objective, LabelObjective)
    for number, example in enumerate(dataset.read(job.split, notes), start=1):
        text, place = dataset.declaration.as_text(example), f"{job.task}, example {number}"
        if by_head:
            labels = example.labels if dataset.declaration.kind == "tagging" else example.labels[0]
            yield Prompt({"inputs": example.texts, "targets": labels}, example.texts, None, place)
        else:
            yield Prompt(dict(text), text["inputs"], text["targets"], place)


def _destination(job: Inference, output: str | None, file: str | None) -> epath.Path | None:
    if output:
        path = storage.path_of(output)
    elif job.output_dir:
        path = storage.path_of(job.output_dir) / "predictions.jsonl"
    else:
        return None
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file to write.")
    if file and path.resolve() == storage.path_of(file).resolve():
        raise UserError(f"{path} is the input too. Choose another --output.")
    return path


@contextlib.contextmanager
def _opened(destination: epath.Path | None) -> Iterator[TextIO]:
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


def _as_line(record: dict[str, object]) -> str:
    """Readable, unless a character would pass for a line's end or could not be written."""
    line = json.dumps(record, ensure_ascii=False)
    return line if line.isprintable() else json.dumps(record)
