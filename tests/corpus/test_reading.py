import contextlib
import gzip
import itertools
import json
import lzma
import random
import tracemalloc
import zlib

import hypothesis
import pytest
from etils import epath
from hypothesis import strategies as st

from isoflop.corpus.cleaning import disk_shuffle, gzip_recovery
from isoflop.corpus.cleaning.reading import read_documents
from isoflop.data.readers.text_files import ReadWarnings, UndecodableError
from tests.made_up.crawls import record

LINE = st.text(st.characters(exclude_categories=("C", "Z")), min_size=1)
TEXT = st.lists(LINE, min_size=1, max_size=5).map("\n".join)
TEXTS = st.lists(TEXT, min_size=1, max_size=6)
LIKE_WARC = st.sampled_from(["WARC/1.0", "WARC-Type: conversion", "Content-Length: 3", "text"])
PACKINGS = {
    "plain": b"".join,
    "one member": lambda records: gzip.compress(b"".join(records)),
    "a member each": lambda records: b"".join(map(gzip.compress, records)),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("read")

    def texts_and_damage(content, name="a.wet", limit=2**24):
        (folder / name).write_bytes(content)
        notes = ReadWarnings()
        texts = [d.text for d in read_documents(epath.Path(folder / name), notes, limit)]
        prefix = f"{folder / name}:"
        return texts, [
            (cause, noted["count"], noted["places"][0].removeprefix(prefix))
            for cause, noted in notes.causes.items()
        ]

    return texts_and_damage


def records_of(texts):
    return [record(f"http://a.example/{n}", text) for n, text in enumerate(texts)]


def json_lines(texts):
    return [f"{json.dumps({'text': text}, ensure_ascii=False)}\n".encode() for text in texts]


@hypothesis.given(
    st.lists(st.lists(LINE | LIKE_WARC, min_size=1).map("\n".join), min_size=1),
    st.sampled_from(list(PACKINGS)),
)
def test_pages_come_back_even_if_they_quote_warc(read, texts, packing):
    info = record("", "software: test", kind="warcinfo")
    assert read(PACKINGS[packing]([info, *records_of(texts)])) == (texts, [])


@hypothesis.settings(max_examples=300)
@hypothesis.given(TEXTS, st.sampled_from(["plain", "a member each"]), st.data())
def test_a_record_cut_anywhere_costs_only_itself(read, texts, packing, data):
    stored = [PACKINGS[packing]([one]) for one in records_of(texts)]
    which = data.draw(st.integers(0, len(texts) - 1))
    stored[which] = stored[which][: data.draw(st.integers(2, len(stored[which]) - 5))]
    found, damage = read(b"".join(stored))
    others = texts[:which] + texts[which + 1 :]
    # A member that lacks only some of its trailer still has all of its record.
    assert found == others or (packing != "plain" and found == texts)
    assert [count for _, count, _ in damage] == [1]


@hypothesis.settings(max_examples=200)
@hypothesis.given(TEXTS, st.data())
def test_a_flipped_bit_costs_one_record_and_never_changes_text(read, texts, data):
    members = [bytearray(gzip.compress(one)) for one in records_of(texts)]
    which = data.draw(st.integers(0, len(texts) - 1))
    members[which][data.draw(st.integers(10, len(members[which]) - 1))] ^= data.draw(
        st.sampled_from([1, 4, 128])
    )
    found, damage = read(b"".join(members))
    assert found == texts or (found == texts[:which] + texts[which + 1 :] and damage)


@hypothesis.given(
    TEXTS, st.sampled_from([("a.wet", records_of), ("a.jsonl", json_lines)]), st.data()
)
def test_one_gzip_stream_cut_anywhere_gives_the_records_before_the_cut(read, texts, kind, data):
    name, as_records = kind
    stored = PACKINGS["one member"](records := as_records(texts))
    stored = stored[: data.draw(st.integers(2, len(stored) - 1))]
    readable = len(zlib.decompressobj(31).decompress(stored)) + 4 * (name == "a.wet")
    whole = sum(end <= readable for end in itertools.accumulate(map(len, records)))
    found, damage = read(stored, name)
    assert found == texts[:whole]
    assert [count for _, count, _ in damage] == [1]


@hypothesis.given(
    st.lists(
        st.binary() | st.sampled_from([b"\x1f\x8b\x08\0", b"WARC/1.0\r\n", b"\r\n\r\n", b"{"])
    ),
    st.sampled_from(["a.wet", "a.jsonl", "a.txt"]),
)
def test_any_bytes_give_text_that_can_be_written(read, pieces, name):
    with contextlib.suppress(*[UndecodableError] * (name != "a.wet")):
        assert all(text.encode() for text in read(b"".join(pieces), name)[0])


@pytest.mark.parametrize("packing", PACKINGS)
def test_blocks_may_end_anywhere(read, monkeypatch, packing):
    chance = random.Random(0)
    texts = [chance.randbytes(chance.randrange(1, 3000)).hex() for _ in range(60)]
    for size in (7, 1024, 1500):
        monkeypatch.setattr(gzip_recovery, "_BLOCK_BYTES", size)
        assert read(PACKINGS[packing](records_of(texts))) == (texts, [])


def test_each_fault_is_named_with_its_record(read):
    faulty = [
        record("http://a.example/1", b"caf\xe9"),
        record("http://a.example/2", "fine"),
        record("http://a.example/3", "x").replace(b"Length: 1", b"Length: -1"),
        record("http://a.example/4", "<html>", kind="response"),
    ]
    assert read(b"".join(faulty)) == (
        ["fine"],
        [
            ("records skipped as not UTF-8", 1, "record 1 (http://a.example/1)"),
            ("records skipped for having no Content-Length", 1, "record 3 (http://a.example/3)"),
            ("records skipped as raw responses, not WET text", 1, "record 4 (http://a.example/4)"),
        ],
    )
    assert read(b'{"text": "a"}\n{"text": \n', "a.jsonl") == (
        ["a"],
        [("lines skipped as not JSON", 1, "2")],
    )
    assert read(bytes(range(256)), "a.txt")[1][0][0] == "files skipped"


def test_text_in_another_encoding_stops_the_job_unless_it_is_named(tmp_path):
    file = epath.Path(tmp_path / "a.txt.xz")
    file.write_bytes(lzma.compress("one\n\nкот".encode("koi8-r")))
    with pytest.raises(UndecodableError, match=r"a\.txt\.xz:3 .*ENCODING"):
        list(read_documents(file, ReadWarnings(), 100))
    assert [d.text for d in read_documents(file, ReadWarnings(), 100, "koi8-r")] == ["one", "кот"]


def test_json_lines_are_known_by_their_content(read):
    assert read(b"".join(json_lines(["one", "two"])), "part-00000") == (["one", "two"], [])


def test_wet_is_known_by_its_content_and_with_any_line_ending(read):
    unix = b"".join(records_of(["one", "two"])).replace(b"\r\n", b"\n")
    assert read(b"\xef\xbb\xbf" + unix, "download") == (["one", "two"], [])


@pytest.mark.parametrize(("name", "as_records"), [("a.wet", records_of), ("a.jsonl", json_lines)])
def test_a_record_past_the_limit_is_never_held(read, name, as_records):
    stored = gzip.compress(b"".join(as_records(["before", "x" * 2**26, "after"])), 1)
    tracemalloc.start()
    texts, damage = read(stored, name, limit=2**20)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert texts == ["before", "after"]
    assert "over 1,048,576" in damage[0][0]
    assert peak < 2**24


@hypothesis.given(st.lists(st.tuples(st.integers(0, 9), st.binary())), st.integers(0, 9))
def test_a_disk_shuffle_gives_back_any_range_of_keys(tmp_path_factory, pairs, start):
    folder = tmp_path_factory.mktemp("disk_shuffle")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk_shuffle, "_BYTES_PER_RUN", 500)
        disk_shuffle.write(folder, "pairs", pairs)
    keys = range(start, start + 3)
    assert sorted(disk_shuffle.read(folder.iterdir(), keys)) == sorted(
        v for k, v in pairs if k in keys
    )
