import datetime
import json
import operator

import pandas as pd
import pytest
from etils import epath

from isoflop.errors import UserError
from isoflop.tasks.prompt_reader import PromptReader
from isoflop.tasks.tables.columns import Columns
from isoflop.tasks.tables.remembered import Remembered

TEXTS = ["a café, warm", 'she said "no"; twice', "", "two\nlines", "NA"]
TABLE = pd.DataFrame({"id": list("abcde"), "Text": TEXTS, "label": ["x", "y", "x", "y", "x"]})
CSV = TABLE.to_csv(index=False)
PAIRS = Remembered({"nli": Columns(("premise", "claim"), "label", prefix="judge:")})


def prompts(folder, content, name="in.csv", remembered=Remembered(), writes=False, **given):  # noqa: B008
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    reader = PromptReader(Columns(**given), remembered, writes=writes)
    return list(reader.of_file(epath.Path(folder / name)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", CSV),
        ("in.CSV", f"Exported today,,\n\n{CSV}".encode("utf-8-sig")),
        ("in.csv", TABLE[:2].to_csv(index=False, sep=";") + TABLE[2:].to_csv(index=False, sep=";")),
        ("in.tsv", TABLE.to_csv(index=False, sep="\t")),
        ("in.json", TABLE.to_json(orient="records", indent=1)),
        ("in.txt", TABLE.to_json(orient="records", lines=True)),
        ("in.parquet", TABLE.to_parquet()),
    ],
    ids=range(7),
)
def test_every_row_of_a_table_is_an_input_and_keeps_its_cells(tmp_path, name, content):
    found = prompts(tmp_path, content, name)
    assert [prompt.texts for prompt in found] == TEXTS
    assert [prompt.record for prompt in found] == TABLE.to_dict("records")


def test_a_typed_line_is_answered_before_the_next_is_read():
    reader = PromptReader(Columns(), Remembered())
    assert [prompt.texts for prompt in reader.of_typed(["a\n", "\n"], None)] == ["a", ""]
    lines = iter(['{"text": "a"}\n', "\n", "b\n"])
    typed = reader.of_typed(lines, None)
    assert (next(typed).texts, operator.length_hint(lines)) == ("a", 2)
    with pytest.raises(UserError, match="standard input:3 is not a JSON object"):
        next(typed)


def test_cells_that_json_lacks_can_still_be_written(tmp_path):
    table = pd.DataFrame({"text": ["a"], "day": [datetime.date(2020, 1, 2)], "n": [float("inf")]})
    (prompt,) = prompts(tmp_path, table.to_parquet(), "in.parquet")
    assert json.dumps(prompt.record) == '{"text": "a", "day": "2020-01-02", "n": null}'


def test_the_columns_are_those_named_or_else_the_checkpoints(tmp_path):
    content = "claim,text,premise\nb,c,a\n"
    assert prompts(tmp_path, content, remembered=PAIRS)[0].texts == ("a", "b")
    assert prompts(tmp_path, content, remembered=PAIRS, text="text")[0].texts == "c"
    (written,) = prompts(tmp_path, content, remembered=PAIRS, writes=True)
    assert written.texts == "judge: sentence1: a sentence2: b"
    lines = prompts(tmp_path, "judge: a\nb\n", "in.txt", PAIRS, writes=True)
    assert [prompt.texts for prompt in lines] == ["judge: a", "judge: b"]


@pytest.mark.parametrize(
    ("name", "content", "remembered", "message"),
    [
        ("in.csv", "text,body\na,b\n", Remembered(), "--gin.Columns.text=body"),
        ("in.jsonl", '{"text": "a", "hypothesis": "b"}', Remembered(), "Say which is the text"),
        ("in.csv", "id,premise\n1,a\n", PAIRS, "trained on 'premise' and 'claim'"),
        ("in.csv", "id,text\n1,a\n2,b,c\n3,d\n", Remembered(), "in.csv:3 does not have 2 columns"),
        ("in.csv", "a film to see\nand one to miss\n", Remembered(), "look like a row of data"),
        ("in.txt", "id\ttext\n1\ta\n", Remembered(), "looks like a table's header"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, name, content, remembered, message):
    with pytest.raises(UserError, match=message):
        prompts(tmp_path, content, name, remembered)
