"""The headline, the main table, the methods paragraph and the LaTeX that holds them."""

import re
import shutil
import subprocess

import pandas as pd
import pytest
from etils import epath

import isoflop as package
from isoflop.analysis.figures import canvas
from isoflop.analysis.figures.scores import chart
from isoflop.analysis.notes import UNFINISHED, StudyNotes
from isoflop.analysis.paper import references
from isoflop.analysis.paper.tables import rounded
from isoflop.analysis.results import write_results
from isoflop.analysis.summary import Analysis
from tests import tiny
from tests.made_up.studies import curve, rows

# rtd is one budget ahead, and the budgets are a factor of 4 apart.
AHEAD = pd.concat([curve("mlm", [60, 64, 68]), curve("rtd", [64, 68, 72])])


def bold(table):
    cells = ((row[0], cell) for row in table.entries for cell in row)
    return [(name, cell.number) for name, cell in cells if getattr(cell, "is_best", False)]


def test_the_headline_says_who_wins_by_how_much_compute_and_how_surely():
    found = Analysis(pd.concat([AHEAD, curve("last", [50, 51, 52])]), reference="last")
    who, compute, surely = found.headline.sentences
    assert who.startswith("RTD wins")
    assert "72.0 on t (Accuracy), against 68.0 for the runner-up, MLM" in who
    assert "as RTD, MLM needs about 4.0 times as much compute" in compute
    # Student's t with 4 degrees of freedom: 2.776 × 0.1 × √(2/3).
    assert "lead of 4.0 over MLM is beyond the margin of error of 0.2" in surely
    assert "60,000 times the compute" in found.headline.caveats[0]
    assert bold(found.main_table()) == [("RTD", "72.0")]
    assert bold(found.score_table()) == [("RTD", "64.0"), ("RTD", "68.0"), ("RTD", "72.0")]


@pytest.mark.parametrize(
    ("results", "starts"),
    [
        ([curve("a", [60, 64.1]), curve("b", [60, 64])], ("There is no clear", "The order may be")),
        # It clearly beats the second, but not the third.
        (
            [curve("a", [70]), curve("b", [69]), curve("c", [68], spread=5)],
            ("There is no clear", "The order may be chance: a's lead of 2.0 over c"),
        ),
        ([rows("a", [70.0], 0.1), rows("b", [60.0], 0.1)], ("a is ahead", "This is not sure")),
        ([rows("a", [70, 70.1], budget=2e12), rows("b", [60, 60.1])], ("a is ahead: on uneq", "")),
        ([AHEAD.assign(trivial_score=80.0)], ("Nothing wins", "Any order")),
    ],
    ids=["equal", "noisy third", "one seed", "unequal budgets", "below guessing"],
)
def test_no_winner_is_named_or_bold_without_the_evidence(results, starts):
    found = Analysis(pd.concat(results))
    who, _, surely = found.headline.sentences
    assert (who[: len(starts[0])], surely[: len(starts[1])]) == starts
    assert bold(found.main_table()) == []


def test_a_mean_at_chance_does_not_hide_a_task_that_was_learned():
    noise = pd.concat(curve(arm, [30, 30, 30], task="u", spread=20) for arm in ("mlm", "rtd"))
    found = Analysis(pd.concat([AHEAD, noise]).assign(trivial_score=50.0))
    who, _, last = found.headline.sentences
    assert who.startswith("Nothing wins")
    assert last.startswith("Some model does beat guessing on t:")


def test_seeds_of_fine_tuning_alone_make_nothing_bold():
    one_run = AHEAD.assign(finetune_seed=AHEAD["pretrain_seed"], pretrain_seed=0)
    assert bold(Analysis(one_run).main_table()) == bold(Analysis(one_run).score_table()) == []


def test_the_headline_tells_of_arms_and_budgets_that_it_leaves_out():
    both = [AHEAD, AHEAD.assign(task="u"), curve("mute", [90, 91, 92])]
    assert "leaves out mute, for lack of a score" in Analysis(pd.concat(both)).headline.caveats[0]
    short = Analysis(pd.concat([curve("a", [70, 71]), curve("b", [60, 64, 80])]))
    assert "a wins: at the largest budget of compute that all have" in short.headline.sentences[0]


def test_the_paragraph_gives_only_what_merged_studies_agree_on():
    def said(*changes):
        facts = {"objective": "masked language modelling", "cites": [], "settings": {}, "tasks": {}}
        facts |= {"optimiser": "AdamW", "schedule": "Trapezoid", "shares_trunk": True}
        records = [{"arms": {"mlm": facts | change}, "bibtex": {}} for change in changes]
        return Analysis(curve("mlm", [60, 64]), notes=StudyNotes(methods=records)).methods.text

    assert "We study masked language modelling (MLM)." in said({})
    assert "rate of 0.1" in said({"rates": [0.1]}, {"rates": [0.1]})
    assert "rate of" not in said({"rates": [0.1]}, {"rates": [0.2]})
    assert "up to 0.21 passes over it" in said({"corpus": ["c4"], "most_epochs": 0.208})
    assert "its own decay" in said({})
    assert "decay" not in said({"schedule": "Constant"})


def test_a_letter_means_one_caveat_in_every_table():
    early = ["cut_rows: Cut." if budget < 1e13 else "overlap: Seen." for budget in AHEAD["budget"]]
    found = Analysis(AHEAD.assign(caveats=early))
    assert [note[:11] for note in found.caveat_notes] == ["[a] Cut row", "[b] Overlap"]
    assert "t [b]" in found.main_table().columns[1]
    assert found.main_table().notes == ["[b] Overlap. Seen."]


def test_a_papers_notes_name_no_ids_and_its_marks_are_raised(tmp_path):
    told = "own_scorer: It scores text by pll_word_l2r. | cut_rows: glue_stsb (train): 4 are cut."
    stsb = AHEAD.assign(task="glue_stsb", caveats=told, partial=True)
    early = ["missed_budget: By 3%." * (budget < 2e12) for budget in AHEAD["budget"]]
    write_results(epath.Path(tmp_path), pd.concat([stsb, AHEAD.assign(caveats=early)]))
    package.report(tmp_path)
    tables = (tmp_path / "main_tables.tex").read_text()
    assert r"(subset)\textsuperscript{a,b}" in tables
    assert "STS-B (train): 4 are cut." in tables
    assert (tables.count("subset"), tables.count("textsuperscript")) == (1, 1)  # Not the mean.
    assert "_" not in tables
    assert "Some other points have: missed budget." in (tmp_path / "main_figure.tex").read_text()
    assert "STS-B (rating how alike two sentences are)" in (tmp_path / "report.html").read_text()


def test_the_papers_figure_loses_its_remarks_and_keeps_its_titles():
    found = Analysis(AHEAD.assign(caveats=" | ".join(f"{'long_' * 6}{n}: So." for n in range(3))))
    drawn = chart(found.points, "flops", labels=found.labels)
    title, remarks = (t.get_window_extent() for t in (drawn.figure.axes[0].title, drawn.heading))
    canvas.rendered(drawn.figure, "png")  # As a report does first.
    height = float(re.search(rb"MediaBox \[ 0 0 \S+ (\S+)", drawn.for_paper())[1])
    assert title.y1 < height * drawn.figure.dpi / 72 < remarks.y0 + 1


def test_a_median_is_not_called_a_mean():
    twice = pd.concat([AHEAD, AHEAD.assign(finetune_seed=1)])
    assert "seeds and 2 fine-tuning" in Analysis(twice).methods.text
    median = Analysis(twice.assign(over_finetune_seeds="median"))
    assert "seeds of the median over 2 fine-tuning" in median.main_table().caption


def test_the_lowest_loss_wins():
    found = Analysis(
        AHEAD.eval("value = 4 - value / 40").assign(task="held_out_loss", metric="bits")
    )
    assert found.headline.sentences[0].startswith("RTD wins")
    assert "MLM needs about 4.0 times" in found.headline.sentences[1]
    assert bold(found.main_table()) == [("RTD", "2.200")]


def test_the_gravest_caveat_comes_first():
    other = pd.concat([curve("mlm", [61, 62, 63], task="u"), curve("rtd", [60, 61, 62], task="u")])
    results = pd.concat([AHEAD, other]).assign(trivial_score=50.0)
    assert Analysis(results).headline.caveats[0].endswith("RTD loses to MLM on u.")
    untrained = rows("no_pretraining", [71.0, 72.0, 73.0], budget=0)
    assert "no pretraining" in Analysis(pd.concat([AHEAD, untrained])).headline.caveats[0]
    notes = StudyNotes(warnings=[UNFINISHED])
    assert "unfinished" in Analysis(results, notes=notes).headline.caveats[0]


@pytest.mark.parametrize(
    ("mean", "margin", "expected"),
    [
        (76.68, 1.44, ("76.7", "1.4")),
        (58.6, 16.8, ("59", "17")),
        (12.04, 6.4, ("12", "6")),
        (2.34567, 0.0031, ("2.346", "0.003")),
        (-0.01, 0.5, ("0.0", "0.5")),
        (70.04, float("nan"), ("70.0", "")),
    ],
)
def test_digits_match_the_uncertainty(mean, margin, expected):
    assert rounded(mean, margin, 1) == expected


def test_the_caption_gives_the_budget_protocol_seeds_and_interval():
    table = Analysis(AHEAD.assign(protocol="probe", pretrain_flops=AHEAD["budget"] * 1.005))
    latex = table.main_table().latex()
    assert r"Scores after $1.6{\times}10^{13}$ FLOPs" in latex
    assert all(words in latex for words in ("a probe", "3 pretraining seeds", r"95\% interval"))
    assert r"& $4{\times}10^{12}$ &" in table.score_table().latex()


def test_of_a_released_study_no_objective_or_recipe_is_guessed():
    methods = Analysis(package.load_results(tiny.ROOT / "docs/small_scale")).methods
    assert "4×10¹², 1.2×10¹³, 3.5×10¹³ and 10¹⁴ FLOPs" in methods.text
    assert not any(
        word in methods.text for word in ("language modelling", "learning rate", "steps")
    )
    cited = references.entries_in(methods.bibtex())
    assert {"cer2017semeval", "devlin2019bert"} & cited.keys() == {"cer2017semeval"}


def test_a_tie_at_the_end_is_told_apart_from_a_lead_over_all_budgets():
    found = Analysis(package.load_results(tiny.ROOT / "docs/flagship")).headline
    assert "clearly beats 4 others, but RTD is too close" in found.sentences[0]
    assert found.sentences[1].startswith("Taking all budgets together, though, Causal LM is the")
    assert found.caveats[0].startswith("These budgets are tiny")
    assert "to MLM on STS-B, though neither clearly gains" in found.caveats[-1]


def test_a_released_table_of_scores_alone_keeps_its_multiplier():
    found = Analysis(package.load_results(tiny.ROOT / "docs/one_gpu"), reference="mlm")
    assert found.multipliers[found.overall_task]["rtd"].estimate == pytest.approx(0.25, abs=0.005)


def test_a_ladder_has_a_range_of_sizes_and_only_its_last_sizes_baselines():
    results = package.load_results(tiny.ROOT / "docs/ladder")
    found = Analysis(results)
    assert "7 sizes from encoder 2×16 to encoder 2×128 for MLM; " in found.methods.text
    wanted = ["No pretraining (encoder)", "No pretraining (decoder)"]
    assert [row[0] for row in found.main_table().rows if "No pre" in row[0]] == wanted
    legend = [text.get_text() for text in package.plot(results).legends[0].texts]
    assert [name for name in legend if "No pre" in name] == wanted


def test_every_key_has_its_entry_and_every_entry_its_use():
    keys = {key for _, key in references.OBJECTIVES.values()} | {*references.OPTIMISERS.values()}
    keys |= {key for _, key in references.PARAMETRISATIONS.values()}
    assert keys | {*references._DATA.values()} == references.built_in().keys()
    assert references.OBJECTIVES.keys() <= {*package.objectives.__all__}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_two_column_page_compiles_and_nothing_runs_off_it(tmp_path):
    names = [r"5% a&b_c $\x <b> #1 ~^", "naïve α ą Ж", "[a_very_long_name_with_no_space_in_it_v2"]
    results = pd.concat(
        curve(name, [60 + n, 64 + n], task=task, trivial_score=50.0, model="encoder 4×128")
        for n, name in enumerate(names)
        for task in ("glue_sst2", *(f"task_{n}" for n in range(8)))
    ).reset_index(drop=True)
    results["status"], results["caveats"] = "ok", 'overlap: 5% of "x" & y.'
    results.loc[3, "status"], results.loc[9, ["status", "value"]] = "collapsed", ["diverged", None]
    write_results(epath.Path(tmp_path), results)
    package.report(tmp_path)
    (tmp_path / "methods.bib").write_text("\n".join(references.built_in().values()))
    page = (tmp_path / "preview.tex").read_text()
    more = r"\input{tables}\nocite{*}\end{document}"
    (tmp_path / "all.tex").write_text(page.replace(r"\end{document}", more))

    latex = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", "all"]
    for command in (latex, ["bibtex", "all"], latex):
        ran = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
        assert ran.returncode == 0, ran.stdout[-1000:]
        assert not any(fault in ran.stdout for fault in ("Float too large", "Warning--"))
    assert "Overfull" not in ran.stdout
