"""A user's corpus: text files, JSON Lines or tables, named by paths, folders or globs."""

import hashlib
from collections.abc import Iterator, Sequence

from etils import epath

from isoflop import storage
from isoflop.data.dataset import Dataset, Declaration, Example
from isoflop.data.file_dataset import FileDataset
from isoflop.data.readers import c4_format, documents, tables, text_files
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError

_ONE_HELD_OUT_IN = 100
_LEAST_BYTES_A_PART = 2**22
_MOST_PARTS = 1024


class Corpus(FileDataset):
    """A shard in C4's format belongs to the split that it is named for, and any other to both."""

    declaration = Declaration("corpus", "corpus")
    revision = 2

    def __init__(self, patterns: Sequence[str]) -> None:
        try:
            self._files = documents.find_files(patterns, reads_tables=True)
        except UserError as error:
            raise UserError(f"CORPUS: {error}") from None

    def files(self, split: str) -> Sequence[epath.Path]:
        return [file for file in self._files if c4_format.split_of(file) in (None, split)]

    def read(self, split: str, warnings: ReadWarnings) -> Iterator[Example]:
        for file in self.files(split):
            whole = c4_format.split_of(file)
            for text in _texts(file, warnings):
                if whole or split_of(text) == split:
                    yield Example((text,))

    def parts(self, split: str) -> Sequence[Dataset]:
        """Runs of files, large enough to be worth a process and a shard."""
        sizes = dict(storage.for_each_path(lambda f: (f, f.stat().length), self.files(split)))
        least = max(_LEAST_BYTES_A_PART, sum(sizes.values()) // _MOST_PARTS)
        parts: list[Corpus] = []
        held = least
        for file, size in sizes.items():
            if held >= least:
                parts.append(Corpus(()))
                held = 0
            parts[-1]._files.append(file)
            held += size
        return parts


def _texts(file: epath.Path, warnings: ReadWarnings) -> Iterator[str]:
    if documents.suffix(file) not in documents.TABLE_SUFFIXES:
        lines = text_files.read_lines(file, warnings)
        yield from (document.text for document in documents.from_lines(lines, file, warnings))
        return
    rows = tables.read_table(
        file,
        lambda header: ["text"] if "text" in header else None,
        warnings,
        advice=lambda _: "A corpus needs one called text.",
    )
    for number, (text,) in rows:
        if text:
            yield text
        else:
            warnings.add("documents skipped as empty", file, number)


def split_of(document: str) -> str:
    """One document in a hundred is held out, by a hash of its text, so copies stay together."""
    hashed = int.from_bytes(hashlib.blake2b(document.encode(), digest_size=8).digest())
    return "validation" if hashed % _ONE_HELD_OUT_IN == 0 else "train"
