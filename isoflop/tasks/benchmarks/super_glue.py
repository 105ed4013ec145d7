"""SuperGLUE (Wang et al. 2019)."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from isoflop.data.dataset import Declaration, Example, labelled
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.tasks.benchmarks.glue import t5_example
from isoflop.tasks.benchmarks.published import Published, Row, json_rows, sizes

_BOOLEAN = ("False", "True")
_NLI = ("premise", "hypothesis")


class SuperGlue(Published):
    where_to_get = "SuperGLUE's files are at super.gluebenchmark.com/tasks."
    folder: str

    def __init_subclass__(cls) -> None:
        cls.tfds_names = (f"super_glue/{cls.declaration.prefix}".replace("wsc", "wsc.fixed"),)

    def patterns(self, split: str) -> Sequence[str]:
        name = f"{self.folder}/{split.replace('validation', 'val')}.jsonl"
        return [f"superglue/{name}", f"super_glue/{name}"]

    def rows(
        self, files: Sequence[epath.Path], split: str, warnings: ReadWarnings
    ) -> Iterator[Row]:
        return json_rows(files[0], warnings, self.flatten)

    def flatten(self, line: dict[str, Any]) -> Iterator[Row]:
        texts = {name: line[name] + "" for name in self.declaration.fields}
        yield texts | {"idx": line["idx"], "label": self.number_of(line.get("label"))}

    def number_of(self, label: str | int | None) -> int:
        if label is None:
            return -1
        names = self.declaration.labels
        return names.index(label if isinstance(label, str) else names[label])

    def label_of(self, row: Row) -> str | None:
        return None if row["label"] < 0 else self.declaration.labels[row["label"]]

    def examples(self, row: Row, split: str) -> Iterator[Example]:
        texts = {name: row[name] for name in self.declaration.fields}
        yield t5_example(self.declaration, texts, self.label_of(row), row)


def _declared(
    name: str, labels: tuple[str, ...], fields: tuple[str, ...], **more: Any
) -> Declaration:
    kind = more.pop("kind", "classification")
    return Declaration(f"super_glue_{name}", kind, labels, name, fields, **more)


class BoolQ(SuperGlue):
    about, folder = "A yes-or-no question on a passage.", "BoolQ"
    declaration = _declared(
        "boolq", _BOOLEAN, ("question", "passage"), sizes=sizes(9427, 3270, 3245)
    )


class CommitmentBank(SuperGlue):
    about, folder = "Is the speaker committed to this clause?", "CB"
    declaration = _declared(
        "cb", ("entailment", "contradiction", "neutral"), _NLI, metrics=("accuracy", "f1"),
        sizes=sizes(250, 56, 250),
    )  # fmt: skip


class SuperGlueRte(SuperGlue):
    about, folder = "GLUE's RTE, under other field names.", "RTE"
    declaration = _declared(
        "rte", ("entailment", "not_entailment"), _NLI, sizes=sizes(2490, 277, 3000)
    )


class Copa(SuperGlue):
    about, folder = "Which of two is the cause, or the effect?", "COPA"
    declaration = _declared(
        "copa", ("choice1", "choice2"), ("premise", "question", "choice1", "choice2"),
        kind="multiple_choice", sizes=sizes(400, 100, 500),
    )  # fmt: skip

    def examples(self, row: Row, split: str) -> Iterator[Example]:
        (example,) = super().examples(row, split)
        asked = f"{row['premise']} What was the {row['question']}?"
        yield example._replace(texts=(asked, row["choice1"], row["choice2"]))


class WordInContext(SuperGlue):
    about, folder = "Has this word one sense in both sentences?", "WiC"
    declaration = _declared(
        "wic", _BOOLEAN, ("sentence1", "sentence2", "word"), sizes=sizes(5428, 638, 1400)
    )

    def examples(self, row: Row, split: str) -> Iterator[Example]:
        (example,) = super().examples(row, split)
        yield example._replace(texts=tuple(f"{row['word']}: {s}" for s in example.texts[:2]))


class MultiRc(SuperGlue):
    about, folder = "Is this one of the right answers to a question on a passage?", "MultiRC"
    declaration = _declared(
        "multirc", _BOOLEAN, (), metrics=("f1", "em"), sizes=sizes(27243, 4848, 9693)
    )

    def flatten(self, line: dict[str, Any]) -> Iterator[Row]:
        for question in line["passage"]["questions"]:
            for answer in question["answers"]:
                yield {
                    "paragraph": line["passage"]["text"],
                    "question": question["question"],
                    "answer": answer["text"],
                    "label": self.number_of(answer.get("label")),
                    "idx": {
                        "paragraph": line["idx"],
                        "question": question["idx"],
                        "answer": answer["idx"],
                    },
                }

    def examples(self, row: Row, split: str) -> Iterator[Example]:
        texts = {
            name: re.sub("</?b>", "", row[name].replace("<br>", " "))
            for name in ("question", "answer", "paragraph")
        }
        place, label = (
            [row["idx"][n] for n in ("paragraph", "question", "answer")],
            self.label_of(row),
        )
        yield Example(
            (texts["paragraph"], f"{texts['question']} {texts['answer']}"),
            (label,),
            (labelled("multirc", texts), label or ""),
            about={"id": place, "group": f"{place[0]}/{place[1]}"},
        )


class Record(SuperGlue):
    about, folder = "Which of a news story's entities fills the gap?", "ReCoRD"
    declaration = _declared(
        "record", (), (), kind="multiple_choice", metrics=("f1", "em"),
        sizes={"validation": 10000, "test": 10000},
    )  # fmt: skip

    def flatten(self, line: dict[str, Any]) -> Iterator[Row]:
        text = line["passage"]["text"]
        entities = {text[e["start"] : e["end"] + 1] for e in line["passage"]["entities"]}
        for query in line["qas"]:
            yield {
                "passage": text,
                "query": query["query"],
                "entities": sorted(entities),
                "answers": sorted({answer["text"] for answer in query.get("answers", ())}),
                "idx": {"passage": line["idx"], "query": query["idx"]},
            }

    def examples(self, row: Row, split: str) -> Iterator[Example]:
        """As in T5, training has an example for each answer."""
        first, *highlights = row["passage"].split("\n@highlight\n")
        passage = first
        for highlight in highlights:
            passage += (" " if passage.endswith(tuple(".?!\"'")) else ". ") + highlight
        entities, answers = list(row["entities"]), tuple(row["answers"])
        named = {"query": row["query"], "entities": ", ".join(entities), "passage": passage}
        filled = (row["query"].replace("@placeholder", entity) for entity in entities)
        about = {"id": row["idx"]["query"], "choices": entities}
        example = Example((passage, *filled), answers, about=about)
        for answer in answers[: None if split == "train" else 1] or [""]:
            yield example._replace(written=(labelled("record", named), answer))


class Wsc(SuperGlue):
    """T5 writes the noun that a pronoun stands for, and so learns only from the right ones."""

    about, folder = "Does this pronoun stand for that noun?", "WSC"
    declaration = _declared("wsc", _BOOLEAN, (), sizes=sizes(554, 104, 146))

    def flatten(self, line: dict[str, Any]) -> Iterator[Row]:
        text, spans = line["text"], line["target"]
        row = {"text": text, "idx": line["idx"], "label": self.number_of(line.get("label"))}
        for span in ("span1", "span2"):
            row[f"{span}_index"] = spans[f"{span}_index"] + 0
            row[f"{span}_text"] = _as_in(text, spans[f"{span}_text"])
        yield row

    def examples(self, row: Row, split: str) -> Iterator[Example]:
        words, place = row["text"].split(" "), row["span2_index"]
        referent, label = row["span1_text"], self.label_of(row)
        pronoun = row["span2_text"]
        # Punctuation may cling to the pronoun, and one index in the training set is off.
        place = min(
            (n for n, word in enumerate(words) if word.startswith(pronoun)),
            key=lambda n: abs(n - place),
            default=min(place, len(words) - 1),
        )
        words[place] = f"*{pronoun}* {words[place].removeprefix(pronoun)}".strip()
        marked = " ".join(words)
        yield Example(
            (marked, referent),
            (label,),
            (f"wsc: {marked}", referent),
            teaches_text=label == "True",
            about={"id": row["idx"], "referent": referent},
        )


def _as_in(text: str, span: str) -> str:
    """Some spans differ from their text in case, or by a full stop or a line break."""
    if span in text:
        return span
    found = re.search(re.escape(span.rstrip(".").replace("\n", " ")), text, re.IGNORECASE)
    return found[0] if found else span


TASKS = (BoolQ, CommitmentBank, Copa, MultiRc, Record, SuperGlueRte, WordInContext, Wsc)
