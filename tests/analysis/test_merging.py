import json

import pandas as pd
import pytest
from etils import epath

import isoflop as package
from isoflop.analysis.ledger import Entry, Ledger
from isoflop.analysis.results import write_results
from isoflop.analysis.statistics.points import gain, summarise
from isoflop.errors import UserError
from tests.made_up.studies import curve, rows


@pytest.fixture
def study(tmp_path):
    def written(name, arm, lead=0, floor=50, **columns):
        baseline = rows("no_pretraining", [floor - 1.0, floor, floor + 1.0], budget=0)
        baseline["finetune_run"] = [f"finetune/{name}-key{seed}" for seed in range(3)]
        table = pd.concat([curve(arm, [60 + lead, 64 + lead, 68 + lead], arm_key=name), baseline])
        write_results(epath.Path(tmp_path / name), table.assign(**{"corpus_key": "c"} | columns))
        return tmp_path / name

    return written


def test_folders_merge_and_a_job_that_both_ran_counts_once(study, isoflop, tmp_path):
    folders = study("one", "mlm"), study("two", "rtd", lead=4, floor=50.5)
    for folder in folders:
        entries = [
            Entry("a", "pretraining", 3e12, 2.0, "cpu"),
            Entry("b", "scoring", 1e9, 1.0, "cpu"),
        ]
        Ledger(entries, {}).write(epath.Path(folder))
    assert len(package.load_results(*folders)) == 9 + 9 + 3
    assert "Pass --output" in isoflop("report", *folders, status=2).err
    isoflop("report", *folders, f"--output={tmp_path}/both", "--watts=250")
    summary = json.loads((tmp_path / "both/summary.json").read_text())
    assert summary["multipliers"]["rtd"]["estimate"] == pytest.approx(4)
    tables = (tmp_path / "both/tables.md").read_text()
    assert "| pretraining | 6e12 | 4 | 1 | cpu |" in tables
    assert "| total | 6e12 | 6 | 1.5 | cpu |" in tables


@pytest.mark.parametrize(
    ("arm", "columns", "cause"),
    [
        ("rtd", {"corpus_key": "other"}, "--variables=corpus"),
        ("rtd", {"protocol": "probe"}, "differ in protocol"),
        ("rtd", {"examples": 399}, "differ in examples"),
        ("rtd", {"convention": "6nd"}, "differ in convention"),
        ("mlm", {"finetune_seed": 7}, "mlm does not have the same settings"),
    ],
)
def test_unlike_studies_are_refused(study, arm, columns, cause):
    with pytest.raises(UserError, match=cause):
        package.plot(package.load_results(study("one", "mlm"), study("two", arm, **columns)))


def test_a_named_variable_may_differ_and_each_arm_keeps_its_baseline(study):
    folders = study("books", "mlm"), study("web", "mlm", floor=40, corpus_key="other")
    points = summarise(package.load_results(*folders, variables=["corpus"]))
    gains = {p.arm: gain(p, points).mean for p in points if p.budget == 1e12}
    assert gains == pytest.approx({"mlm in books": 10, "mlm in web": 20})
    with pytest.raises(UserError, match="Did you mean corpus"):
        package.load_results(*folders, variables=["corpora"])
