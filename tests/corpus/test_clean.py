"""`isoflop clean`, and `prepare` on what it writes."""

import collections
import json
import os
import random
import shutil

import psutil
import pytest
from etils import epath

from isoflop.data.sentences import split_sentences
from isoflop.data.store import TokenStore
from isoflop.data.workers import Workers
from isoflop.tasks import text_corpus as corpus_module
from tests import processes, tiny
from tests.made_up import crawls
from tests.made_up.crawls import write_wet, written

PAGES = list(crawls.pages(5000))
A, B, C, D, E, F = (f"The letter {letter} is one that we all know." for letter in "abcdef")


@pytest.fixture(scope="module")
def crawl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crawl")
    for number in range(8):
        write_wet(folder / f"{number}.warc.wet.gz", PAGES[number::8])
    return folder


@pytest.fixture(scope="module")
def cleaned(crawl, tmp_path_factory):
    from isoflop.cli import main as cli

    folder = tmp_path_factory.mktemp("cleaned")
    assert cli.run(["clean", str(crawl), f"--output={folder}", "--workers=1"]) == 0
    assert len(list(folder.glob("c4-train.*"))) == 3
    return folder


@pytest.fixture
def clean(isoflop, tmp_path):
    """Cleans JSON records, and gives the texts that stay."""

    def texts(records, *flags):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        isoflop("clean", tmp_path / "in.jsonl", f"--output={tmp_path}/out", *flags)
        return sorted(record["text"] for record in written(tmp_path / "out"))

    return texts


def stats_of(folder):
    return json.loads((folder / "stats.json").read_text())


def test_every_page_and_line_is_accounted_for(cleaned):
    stats, records = stats_of(cleaned), written(cleaned)
    lines = [line for record in records for line in record["text"].split("\n")]
    assert stats["read"] == {"pages": 5000, "lines": sum(t.count("\n") + 1 for _, t in PAGES)}
    assert stats["dropped"]["duplicate_url"]["pages"] == 5000 - len(dict(PAGES))
    assert stats["dropped"]["no_end_mark"]["lines"] == len(dict(PAGES))
    assert [s["text"] for s in stats["dropped"]["no_end_mark"]["samples"]] == [
        crawls.BOILERPLATE[0]
    ] * 3
    assert sum(kept["lines"] for kept in stats["kept"].values()) == len(lines) == len(set(lines))
    assert stats["kept"]["validation"]["pages"] == len(written(cleaned, "validation")) > 0
    assert set(records[0]) == {"text", "url", "timestamp"}


def test_workers_and_the_order_and_division_of_files_change_no_byte(isoflop, cleaned, tmp_path):
    shuffled = random.Random(0).sample(PAGES, len(PAGES))
    files = [write_wet(tmp_path / f"{n}.wet.gz", shuffled[n::3]) for n in (2, 0, 1)]
    isoflop("clean", *files, f"--output={tmp_path}/out", "--workers=2")
    theirs, ours = tiny.contents(tmp_path / "out"), tiny.contents(cleaned)
    assert theirs | {"stats.json": b""} == ours | {"stats.json": b""}
    assert stats_of(tmp_path / "out") | {"key": ""} == stats_of(cleaned) | {"key": ""}


@pytest.mark.slow
def test_beam_with_two_processes_writes_the_same_bytes(isoflop, crawl, cleaned, tmp_path):
    isoflop("clean", crawl, f"--output={tmp_path}", "--workers=2", "--beam")
    assert tiny.contents(tmp_path) == tiny.contents(cleaned)


@pytest.mark.slow
def test_beam_shares_work_between_two_other_processes(tmp_path):
    Workers(2, beam=()).for_each("", lambda _: (tmp_path / str(os.getpid())).touch(), range(8))
    assert len({int(file.name) for file in tmp_path.iterdir()} - {os.getpid()}) == 2


@pytest.mark.slow
def test_a_killed_clean_resumes_and_is_not_read_meanwhile(isoflop, crawl, cleaned, tmp_path):
    flags = ["clean", crawl, f"--output={tmp_path}"]
    first_piece, workers = tmp_path / ".unfinished/reading-0.done", []

    def reading():
        workers[:] = [w for child in psutil.Process().children() for w in child.children()]
        return first_piece.exists()

    processes.kill_when([*flags, "--workers=2"], reading)
    assert len(workers) >= 2
    processes.wait_until_gone(workers)
    done_at = first_piece.stat().st_mtime_ns
    processes.kill_when([*flags, "--workers=1"], lambda: any(tmp_path.glob("c4-train.*")))
    assert first_piece.stat().st_mtime_ns == done_at
    (tmp_path / ".c4-train.00002.jsonl.gz.0.partial").write_bytes(b"\x1f\x8b")
    for name in (tmp_path, tmp_path / "*.jsonl.gz"):
        assert "has not finished" in isoflop("prepare", name, status=2).err
    assert "Resuming" in isoflop(*flags, "--workers=1").err
    assert tiny.contents(tmp_path) == tiny.contents(cleaned)


def test_finished_work_is_neither_redone_nor_overwritten(isoflop, crawl, cleaned):
    flags, before = ["clean", crawl, f"--output={cleaned}"], tiny.contents(cleaned)
    ran = isoflop(*flags)
    assert "finished already" in ran.err
    assert "bad-words stage was skipped" in ran.out
    assert "other rules" in isoflop(*flags, "--gin.Rules.min_words=3", status=2).err
    assert tiny.contents(cleaned) == before


def test_mistakes_are_named_and_leave_the_folder_free(isoflop, crawl, tmp_path):
    (tmp_path / "empty.wet").touch()
    for arguments, message in {
        (crawl, "--bad_words=gone.txt"): "There is no file gone.txt",
        (crawl, "--gin.Rules.min_word=3"): "Did you mean min_words?",
        (crawl, "--gin.Rules.duplicates=line"): "must be 'lines' or 'spans' or None",
        (crawl, "--workers=0"): "--workers must be at least 1",
        (crawl / "*.zip",): "no file or folder matches",
        (tmp_path / "empty.wet",): "holds no page to read.\nfiles skipped as empty (1)",
    }.items():
        assert message in isoflop("clean", *arguments, f"--output={tmp_path}/out", status=2).err
    assert not tiny.contents(tmp_path / "out")


def test_a_missing_extra_gives_the_install_command(isoflop, crawl, tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    for flag, needs in (("--beam", "'apache-beam"), ("--gin.Rules.detector=langdetect", "langd")):
        ran = isoflop("clean", crawl, f"--output={tmp_path}", flag, status=2)
        assert f" -m pip install {needs}" in ran.err


def test_a_page_cannot_command_the_terminal(isoflop, tmp_path):
    file = write_wet(tmp_path / "a.wet.gz", [("http://a.example", "\x1b[2J[bold]menu")])
    ran = isoflop("clean", file, f"--output={tmp_path}/out")
    assert " [2J[bold]menu" in ran.out
    assert "\x1b" not in ran.out
    assert "No page is left" in ran.err


def test_the_newest_page_of_a_url_stays(clean):
    records = [
        {"url": "http://www.a.example/x/", "timestamp": "2019", "text": f"{A} {B} {C}"},
        {"url": "https://a.example/x?utm_source=y", "timestamp": "2020", "text": f"{D} {E} {F}"},
        {"url": "http://a.example/x", "timestamp": "2021", "text": "Too long. " * 20_000},
    ]
    assert clean(records) == [f"{D} {E} {F}"]
    assert len(clean(records, "--gin.Rules.one_page_per_url=False")) == 2


def test_spans_are_found_across_lines_where_lines_differ(clean):
    own = " ".join(f"The number {n} is one that we all know." for n in range(3))
    # The first URL has the lower MD5, so its copy stays.
    records = [
        {"url": "a", "text": f"{A} {B} {C} {D}"},
        {"url": "b", "text": f"{own} {A.upper()}\n{B}\n{C} {E}\n{D}"},
    ]
    assert clean(records) == sorted(record["text"] for record in records)
    assert clean(records, "--gin.Rules.duplicates=spans") == [
        records[0]["text"],
        f"{own}\n{E}\n{D}",
    ]


def test_no_span_of_the_input_is_kept_twice(isoflop, crawl, tmp_path):
    isoflop("clean", crawl, f"--output={tmp_path}", "--gin.Rules.duplicates=spans", "--workers=1")

    def spans(texts):
        for text in texts:
            each = [s.strip() for line in text.split("\n") for s in split_sentences(line)]
            yield from zip(each, each[1:], each[2:], strict=False)

    before = collections.Counter(spans(dict(PAGES).values()))
    after = collections.Counter(spans(record["text"] for record in written(tmp_path)))
    assert max(before.values()) > 100
    assert max(after[span] for span in before) == 1


def test_the_papers_variants(clean, tmp_path):
    records = [
        {"url": "http://news.example/1", "text": f"Menu {{\n{A} {B} {C}"},
        {"url": "http://blog.example/2", "text": f"{D} {E} {F}"},
        {"text": f"{A} {D} {F}"},
        {"text": f"{A} {D} {F}"},
    ]
    (tmp_path / "domains").write_text("news.example")
    (tmp_path / "urls").write_text("https://www.blog.example/2/\nhttp://gone.example")
    (tmp_path / "words").write_text("Letter D")
    assert clean(records) == [f"{A} {B} {C}", f"{A} {D} {F}", f"{D} {E} {F}"]
    assert clean(records, f"--gin.DOMAINS={tmp_path}/domains") == [f"{A} {B} {C}"]
    assert clean(records, f"--gin.URLS={tmp_path}/urls") == [f"{D} {E} {F}"]
    assert clean(records, f"--bad_words={tmp_path}/words") == [f"{A} {B} {C}"]
    unfiltered = clean(records, "--gin_file=cleaning/unfiltered.gin")
    assert unfiltered == sorted(record["text"] for record in records)


@pytest.mark.slow
def test_shards_become_the_same_store_in_any_way(
    isoflop, cleaned, vocabulary, tmp_path, monkeypatch
):
    vocabulary.save(epath.Path(tmp_path))

    def stores(name, *flags):
        monkeypatch.setenv("ISOFLOP_CACHE_DIR", str(tmp_path / "cache" / name))
        isoflop(
            "prepare",
            cleaned,
            f"--gin.VOCABULARY={tmp_path}",
            f"--output={tmp_path}/{name}",
            *flags,
        )
        return [TokenStore(epath.Path(tmp_path / name / s)) for s in ("train", "validation")]

    whole = stores("whole", "--workers=1")
    for store, split in zip(whole, ("train", "validation"), strict=True):
        texts = [record["text"] for record in written(cleaned, split)]
        assert [tokens.tolist() for tokens in store["tokens"]] == vocabulary.encode(texts)
    monkeypatch.setattr(corpus_module, "_LEAST_BYTES_A_PART", 1)
    for parted in (stores("processes", "--workers=2"), stores("beam", "--workers=2", "--beam")):
        assert len(list(parted[0].folder.glob("*.tokens.npy"))) == 3
        assert [store.fingerprint for store in parted] == [store.fingerprint for store in whole]


@pytest.mark.slow
def test_a_killed_prepare_resumes(isoflop, vocabulary, tmp_path, monkeypatch):
    vocabulary.save(epath.Path(tmp_path))
    (tmp_path / "text").mkdir()
    texts = [text for _, text in PAGES]
    for number in range(2):
        lines = [json.dumps({"text": text}) for text in texts]
        (tmp_path / f"text/c4-train.{number}.jsonl").write_text("\n".join(lines))
    monkeypatch.setenv("ISOFLOP_CACHE_DIR", str(tmp_path / "cache"))
    flags = ["prepare", tmp_path / "text", f"--gin.VOCABULARY={tmp_path}", "--workers=1"]
    stores = tmp_path / "cache/stores"

    processes.kill_when(flags, lambda: any(stores.glob(".*/0/part.json")))
    assert all(name.startswith(".") for name in os.listdir(stores))
    (scratch,) = stores.glob(".*.parts")
    (scratch / "1").mkdir(exist_ok=True)
    (scratch / "1/00000.tokens.npy").write_bytes(b"half")
    assert "1 of 2 parts are done" in isoflop(*flags).err
    (folder,) = (entry for entry in stores.iterdir() if entry.is_dir())
    tokens = [row.tolist() for row in TokenStore(epath.Path(folder))["tokens"]]
    assert tokens == vocabulary.encode(texts) * 2
