"""Translation (WMT) and summarisation (CNN/DailyMail; Hermann et al. 2015, See et al. 2017)."""

import re
from collections.abc import Iterator, Sequence

from etils import epath

from isoflop.data.dataset import Declaration, Example
from isoflop.data.readers import parallel_files
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError
from isoflop.tasks.benchmarks.published import Published, Row, json_rows, sizes

_HELD_OUT = re.compile(r"(news(discuss)?)?(test|dev|val)", re.IGNORECASE)


class Wmt(Published):
    """`sets` names the validation set and the test set, which are those that T5 uses."""

    where_to_get = "WMT's files are at statmt.org; put each English file beside its translation."
    language: str
    sets: tuple[str, str]

    def patterns(self, split: str) -> Sequence[str]:
        other = self.language
        if split == "train":
            return [f"wmt/*en-{other}.{other}", f"wmt/*{other}-en.{other}"]
        name = self.sets[split == "test"]
        return [f"wmt/{name}.{other}", f"wmt/{name}-*ref.{other}.sgm"]

    def own_files(self, split: str) -> list[epath.Path]:
        """English files and their translations, by turns."""
        if split == "train":
            found = [file for pattern in self.patterns(split) for file in self.find(pattern)]
            found = [file for file in found if not _HELD_OUT.match(file.name)]
        else:
            found = super().own_files(split) or super().own_files("test")
        return [file for translation in found for file in (self._english(translation), translation)]

    def rows(
        self, files: Sequence[epath.Path], split: str, warnings: ReadWarnings
    ) -> Iterator[Row]:
        if split == "validation" and not files[0].name.startswith(self.sets[0]):
            warnings.add(f"no {self.sets[0]}, so the test set stands in for it", files[0])
        for pair in zip(files[::2], files[1::2], strict=True):
            for source, target in parallel_files.read_pairs(*pair, warnings):
                yield {"en": source, self.language: target}

    def examples(self, row: Row, split: str) -> Iterator[Example]:
        yield Example((row["en"],), (row[self.language],))

    def _english(self, translation: epath.Path) -> epath.Path:
        name = re.sub(rf"\.{self.language}(?=(\.sgm)?(\.gz)?$)", ".en", translation.name)
        for english in (
            translation.with_name(name.replace("-ref.", f"-{n}.")) for n in ("src", "ref")
        ):
            if english.exists():
                return english
        raise UserError(f"{translation} has no English side: {name} is not beside it.")


def _translation(name: str, language: str, validation: int, test: int) -> Declaration:
    return Declaration(
        name, "generation", (), f"translate English to {language}:", metrics=("bleu",),
        sizes={"validation": validation, "test": test},
    )  # fmt: skip


class EnglishGerman(Wmt):
    about, language, sets = "English to German.", "de", ("newstest2013", "newstest2014")
    declaration = _translation("wmt_ende", "German", 3000, 3003)
    tfds_names = ("wmt_t2t_translate/de-en",)


class EnglishFrench(Wmt):
    about, language, sets = "English to French.", "fr", ("newstest2014", "newsdiscusstest2015")
    declaration = _translation("wmt_enfr", "French", 3003, 1500)
    tfds_names = ("wmt15_translate/fr-en",)


class EnglishRomanian(Wmt):
    about, language, sets = "English to Romanian.", "ro", ("newsdev2016", "newstest2016")
    declaration = _translation("wmt_enro", "Romanian", 1999, 1999)
    tfds_names = ("wmt16_translate/ro-en",)


class CnnDailyMail(Published):
    about = "The highlights of a news story."
    where_to_get = "Write each split of abisee/cnn_dailymail 3.0.0 as JSON Lines."
    declaration = Declaration(
        "cnn_dailymail", "generation", (), "summarize:", metrics=("rouge2", "rouge1", "rougeLsum"),
        sizes=sizes(287113, 13368, 11490),
    )  # fmt: skip
    tfds_names = ("cnn_dailymail",)

    def patterns(self, split: str) -> Sequence[str]:
        return [f"cnn_dailymail/{name}.jsonl" for name in (split, split.replace("idation", ""))]

    def rows(
        self, files: Sequence[epath.Path], split: str, warnings: ReadWarnings
    ) -> Iterator[Row]:
        keys = ("article", "highlights")
        return json_rows(files[0], warnings, lambda line: [{key: line[key] + "" for key in keys}])

    def examples(self, row: Row, split: str) -> Iterator[Example]:
        yield Example((row["article"],), (row["highlights"],))
