"""Finds files of documents, and reads documents from their lines: plain text or JSON Lines."""

import itertools
import json
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from etils import epath

from isoflop import storage
from isoflop.data.readers import c4_format, json_files, split_files
from isoflop.data.readers.text_files import COMPRESSIONS, ReadWarnings
from isoflop.errors import UserError

logger = logging.getLogger(__name__)

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
SUFFIXES = frozenset({*_JSON_SUFFIXES, ".txt", ".text", ".md", ""})
_MAX_DOCUMENT_CHARACTERS = 2**20
_SHARD = re.compile(r"-\d+(-of-\d+)?$")

Lines = Iterable[tuple[int, str]]


class Document(NamedTuple):
    text: str
    url: str = ""
    timestamp: str = ""


def suffix(file: epath.Path) -> str:
    """The suffix that tells a file's format, in lower case: ".jsonl" for a.JSONL.zst.

    TFDS's shards have their number after it, as in a.tfrecord-00000-of-00002.
    """
    name, last = os.path.splitext(file.name.lower())
    return _SHARD.sub("", os.path.splitext(name)[1] if last in COMPRESSIONS else last)


def find_files(
    patterns: Sequence[str],
    suffixes: Collection[str] = SUFFIXES,
    outside: epath.Path | None = None,
) -> list[epath.Path]:
    """Expands paths, globs and folders to files. A folder gives only those with `suffixes`."""
    refused = {".xlsx", ".csv", ".tsv", ".parquet", ".arrow"}
    files = dict.fromkeys(file for one in patterns for file in _find(one, suffixes, refused))
    if outside:
        left_out = outside.resolve()
        return c4_format.finished([f for f in files if left_out not in f.resolve().parents])
    return c4_format.finished(list(files))


def from_lines(lines: Lines, file: epath.Path, warnings: ReadWarnings) -> Iterator[Document]:
    """A document is a JSON object with a "text", or the lines between blank lines of text."""
    filled = itertools.dropwhile(lambda numbered: not numbered[1].strip(), lines)
    first = list(itertools.islice(filled, 1))
    lines = itertools.chain(first, filled)
    if suffix(file) in _JSON_SUFFIXES or (first and json_files.starts_json(first[0][1])):
        return _json_documents(lines, file, warnings)
    return map(Document, paragraphs(lines))


def _find(
    pattern: str, suffixes: Collection[str], refused: Collection[str]
) -> Iterator[epath.Path]:
    matches = storage.matching(pattern)
    if not matches:
        raise UserError(f"no file or folder matches {pattern!r}.")
    are_folders = storage.for_each_path(lambda match: match.is_dir(), matches)
    for match, is_folder in zip(matches, are_folders, strict=True):
        if is_folder:
            yield from _files_in(match, suffixes)
        elif suffix(match) in refused:
            raise UserError(f"{match} is a table. Save its text as .txt or .jsonl.")
        else:
            yield match


def _files_in(folder: epath.Path, suffixes: Collection[str]) -> list[epath.Path]:
    c4_format.require_finished(folder)
    files, others = [], ReadWarnings()
    for file in storage.files_under(folder):
        if split_files.is_bookkeeping(file):
            continue
        if suffix(file) in suffixes:
            files.append(file)
        else:
            others.add("files left out, being neither .txt nor .jsonl", file)
    for message in others.messages():
        logger.warning("%s", message)
    if not files:
        raise UserError(f"{folder} holds no .txt or .jsonl file. Name others by a glob.")
    return files


def paragraphs(lines: Lines, joined: bool = False) -> Iterator[str]:
    """The lines between blank lines or, if `joined`, all of them with one blank line between.

    Either is also cut, at a line's end, once it has a million characters.
    """
    held: list[str] = []
    characters = 0
    for _, line in lines:
        line = line.strip()
        if line or (joined and held and held[-1]):
            held.append(line)
            characters += len(line)
        if held and (not (line or joined) or characters >= _MAX_DOCUMENT_CHARACTERS):
            yield "\n".join(held).rstrip()
            held, characters = [], 0
    if held:
        yield "\n".join(held).rstrip()


def _json_documents(lines: Lines, file: epath.Path, warnings: ReadWarnings) -> Iterator[Document]:
    usable, first_fault = False, None
    for number, line in lines:
        if not line.strip():
            continue
        try:
            document = _parse(line)
        except ValueError as fault:
            first_fault = first_fault or _describe_fault(fault, number, line)
            warnings.add(f"lines skipped as {fault}", file, number)
            continue
        usable = True
        if document.text:
            yield document
        else:
            warnings.add("documents skipped as empty", file, number)
    if first_fault and not usable:
        raise UserError(f'{file}: {first_fault}. Each line must be like {{"text": "…"}}.')


def _describe_fault(fault: ValueError, number: int, line: str) -> str:
    if line.lstrip().startswith("["):
        return f"line {number} starts a JSON array"
    return f"line {number} is {fault}: it starts {line.strip()[:60]!r}"


def _parse(line: str) -> Document:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError):
        raise ValueError("not JSON") from None
    if isinstance(record, dict):
        by_lower_key = {key.strip().lower(): value for key, value in record.items()}
        values = [record.get(name) or by_lower_key.get(name) for name in Document._fields]
        if isinstance(values[0], str):
            return Document(*map(_as_text, values))
    raise ValueError('not an object with a "text" string')


def _as_text(value: Any) -> str:
    # JSON can spell half of a surrogate pair, which UTF-8 cannot.
    return "" if value is None else str(value).encode(errors="replace").decode().strip()
