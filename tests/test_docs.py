"""Runs each page's commands in order, on generated data and with the sizes turned down."""

import importlib.util
import itertools
import pathlib
import re
import shlex
import shutil
import subprocess
import sys

import nbclient
import nbformat
import pytest

import isoflop as package
from isoflop.config.gin_flags import GinFlags
from isoflop.config.study import resolve_study
from tests import tiny
from tests.made_up import crawls

PAGES = [tiny.ROOT / "README.md", *sorted((tiny.ROOT / "docs").glob("*.md"))]
SMALLER_STUDY = [
    tiny.MODEL_GIN, "--gin.CORPUS=corpus", "--gin.BUDGETS=[1e8]", "--gin.SEEDS=[0]",
    "--gin.FINETUNE_STEPS=2", "--gin.MAX_EXAMPLES=32",
]  # fmt: skip
ONE_ARM = [
    "--gin.ARMS={'lm': ['objectives/causal_lm.gin']}", "--gin.TASKS=[glue_sst2]",
    "--gin.DATA_DIR=data",
]  # fmt: skip
SMALLER_SEARCH = [
    "--gin.SEARCH_BUDGET=1e8", "--gin.Trapezoid.warmup_steps=1", "--gin.LEARNING_RATES=[]",
    "--gin.FINETUNE_LEARNING_RATES=[1e-3, 1e-2]", "--gin.SEARCH_SEEDS=[1000]",
    "--gin.SEARCH_EXTENSIONS=0",
]  # fmt: skip
SMALLER_BENCHMARK = [
    "--gin.TransformerConfig.num_layers=1", "--gin.BATCH_SIZE=2", "--gin.VOCABULARY_SIZE=256",
    "--rounds=1", "--recipes=electra_small",
]  # fmt: skip


def blocks(page):
    return re.findall(r"```(sh|python|gin)\n(.*?)```", page.read_text(), re.DOTALL)


def smaller(command):
    command = re.sub(r"STEPS=\S+", "STEPS=2", re.sub(r"FLOPS=\S+", "FLOPS=1e8", command))
    words = shlex.split(command.replace("=1024", "=440"), comments=True)[1:]
    if "studies/flagship" in command:
        return words + SMALLER_STUDY + ONE_ARM + SMALLER_SEARCH
    if words[0] == "compare" or words[:2] == ["launch", "local"]:
        return words + SMALLER_STUDY + ONE_ARM * bool(re.search("laptop|launch", command))
    if "INITIAL_CHECKPOINT_PATH" in command:
        return [*words, "--gin.TRAIN_STEPS=2", "--gin.BATCH_SIZE=4"]
    pretrains = "--gin_file=runs/pretrain.gin" in words
    return [*words, tiny.MODEL_GIN] if pretrains or words[0] in ("show", "doctor") else words


def smaller_study(text):
    """The README's or the tutorial's study, in Python or in gin, at the size of SMALLER_STUDY."""
    for old, new in {
        "imdb_reviews": "corpus", "[1e11, 4e11]": "[1e8]", "[0, 1, 2]": "[0]", ": 32}": ": 24}",
        "batch_size=16": "batch_size=8, max_examples=32",
        "SIZE = 16": "SIZE = 8\nMAX_EXAMPLES = 32",
        "models/tiny.gin": str(tiny.ROOT / "tests/tiny_model.gin"), "STEPS=300": "STEPS=2",
    }.items():  # fmt: skip
        text = text.replace(old, new)
    return tiny.shrunk(text)


def run_and_check(isoflop, words):
    """A command must leave its results where it was told to, and a dry run must leave nothing."""
    named = re.findall(r"(?:MODEL_DIR|OUTPUT_DIR|--output|--submission)=(\S+)", " ".join(words))
    output = pathlib.Path(named[-1] if named else words[1] if words[0] == "report" else ".")
    before = written(output)
    out = isoflop(*words).out
    if "--dry_run" in words or words[0] == "doctor":
        assert out.strip()
        assert written(output) == before
    elif output == pathlib.Path():  # It has only the terminal to write to.
        assert re.search(r"\w", out)
    elif words[0] == "train":
        assert tiny.saved_weights(output.resolve())
        assert tiny.logged(output)[-1]["loss"] > 0
    elif words[0] in ("compare", "launch"):
        assert package.load_results(output).query("budget > 0")["value"].count() > 0
    else:
        new = {file.name for file, _ in written(output) - before}
        assert new >= {"eval": {"metrics.json"}, "report": {"report.html"}}.get(words[0], set())
        assert new


def written(path):
    """The files at or under `path` that are not empty, each with the time of its last change."""
    files = (file for file in (path, *path.rglob("*")) if file.is_file() and file.stat().st_size)
    return {(file, file.stat().st_mtime_ns) for file in files}


def with_commands():
    for page in filter(blocks, PAGES):
        if page.name == "python.md":  # tests/workflows/test_train.py runs it, as a script.
            continue
        if page.name == "tutorial.md":  # It has a test of its own.
            continue
        downloads = any(
            re.search("(?m)^isoflop import|benchmarks --only", text) for _, text in blocks(page)
        )
        quick = page.stem in ("configuration", "finetuning", "launching")
        marks = [pytest.mark.peers] if downloads else [] if quick else [pytest.mark.slow]
        yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(with_commands()))
def test_the_commands_work(page, isoflop, corpus, data_dir, tmp_path, monkeypatch, own_modules):
    shutil.copytree(corpus, tmp_path / "corpus")
    shutil.copytree(data_dir, tmp_path / "data")
    shutil.copytree(data_dir / "glue/SST-2", tmp_path / "reviews")
    (tmp_path / "docs").symlink_to(tiny.ROOT / "docs")
    (tmp_path / "prompts.txt").write_text("translate English to German: Good morning.\n")
    crawls.write_crawl(tmp_path)
    monkeypatch.chdir(tmp_path)
    for language, text in blocks(page):
        if re.match(r"# \w+\.(gin|py)\n", text):
            (tmp_path / text.split()[1]).write_text(text)
        elif language == "python":
            exec(smaller_study(text) if page.name == "README.md" else text, {})
        else:
            for command in text.replace("\\\n", " ").splitlines():
                if command.startswith("make "):  # CI is `make test`; the quickstart is a study.
                    assert f"\n{command.split()[1]}:" in (tiny.ROOT / "Makefile").read_text()
                elif command == "python -m benchmarks.numerics":  # It fails without a GPU.
                    importlib.import_module("benchmarks.numerics")
                elif command.startswith("python -m benchmarks --only"):
                    words = [sys.executable, *command.split()[1:], *SMALLER_BENCHMARK]
                    subprocess.run(words, check=True, cwd=tiny.ROOT)
                elif not command.startswith("pip install"):  # As in test_install.py.
                    run_and_check(isoflop, smaller(command))


@pytest.mark.slow
def test_the_tutorial_can_be_followed(
    isoflop, corpus, data_dir, tmp_path, monkeypatch, own_modules
):
    shutil.copytree(corpus, tmp_path / "corpus")
    shutil.copytree(data_dir / "glue/SST-2", tmp_path / "reviews")
    monkeypatch.chdir(tmp_path)
    printed = []
    for language, whole in blocks(tiny.ROOT / "docs/tutorial.md"):
        text = smaller_study(whole)
        if re.match(r"# \w+\.(gin|py)\n", text):
            (tmp_path / text.split()[1]).write_text(text)
        elif language == "python":
            exec(text, {})
        elif not text.startswith("pip install"):
            commands = text.replace("\\\n", " ").splitlines()
            printed += [isoflop(*shlex.split(command)[1:]).out for command in commands]

    assert "To run: 0 of" in printed[2]  # Gin describes the jobs that Python ran.
    scores = package.load_results("out/own").query("budget > 0").dropna(subset="value")
    asked = itertools.product(["mlm", "block"], ["cloze", "reviews"])
    assert set(zip(scores["arm"], scores["task"], strict=True)) == set(asked)
    assert (tmp_path / "block.pdf").stat().st_size


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_long_benchmarks_lead_somewhere(page):
    for module in re.findall(r"python -m ([\w.]+)", page.read_text()):
        assert importlib.util.find_spec(module), module
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((.+?)\)", page.read_text())
    ):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_published_study_has_every_score_that_its_config_asks_for():
    flags = GinFlags(("studies/flagship.gin",), bindings=("MODEL_DIR = 'unused'",))
    study = resolve_study(flags).design
    results = package.load_results(tiny.ROOT / "docs/flagship").query("budget > 0")
    published = results[["arm", "budget", "pretrain_seed", "task"]].itertuples(index=False)
    asked = itertools.product(study.arm_names, study.budgets, study.seeds, study.tasks)
    assert set(map(tuple, published)) == set(asked)


def test_the_published_table_is_that_of_the_published_scores():
    results = package.load_results(tiny.ROOT / "docs/flagship").query("budget == 2.5e13")
    means = results.groupby(["arm", "task", "metric"])["value"].mean()
    rows = re.findall(r"(?m)^\|.*±.*\|$", (tiny.ROOT / "docs/flagship.md").read_text())
    columns = [(task, "accuracy") for task in ("cloze", "zorro", "ud_pos")]
    columns += [("uner_en", "f1"), ("glue_stsb", "spearman")]
    for arm, row in zip(results["arm"].unique(), rows[:6], strict=True):
        for column, printed in zip(columns, re.findall(r"([\d.]+) ±", row), strict=True):
            assert printed == f"{means[arm, *column]:.{int('.' in printed)}f}", (arm, column)


@pytest.mark.slow
def test_the_notebook_runs_a_study_with_its_own_objective(tmp_path):
    notebook = nbformat.read(tiny.ROOT / "notebooks/score_vs_flops.ipynb", 4)
    (cell,) = (cell for cell in notebook.cells if "isoflop.Study(" in cell.source)
    for setting in ("budgets=[2e9]", "seeds=[0]", "tasks=['swapped_words']", "finetune_steps=2"):
        cell.source, count = re.subn(
            rf"\b{setting.partition('=')[0]}=.*", f"{setting},", cell.source
        )
        assert count == 1
    nbclient.execute(notebook, cwd=str(tmp_path))
    results = package.load_results(tmp_path / "out/notebook").dropna(subset="value")
    assert set(results["arm"]) == {"mlm", "shuffled", "no_pretraining"}
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    texts = "\n".join(output.get("data", {}).get("text/plain", "") for output in outputs)
    assert "To run: 3 of 3 pretraining jobs" in texts
    assert "█ the study: done" in texts
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
