import gzip
import json

import pandas as pd
import pytest
from etils import epath

from isoflop.data.readers import tables, text_files
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError
from isoflop.tasks.catalog import Catalog
from isoflop.tasks.kinds import kind_named
from isoflop.tasks.tables.columns import Columns
from isoflop.tasks.tables.folder import TableFolder

TEXTS = ["a café, warm", 'she said "no"; twice', "two\nlines", "NA", "007", "plain"]
LABELS = ["good", "bad"] * 3
TABLE = pd.DataFrame({"id": range(6), "text": TEXTS, "label": LABELS})
CSV = TABLE.to_csv(index=False, lineterminator="\n")


def read(folder, content, name="train.csv", **columns):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    (folder / name.lower().replace("train", "dev")).write_bytes((folder / name).read_bytes())
    dataset, notes = TableFolder(epath.Path(folder), Columns(**columns)), ReadWarnings()
    rows = [(*example.texts, *example.labels) for example in dataset.read("validation", notes)]
    return dataset.declaration, rows, notes.messages()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.csv", CSV),
        ("Train.CSV", CSV.rstrip().encode("utf-8-sig")),
        ("train.csv", CSV.replace("\n", "\r\n")),
        ("train.json", TABLE.to_json(orient="records", indent=1)),
        ("train.csv.gz", gzip.compress(CSV.encode())),
        ("train.csv", TABLE.to_csv(index=False, sep=";")),
        ("train.csv", "My reviews, with text,,\n\n" + CSV.replace("bad\n", "bad\n\n,,\n")),
        ("train.csv", CSV.replace("text,label", " Text , LABEL ").replace("good", " GOOD ", 1)),
        ("train.tsv", TABLE.to_csv(index=False, sep="\t")),
        ("train.jsonl", TABLE.rename(columns=str.title).to_json(orient="records", lines=True)),
        ("train-00000-of-00001.parquet", TABLE.to_parquet()),
    ],
    ids=range(11),
)
def test_however_a_table_is_saved_it_gives_the_same_examples(tmp_path, name, content):
    declared, rows, _ = read(tmp_path, content, name)
    assert (declared.kind, declared.labels) == ("classification", ("bad", "good"))
    assert rows == list(zip(TEXTS, LABELS, strict=True))


def test_quotation_marks_in_an_unquoted_tsv_merge_no_rows(tmp_path):
    texts = ['"it begins', "and goes on", '" he said " so', "to the end"]
    content = "text\tlabel\n" + "".join(f"{t}\t{n % 2}\n" for n, t in enumerate(texts))
    assert [row[0] for row in read(tmp_path, content, "train.tsv")[1]] == texts


@pytest.mark.parametrize(
    ("content", "kind", "last"),
    [
        ("sentence1;sentence2;score\na;b;1,5\nc;d;2,125", "regression", ("c", "d", "2.125")),
        ("text,score\na,0.5\nb,1234567.25", "regression", ("b", "1234567.25")),
        ("text,label\na,10\nb,2.0\nc,10\nd,2.0", "classification", ("d", "2")),
        ("Inputs,Targets\na,One.\nb,Two.\nc,Three.", "generation", ("c", "Three.")),
    ],
)
def test_the_kind_of_task_follows_from_the_labels(tmp_path, content, kind, last):
    declared, rows, _ = read(tmp_path, content)
    assert (declared.kind, rows[-1]) == (kind, last)


@pytest.mark.parametrize(
    ("common", "rare", "options", "positive"),
    [
        ("normal", "hate", {}, "hate"),
        ("1", "0", {}, "1"),
        ("duplicate", "not_duplicate", {}, "duplicate"),
        ("normal", "hate", {"positive": "Normal"}, "normal"),
    ],
)
def test_f1_is_of_the_positive_label(tmp_path, common, rare, options, positive):
    declared, *_ = read(tmp_path, "text,label\n" + f"a,{common}\n" * 3 + f"b,{rare}\n", **options)
    assert declared.labels[1] == positive


def test_only_a_split_and_its_numbered_parts_are_read(tmp_path):
    for name in ("dev-2.csv", "dev_predictions.csv"):
        (tmp_path / name).write_text("id,text,label\n7,c,0\n")
    _, rows, notes = read(tmp_path, "text,label\na,0\nb,1\n")
    assert sorted(rows) == [("a", "0"), ("b", "1"), ("c", "0")]
    assert "dev_predictions.csv" in notes[0]
    with pytest.raises(UserError, match="Keep one as the validation split"):
        read(tmp_path, CSV, "validation.csv")


def test_parallel_files_may_come_in_parts(tmp_path):
    for stem in ("train.1", "train.2", "dev"):
        for side in ("src", "tgt"):
            (tmp_path / f"{stem}.{side}").write_text(f"{stem} {side}\n")
    examples = TableFolder(epath.Path(tmp_path), Columns()).read("train", ReadWarnings())
    assert [e.texts + e.labels for e in examples] == [
        (f"train.{n} src", f"train.{n} tgt") for n in (1, 2)
    ]
    (tmp_path / "train.2.tgt").unlink()
    with pytest.raises(UserError, match="needs its other side"):
        TableFolder(epath.Path(tmp_path), Columns()).files("train")


def test_a_test_sets_minus_one_is_a_withheld_label(tmp_path):
    read(tmp_path, "text,label\na,0\nb,1\n")
    (tmp_path / "test.csv").write_text("text,label\nc,-1\n")
    (example,) = TableFolder(epath.Path(tmp_path), Columns()).read("test", ReadWarnings())
    assert example.labels == (None,)


def test_other_columns_are_named_in_gin(tmp_path):
    content = "Review Title,body,stars\na,b,1\nc,d,5\n"
    with pytest.raises(UserError, match=r"(?s)Review Title, body, stars.*Columns\.text"):
        read(tmp_path, content)
    named = {"text": ("review_title", "Body"), "label": "stars", "kind": "regression"}
    assert read(tmp_path, content, **named)[1] == [("a", "b", "1"), ("c", "d", "5")]


def test_broken_rows_are_counted_by_line(tmp_path):
    _, rows, notes = read(tmp_path, CSV + "7,short\n8,too,good,long\n9,,good\n10,text,\n")
    assert len(rows) == 6
    assert [note.replace(f"{tmp_path}/", "") for note in notes] == [
        "rows skipped for not having 3 columns (2): dev.csv:9, dev.csv:10",
        "rows skipped for having no text (1): dev.csv:11",
        "unlabelled rows left out (1): dev.csv:12",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train.csv", 'text,label\na,x\n"open,y\nb,x\n', "train.csv:3: a quotation mark is not"),
        ("train.tsv", 'text\tlabel\na\t"x\nb\ty"\nc\tx\n', "train.tsv:2: a quotation mark may be"),
        ("train.csv", "text;score\na;1,250\nb;2.5\n", "dev.csv:2: the comma in 1,250"),
        ("train.csv", "text,Text,label\na,b,c\n", "two columns called text"),
        ("train.csv", "text,label\n", "has no rows"),
        ("train.csv", "text,label\na,x\nb,X\n", "only the label 'x'"),
        ("train.json", json.dumps([{"text": "a", "label": 1}])[:-1], "is not JSON"),
        ("train.parquet", TABLE.to_parquet()[:-9], "is not Parquet, or is cut short"),
    ],
    ids=range(8),
)
def test_what_is_ambiguous_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content, name)


def test_a_column_that_is_named_and_absent_is_the_cause(tmp_path):
    content = TABLE.rename(columns={"text": "Review"}).to_csv()
    with pytest.raises(UserError, match=r"columns id, Review, label.*'Reveiw'.*mean Review\?"):
        read(tmp_path, content, text="Reveiw")


def test_a_folder_may_have_columns_of_its_own_and_a_test_split_for_validation(tmp_path):
    for folder, column in (("plain", "text"), ("own", "Review")):
        (tmp_path / folder).mkdir()
        for split, rows in (("train", TABLE), ("test", TABLE[:2])):
            rows.rename(columns={"text": column}).to_csv(tmp_path / folder / f"{split}.csv")
    catalog = Catalog(columns_by_folder={f"{tmp_path}/own/": Columns(text=("Review",))})
    for folder in ("plain", "own"):
        task, notes = catalog.task(str(tmp_path / folder)), ReadWarnings()
        assert [example.texts[0] for example in task.read("validation", notes)] == TEXTS[:2]
        assert "the test split stands in" in notes.messages()[0]
        assert task.splits == ("train", "validation")
    with pytest.raises(UserError, match="'owm', which is no folder"):
        Catalog(columns_by_folder={"owm": Columns()}).task(str(tmp_path / "plain"))
    with pytest.raises(UserError, match="is one file"):
        catalog.task(str(tmp_path / "own/train.csv"))


def test_the_limits_are_stated(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE_CHARACTERS", 25)
    with pytest.raises(UserError, match=r"train\.csv:3 is over 25 characters"):
        read(tmp_path, CSV)
    monkeypatch.setattr(tables, "MAX_FILE_BYTES", 10)
    with pytest.raises(UserError, match="and the limit is"):
        read(tmp_path, CSV)


def test_parallel_files_are_a_translation_task(tmp_path):
    for split in ("train", "val"):
        (tmp_path / f"{split}.en").write_text("a cat\n\nthe dog\n")
        (tmp_path / f"{split}.de.gz").write_bytes(
            gzip.compress(b"eine Katze\r\nnichts\r\nder Hund")
        )
    dataset, notes = TableFolder(epath.Path(tmp_path), Columns()), ReadWarnings()
    texts = [
        kind_named(dataset.declaration.kind).text(dataset.declaration, one)
        for one in dataset.read("validation", notes)
    ]
    assert texts[1] == ("translate English to German: the dog", "der Hund")
    assert notes.messages() == [f"pairs skipped for an empty side (1): {tmp_path}/val.en:2"]
