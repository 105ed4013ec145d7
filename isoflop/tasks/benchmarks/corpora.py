"""The corpora that the papers pretrain on."""

from collections.abc import Iterator, Sequence

from etils import epath

from isoflop.data.dataset import Dataset, Declaration, Example
from isoflop.data.readers import c4_format
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.tasks.benchmarks.published import Published, Row
from isoflop.tasks.text_corpus import Corpus, split_of


class _PublishedCorpus(Published):
    splits = ("train", "validation")

    def rows(
        self, files: Sequence[epath.Path], split: str, warnings: ReadWarnings
    ) -> Iterator[Row]:
        return ({"text": example.texts[0]} for example in _corpus(files).read(split, warnings))

    def examples(self, row: Row, split: str) -> Iterator[Example]:
        yield Example((row["text"],))

    def parts(self, split: str) -> Sequence[Dataset]:
        files = self.own_files(split)
        return _corpus(files).parts(split) if files else [self]


class C4(_PublishedCorpus):
    about = "C4 (Raffel et al. 2020), as released or as `isoflop clean` makes it."
    where_to_get = "`isoflop clean` writes such shards, and the allenai/c4 data set has them."
    declaration, tfds_names = Declaration("c4", "corpus"), ("c4/en",)

    def __init__(self, data_dir: str | None = None) -> None:
        super().__init__(data_dir or ".")  # So that CORPUS=c4 finds what --output=c4 wrote.

    def patterns(self, split: str) -> Sequence[str]:
        # A small crawl may have no validation shard. Its training shards then yield nothing.
        return [f"c4/c4-{split}.*", "c4/c4-train.*", "text/c4*.jsonl"]

    def own_files(self, split: str) -> list[epath.Path]:
        return c4_format.finished(super().own_files(split))


class Wikipedia(_PublishedCorpus):
    about = "English Wikipedia. One article in a hundred is held out."
    where_to_get = 'Write the articles of wikimedia/wikipedia as JSON Lines with a "text".'
    declaration, tfds_names = Declaration("wikipedia", "corpus"), ("wikipedia/*.en",)

    def patterns(self, split: str) -> Sequence[str]:
        return ["wikipedia/*.jsonl", "text/wikipedia*.jsonl"]

    def tfds_split(self, split: str) -> str:
        return "train"

    def examples(self, row: Row, split: str) -> Iterator[Example]:
        if (text := row["text"].strip()) and split_of(text) == split:
            yield Example((text,))


def _corpus(files: Sequence[epath.Path]) -> Corpus:
    return Corpus([str(file) for file in files])
