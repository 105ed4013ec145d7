"""Reads corrected sentences from an M2 file, or from a source file and its references."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from isoflop import UserError
from isoflop.contrib.gec import maxmatch
from isoflop.contrib.gec.edits import plain_text
from isoflop.contrib.gec.edits.alignment import changes_between, differences
from isoflop.contrib.gec.maxmatch import Annotation, Edit, Words
from isoflop.extend.data import Encoding, ReadWarnings, read_lines, read_together, suffix

_EDIT = re.compile(
    r"A\s+(-?\d{1,9})\s+(-?\d{1,9})\s*\|\|\|(.*?)\|\|\|(.*)\|\|\|[^|]*\|\|\|[^|]*\|\|\|\s*(\d{1,9})"
)
_EDIT_FORM = "A start stop|||type|||correction|||REQUIRED|||-NONE-|||annotator"
_SOURCES = (".src", ".source", ".orig")
_COMPRESSION = re.compile(r"\.(gz|bz2|xz|zst)$")
_REFERENCES = re.compile(r"\.(ref\d*|tgt|trg|target|cor)")


class Annotated(NamedTuple):
    """A sentence, with the edits of each of its annotators."""

    source: Words
    annotations: tuple[Annotation, ...]

    @classmethod
    def between(cls, source: Sequence[str], references: Sequence[Sequence[str]]) -> "Annotated":
        return cls(tuple(source), tuple(tuple(_edits(source, words)) for words in references))

    @property
    def references(self) -> list[Words]:
        return [maxmatch.corrected(self.source, edits) for edits in self.annotations]

    def as_target(self) -> dict[str, Any]:
        """For metrics.corrections."""
        references = list(map(" ".join, self.references))
        return {
            "source": " ".join(self.source),
            "references": references,
            "edits": self.annotations,
        }


def _edits(source: Sequence[str], reference: Sequence[str]) -> Iterator[Edit]:
    """Each stretch that differs is one edit, or if it keeps its length, one for each word."""
    for start, stop, first, last in differences(source, reference):
        if stop - start == last - first:
            yield from (Edit(n, n + 1, (w,)) for n, w in enumerate(reference[first:last], start))
        else:
            yield Edit(start, stop, (" ".join(reference[first:last]),))


def changes_in(sentences: Iterable[Annotated], g_transformations: bool = True) -> Mapping[str, int]:
    """How often each tag but KEEP is needed, in any pass towards any different correction."""
    return collections.Counter(
        tag
        for sentence in sentences
        for reference in dict.fromkeys(sentence.references)
        for needed in changes_between(sentence.source, reference, g_transformations)
        for tag in needed
    )


def is_m2(file: epath.Path) -> bool:
    return suffix(file) == ".m2"


def is_edit(line: str) -> bool:
    return bool(_EDIT.fullmatch(line.strip()))


def is_source(file: epath.Path) -> bool:
    return suffix(file) in _SOURCES


def references_beside(source: epath.Path) -> list[epath.Path]:
    """dev.ref0, dev.ref1 and so on for dev.src, or dev.tgt."""
    stem = _COMPRESSION.sub("", source.name).rpartition(".")[0]
    found = [
        file
        for file in sorted(source.parent.iterdir())
        if _REFERENCES.fullmatch(_COMPRESSION.sub("", file.name).removeprefix(stem))
    ]
    if not found:
        raise UserError(
            f"{source} has no corrections beside it, such as {stem}.ref0 or {stem}.tgt."
        )
    return found


def read_annotated(
    file: epath.Path, warnings: ReadWarnings, encoding: Encoding | None = None
) -> Iterator[Annotated]:
    """`file` is M2, or has its references beside it."""
    if is_m2(file):
        return read_m2(file, warnings, encoding)
    return read_parallel(file, references_beside(file), warnings, encoding)


def read_parallel(
    source: epath.Path,
    references: Sequence[epath.Path],
    warnings: ReadWarnings,
    encoding: Encoding | None = None,
) -> Iterator[Annotated]:
    """Each file that is not tokenised yet is split into words."""
    files, usual = [source, *references], is_tokenised(source, encoding=encoding)
    splits = [
        str.split if is_tokenised(file, usual, encoding) else plain_text.split_words
        for file in files
    ]
    for number, lines in enumerate(read_together(files, warnings, encoding), start=1):
        first, *others = (split(line) for split, line in zip(splits, lines, strict=True))
        if first and not all(others):
            warnings.add("empty corrections, which delete their whole sentence", source, number)
        yield Annotated.between(first, others)


def is_tokenised(
    file: epath.Path, if_unclear: bool = False, encoding: Encoding | None = None
) -> bool:
    lines = (line for _, line in read_lines(file, encoding=encoding))
    return plain_text.is_tokenised(lines, if_unclear)


def read_m2(
    file: epath.Path, warnings: ReadWarnings, encoding: Encoding | None = None
) -> Iterator[Annotated]:
    """As in the official scorer, a sentence's annotators are those that have a line under it."""
    source: Words | None = None
    edits: dict[int, list[Edit]] = {}
    for number, whole in read_lines(file, encoding=encoding):
        line = whole.strip()
        if line.split(maxsplit=1)[:1] == ["S"]:
            if source is not None:
                yield _sentence(source, edits)
            source, edits = tuple(line.split()[1:]), {}
        elif line:
            annotator, edit = _edit(line, source, f"{file}:{number}")
            own = edits.setdefault(annotator, [])
            if edit and any(e.start < edit.stop and edit.start < e.stop for e in own):
                warnings.add("edits that overlap another by the same annotator", file, number)
            own += [edit] if edit else []
    if source is None:
        raise UserError(f"{file} has no sentence. In M2 each is a line that starts with 'S '.")
    yield _sentence(source, edits)


def _sentence(source: Words, edits: dict[int, list[Edit]]) -> Annotated:
    return Annotated(source, tuple(tuple(edits[n]) for n in sorted(edits)) or ((),))


def _edit(line: str, source: Words | None, place: str) -> tuple[int, Edit | None]:
    if not (found := _EDIT.fullmatch(line)):
        raise UserError(f"{place} is neither 'S sentence' nor '{_EDIT_FORM}': {line[:80]!r}")
    if source is None:
        raise UserError(f"{place}: an edit comes before any sentence.")
    start, stop, annotator = map(int, found.group(1, 2, 5))
    if found[3].strip() == "noop" or start == stop == -1:
        return annotator, None
    if not 0 <= start <= stop <= len(source):
        raise UserError(
            f"{place}: {start} to {stop} is no stretch of its sentence, which has {len(source)} "
            "words."
        )
    texts = [" ".join(text.split()) for text in found[4].split("||")]
    return annotator, Edit(start, stop, tuple("" if text == "-NONE-" else text for text in texts))
