import gzip
import json
import lzma
import os

import pandas as pd
import pytest
from etils import epath

from isoflop import storage
from isoflop.data.dataset import Example
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError
from isoflop.tasks import preparation
from isoflop.tasks.benchmarks.glue import Sst2
from isoflop.tasks.benchmarks.universal_dependencies import UdPos
from isoflop.tasks.kinds import kind_named
from isoflop.tasks.text_corpus import Corpus
from tests import made_up

SAVED_AS = pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda text: text.encode(), id="plain"),
        pytest.param(lambda text: text.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(lambda text: text.replace("\n", "\r\n").encode(), id="CRLF"),
        pytest.param(lambda text: text.replace("\n", "\r").encode(), id="CR"),
        pytest.param(lambda text: lzma.compress(text.encode()), id="xz"),
        pytest.param(lambda text: text.rstrip().encode(), id="no final newline"),
        pytest.param(lambda text: f"\n{text}\n\n".encode(), id="blank lines"),
        pytest.param(lambda text: gzip.compress(text.encode()), id="gzip"),
    ],
)


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return file


def read(dataset, split="train"):
    notes = ReadWarnings()
    return list(dataset.read(split, notes)), "\n".join(notes.messages())


def documents(*patterns, split="train"):
    return [example.texts[0] for example in read(Corpus([str(p) for p in patterns]), split)[0]]


@SAVED_AS
def test_corpora_as_people_save_them(tmp_path, save):
    text = write(tmp_path / "a.txt", save("Café “one”\nstill one\n\nTwo\n"))
    lines = write(
        tmp_path / "b.jsonl", save('{"text": "Café “one”\\nstill one"}\n{" Text": "Two"}\n')
    )
    assert documents(text) == documents(lines) == ["Café “one”\nstill one", "Two"]


@SAVED_AS
def test_glue_as_people_save_it_with_quotation_marks_as_text(tmp_path, save):
    write(tmp_path / "glue/SST-2/train.tsv", save('Sentence\t Label\n"café is \t1\nnot" good\t0\n'))
    assert [example[:2] for example in read(Sst2(str(tmp_path)))[0]] == [
        (('"café is ',), ("positive",)),
        (('not" good',), ("negative",)),
    ]


@SAVED_AS
def test_conllu_as_people_save_it_without_ranges_and_empty_nodes(tmp_path, save):
    rows = [("1-2", "can't", "_"), ("1", "ca", "AUX"), ("2", "n't", "PART"), ("2.1", "go", "VERB")]
    text = "".join(f"{n}\t{word}\t_\t{tag}\t_\t_\t_\t_\t_\t_\n" for n, word, tag in rows)
    second = made_up.conllu((["café", "#"], ["NOUN", "SYM"]))
    write(tmp_path / "ud/xx-ud-train.conllu", save(f"{text}\n{second}"))
    assert read(UdPos(str(tmp_path)))[0] == [
        Example(("ca", "n't"), ("AUX", "PART")),
        Example(("café", "#"), ("NOUN", "SYM")),
    ]


def test_broken_rows_are_counted_with_file_and_line(tmp_path):
    file = write(
        tmp_path / "glue/SST-2/train.tsv", "sentence\tlabel\nfine\t1\nshort\na\tb\t1\nodd\t7\n"
    )
    examples, notes = read(Sst2(str(tmp_path)))
    assert len(examples) == 1
    assert f"not having 2 columns (2): {file}:3, {file}:4" in notes
    assert f"the task does not have (1): {file}:5" in notes

    file = write(
        tmp_path / "ud/xx-ud-train.conllu", "1\tword\t_\n\n" + made_up.conllu((["a"], ["DET"]))
    )
    assert read(UdPos(str(tmp_path))) == (
        [Example(("a",), ("DET",))],
        f"sentences skipped for a row without 10 columns (1): {file}:1",
    )

    file = write(
        tmp_path / "c.jsonl", '{"text": "a\\ud83d"}\n{"text": \n{"body": "b"}\n{"text": ""}\n'
    )
    examples, notes = read(Corpus([str(file)]))
    assert examples == [Example(("a?",))]
    assert [note.rpartition(":")[2] for note in notes.splitlines()] == ["2", "3", "4"]


def test_folders_and_globs(tmp_path):
    for name in ("a.txt", "deep/b.txt", "deep/.hidden.txt", "cover.png", "odd[1].txt"):
        write(tmp_path / name, name)
    assert documents(tmp_path) == ["a.txt", "deep/b.txt", "odd[1].txt"]
    assert documents(tmp_path / "**/b.*", tmp_path / "deep") == ["deep/b.txt"]
    assert documents(tmp_path / "odd[1].txt") == ["odd[1].txt"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", json.dumps([{"text": "a"}], indent=1)[:-1], "is not JSON.*line 4"),
        ("a.jsonl", '{"content": "a", "title": "b"}', "content, title.*CORPUS_COLUMN=content"),
        ("a.txt", bytes(range(256)) * 9, "is not text"),
        ("a.txt.gz", gzip.compress(b"some text\n" * 9999)[:-20], "cannot be read to its end"),
        ("a.csv", "id,size\n0,1.5", "the columns id, size.*None holds text"),
        ("a.xlsx", "PK", "is a table"),
    ],
    ids=["array", "no text", "binary", "cut short", "table", "workbook"],
)
def test_a_file_that_is_no_corpus_is_named(tmp_path, name, content, cause):
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        documents(write(tmp_path / name, content))


def test_a_table_with_a_text_column_is_a_corpus(tmp_path):
    table = pd.DataFrame({"url": ["a", "b", "c"], "Text": ['one, "two"', None, "three\nfour"]})
    table.to_csv(tmp_path / "a.csv.gz")
    table[["Text"]][:1].to_csv(tmp_path / "b.tsv", sep="\t", index=False)
    table.to_parquet(tmp_path / "c.parquet")
    both = ['one, "two"', "three\nfour"]
    assert documents(tmp_path / "*") == [*both, both[0], *both]


def test_whole_documents_are_held_out(corpus):
    train, held_out = documents(corpus), documents(corpus, split="validation")
    assert sorted(train + held_out) == sorted(made_up.documents(1500))
    assert 5 <= len(held_out) <= 30
    assert not set(train) & set(held_out)


def test_a_stale_store_is_never_read(tmp_path, vocabulary, monkeypatch):
    monkeypatch.setattr("isoflop.storage.paths._REMEMBER_DIGEST_FROM", 0)
    file = write(tmp_path / "a.txt", "the cook")
    stat = file.stat()

    def stored():
        return preparation.store_of(Corpus([str(file)]), "train", vocabulary)

    first = stored()
    assert stored().folder == first.folder
    write(file, "the city")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert vocabulary.decode(stored()["tokens"][0]) == "the city"
    assert storage.digest(epath.Path(file)) != storage.digest(epath.Path(__file__))


def test_missing_benchmarks_say_how_to_get_them(tmp_path):
    with pytest.raises(UserError, match=r"DATA_DIR.*gluebenchmark\.com"):
        Sst2(None).files("train")
    with pytest.raises(UserError, match=r"glue/SST-2/dev\.tsv.*gluebenchmark\.com"):
        Sst2(str(tmp_path)).files("validation")


def test_the_real_benchmarks_are_read_whole(real):
    sst2, ud = Sst2(str(real / "data")), UdPos(str(real / "data"))
    (train, train_notes), (dev, dev_notes) = read(sst2), read(sst2, "validation")
    assert (len(train), len(dev), train_notes + dev_notes) == (67_349, 872, "")
    t5s = json.loads((real / "reference/t5_text_formats.json").read_text())["sst2"]
    assert [kind_named(sst2.declaration.kind).text(sst2.declaration, one) for one in dev[:2]] == [
        (x["inputs"], x["targets"]) for x in t5s
    ]

    (train, notes), (scored, _) = read(ud), read(ud, "validation")
    assert (len(train), len(scored)) == (2001, 2077)
    assert "trains on dev and scores on test" in notes
