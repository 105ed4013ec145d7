import base64
import html
import json
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from etils import epath
from markdown_it import MarkdownIt

import isoflop as package
from isoflop.analysis.report.tables import ReportTable
from isoflop.analysis.results import write_results
from isoflop.errors import UserError
from tests.made_up.studies import curve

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
    assert [text.get_text() for text in (*axes.texts, *figure.legends[0].texts)] == [
        "MLM",
        "No pretraining",
    ]


def test_scores_that_count_from_0_to_1_are_noticed(load, isoflop, tmp_path):
    fractions = load(MINIMAL).eval("value = value / 100")
    with pytest.raises(UserError, match="Every accuracy on café is at most 1"):
        package.plot(fractions)
    own = fractions.assign(task="own", metric="overlap")
    write_results(epath.Path(tmp_path), pd.concat([load(MINIMAL), own]))
    out = isoflop("report", tmp_path).out
    assert re.findall(r"Every score on (\S+) is at most 1", out) == ["own"]


def test_one_arm_that_counts_from_0_to_1_is_noticed_unless_it_was_measured(load, isoflop, tmp_path):
    percent = load(MINIMAL)
    other = percent.query("arm == 'mlm'").eval("value = value / 100").assign(arm="theirs")

    def suspects(rows):
        write_results(epath.Path(tmp_path), pd.concat([percent, rows]))
        return re.findall(r"Every score of (\S+) on café", isoflop("report", tmp_path).out)

    assert suspects(other) == ["theirs"]
    assert suspects(other.assign(example_error=0.4)) == []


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
        MINIMAL.replace(",", "\t").encode(),
        MINIMAL.replace(",", ";").replace(".", ",").encode(),
        "My results\n\n" + MINIMAL.replace("arm,budget", " Arm , BUDGET") + ",,,\n",
    ],
    ids=["excel", "tabs", "european", "title"],
)
def test_results_survive_a_spreadsheet(load, content):
    pd.testing.assert_frame_equal(load(content), load(MINIMAL))


def test_results_in_another_encoding_need_its_name(tmp_path):
    (file := tmp_path / "results.csv").write_text(MINIMAL, "cp1252")
    with pytest.raises(UserError, match=r"results\.csv:2 .*--encoding"):
        package.load_results(file)
    assert package.load_results(file, encoding="cp1252")["task"][0] == "café"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (MINIMAL.replace("61.5", "high"), r"results\.csv:3: value is 'high'"),
        (MINIMAL.replace(",70,400", ",70"), r"results\.csv:4: 8 cells"),
        (MINIMAL.replace("metric", "measure"), "lacks the columns metric"),
        (MINIMAL.replace("4e12,4e12,1", "4e12,0,1"), r"results\.csv:5: only the arm no_pre"),
        (MINIMAL.splitlines()[0], "holds no scores"),
        (
            MINIMAL.replace("examples", "examples,format_version").replace("400", "400,9"),
            "version 9",
        ),
    ],
    ids=["word", "short row", "column", "no FLOPs", "empty", "newer"],
)
def test_broken_results_name_the_cause(load, content, cause):
    with pytest.raises(UserError, match=cause):
        load(content)


NAMES = ["=1+1", "'=1", "<script>alert(1)</script>", r"$\oops$ [red] 5% a&b|{c}~^#", "NA", "_x"]


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text_everywhere(load, isoflop, tmp_path, name):
    results = load(MINIMAL).replace({"mlm": name})
    write_results(epath.Path(tmp_path), results)
    assert "\n=" not in (tmp_path / "results.csv").read_text()
    assert package.load_results(tmp_path)["arm"][0] == name
    assert name in isoflop("report", tmp_path).out
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert name in map(html.unescape, re.findall("<td>([^<]*)</td>", page))
    tokens = MarkdownIt().enable("table").parse((tmp_path / "tables.md").read_text())
    cells = [token.children for token in tokens if token.children]
    assert [("text", name)] in [[(part.type, part.content) for part in cell] for cell in cells]
    drawn = ElementTree.parse(tmp_path / "score_vs_flops.svg").iterfind(".//{*}text")
    assert name in [text.text for text in drawn]


def test_latex_reads_names_as_text():
    latex = ReportTable("50%", ["a_b", "±"], [["[x] & $y$", r"\input{z} -1"]]).latex()
    assert r"\caption{50\%.}" in latex
    assert r"a\_b & $\pm$ \\" in latex
    assert r"{[}x{]} \& \$y\$ & \textbackslash{}input\{z\} $-$1 \\" in latex


def test_the_page_starts_with_the_verdict_and_its_spots_lie_on_the_curves(isoflop, tmp_path):
    table = pd.concat([curve("mlm", [60, 64, 68]), curve("rtd", [64, 68, 72])])
    write_results(epath.Path(tmp_path), table)
    out = isoflop(
        "report", tmp_path, "--label", "rtd", "ELECTRA", "--baseline", "t", "Rule", "66"
    ).out
    assert "In short:\nELECTRA wins" in out
    assert "Rule & 66.0" in (tmp_path / "main_tables.tex").read_text()
    page = (tmp_path / "report.html").read_text()
    assert page.index("MLM needs about 4.0 times as much compute (") < page.index("<img")
    assert "A forecast and its back-test take 4 budgets, and this has 3." in page
    (address,) = re.findall(r'(?:src|href)="([^"]*)"', page)
    picture = ElementTree.fromstring(base64.b64decode(address.split("base64,")[1]))
    size = np.array(picture.get("viewBox").split()[2:], float)
    markers = [
        [float(use.get("x")), float(use.get("y"))]
        for use in picture.iterfind(".//{*}g[@clip-path]/{*}use")
    ]
    spots = np.array(re.findall(r"left: ([\d.]+)%; top: ([\d.]+)%", page), float)
    np.testing.assert_allclose(spots, 100 * np.array(markers) / size, atol=0.02)


def test_a_wrong_reference_or_axis_changes_nothing(load, isoflop, tmp_path):
    load(MINIMAL)
    for flag, cause in (
        ("--reference=mlmm", "Did you mean mlm?"),
        ("--reference=no_pretraining", "must be a pretrained arm"),
        ("--x=token", "Did you mean tokens?"),
        ("--x=tokens", "in the column pretrain_tokens"),
        ("--watts=-5", "above 0"),
    ):
        assert cause in isoflop("report", tmp_path, flag, status=2).err
    assert [file.name for file in tmp_path.iterdir()] == ["results.csv"]


def test_a_study_with_only_its_baselines_yet_is_reported(load, isoflop, tmp_path):
    load(re.sub("mlm.*\n", "", MINIMAL))
    assert "51.0 ±" in isoflop("report", tmp_path).out
    assert json.loads((tmp_path / "summary.json").read_text())["multipliers"] == {}


def test_another_axis_moves_the_points_and_names_an_arm_that_it_lacks():
    mlm = curve("mlm", [60, 64])
    table = pd.concat([mlm.assign(flops_electra=mlm["budget"] * 3), curve("lm", [61, 65])])
    figure = package.plot(table, x="electra")
    (line,) = figure.axes[0].lines
    np.testing.assert_allclose(line.get_xydata(), [[3e12, 60], [1.2e13, 64]])
    assert figure.axes[0].get_xlabel() == "Pretraining FLOPs (electra)"
    assert "Not measured on this axis: lm." in figure.get_suptitle().replace("\n", " ")


GLUE = [
    ("glue_cola", "matthews"), ("glue_stsb", "spearman"),
    *((f"glue_{name}", "accuracy") for name in "sst2 mrpc qqp mnli qnli rte".split()),
]  # fmt: skip


@pytest.mark.parametrize(
    ("x", "task", "columns", "drawn"),
    [
        ("electra", "glue_electra_average", {}, True),
        ("flops", "glue_electra_average", {"convention": "electra"}, True),
        ("flops", "glue_electra_average", {}, False),
        ("electra", "glue_sst2", {}, False),
        ("electra", "glue_electra_average", {"partial": True}, False),
        ("electra", "glue_electra_average", {"protocol": "probe"}, False),
    ],
)
def test_electras_table_is_drawn_only_on_its_benchmark_and_convention(x, task, columns, drawn):
    columns = {"protocol": "finetune", "flops_electra": 1e17} | columns
    table = pd.concat(curve("rtd", [70], task=t, metric=m, **columns) for t, m in GLUE)
    (axes,) = package.plot(table, x, [task]).axes
    places = [tuple(place) for line in axes.lines for place in line.get_xydata()]
    assert ((1.4e18, 79.9) in places) == drawn
