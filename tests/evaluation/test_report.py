import json

import numpy as np
import pandas as pd
import pytest
from etils import epath

import isoflop as package
from isoflop.errors import UserError
from isoflop.evaluation.results import write_results

MINIMAL = """\
arm,budget,pretrain_flops,pretrain_seed,finetune_seed,task,metric,value,examples
mlm,1e12,1.01e12,0,0,café,accuracy,60.5,400
mlm,1e12,1.01e12,1,0,café,accuracy,61.5,400
mlm,4e12,4e12,0,0,café,accuracy,70,400
mlm,4e12,4e12,1,0,café,accuracy,72,400
no_pretraining,0,0,0,0,café,accuracy,50,400
no_pretraining,0,0,1,0,café,accuracy,52,400
"""


@pytest.fixture
def load(tmp_path):
    def written(content):
        (tmp_path / "results.csv").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return package.load_results(tmp_path)

    return written


def test_the_figure_shows_the_means_on_a_log_axis_with_the_baseline(load):
    figure = package.plot(load(MINIMAL))
    (axes,) = figure.axes
    curve, baseline = axes.lines
    assert axes.get_xscale() == "log"
    np.testing.assert_allclose(curve.get_xydata(), [[1.01e12, 61], [4e12, 71]])
    assert list(baseline.get_ydata()) == [51, 51]
    assert len(axes.collections) == len(axes.patches) == 1
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["mlm", "no pretraining"]


def test_a_report_needs_only_the_required_columns(load, isoflop, tmp_path):
    load(MINIMAL)
    assert "+20.0 ±" in isoflop("report", tmp_path).out
    points = json.loads((tmp_path / "summary.json").read_text())["points"]
    assert [point["score"]["estimate"] for point in points] == [61, 71, 51]
    starts = {
        kind: (tmp_path / f"score_vs_flops.{kind}").read_bytes()[:4]
        for kind in ("png", "svg", "pdf")
    }
    assert starts == {"png": b"\x89PNG", "svg": b"<?xm", "pdf": b"%PDF"}


@pytest.mark.parametrize(
    "content",
    [
        MINIMAL.replace("\n", "\r\n").encode("utf-8-sig"),
        MINIMAL.replace(",", "\t").encode("utf-16"),
        MINIMAL.replace(",", ";").replace(".", ",").encode("cp1252"),
        "My results\n\n" + MINIMAL.replace("arm,budget", " Arm , BUDGET") + ",,,\n",
    ],
    ids=["excel", "unicode text", "european", "title"],
)
def test_results_survive_a_spreadsheet(load, content):
    pd.testing.assert_frame_equal(load(content), load(MINIMAL))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (MINIMAL.replace("61.5", "high"), r"results\.csv:3: value is 'high'"),
        (MINIMAL.replace(",70,400", ",70"), r"results\.csv:4: 8 cells"),
        (MINIMAL.replace("metric", "measure"), "lacks the columns metric"),
        (MINIMAL.splitlines()[0], "holds no scores"),
        (
            MINIMAL.replace("examples", "examples,format_version").replace("400", "400,9"),
            "version 9",
        ),
    ],
    ids=["word", "short row", "column", "empty", "newer"],
)
def test_broken_results_name_the_cause(load, content, cause):
    with pytest.raises(UserError, match=cause):
        load(content)


@pytest.mark.parametrize(
    "name", ["=1+1", "'=1", "<script>alert(1)</script>", r"$\oops$ [red]", "NA", "_x"]
)
def test_names_stay_text_everywhere(load, isoflop, tmp_path, name):
    results = load(MINIMAL).replace({"mlm": name})
    write_results(epath.Path(tmp_path), results)
    assert "\n=" not in (tmp_path / "results.csv").read_text()
    assert package.load_results(tmp_path)["arm"][0] == name
    assert name in isoflop("report", tmp_path).out
    assert "<script" not in (tmp_path / "report.html").read_text()
    assert len(package.plot(results).legends[0].get_texts()) == 2
