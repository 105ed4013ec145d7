"""Corpora as they are published and as people keep them."""

import errno
import json
import os
import re
import shlex
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import isoflop as package
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import FailedError, UserError
from isoflop.settings import as_released
from isoflop.tasks import preparation, text_corpus
from isoflop.tasks.catalog import Catalog
from tests import made_up, tiny

MANY = [f"document number {n}" for n in range(400)]


def write(folder, **files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def lines(texts, key="text"):
    return "".join(json.dumps({key: text, "url": "a b"}) + "\n" for text in texts)


def corpus(*patterns, **options):
    return Catalog(**options).named_or_corpus(None, tuple(map(str, patterns)))


def splits(*patterns, **options):
    """Read part by part, as workers do."""
    found = corpus(*patterns, **options)
    return {
        split: [e.texts[0] for part in found.parts(split) for e in part.read(split, ReadWarnings())]
        for split in found.splits
    }


def parquet(texts):
    return pd.DataFrame({"text": texts}).to_parquet()


def test_a_snapshot_gives_its_data_in_its_splits_and_never_its_readme(tmp_path):
    files = {
        "README.md": "Not data.",
        "LICENSE": "Nor this.",
        "data/train-00000-of-00002.parquet": parquet(MANY[:150]),
        "data/train-00001-of-00002.parquet": parquet(MANY[150:300]),
        "data/validation-00000-of-00001.parquet": parquet(MANY[300:350]),
        "data/test-00000-of-00001.parquet": parquet(MANY[350:]),
    }
    expected = {"train": MANY[:300], "validation": MANY[300:350], "test": MANY[350:]}
    write(tmp_path, **files)
    assert splits(tmp_path) == splits(tmp_path / "*") == splits(tmp_path / "**/*.*") == expected
    write(tmp_path, **{"data/hard-00000-of-00001.parquet": parquet(["held out by its makers"])})
    assert splits(tmp_path) == splits(tmp_path / "data/*") == expected
    assert splits(*(tmp_path / name for name in files)) == expected
    with pytest.raises(UserError, match="holds no data"):
        corpus(write(tmp_path / "bare", **{"README.md": "Not data."}))


def test_without_a_validation_split_one_is_held_out_of_train_and_test_stays_apart(tmp_path):
    found = splits(write(tmp_path, **{"train.txt": "\n\n".join(MANY), "test.txt": "unseen"}))
    assert found["test"] == ["unseen"]
    assert found["validation"]
    assert sorted(found["train"] + found["validation"]) == sorted(MANY)
    assert splits(tmp_path / "test.txt")["train"] == ["unseen"]


def test_a_split_in_two_formats_is_not_read_twice(tmp_path):
    write(tmp_path, **{"train.jsonl": lines(MANY), "train.parquet": parquet(MANY)})
    with pytest.raises(UserError, match="one file in two formats"):
        corpus(tmp_path)


@pytest.mark.parametrize("name", ["a.jsonl.zst", "part-00000", "a.txt"])
def test_json_lines_under_any_name(tmp_path, name):
    content = pa.compress(lines(MANY).encode(), "zstd", asbytes=True)
    plain = write(tmp_path / "plain", **{"a.jsonl": lines(MANY)})
    assert splits(write(tmp_path / "other", **{name: content})) == splits(plain)


@pytest.mark.parametrize("count", [5, 12, 300])
def test_one_story_a_file_is_held_out_by_story(tmp_path, count, monkeypatch):
    monkeypatch.setattr(text_corpus, "_LEAST_BYTES_A_PART", 500)
    stories = ["\n\n".join(f"story {n}, part {p}" for p in range(30)) for n in range(count)]
    write(tmp_path, **{f"{n}.txt": s.replace("\n", "\r\n") for n, s in enumerate(stories)})
    found = splits(write(tmp_path, **{"index.csv": "title\nA story"}))
    assert sorted(found["train"] + found["validation"]) == sorted(stories)
    assert 1 <= len(found["validation"]) <= 1 + count / 30
    released = as_released(Catalog()).named_or_corpus(None, (str(tmp_path),))
    assert next(released.read("train", ReadWarnings())).texts == ("story 0, part 0",)
    assert released.source_fingerprint("train") != corpus(tmp_path).source_fingerprint("train")


def test_a_column_is_taken_only_if_it_has_no_rival(tmp_path):
    alone = write(tmp_path / "alone", **{"a.jsonl": lines(["one"], "content")})
    assert splits(alone)["train"] == ["one"]
    write(tmp_path, **{"b.csv": "id,Page Title,body,stars\n1,A,one,5\n"})
    flags = "--gin.CORPUS_COLUMN='Page Title' or --gin.CORPUS_COLUMN=body$"
    with pytest.raises(UserError, match=f"id, Page Title, body, stars.*{flags}"):
        splits(tmp_path / "b.csv")
    assert (
        splits(tmp_path / "b.csv", alone, corpus_column=["body", "content"])["train"] == ["one"] * 2
    )
    with pytest.raises(UserError, match="None is called bdy"):
        splits(alone, corpus_column="bdy")
    write(tmp_path, **{"chat.jsonl": '{"model": "a name", "messages": [{"content": "hello"}]}'})
    with pytest.raises(UserError, match="model, messages"):
        splits(tmp_path / "chat.jsonl")


def test_the_encoding_and_the_column_are_in_the_caches_key(tmp_path):
    write(tmp_path, **{"a.csv": "text,other\nкот,a".encode("koi8-r")})
    with pytest.raises(UserError, match=r"a\.csv:2 is not utf-8.*ENCODING"):
        splits(tmp_path)
    assert splits(tmp_path, encoding="koi8-r")["train"] == ["кот"]
    options = [{}, {"encoding": "koi8-r"}, {"encoding": "cp1251"}, {"corpus_column": "other"}]
    assert len({corpus(tmp_path, **one).source_fingerprint("train") for one in options}) == 4


def test_the_flag_in_an_encodings_error_leaves_other_files_alone(tmp_path, monkeypatch, isoflop):
    monkeypatch.chdir(tmp_path)
    table = "text,label\nкот спит,да\nпёс ест,нет\n"
    write(tmp_path / "task", **{"train.csv": table, "dev.csv": table.encode("cp1251")})
    write(tmp_path / "web", **{"a.txt": "кот".encode("koi8-r"), "b.jsonl": '{"text": "пёс"}'})
    with pytest.raises(UserError) as raised:
        splits("web")
    flag = re.search(r"--gin.ENCODING='.*?'", str(raised.value))[0].replace("cp1252", "koi8-r")
    shown = isoflop("show", "web", *shlex.split(flag)).out
    assert {"кот", "пёс"} <= {*shown.split()}
    by_path = {"web": "koi8-r", "web/b.jsonl": "UTF8", str(tmp_path / "task/dev.csv"): "cp1251"}
    assert splits("web", encoding=by_path)["train"] == ["кот", "пёс"]
    task = Catalog(encoding=by_path).task("task")
    for split in task.splits:
        assert [e.texts for e in task.read(split, ReadWarnings())] == [("кот спит",), ("пёс ест",)]
    assert task.source_fingerprint("train") == Catalog().task("task").source_fingerprint("train")
    others = corpus("web", encoding=by_path | {"web": "cp1251"}), corpus("web", encoding=by_path)
    assert len({one.source_fingerprint("train") for one in others}) == 2


@pytest.mark.parametrize("row", ["{text}", "{n},{text}"])
def test_a_table_without_a_header_is_refused(tmp_path, row):
    rows = "".join(row.format(n=n, text=text) + "\n" for n, text in enumerate(MANY))
    with pytest.raises(UserError, match="look like a row of data"):
        splits(write(tmp_path, **{"a.csv": rows}))


@pytest.mark.parametrize("name", ["train.txt", "train.csv", "train.parquet", "train.jsonl.zst"])
def test_a_clone_without_its_large_files_is_no_data(tmp_path, name):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0f' * 32}\nsize 9000\n"
    with pytest.raises(UserError, match="git lfs pull"):
        splits(write(tmp_path, **{name: pointer}))


def test_only_the_training_set_is_trained_on(tmp_path):
    names = {"trainset.txt": "one", "devset.txt": "two", "testdata.txt": "three"}
    found = splits(write(tmp_path / "a", **names))
    assert found == {"train": ["one"], "validation": ["two"], "test": ["three"]}
    notes = {"CARD.md": "A card", "SOURCE.txt": "From here", "data/train.parquet": parquet(["one"])}
    assert splits(write(tmp_path / "b", **notes))["train"] == ["one"]


def test_an_id_beside_the_text_makes_no_task(tmp_path):
    table = pd.DataFrame({"id": range(len(MANY)), "story": MANY})
    for name, frame in (("stories", table), ("moods", table.assign(mood=["up", "down"] * 200))):
        write(tmp_path / name, **dict.fromkeys(["train.csv", "dev.csv"], frame.to_csv(index=False)))
        assert Catalog().are_tasks([str(tmp_path / name)]) == (name == "moods")


def test_what_isoflop_writes_inside_a_corpus_is_no_part_of_it(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOFLOP_CACHE_DIR", str(tmp_path / "cache"))
    before = corpus(write(tmp_path, **{"a.jsonl": lines(MANY)})).source_fingerprint("train")
    outputs = (
        "out/run/run.json out/run/metrics.jsonl cache/digests/0a store/train/manifest.json "
        "store/train/vocabulary.model study/pretrain/mlm-0123456789abcdef/x.jsonl study/rates.json"
    )
    write(tmp_path, **dict.fromkeys(outputs.split(), "{}"))
    for pattern in ("", "*", "**/*.jsonl"):
        assert corpus(tmp_path / pattern).source_fingerprint("train") == before


@pytest.mark.slow
def test_a_run_inside_its_corpus_resumes_and_scores_a_file_whole(isoflop, tmp_path):
    folder = made_up.write_corpus(tmp_path)
    flags = tiny.pretrain_flags(folder, folder / "out")
    isoflop(*flags)
    assert "Found the checkpoint" in isoflop(*flags).err
    other = write(tmp_path / ".other", **{"a.txt": "\n\n".join(made_up.documents(200, seed=1))})
    held_out, whole = (
        package.evaluate(folder / "out", corpus=path)["corpus"]["examples"]
        for path in (folder / "text.jsonl", other / "a.txt")
    )
    assert whole > 3 * held_out > 0


def test_a_very_long_line_takes_memory_near_its_size_and_loses_no_word(tmp_path, monkeypatch):
    monkeypatch.setattr(text_corpus, "MAX_DOCUMENT_CHARACTERS", 2**21)
    text = "many a word " * 400_000 + "x" * 1_500_000
    found = corpus(write(tmp_path, **{"a.txt": text})).all_as("train")
    tracemalloc.start()
    pieces = [example.texts[0] for example in found.read("train", ReadWarnings())]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert max(map(len, pieces)) <= 2**20
    assert " ".join(pieces[:-1]) + pieces[-1] == text
    assert peak < 4 * len(text)


def test_a_cache_that_cannot_be_written_is_named(tmp_path, vocabulary, monkeypatch):
    found = corpus(write(tmp_path, **{"a.txt": "the cook"}) / "a.txt")
    monkeypatch.setenv("ISOFLOP_CACHE_DIR", str(tmp_path / "cache"))

    def read_only(path, *_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    def full(*_):
        raise OSError("4096 requested and 512 written")  # As NumPy reports it.

    with monkeypatch.context() as patch:
        patch.setattr(os, "mkdir", read_only)
        with pytest.raises(UserError, match=r"cache cannot be written \(Read-only.*CACHE_DIR"):
            preparation.store_of(found, "train", vocabulary)
    with monkeypatch.context() as patch:
        patch.setattr(np, "save", full)
        with pytest.raises(FailedError, match=r"the disk is full.*ISOFLOP_CACHE_DIR"):
            preparation.store_of(found, "train", vocabulary)
    assert len(preparation.store_of(found, "train", vocabulary)) == 1
    monkeypatch.setattr(os, "mkdir", read_only)
    monkeypatch.setattr("isoflop.storage.paths._REMEMBER_DIGEST_FROM", 0)
    assert len(preparation.store_of(found, "train", vocabulary)) == 1


def test_a_corpus_in_a_bucket(server):
    folder = server.folder()
    (folder / "README.md").write_bytes(b"Not data.")
    (folder / "data/train-00000-of-00001.parquet").write_bytes(parquet(MANY))
    (folder / "data/dev.jsonl.zst").write_bytes(pa.compress(lines("a").encode(), "zstd", True))
    assert splits(folder) == splits(folder / "data/*") == {"train": MANY, "validation": ["a"]}
