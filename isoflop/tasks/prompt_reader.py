"""What `isoflop infer` reads: lines of text, or the rows of a table in any format."""

import contextlib
import dataclasses
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from isoflop.data.readers import documents, json_files, tables, text_files
from isoflop.data.readers.tables import normal
from isoflop.data.readers.text_files import UTF_8, Encoding, ReadWarnings
from isoflop.errors import UserError
from isoflop.tasks.prompts import Prompt
from isoflop.tasks.tables import columns
from isoflop.tasks.tables.column_contents import KNOWN, TEXTS
from isoflop.tasks.tables.columns import Columns
from isoflop.tasks.tables.remembered import Remembered
from isoflop.tasks.tagged import conll, list_columns

logger = logging.getLogger(__name__)

# The results go under these keys, beside the record's own.
RESULT_KEYS = ("prediction", "log_probability", "tokens_cut", "cut_off", "target_tokens")
# In JSON these hold the input: a string, or a list of an example's texts.
_INPUT_KEYS = ("inputs", "input", "text")
_TARGET_KEYS = ("targets", "target")
_LIKE_JSON = re.compile(r"\s*\{\s*[\"']")
_AS_LINES = "If these are lines of text, pass --input_format=lines."

Records = Iterable[tuple[str, Mapping[str, Any]]]  # Each with its place.


@dataclasses.dataclass(frozen=True)
class PromptReader:
    """Reads inputs. Their text columns are those `given`, `remembered`, or alone possible.

    For a model that `writes`, a text gets its table's prefix and a pair is joined, as in training.
    One that `tags` words also takes CoNLL files, and lists of words as its tables have them.
    """

    given: Columns
    remembered: Remembered
    encoding: Encoding = UTF_8
    writes: bool = False
    tags: bool = False

    def of_file(self, file: epath.Path, input_format: str | None = None) -> Iterator[Prompt]:
        """Without a format, the file's name decides, or else whether its first line is JSON.

        Every row is an input, so one that cannot be read is refused.
        """
        suffix = documents.suffix(file)
        if self.tags and not input_format and conll.is_conll(file, self.encoding, plain_too=False):
            layout = conll.ConllColumns.of_words(file, self.encoding)
            found = layout.sentences(file, self.encoding, _Refusing())
            return (Prompt({"inputs": words}, words, None, f"{file}:{n}") for n, words, _ in found)
        if input_format is None and suffix not in tables.SUFFIXES:
            first = next((line for _, line in self._lines(file)), "")
            input_format = _format_of(first, f"{file}:1")
        if input_format == "lines":
            return (self._of_line(line, f"{file}:{n}") for n, line in self._lines(file))
        if input_format == "jsonl" or suffix in tables.JSON:
            objects = json_files.records(file, self.encoding, _Refusing())
            return self.of_records(((f"{file}:{n}", one) for n, one in objects), file)
        named = [*self.remembered.column_names(), *(self.given.text or ())]
        table = tables.Table(file, self.encoding, [*KNOWN, *filter(None, named)])
        rows = (
            (f"{file}:{number}", dict(zip(table.columns, map(_as_json, cells), strict=True)))
            for number, cells in table.rows(table.columns, _Refusing())
        )
        return self.of_records(rows, file, keys_tell=False)

    def of_typed(self, lines: Iterable[str], input_format: str | None) -> Iterator[Prompt]:
        """Reads a line at a time, without looking ahead."""
        for number, line in enumerate((line.rstrip("\n") for line in lines), start=1):
            place = f"standard input:{number}"
            if (input_format := input_format or _format_of(line, place)) == "lines":
                yield self._of_line(line, place)
            elif line.strip():
                yield from self.of_records([(place, _as_object(line, place))], place)

    def of_records(
        self, records: Records, name: object, keys_tell: bool = True
    ) -> Iterator[Prompt]:
        """With `keys_tell`, "inputs" or "text" is the input unless another key names a text."""
        rest = iter(records)
        first = list(itertools.islice(rest, columns.SAMPLED_ROWS))
        if not first:
            return
        keys = dict.fromkeys(key for _, record in first for key in record)
        sample = {key: [record.get(key) for _, record in first] for key in keys}
        before = self.remembered.for_table(None, sample)
        text = self._text_columns(sample, before, name, keys_tell)
        targets = [*filter(None, [self.given.label or before.label]), *_TARGET_KEYS]
        for place, record in itertools.chain(first, rest):
            if taken := [key for key in RESULT_KEYS if key in record]:
                raise UserError(
                    f'{place} has "{taken[0]}" already, and it would be lost. Rename it.'
                )
            cells = {normal(key): value for key, value in record.items()}
            target = next((cells[key] for key in map(normal, targets) if key in cells), None)
            target = _encodable(target) if isinstance(target, str) else None
            texts = _texts(cells, text, place)
            if self.tags and not keys_tell and list_columns.is_list_of_words(texts):
                with contextlib.suppress(ValueError):
                    texts = list_columns.items_of(texts)
            yield Prompt(dict(record), self.as_read(texts), target, place)

    def as_read(self, texts: str | tuple[str, ...]) -> str | tuple[str, ...]:
        return self.remembered.written(texts) if self.writes else texts

    def _of_line(self, line: str, place: str) -> Prompt:
        """A blank line is an input too, so that output line n always answers line n."""
        return Prompt({"inputs": line}, self.as_read(line), None, place)

    def _text_columns(
        self, sample: columns.Sample, before: Columns, name: object, keys_tell: bool
    ) -> tuple[str, ...]:
        """Returns () if each record has its input under one of the usual keys."""
        text, names = self.given.text or before.text, set(map(normal, sample))
        wanted = self.remembered.only.text
        if self.tags and not text and "inputs" not in names:
            text = tuple(key for key in sample if normal(key) in list_columns.WORDS)[:1]
        if keys_tell and not self.given.text and (not text or normal(text[0]) in _INPUT_KEYS):
            alone = len(names & TEXTS - {*_INPUT_KEYS}) == 0 and len(wanted or ()) < 2
            listed = any(isinstance(cells[0], list) for k, cells in sample.items() if k == "text")
            if "inputs" in names or listed or (alone and names & {*_INPUT_KEYS}):
                return ()
        choice = columns.choose(sample, Columns(text), name, needs_label=False)
        if wanted and len(wanted) != len(choice.text) and not self.given.text:
            raise UserError(
                f"{name} has its {choice._replace(label=None)}, and the model was trained on "
                f"{' and '.join(map(repr, wanted))}. Name the columns alike, or set Columns.text."
            )
        logger.info("Inputs: %s", choice._replace(label=None), extra={"once": True})
        return choice.text

    def _lines(self, file: epath.Path) -> Iterator[tuple[int, str]]:
        return text_files.read_lines(file, encoding=self.encoding)


class _Refusing(ReadWarnings):
    def add(self, cause: str, file: epath.Path, place: int | str | None = None) -> None:
        fault = re.sub(r".* skipped as ", "is ", cause)
        fault = re.sub(r".* skipped for not having ", "does not have ", fault)
        fault = re.sub(r".* skipped for a line without ", "does not have ", fault)
        raise UserError(f"{file}:{place} {fault}. {_AS_LINES}")


def _format_of(line: str, place: str) -> str:
    names = re.split(r"[,;\t|]", line)
    are_names = all(len(name.split()) < 3 and not re.search(r"[.!?]", name) for name in names)
    if _LIKE_JSON.match(line):
        return "jsonl"
    if len(names) > 1 and are_names and TEXTS & set(map(normal, names)):
        raise UserError(
            f"{place} looks like a table's header. Pass --input_format=csv, or "
            "--input_format=lines if it is an input."
        )
    return "lines"


def _as_object(line: str, place: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line, strict=False), dict):
            return record
    raise UserError(f"{place} is not a JSON object. {_AS_LINES}")


def _texts(cells: Mapping[str, Any], text: Sequence[str], place: str) -> str | tuple[str, ...]:
    keys = text or [next((key for key in _INPUT_KEYS if key in cells), "inputs")]
    first, *others = values = [cells.get(normal(key)) for key in keys]
    if isinstance(first, list | tuple) and not others:
        if first and all(isinstance(one, str) for one in first):
            return tuple(map(_encodable, first))
    elif all(isinstance(one, str) for one in values):
        return tuple(map(_encodable, values)) if others else _encodable(str(first))  # type: ignore[arg-type]
    wanted = " and ".join(f'"{key}"' for key in text) or '"inputs" or "text"'
    raise UserError(f"{place} needs {wanted}, with a string or a list of strings.")


def _as_json(cell: Any) -> Any:
    """Parquet also has dates, decimals and NaN."""
    if isinstance(cell, str):
        return cell
    return json.loads(json.dumps(cell, default=str), parse_constant=lambda _: None)


def _encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()
