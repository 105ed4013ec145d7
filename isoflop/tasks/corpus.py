"""A user's corpus: text files or JSON Lines, named by paths, folders or globs."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence

from etils import epath

from isoflop.errors import UserError
from isoflop.tasks import text_files
from isoflop.tasks.dataset import Declaration, Example
from isoflop.tasks.file_dataset import FileDataset
from isoflop.tasks.text_files import Notes

logger = logging.getLogger(__name__)

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_TEXT_SUFFIXES = {".txt", ".text", ".md", ""}
_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".xlsx"}
_MAX_DOCUMENT_CHARACTERS = 2**20
_ONE_HELD_OUT_IN = 100


class Corpus(FileDataset):
    """A document is a JSON object's "text", or the lines between blank lines of a text file."""

    declaration = Declaration("corpus", "corpus")

    def __init__(self, patterns: Sequence[str]) -> None:
        self._files = list(dict.fromkeys(file for name in patterns for file in _find(name)))

    def files(self, split: str) -> Sequence[epath.Path]:
        return self._files

    def read(self, split: str, notes: Notes) -> Iterator[Example]:
        for file in self._files:
            read = _json_documents if _suffix(file) in _JSON_SUFFIXES else _text_documents
            for text in read(file, notes):
                if split_of(text) == split:
                    yield Example((text,))


def split_of(document: str) -> str:
    """One document in a hundred is held out, by a hash of its text, so copies stay together."""
    hashed = int.from_bytes(hashlib.blake2b(document.encode(), digest_size=8).digest())
    return "validation" if hashed % _ONE_HELD_OUT_IN == 0 else "train"


def _suffix(file: epath.Path) -> str:
    return epath.Path(file.name.lower().removesuffix(".gz")).suffix


def _find(pattern: str) -> Iterator[epath.Path]:
    matches = text_files.matching(pattern)
    if not matches:
        raise UserError(f"CORPUS: no file or folder matches {pattern!r}.")
    for match in matches:
        if match.is_dir():
            yield from _text_files_in(match)
        elif _suffix(match) in _TABLE_SUFFIXES:
            raise UserError(f"CORPUS: {match} is a table. Save its text as .txt or .jsonl.")
        else:
            yield match


def _text_files_in(folder: epath.Path) -> list[epath.Path]:
    files, others = [], Notes()
    for file in text_files.files_under(folder):
        if _suffix(file) in _JSON_SUFFIXES | _TEXT_SUFFIXES:
            files.append(file)
        else:
            others.add("files left out, being neither .txt nor .jsonl", file)
    for message in others.messages():
        logger.warning("CORPUS: %s", message)
    if not files:
        raise UserError(f"CORPUS: {folder} holds no .txt or .jsonl file.")
    return files


def _text_documents(file: epath.Path, notes: Notes) -> Iterator[str]:
    lines: list[str] = []
    characters = 0
    for _, line in text_files.read_lines(file, notes):
        if line := line.strip():
            lines.append(line)
            characters += len(line)
        if lines and (not line or characters >= _MAX_DOCUMENT_CHARACTERS):
            yield "\n".join(lines)
            lines, characters = [], 0
    if lines:
        yield "\n".join(lines)


def _json_documents(file: epath.Path, notes: Notes) -> Iterator[str]:
    usable, first_fault = False, None
    for number, line in text_files.read_lines(file, notes):
        if not line.strip():
            continue
        try:
            text = _text_of(line)
        except ValueError as fault:
            first_fault = first_fault or f"line {number} is {fault}"
            notes.add(f"lines skipped as {fault}", file, number)
            continue
        usable = True
        if text:
            yield text
        else:
            notes.add("documents skipped as empty", file, number)
    if first_fault and not usable:
        raise UserError(f'{file}: {first_fault}. Each line must be like {{"text": "…"}}.')


def _text_of(line: str) -> str:
    try:
        record = json.loads(line, strict=False)
    except (json.JSONDecodeError, RecursionError):
        raise ValueError("not JSON") from None
    if isinstance(record, dict):
        text = record.get("text") or {k.strip().lower(): v for k, v in record.items()}.get("text")
        if isinstance(text, str):
            # JSON can spell half of a surrogate pair, which UTF-8 cannot.
            return text.encode(errors="replace").decode().strip()
    raise ValueError('not an object with a "text" string')
