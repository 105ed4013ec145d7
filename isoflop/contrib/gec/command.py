"""isoflop gec"""

import dataclasses
import io
import json
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from isoflop import UserError
from isoflop.contrib.gec import annotated
from isoflop.contrib.gec.annotated import Annotated
from isoflop.contrib.gec.correcting import correct_with
from isoflop.contrib.gec.corrector import Corrector, taggers_of
from isoflop.contrib.gec.edits import alignment, plain_text, tag_vocabulary
from isoflop.contrib.gec.lines import corrected_lines
from isoflop.contrib.gec.metrics import METRICS, Target, edit_scores
from isoflop.extend import OutputTable
from isoflop.extend.data import ReadWarnings, path_of, read_lines
from isoflop.extend.inference import Checkpoint, as_line, destination_of, opened

logger = logging.getLogger(__name__)

_LINES_AT_ONCE = 2**14
_USUAL_SIZES = (100, 1000, 5000)


class _Reading(NamedTuple):
    warnings: ReadWarnings
    encoding: str


def run(action: str, encoding: str, **arguments: Any) -> OutputTable | None:
    actions: dict[str, Callable[..., OutputTable | None]] = {
        "correct": _correct, "score": _score, "tune": _tune, "tags": _tags, "coverage": _coverage,
    }  # fmt: skip
    warnings = ReadWarnings()
    table = actions[action](_Reading(warnings, encoding), **arguments)
    for message in warnings.messages():
        logger.warning("%s", message)
    return table


def _correct(
    reading: _Reading,
    file: str | None,
    output: str | None,
    checkpoints: list[str],
    batch_size: int,
    beams: int | None,
    tokenised: bool | None,
    **tweaks: float | None,
) -> None:
    destination = destination_of(output, file)
    given = {name: value for name, value in tweaks.items() if value is not None}
    correct = correct_with(checkpoints, batch_size, given, beams)
    if file and annotated.is_m2(path_of(file)):
        lines = [" ".join(one.source) for one in annotated.read_m2(_existing(file), *reading)]
        tokenised = True
    else:
        lines = _lines(file, reading)
        if any(map(annotated.is_edit, lines[:100])):
            raise UserError(
                f"{file or 'The input'} is M2. Pass it as a file whose name ends in .m2."
            )
        tokenised = plain_text.is_tokenised(lines) if tokenised is None else tokenised
    with opened(destination, sys.stdout) as out:
        for start in range(0, len(lines), _LINES_AT_ONCE):
            chunk = corrected_lines(lines[start : start + _LINES_AT_ONCE], correct, tokenised)
            out.writelines(f"{line}\n" for line in chunk)


def _score(
    reading: _Reading, hypotheses: str, as_json: bool, official: bool, **gold: Any
) -> OutputTable | None:
    del official  # There are no other rules.
    targets, lines = _targets(reading, **gold), _lines(hypotheses, reading)
    while len(lines) > len(targets) and not lines[-1].strip():
        lines.pop()
    if len(lines) != len(targets):
        raise UserError(
            f"{hypotheses} has {len(lines):,} lines, and {gold['m2'] or gold['source']} has "
            f"{len(targets):,} sentences. Each needs one line."
        )
    tokenised = bool(gold["m2"]) or annotated.is_tokenised(
        _existing(gold["source"]), encoding=reading.encoding
    )
    if not plain_text.is_tokenised(lines, if_unclear=tokenised):
        if tokenised:
            logger.warning("%s is not tokenised, so its punctuation is split off here.", hypotheses)
        lines = [" ".join(plain_text.split_words(line)) for line in lines]
    figures = edit_scores(targets, lines)
    figures |= {} if gold["m2"] else {"gleu": METRICS["gleu"](targets, lines)}
    return _report(f"{len(targets):,} sentences", figures, as_json)


def _tune(
    reading: _Reading,
    checkpoints: list[str],
    iterations: int | None,
    batch_size: int,
    as_json: bool,
    **gold: Any,
) -> OutputTable | None:
    targets, taggers = (
        _targets(reading, **gold),
        taggers_of(list(map(Checkpoint.find, checkpoints))),
    )
    iterations = iterations or taggers[0].head.tweaks.iterations
    tweaks, f05 = Corrector(taggers, batch_size).best_tweaks(targets, iterations)
    title = f"The best on {len(targets):,} sentences, which are now unfit to report a score on"
    return _report(title, dataclasses.asdict(tweaks) | {"f05": f05}, as_json)


def _tags(reading: _Reading, files: list[str]) -> None:
    for sentence in list(_sentences(files, reading)):
        for reference in dict.fromkeys(sentence.references):
            tags = alignment.tags_between(sentence.source, reference)
            print(as_line({"words": ["$START", *sentence.source], "tags": tags}))


def _coverage(reading: _Reading, files: list[str], on: str, sizes: list[int] | None) -> OutputTable:
    if min(sizes or _USUAL_SIZES) < 3:
        raise UserError("--size must be 3 or more: $KEEP and $UNKNOWN are two.")
    sides = list(_sentences(files, reading)), list(_sentences([on], reading))
    counts = [
        [annotated.changes_in(side, transform) for side in sides] for transform in (False, True)
    ]
    rows = []
    for size in sizes or _USUAL_SIZES:
        cells = [f"{size:,}"]
        for seen, needed in counts:
            tags = tag_vocabulary.commonest_tags([seen], size)
            fewer = f" (there are only {len(tags):,})" * (len(tags) < size)
            cells.append(f"{tag_vocabulary.coverage(tags, needed):.1f}%{fewer}")
        rows.append(cells)
    columns = "tags", "basic transformations", "all transformations"
    return OutputTable(f"The share of the changes in {on}", columns, rows)


def _sentences(files: Sequence[str], reading: _Reading) -> Iterator[Annotated]:
    for file in files:
        yield from annotated.read_annotated(_existing(file), *reading)


def _targets(
    reading: _Reading, m2: str | None, source: str | None, references: list[str]
) -> list[Target]:
    if m2 and references:
        raise UserError("--reference goes with --source. An M2 file has its own corrections.")
    file = _existing(m2 or source or "")
    if m2:
        sentences = annotated.read_m2(file, *reading)
    else:
        beside = list(map(_existing, references)) or annotated.references_beside(file)
        sentences = annotated.read_parallel(file, beside, *reading)
    if targets := [sentence.as_target() for sentence in sentences]:
        return list(targets)
    raise UserError(f"{file} has no sentence.")


def _lines(file: str | None, reading: _Reading) -> list[str]:
    if file in (None, "-"):
        path, stream = epath.Path("standard input"), io.BytesIO(sys.stdin.buffer.read())
    else:  # It may be a pipe, which can be read only once.
        path = _existing(str(file))
        stream = io.BytesIO(path.read_bytes())
    return [
        line for _, line in read_lines(path, stream, keep_returns=True, encoding=reading.encoding)
    ]


def _existing(name: str) -> epath.Path:
    if not (path := path_of(name)).exists() or path.is_dir():
        raise UserError(f"There is no file {name}.")
    return path


def _report(title: str, figures: Mapping[str, float], as_json: bool) -> OutputTable | None:
    if as_json:
        print(json.dumps(figures))
        return None
    rows = [(name, f"{round(value, 2):g}") for name, value in figures.items()]
    return OutputTable(title, ("", "value"), rows)
