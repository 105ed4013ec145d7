"""Part-of-speech tagging from Universal Dependencies' CoNLL-U files."""

import itertools
from collections.abc import Iterator, Sequence

from etils import epath

from isoflop.data.dataset import Declaration, Example
from isoflop.data.readers import text_files
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.tasks.benchmarks.published import Published, Row

_TAGS = (
    "ADJ", "ADP", "ADV", "AUX", "CCONJ", "DET", "INTJ", "NOUN", "NUM", "PART", "PRON", "PROPN",
    "PUNCT", "SCONJ", "SYM", "VERB", "X",
)  # fmt: skip
_COLUMNS = 10


class UdPos(Published):
    about = "Each word's universal part of speech, from the treebanks in DATA_DIR/ud."
    where_to_get = "Treebanks are at universaldependencies.org."
    declaration = Declaration("ud_pos", "tagging", _TAGS, "pos", ("sentence",))

    def patterns(self, split: str) -> Sequence[str]:
        if self.find("ud/*train.conllu"):
            return [f"ud/*{split.replace('validation', 'dev')}.conllu"]
        return [f"ud/*{'dev' if split == 'train' else 'test'}.conllu"]

    def rows(
        self, files: Sequence[epath.Path], split: str, warnings: ReadWarnings
    ) -> Iterator[Row]:
        for file in files:
            if split == "train" and "train.conllu" not in file.name:
                cause = (
                    "no train file, so dev stands in for it: it trains on dev and scores on test"
                )
                warnings.add(cause, file)
            lines = text_files.read_lines(file)
            for blank, block in itertools.groupby(lines, key=lambda line: not line[1].strip()):
                if not blank and (sentence := _sentence(block, file, warnings)):
                    yield sentence

    def examples(self, row: Row, split: str) -> Iterator[Example]:
        yield Example(tuple(row["tokens"]), tuple(row["upos"]))


def _sentence(
    lines: Iterator[tuple[int, str]], file: epath.Path, warnings: ReadWarnings
) -> Row | None:
    words, tags = [], []
    for number, line in lines:
        if line.startswith("#"):
            continue
        cells = [cell.strip() for cell in line.strip().split("\t")]
        if len(cells) != _COLUMNS:
            warnings.add(f"sentences skipped for a row without {_COLUMNS} columns", file, number)
            return None
        if "-" in cells[0] or "." in cells[0]:  # "1-2" spans words, and "1.1" is no word.
            continue
        if cells[3].upper() not in _TAGS:
            warnings.add("sentences skipped for a tag that is not universal", file, number)
            return None
        words.append(cells[1])
        tags.append(cells[3].upper())
    return {"tokens": words, "upos": tags} if words else None
