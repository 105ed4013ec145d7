"""The documents in a WET, JSON Lines or text file. Damage costs only the records it touches."""

import codecs
import io
import itertools
from collections.abc import Iterator

from etils import epath

from isoflop.corpus.cleaning import gzip_recovery
from isoflop.corpus.cleaning.wet import WetReader
from isoflop.data.readers import documents, text_files
from isoflop.data.readers.documents import Document
from isoflop.data.readers.text_files import Encoding, ReadWarnings
from isoflop.errors import UserError

WET_SUFFIXES = {".wet", ".warc"}

_HEAD_BYTES = 4096


def read_documents(
    file: epath.Path,
    warnings: ReadWarnings,
    max_record_bytes: int,
    encoding: Encoding = text_files.UTF_8,
) -> Iterator[Document]:
    """Yields the file's documents, and counts what is skipped in `warnings`.

    A WET record of over `max_record_bytes` bytes, or a line of as many characters, is skipped
    without being held in memory. `encoding` is for text and JSON Lines: WET is UTF-8.
    """
    segments = gzip_recovery.segments(file)
    first = next(segments)
    head, segments = bytes(first.peek(_HEAD_BYTES)), itertools.chain([first], segments)
    if not head and not first.truncated:
        warnings.add("files skipped as empty", file)
    if documents.suffix(file) in WET_SUFFIXES or head.lstrip(codecs.BOM_UTF8).startswith(b"WARC/1"):
        reader = WetReader(file, warnings, max_record_bytes)
        for segment in segments:
            yield from reader.documents(segment)
        return
    try:
        lines = _lines(segments, file, encoding, warnings, max_record_bytes)
        yield from documents.from_lines(lines, file, warnings)
    except text_files.UndecodableError:  # All the files are likely so, and none must be lost.
        raise
    except UserError as error:  # One file that is no corpus must not end a job of thousands.
        warnings.add("files skipped", file, str(error).removeprefix(str(file)).lstrip(":"))


def _lines(
    segments: Iterator[gzip_recovery.Segment],
    file: epath.Path,
    encoding: Encoding,
    warnings: ReadWarnings,
    limit: int,
) -> Iterator[tuple[int, str]]:
    number = 1
    for segment in segments:
        try:
            text = text_files.open_text(io.BufferedReader(segment), file, encoding)
            while line := text.readline(limit + 1):
                if len(line) <= limit or line.endswith("\n"):
                    yield number, line.rstrip("\n").lstrip("\ufeff")
                else:
                    while line and not line.endswith("\n"):
                        line = text.readline(limit)
                    warnings.add(f"lines skipped as over {limit:,} characters", file, number)
                number += 1
        except UnicodeError as error:
            raise text_files.undecodable(error, file, number, encoding) from None
        except gzip_recovery.TruncatedError:
            warnings.add("places where the gzip data is cut short or damaged", file, number)
            yield number, ""  # What follows is no part of the document before.
            number += 1
