"""GLUE (Wang et al. 2019)."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from etils import epath

from isoflop.data.dataset import Declaration, Example, labelled
from isoflop.data.readers import text_files
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError
from isoflop.tasks.benchmarks.published import Published, Row, sizes

_LINES_BEFORE_HEADER = 10
_ENTAILMENT = ("entailment", "not_entailment")
_PAIR = ("sentence1", "sentence2")


class Glue(Published):
    """`columns` has the file's names for the fields, where they differ, and then the label's."""

    where_to_get = "GLUE's files are at gluebenchmark.com/tasks."
    folder: str
    columns: tuple[str, ...] = ("label",)
    suffix = ""

    def __init_subclass__(cls) -> None:
        cls.tfds_names = (f"glue/{cls.declaration.prefix}",)

    def patterns(self, split: str) -> Sequence[str]:
        stem = split.replace("validation", "dev") + self.suffix * (split != "train")
        return [f"glue/{self.folder}/{stem}.tsv"]

    def tfds_split(self, split: str) -> str:
        return split + self.suffix * (split != "train")

    def rows(
        self, files: Sequence[epath.Path], split: str, warnings: ReadWarnings
    ) -> Iterator[Row]:
        fields, (*texts, label) = self.declaration.fields, self.columns
        # Only MRPC's test file has labels, and only in some copies.
        wanted = [*(texts or fields), *[label] * (split != "test")]
        for index, (number, cells) in enumerate(self.cells(files[0], wanted, split, warnings)):
            value = self.label_of(cells[-1].strip().lower()) if split != "test" else -1
            if value is None:
                warnings.add(
                    "rows skipped for a label that the task does not have", files[0], number
                )
            else:
                yield dict(zip(fields, cells, strict=False)) | {"label": value, "idx": index}

    def cells(
        self, file: epath.Path, columns: Sequence[str], split: str, warnings: ReadWarnings
    ) -> Iterator[tuple[int, list[str]]]:
        return _read_columns(file, columns, warnings)

    def label_of(self, cell: str) -> float | None:
        names = self.declaration.labels
        numbers = {spelling: n for n, name in enumerate(names) for spelling in (str(n), name)}
        return numbers.get(cell.removesuffix(".0"))

    def examples(self, row: Row, split: str) -> Iterator[Example]:
        declaration, value = self.declaration, row["label"]
        label = None if value < 0 else declaration.labels[value]
        yield t5_example(declaration, {name: row[name] for name in declaration.fields}, label, row)


def t5_example(
    declaration: Declaration, texts: Mapping[str, str], label: str | None, row: Row
) -> Example:
    """T5 writes the fields in the order of their names, so a hypothesis before its premise."""
    inputs = labelled(declaration.prefix, dict(sorted(texts.items())))
    written = inputs, label or ""
    return Example(tuple(texts.values()), (label,), written, about={"id": row["idx"]})


def _read_columns(
    file: epath.Path, columns: Sequence[str], warnings: ReadWarnings, header: Sequence[str] = ()
) -> Iterator[tuple[int, list[str]]]:
    """The named columns of each row. GLUE quotes nothing, so a quotation mark is plain text."""
    rows = ((number, line.split("\t")) for number, line in text_files.read_lines(file))
    for _, cells in itertools.islice(rows, 0 if header else _LINES_BEFORE_HEADER):
        header = [cell.strip().lower() for cell in cells]
        if set(columns) <= set(header):
            break
    if not set(columns) <= set(header):
        raise UserError(f"{file}:1: expected tab-separated columns named {' and '.join(columns)}.")
    wanted = [header.index(column) for column in columns]
    for number, cells in rows:
        if not "".join(cells).strip():
            continue
        if len(cells) <= max(wanted) or "".join(cells[len(header) :]).strip():
            warnings.add(f"rows skipped for not having {len(header)} columns", file, number)
        else:
            yield number, [cells[index] for index in wanted]


def _declared(
    name: str, labels: tuple[str, ...], fields: tuple[str, ...], **more: object
) -> Declaration:
    prefix = name.partition("_")[0]
    return Declaration(f"glue_{name}", "classification", labels, prefix, fields, **more)  # type: ignore[arg-type]


class Cola(Glue):
    about, folder = "Is this sentence grammatical?", "CoLA"
    declaration = _declared(
        "cola", ("unacceptable", "acceptable"), ("sentence",), metrics=("matthews", "accuracy"),
        sizes=sizes(8551, 1043, 1063),
    )  # fmt: skip

    def cells(
        self, file: epath.Path, columns: Sequence[str], split: str, warnings: ReadWarnings
    ) -> Iterator[tuple[int, list[str]]]:
        unwritten = () if split == "test" else ("source", "label", "mark", "sentence")
        return _read_columns(file, columns, warnings, unwritten)


class Sst2(Glue):
    about, folder = "Sentiment of sentences from film reviews.", "SST-2"
    declaration = _declared(
        "sst2", ("negative", "positive"), ("sentence",), sizes=sizes(67349, 872, 1821)
    )


class Mrpc(Glue):
    about, folder = "Do two sentences from the news say the same?", "MRPC"
    columns = ("#1 string", "#2 string", "quality")
    declaration = _declared(
        "mrpc", ("not_equivalent", "equivalent"), _PAIR, metrics=("accuracy", "f1"),
        sizes=sizes(3668, 408, 1725), symmetric=True,
    )  # fmt: skip


class Qqp(Glue):
    about, folder = "Do two questions ask the same?", "QQP"
    columns = ("is_duplicate",)
    declaration = _declared(
        "qqp", ("not_duplicate", "duplicate"), ("question1", "question2"),
        metrics=("accuracy", "f1"), sizes=sizes(363846, 40430, 390965),
    )  # fmt: skip


class Stsb(Glue):
    about, folder = "How alike are two sentences, from 0 to 5?", "STS-B"
    columns = ("score",)
    declaration = Declaration(
        "glue_stsb", "regression", (), "stsb", _PAIR, ("spearman", "pearson"),
        sizes=sizes(5749, 1500, 1379), symmetric=True, rounding=0.2,
    )  # fmt: skip

    def label_of(self, cell: str) -> float | None:
        try:
            value = float(cell.replace(",", "."))
        except ValueError:
            return None
        return value if math.isfinite(value) and 0 <= value <= 5 else None

    def examples(self, row: Row, split: str) -> Iterator[Example]:
        # TFDS holds a float32, and six digits make the file's 3.8 of it again.
        label = None if row["label"] < 0 else f"{row['label']:.6g}"
        yield Example((row["sentence1"], row["sentence2"]), (label,), about={"id": row["idx"]})


def _mnli(name: str, *counts: int) -> Declaration:
    labels = ("entailment", "neutral", "contradiction")
    return _declared(name, labels, ("premise", "hypothesis"), sizes=sizes(392702, *counts))


class Mnli(Glue):
    about, folder, suffix = "Entailment in ten genres; scored as matched.", "MNLI", "_matched"
    columns = (*_PAIR, "gold_label")
    declaration = _mnli("mnli", 9815, 9796)


class MnliMatched(Mnli):
    about = "MNLI, scored on the genres of its training set."
    declaration = _mnli("mnli_matched", 9815, 9796)


class MnliMismatched(Mnli):
    about, suffix = "MNLI, scored on other genres.", "_mismatched"
    declaration = _mnli("mnli_mismatched", 9832, 9847)


class Qnli(Glue):
    about, folder = "Does this sentence answer the question?", "QNLI"
    declaration = _declared(
        "qnli", _ENTAILMENT, ("question", "sentence"), sizes=sizes(104743, 5463, 5463)
    )


class Rte(Glue):
    about, folder = "Entailment in news and Wikipedia.", "RTE"
    declaration = _declared("rte", _ENTAILMENT, _PAIR, sizes=sizes(2490, 277, 3000))


class Wnli(Glue):
    about, folder = "Winograd schemas as entailment. No average counts it.", "WNLI"
    declaration = _declared("wnli", _ENTAILMENT[::-1], _PAIR, sizes=sizes(635, 71, 146))


TASKS = (Cola, Sst2, Mrpc, Stsb, Qqp, Mnli, MnliMatched, MnliMismatched, Qnli, Rte, Wnli)
