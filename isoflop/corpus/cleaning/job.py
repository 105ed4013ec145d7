"""What is to be cleaned, by which rules, and where to."""

import dataclasses
import os
from collections.abc import Sequence

from etils import epath

from isoflop import settings, storage
from isoflop.corpus.cleaning.rules import Rules
from isoflop.data.readers import documents, text_files
from isoflop.data.readers.text_files import Encoding
from isoflop.errors import UserError
from isoflop.settings import Settings

# Raise this with any change that makes the same job write other files, temporary or final.
_REVISION = 1


@dataclasses.dataclass(frozen=True)
class Cleaning(Settings):
    """How to clean.

    Attributes:
        max_record_bytes: bounds memory. A larger record is passed over unread.
        encoding: of the input that is text or JSON Lines.
    """

    rules: Rules
    max_record_bytes: int = 2**24
    encoding: Encoding = text_files.UTF_8

    def check(self) -> None:
        self.require_positive("max_record_bytes")
        object.__setattr__(self, "encoding", text_files.checked_encoding(self.encoding))


@dataclasses.dataclass(frozen=True)
class InputFile:
    """A file of pages, or one that lists the URLs to keep."""

    number: int
    file: epath.Path
    lists_urls: bool


def find_sources(patterns: Sequence[str], rules: Rules, output: epath.Path) -> list[InputFile]:
    """The input files, sorted so that the order of `patterns` changes nothing, then URL lists."""
    from isoflop.corpus.cleaning import reading  # Gin loads this module on hosts that only train.

    found = documents.find_files(patterns, documents.SUFFIXES | reading.WET_SUFFIXES, output)
    url_lists = documents.find_files(rules.urls or ())
    if not found:
        raise UserError(f"All the input lies in {output}. Choose another --output.")
    files = sorted({os.path.realpath(file): file for file in found}.values(), key=str)
    marked = [(file, False) for file in files] + [(file, True) for file in url_lists]
    return [InputFile(number, *source) for number, source in enumerate(marked)]


def key_of(cleaning: Cleaning, sources: Sequence[InputFile]) -> str:
    """A fingerprint of the job. A crawl is too large to hash, so sizes and times stand in."""
    rules = cleaning.rules
    lists = [storage.digest(storage.path_of(p)) for p in (rules.domains, rules.bad_words) if p]
    files = [(source.file.name, _size_and_time(source.file)) for source in sources]
    return settings.fingerprint([_REVISION, cleaning, lists, files])


def _size_and_time(file: epath.Path) -> tuple[int, int]:
    stat = file.stat()
    return stat.length, stat.mtime if storage.is_remote(file) else os.stat(file).st_mtime_ns
