"""Named entities, from their publishers' CoNLL files."""

from collections.abc import Iterator, Sequence

from etils import epath

from isoflop.data.dataset import Declaration, Example
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.metrics.entities import ENTITY_METRICS, OUTSIDE
from isoflop.tasks.benchmarks.published import Published, Row, sizes
from isoflop.tasks.tagged.conll import ConllColumns


def _declared(name: str, types: Sequence[str], official: dict[str, int]) -> Declaration:
    tags = (OUTSIDE, *(f"{prefix}-{one}" for one in types for prefix in "BI"))
    return Declaration(
        name, "tagging", tags, "ner", ("sentence",), tuple(ENTITY_METRICS), sizes=official
    )


class _Entities(Published):
    layout: ConllColumns

    def rows(
        self, files: Sequence[epath.Path], split: str, warnings: ReadWarnings
    ) -> Iterator[Row]:
        for file in files:
            for number, words, tags in self.layout.sentences(file, None, warnings):
                if {*tags} <= self.declaration.label_numbers.keys():
                    yield {"tokens": words, "ner_tags": tags}
                else:
                    warnings.add(
                        "sentences skipped for a tag that is not this task's", file, number
                    )

    def examples(self, row: Row, split: str) -> Iterator[Example]:
        yield Example(row["tokens"], row["ner_tags"])


class Wnut17(_Entities):
    about = "Rare and emerging entities in social media (Derczynski et al. 2017)."
    where_to_get = "The files are in github.com/leondz/emerging_entities_17."
    declaration = _declared(
        "wnut17",
        ("corporation", "creative-work", "group", "location", "person", "product"),
        sizes(3394, 1009, 1287),
    )
    layout = ConllColumns(width=2, word=0, tag=1)

    def patterns(self, split: str) -> Sequence[str]:
        # emerging.test.conll has several annotators' tags, and not the agreed ones.
        names = {
            "train": "wnut17train.conll",
            "validation": "emerging.dev.conll",
            "test": "emerging.test.annotated",
        }
        return [f"wnut17/{names[split]}"]


class UniversalNerEnglish(_Entities):
    about = "People, organisations and places in English web text (Mayhew et al. 2024)."
    where_to_get = "The files are in github.com/UniversalNER/UNER_English-EWT."
    declaration = _declared("uner_en", ("PER", "ORG", "LOC"), {"test": 2077})
    layout = ConllColumns(width=5, word=1, tag=2)

    def patterns(self, split: str) -> Sequence[str]:
        return [f"uner/en_ewt-ud-{self._stored(split)}.iob2"]

    def rows(
        self, files: Sequence[epath.Path], split: str, warnings: ReadWarnings
    ) -> Iterator[Row]:
        if not self._has_train:
            cause = "there is no train file, so dev stands in for it, and test for validation"
            warnings.add(cause, files[0])
        return super().rows(files, split, warnings)

    @property
    def _has_train(self) -> bool:
        return bool(self.find("uner/en_ewt-ud-train.iob2"))

    def _stored(self, split: str) -> str:
        if self._has_train or not self.find("uner/en_ewt-ud-*.iob2"):
            return split.replace("validation", "dev")
        return "dev" if split == "train" else "test"
