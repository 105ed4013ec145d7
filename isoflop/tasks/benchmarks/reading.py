"""Reading comprehension: SQuAD (Rajpurkar et al. 2016, 2018) and RACE (Lai et al. 2017)."""

import json
import re
import string
import tarfile
import zlib
from collections.abc import Iterator, Sequence

from etils import epath

from isoflop import storage
from isoflop.data.dataset import Declaration, Example, labelled
from isoflop.data.readers import text_files
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError
from isoflop.tasks.benchmarks.published import Published, Row, sizes

_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]")
_SPACE = re.compile(r"[\t\n\f\r ]+")
_NO_ANSWER = "unanswerable"


class Squad1(Published):
    about = "A question whose answer is a span of a Wikipedia paragraph."
    where_to_get = "SQuAD's files are at rajpurkar.github.io/SQuAD-explorer."
    declaration = Declaration("squad_v1", "span", metrics=("f1", "em"), sizes=sizes(87599, 10570))
    splits = ("train", "validation")
    tfds_names = ("squad/v1.1",)

    def patterns(self, split: str) -> Sequence[str]:
        version = self.tfds_names[0].removeprefix("squad/")
        return [f"squad/{split.replace('validation', 'dev')}-{version}.json"]

    def rows(
        self, files: Sequence[epath.Path], split: str, warnings: ReadWarnings
    ) -> Iterator[Row]:
        text = "\n".join(line for _, line in text_files.read_lines(files[0]))
        try:
            for article in json.loads(text)["data"]:
                for paragraph in article["paragraphs"]:
                    for asked in paragraph["qas"]:
                        keys = ("text", "answer_start")
                        answers = {key: [one[key] for one in asked["answers"]] for key in keys}
                        row = {key: asked[key] for key in ("id", "question")}
                        yield row | {"context": paragraph["context"], "answers": answers}
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{files[0]} is not in SQuAD's format: {error!r}") from error

    def examples(self, row: Row, split: str) -> Iterator[Example]:
        """T5 spaces all punctuation, and is held to answers that are spaced alike."""
        answers = tuple(row["answers"]["text"])
        named = {name: _spaced(row[name]) for name in ("question", "context")}
        spaced = list(map(_spaced, answers))
        about = {"id": row["id"], "written_target": spaced}
        yield Example(
            (row["question"], row["context"]),
            answers,
            (_SPACE.sub(" ", labelled("", named)), spaced[0] if answers else _NO_ANSWER),
            answer_start=next(iter(row["answers"]["answer_start"]), 0),
            about=about | ({"no_answer": _NO_ANSWER} if isinstance(self, Squad2) else {}),
        )


class Squad2(Squad1):
    about = "SQuAD, with questions that have no answer."
    declaration = Declaration("squad_v2", "span", metrics=("f1", "em"), sizes=sizes(130319, 11873))
    tfds_names = ("squad/v2.0",)


def _spaced(text: str) -> str:
    return _SPACE.sub(" ", _PUNCTUATION.sub(r" \g<0> ", text))


class Race(Published):
    about = "Four-way questions from English exams, middle and high school together."
    where_to_get = "RACE's archive is at cs.cmu.edu/~glai1/data/race; it need not be unpacked."
    declaration = Declaration(
        "race", "multiple_choice", tuple("ABCD"), "race", sizes=sizes(87866, 4887, 4934)
    )
    tfds_names = ("race/high", "race/middle")

    def tfds_split(self, split: str) -> str:
        return split.replace("validation", "dev")

    def patterns(self, split: str) -> Sequence[str]:
        part = self.tfds_split(split)
        return [
            "race/RACE.tar.gz",
            f"race/RACE_{part}*.tar.gz",
            f"race/RACE/{part}",
            f"race/{part}",
        ]

    def own_files(self, split: str) -> list[epath.Path]:
        found = super().own_files(split)
        return [file for f in found for file in (storage.files_under(f) if f.is_dir() else [f])]

    def rows(
        self, files: Sequence[epath.Path], split: str, warnings: ReadWarnings
    ) -> Iterator[Row]:
        for file in files:
            for name, content in sorted(self._passages(file, self.tfds_split(split))):
                try:
                    passage = json.loads(content)
                    row = {
                        key: passage[key] for key in ("article", "questions", "options", "answers")
                    }
                    whole = len(row["questions"]) == len(row["options"]) == len(row["answers"])
                    if not (whole and set(row["answers"]) <= set("ABCD")):
                        raise ValueError
                    yield row | {"example_id": passage["id"]}
                except (ValueError, KeyError, TypeError):
                    warnings.add("passages skipped as not RACE's JSON", file, name)

    def examples(self, row: Row, split: str) -> Iterator[Example]:
        asked = zip(row["questions"], row["options"], row["answers"], strict=True)
        for number, (question, options, answer) in enumerate(asked):
            named = {"question": question, **dict(zip("ABCD", options, strict=False))}
            yield Example(
                (row["article"], *(_answered(question, option) for option in options)),
                (answer,),
                (labelled("race", named | {"article": row["article"]}), answer),
                about={"id": f"{row['example_id']}/{number}"},
            )

    def _passages(self, file: epath.Path, part: str) -> Iterator[tuple[str, bytes]]:
        if not file.name.endswith(".tar.gz"):
            yield "", file.read_bytes()
            return
        try:
            with file.open("rb") as stored, tarfile.open(fileobj=stored) as archive:
                for member in archive:
                    if re.search(rf"(^|/){part}/.*/[^./]+\.txt$", member.name) and member.isfile():
                        yield member.name, archive.extractfile(member).read()  # type: ignore[union-attr]
        except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
            raise UserError(f"{file} cannot be read to its end: {error}") from error


def _answered(question: str, option: str) -> str:
    return question.replace("_", option, 1) if "_" in question else f"{question} {option}"
