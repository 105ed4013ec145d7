"""Which columns a table's task is made of, and what its labels mean."""

import itertools
import json
import re
import shlex

import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

import isoflop
from isoflop.config.data import resolve_data
from isoflop.config.gin_flags import GinFlags, split_off_bindings
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError
from isoflop.tasks.catalog import Catalog
from isoflop.tasks.tables.columns import Columns
from isoflop.tasks.tables.folder import as_trained
from isoflop.tasks.tables.remembered import Remembered
from tests import made_up

ROWS = 12
PROSE, MORE = made_up.documents(ROWS), made_up.documents(ROWS, seed=1)
MOODS, NUMBERS = ["pos", "neg"] * 6, [1, 0] * 6
SOURCES = ["web", "web", "app"] * 4


def folder_of(path, table, suffix="csv", **others):
    path.mkdir(exist_ok=True)
    for split, columns in {"train": table, "validation": table, **others}.items():
        frame, file = pd.DataFrame(columns), path / f"{split}.{suffix}"
        if suffix == "csv":
            frame.to_csv(file, index=False)
        else:
            frame.to_json(file, orient="records", lines=True)
    return str(path)


def labelled(path, labels, column="label", **options):
    table = {"text": [f"row {n}" for n in range(len(labels))], column: labels}
    return Catalog(columns=Columns(**options)).task(folder_of(path, table))


def read(task, split="validation"):
    warnings = ReadWarnings()
    return [(*one.texts, *one.labels) for one in task.read(split, warnings)], warnings.totals()


@pytest.mark.parametrize(
    "extra",
    [
        {"id": range(ROWS), "Unnamed: 0": range(ROWS), "guid": list("abcdefghijkl")},
        {"reviewId": list("abcdefghijkl"), "created_at": ["Mon Apr 06 22:19 2009"] * ROWS},
        {"page": [f"https://example.org/{n}" for n in range(ROWS)], "votes": range(ROWS)},
        {"code": [f"x-{n}" for n in range(ROWS)], "comment": [None] * ROWS},
        {"label_text": MOODS},
        {"mood": MOODS},
    ],
    ids=range(6),
)
@pytest.mark.parametrize(("name", "suffix"), [("text", "csv"), ("Review", "jsonl")])
def test_ids_and_the_like_are_no_reading(tmp_path, extra, name, suffix):
    task = Catalog().task(folder_of(tmp_path, {**extra, name: PROSE, "label": NUMBERS}, suffix))
    assert read(task)[0] == list(zip(PROSE, map(str, NUMBERS), strict=True))


@pytest.mark.parametrize(
    ("table", "text", "label"),
    [
        ({"review": PROSE, "sentiment": MOODS}, ["review"], "sentiment"),
        ({"stars": NUMBERS, "body": PROSE}, ["body"], "stars"),
        ({"article": PROSE, "highlights": MORE}, ["article"], "highlights"),
        ({"source": PROSE, "target": MORE}, ["source"], "target"),
        (
            {"genre": SOURCES, "hypothesis": MORE, "premise": PROSE, "label": MOODS},
            ["premise", "hypothesis"],
            "label",
        ),
    ],
)
def test_the_only_reading_is_taken(tmp_path, table, text, label):
    rows, _ = read(Catalog().task(folder_of(tmp_path, table)))
    assert rows[1] == tuple(str(table[name][1]) for name in (*text, label))


@pytest.mark.parametrize(
    "table",
    [
        {"review": PROSE, "source": SOURCES, "label": MOODS},
        {"text": PROSE, "hypothesis": ["same"] * ROWS, "label": MOODS},
        {"text": PROSE, "aspect": SOURCES, "label": MOODS},
        {"context": PROSE, "premise": MORE, "hypothesis": MORE, "label": MOODS},
        {"text": PROSE, "label": MOODS, "target": [0, 0, 1] * 4},
        {"text": PROSE, "stars": NUMBERS, "votes": range(ROWS)},
        {"it's $(mine)": PROSE, "2024": MORE, "label": MOODS},
        {"%x": PROSE, "None": MORE, "label": MOODS},
    ],
    ids=range(8),
)
def test_several_readings_are_refused_with_flags_that_work_when_pasted(tmp_path, table):
    folder = folder_of(tmp_path, table)
    with pytest.raises(UserError) as refusal:
        read(Catalog().task(folder))
    listing, *lines = str(refusal.value).split("\n")
    assert ", ".join(table) in listing
    found = set()
    for flags in itertools.product(*(shlex.split(line)[::2] for line in lines)):
        bindings, _ = split_off_bindings(flags)
        catalog, *_ = resolve_data(GinFlags(bindings=tuple(bindings)))
        used = catalog.task(folder).declaration.columns
        assert {*used["text"], used["label"]} <= table.keys()
        found.add((used["text"], used["label"]))
    assert len(found) > 1


def test_a_table_without_a_header_loses_no_row_silently(tmp_path):
    folder = folder_of(tmp_path, {PROSE[0]: PROSE[1:], "pos": MOODS[1:]})
    with pytest.raises(UserError, match="look like a row of data"):
        read(Catalog().task(folder))


def test_a_split_without_the_second_text_is_refused(tmp_path):
    pair = {"text": PROSE, "text_pair": MORE, "label": MOODS}
    folder = folder_of(tmp_path, pair, validation={"text": PROSE, "label": MOODS})
    with pytest.raises(UserError, match="the training set its text from 'text' and 'text_pair'"):
        read(Catalog().task(folder))


@pytest.mark.parametrize(
    ("labels", "classes", "unlabelled"),
    [
        (["0", "1", "NA", "None", "", "nan"], "0 1", 4),
        (["0", "1", "2", "-1", "-1.0"], "0 1 2", 2),
        (["yes", "no", "N/A", "-", "-1"], "no yes", 3),
        (["none", "sexism", "racism"], "none racism sexism", 0),
        (["-1", "1"], "-1 1", 0),
        (["-1", "0"], "-1 0", 0),
        (["-1", "0", "1", "NA"], "-1 0 1", 1),
        (["-2", "-1", "0", "1", "2"], "-2 -1 0 1 2", 0),
        (["0.000e+00", "1.000e+00"], "0 1", 0),
        (["+", "-"], "+ -", 0),
    ],
)
def test_unlabelled_rows_are_counted_and_are_no_class(tmp_path, labels, classes, unlabelled):
    task = labelled(tmp_path, labels * 3)
    rows, totals = read(task)
    assert task.declaration.labels == tuple(classes.split())
    assert len(rows) == 3 * (len(labels) - unlabelled)
    assert totals == ({"unlabelled": 3 * unlabelled} if unlabelled else {})


def test_a_rare_minus_one_beside_zero_and_one_must_be_explained(tmp_path):
    labels = [0, 1] * 9 + [-1]
    with pytest.raises(UserError, match=r"1 rows with -1.*Columns\.unlabelled"):
        read(labelled(tmp_path, labels))
    assert labelled(tmp_path, labels, unlabelled=["-1"]).declaration.labels == ("0", "1")
    assert labelled(tmp_path, labels, unlabelled=[]).declaration.labels == ("-1", "0", "1")


@pytest.mark.parametrize("labels", [["0", "1"] * 4 + ["#DIV/0!"], ["yes", "no"] * 4 + ["yes."]])
def test_a_slip_is_no_class(tmp_path, labels):
    with pytest.raises(UserError, match="is unlike the others"):
        read(labelled(tmp_path, labels))
    assert read(labelled(tmp_path, labels, unlabelled=labels[-1:]))[1] == {"unlabelled": 1}


def test_a_spreadsheets_sum_is_no_example(tmp_path):
    folder = folder_of(tmp_path, {"text": [*PROSE, "Total"], "label": [*NUMBERS, 6]})
    with pytest.raises(UserError, match=r"validation\.csv:14 looks like the sum"):
        read(Catalog().task(folder))


def test_minus_one_is_a_number_only_among_other_negative_ones(tmp_path):
    assert read(labelled(tmp_path, [0.5, 2.25, -1, 4.5]))[1] == {"unlabelled": 1}
    assert read(labelled(tmp_path, [0.5, -0.25, -1, 1]))[0][2] == ("row 2", "-1")


def test_a_test_split_that_is_partly_labelled_is_scored_on_that_part(tmp_path):
    test = {"text": PROSE[:3], "label": [-1, 1, 0]}
    task = Catalog().task(folder_of(tmp_path, {"text": PROSE, "label": NUMBERS}, test=test))
    assert read(task, "test") == ([(PROSE[1], "1"), (PROSE[2], "0")], {"unlabelled": 1})


@pytest.mark.parametrize(
    "labels",
    [
        ["4", "4,7", "2,7"],
        ["4,7,9", "4", "7,9"],
        ["joy", "joy|pride", "pride"],
        ["['joy', 'pride']", "['joy']", "['pride']"],
    ],
)
def test_several_labels_in_a_cell_are_refused(tmp_path, labels):
    with pytest.raises(UserError, match="looks like several labels"):
        read(labelled(tmp_path, labels * 4))
    assert len(labelled(tmp_path, labels * 4, kind="classification").declaration.labels) == 3


def test_a_list_of_labels_is_refused(tmp_path):
    folder = folder_of(tmp_path, {"text": PROSE, "labels": [[1, 2], [3]] * 6}, "jsonl")
    with pytest.raises(UserError, match=r"train\.jsonl:1: the label is a list"):
        read(Catalog().task(folder))


@pytest.mark.parametrize(
    ("labels", "column", "kind"),
    [
        ([f"intent {n}" for n in range(150)] * 3, "label", "classification"),
        (list(range(150)) * 3, "label", "classification"),
        (list(range(150)) * 3, "score", "regression"),
        ([f"answer {n}" for n in range(150)] * 3, "targets", "generation"),
        (["food, drink", "travel", "arts, crafts"] * 3, "label", "classification"),
        (["1,25", "3,05", "2,5"], "label", "regression"),
    ],
)
def test_the_kind_with_many_labels_or_with_commas(tmp_path, labels, column, kind):
    assert labelled(tmp_path, labels, column).declaration.kind == kind


def test_many_scattered_whole_numbers_must_be_explained(tmp_path):
    with pytest.raises(UserError, match=r"150 whole numbers.*kind=classification"):
        read(labelled(tmp_path, list(range(1800, 1950)) * 3))


def published(folder, splits, names=None):
    """As the Hub has GLUE: Parquet shards that carry their features."""
    folder.mkdir(parents=True)
    features = {"label": {"names": names, "_type": "ClassLabel"}} if names else {}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    for split, columns in splits.items():
        table = pyarrow.table(columns | {"idx": range(ROWS)}).replace_schema_metadata(metadata)
        for shard in range(2):
            file = folder / f"{split}-0000{shard}-of-00002.parquet"
            pyarrow.parquet.write_table(table.slice(6 * shard, 6), file)
    return str(folder)


def test_mnli_as_the_hub_has_it(tmp_path):
    def pairs(labels):
        return {"premise": PROSE, "hypothesis": MORE, "label": labels}

    names = ["entailment", "neutral", "contradiction"]
    splits = {
        "train": pairs([0, 1, 2] * 4), "validation_matched": pairs([2] * ROWS),
        "validation_mismatched": pairs([1] * ROWS), "test_matched": pairs([-1] * ROWS),
        "test_mismatched": pairs([-1] * ROWS),
    }  # fmt: skip
    task = Catalog().task(published(tmp_path / "glue/mnli", splits, names))
    assert (task.declaration.name, task.declaration.labels) == ("mnli", tuple(names))
    for split, label in {
        "validation": "contradiction", "validation_matched": "contradiction",
        "validation_mismatched": "neutral", "test": None, "test_mismatched": None,
    }.items():  # fmt: skip
        task.require_split(split)
        warnings = ReadWarnings()
        found = [(*one.texts, *one.labels) for one in task.read(split, warnings)]
        assert found == list(zip(PROSE, MORE, [label] * ROWS, strict=True))
        assert not warnings.messages()


@pytest.mark.parametrize("lowest", [0, -3])
def test_a_regressions_withheld_test_labels_are_no_targets(tmp_path, lowest):
    texts, scores = {"sentence1": PROSE, "sentence2": MORE}, [lowest + n / 4 for n in range(ROWS)]
    splits = {"train": scores, "validation": scores, "test": [-1.0] * ROWS}
    task = Catalog().task(
        published(tmp_path / "stsb", {name: texts | {"label": v} for name, v in splits.items()})
    )
    assert [float(row[2]) for row in read(task)[0]] == scores
    assert [row[2] for row in read(task, "test")[0]] == [None] * ROWS


def test_translations_as_the_hub_has_them(tmp_path):
    table = {"translation": [{"de": a, "en": b} for a, b in zip(PROSE, MORE, strict=True)]}
    task = Catalog().task(published(tmp_path / "wmt", {"train": table, "validation": table}))
    assert task.declaration.prefix == "translate English to German:"
    assert read(task)[0] == list(zip(MORE, PROSE, strict=True))


def test_a_released_checkpoint_reads_the_labels_that_it_was_trained_on(tmp_path):
    table = {"text": PROSE, "label": [0, 1, 2, -1] * 3}
    folder = published(tmp_path / "t", {"train": table, "test": table}, ["a", "b", "c"])
    then = Remembered.of({"objective": {"labels": ["-1", "0", "1", "2"]}})
    assert Catalog().task(folder).declaration.labels == ("a", "b", "c")
    assert as_trained(Catalog().task(folder), then).declaration.labels == ("-1", "0", "1", "2")


def test_a_checkpoints_columns_serve_another_folder_unless_others_are_named(tmp_path):
    def folder(name, labels):
        return folder_of(tmp_path / name, {"text": MORE, "body": PROSE, "label": labels})

    first = Catalog(columns=Columns(text="body")).task(folder("a", ["x", "x", "y"] * 4))
    about = {"objective": {"labels": ["x", "y"]}, "columns": {"a": first.declaration.columns}}
    remembered, other = (
        Remembered.of(json.loads(json.dumps(about))),
        folder("b", ["x", "y", "y"] * 4),
    )
    again = as_trained(Catalog().task(other), remembered)
    assert (again.declaration.labels, read(again)[0][0]) == (("x", "y"), (PROSE[0], "x"))
    named = as_trained(Catalog(columns=Columns(text="text")).task(other), remembered)
    assert read(named)[0][0] == (MORE[0], "x")


@pytest.fixture
def model_file(vocabulary, tmp_path):
    (file := tmp_path / "words.model").write_bytes(vocabulary.model)
    return file


def test_prepare_tells_a_task_from_a_corpus(tmp_path, model_file):
    def kinds(*data, **named):
        stores = isoflop.prepare(*data, vocabulary=model_file, **named)
        return {
            json.loads((s.folder / "manifest.json").read_text())["about"]["kind"] for s in stores
        }

    task = folder_of(tmp_path / "task", {"text": PROSE, "label": MOODS}, "jsonl")
    texts = folder_of(tmp_path / "texts", {"text": PROSE, "source": SOURCES}, "jsonl")
    assert (kinds(task), kinds(texts)) == ({"classification"}, {"corpus"})
    assert kinds(corpus=task) == {"corpus"}


def test_prepare_does_not_hide_a_tasks_files_behind_its_stores(tmp_path, model_file):
    task, other = (folder_of(tmp_path / n, {"text": PROSE, "label": MOODS}) for n in "ab")
    for output in (f"{task}/../a", other):
        with pytest.raises(UserError, match=re.escape("would hide any later change")):
            isoflop.prepare(task=task, vocabulary=model_file, output=output)
    assert not list(tmp_path.glob("*/train"))
    isoflop.prepare(task, vocabulary=model_file, output=f"{task}/stores")
    assert len(read(Catalog().task(task))[0]) == ROWS
