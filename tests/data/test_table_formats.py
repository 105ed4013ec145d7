"""One table in every format, compression and encoding, and as people save it."""

import bz2
import gzip
import io
import json
import lzma

import pandas as pd
import pyarrow as pa
import pytest
from etils import epath

from isoflop.data.readers import delimited, json_files
from isoflop.data.readers.tables import Table
from isoflop.data.readers.text_files import ReadWarnings, checked_encoding, read_lines
from isoflop.errors import UserError

ROWS = [["a café, warm", "x"], ['she said "no"; twice', "y"], ["two\nlines", "text"], ["007", "x"]]
FRAME = pd.DataFrame(ROWS, columns=["Body", "kind"])
CSV = FRAME.to_csv(index=False)
COMPRESS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def arrow(new):
    table, sink = pa.Table.from_pandas(FRAME), io.BytesIO()
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    return sink.getvalue()


FORMATS = {
    "csv": CSV.encode(),
    "tsv": FRAME.to_csv(sep="\t").encode(),
    "jsonl": FRAME.to_json(orient="records", lines=True).encode(),
    "json": FRAME.to_json(orient="records", indent=2).encode(),
    "table.json": json.dumps({"data": FRAME.to_dict("records")}).encode(),
    "parquet": FRAME.to_parquet(row_group_size=3),
    "arrow": arrow(pa.ipc.new_stream),
    "file.arrow": arrow(pa.ipc.new_file),
}


def written(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return epath.Path(folder / name)


def cells(file, columns=("body", "KIND"), **options):
    warnings = ReadWarnings()
    found = [row for _, row in Table(file, **options).rows(columns, warnings)]
    assert not warnings.messages()
    return found


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_in_every_compression(tmp_path, name):
    for ending, compress in COMPRESS.items():
        file = written(tmp_path, f"a.{name}{ending}", stored := compress(FORMATS[name]))
        assert (Table(file).columns, cells(file)) == (("Body", "kind"), ROWS)
        if ending:
            with pytest.raises(UserError, match=f"a.{name}{ending}"):
                cells(written(tmp_path, file.name, stored[: len(stored) * 3 // 4]))
    assert cells(written(tmp_path, f"unzipped.{name}.gz", FORMATS[name])) == ROWS


def test_lists_and_numbers_stay_as_they_are(tmp_path):
    frame = pd.DataFrame({"tokens": [["a", "b"], ["c"]], "tags": [[0, 1], [2]], "n": [1.5, 2.0]})
    for name, content in (
        ("a.parquet", frame.to_parquet()),
        ("a.jsonl", frame.to_json(orient="records", lines=True)),
    ):
        found = cells(written(tmp_path, name, content), ("tokens", "tags", "n", "absent"))
        assert found == [[["a", "b"], [0, 1], 1.5, None], [["c"], [2], 2.0, None]]


@pytest.mark.parametrize(
    "content",
    [
        *(FRAME.to_csv(index=False, sep=separator) for separator in ";\t|"),
        f"sep=,\n{CSV}",
        f"My table,\n,\n{CSV},\n",
        f"Exported on Monday, by me\n\n{CSV}",
        f"Title\n{FRAME[:2].to_csv(index=False)}\ufeffTitle\n{FRAME[2:].to_csv(index=False).replace('Body', 'BODY')}",  # noqa: E501
        FRAME[:1].to_csv(index=False) + FRAME[1:][["kind", "Body"]].to_csv(index=False),
        FRAME.to_csv(index=False, lineterminator=",,\r\n").replace('"007"', "007"),
    ],
    ids=range(9),
)
def test_csv_as_people_save_it(tmp_path, content):
    assert cells(written(tmp_path, "a.csv", content), known=("body", "kind")) == ROWS


def test_a_cell_that_looks_like_a_name_is_no_header(tmp_path):
    assert Table(written(tmp_path, "a.csv", f"A title\n{CSV}")).columns == ("Body", "kind")


def test_one_column_has_no_separator(tmp_path):
    file = written(tmp_path, "a.csv", 'Notes\ntext\nwell, yes\n"no, ""never"""\nso, then; go\n')
    assert cells(file, ["text"]) == [["well, yes"], ['no, "never"'], ["so, then; go"]]
    file = written(tmp_path, "a.csv", "review\nwarm\ngood; but long\ncold\ndull\n")
    assert cells(file, ["review"]) == [["warm"], ["good; but long"], ["cold"], ["dull"]]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("shift_jis", "猫が寝る"), ("gbk", "猫在睡觉"), ("koi8-r", "кошка спит"), ("cp1252", "café")],
)
def test_no_encoding_is_guessed(tmp_path, encoding, text):
    file = written(tmp_path, "a.csv", ("text\n" + "plain\n" * 5000 + text).encode(encoding))
    with pytest.raises(UserError, match=r"a\.csv:5002 is not utf-8 .*ENCODING"):
        cells(file, ["text"])
    assert cells(file, ["text"], encoding=encoding)[-1] == [text]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_utf_16_is_refused_though_its_bytes_may_be_valid_utf_8(tmp_path, encoding):
    file = written(tmp_path, "a.txt", "one\r\ntwo".encode(encoding))
    with pytest.raises(UserError, match=r"a\.txt:1 .*ENCODING=utf-16"):
        list(read_lines(file, encoding="utf-8"))
    assert list(read_lines(file, encoding=encoding)) == [(1, "one"), (2, "two")]


def test_an_encoding_has_one_name():
    assert {checked_encoding(name) for name in ("UTF8", "utf-8-sig")} == {"utf-8"}
    for name in ("utf-9", "base64"):
        with pytest.raises(UserError, match=f"ENCODING is '{name}'"):
            checked_encoding(name)


def test_what_must_be_held_whole_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_DOCUMENT_CHARACTERS", 50)
    with pytest.raises(UserError, match=r"over 50 characters.*JSON Lines"):
        cells(written(tmp_path, "a.json", FORMATS["json"]))
    unclosed = 'text,n\n"' + f"{'x' * 2**20}\n" * (delimited.MAX_CELL_CHARACTERS // 2**20 + 1)
    with pytest.raises(UserError, match=r"a\.csv:2: a cell is over"):
        cells(written(tmp_path, "a.csv", unclosed))
