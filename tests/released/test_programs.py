"""The programs in the release's docs still run, with the sizes turned down.

`programs/` has each page's code blocks. What today's docs show unchanged is run by test_docs.py, so
here only the other steps run, after those whose output they read. The `exhaustive` cases run all.
"""

import importlib.util
import pathlib
import re
import shlex
import shutil
import tarfile
import tomllib
from typing import NamedTuple

import pytest

from tests.made_up import crawls

HERE = pathlib.Path(__file__).parent
ROOT = HERE.parent.parent
MODEL = ["--gin_file=tiny_model.gin"]
SMALLER_STUDY = [
    *MODEL, "--gin.CORPUS=corpus", "--gin.BUDGETS=[1e8]", "--gin.SEEDS=[0]",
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


class Step(NamedTuple):
    kind: str  # "file" to write, "python" to run, or "sh" for one command.
    text: str

    def outputs(self):
        if self.kind == "file":  # Gin imports parity.py as `parity`.
            return [pathlib.Path(self.text.split()[1]).stem]
        return re.findall(r"(?:MODEL_DIR|--output)=(\S+)", self.text)

    def reads(self, names):
        text = re.sub(r"(MODEL_DIR|--output)=\S+", "", self.text)
        return any(re.search(rf"(?<![\w/]){re.escape(name)}\b", text) for name in names)


def steps_of(page):
    for language, text in re.findall(r"```(sh|python|gin)\n(.*?)```", page.read_text(), re.DOTALL):
        if re.match(r"# \w+\.(gin|py)\n", text):
            yield Step("file", text)
        elif language == "python":
            yield Step("python", text)
        else:
            for line in text.replace("\\\n", " ").splitlines():
                yield Step("sh", " ".join(line.partition(" #")[0].split()))


def changed_examples():
    with tarfile.open(HERE / "stored.tar.xz") as archive:
        for member in archive:
            today = ROOT / member.name
            if member.name.startswith("examples/") and not (
                today.exists() and today.read_bytes() == archive.extractfile(member).read()
            ):
                yield member.name.rpartition("/")[0]


def not_run_elsewhere(steps, shown_today, changed_files):
    """The steps that changed or read a file that did, and the earlier steps that those need."""
    changed_files, chosen = set(changed_files), set()
    for step in steps:
        if step not in shown_today or step.reads(changed_files):
            chosen.add(step)
            changed_files.update(step.outputs() if step.kind == "file" else ())
    for number, step in reversed(list(enumerate(steps))):
        if any(later in chosen and later.reads(step.outputs()) for later in steps[number + 1 :]):
            chosen.add(step)
    return [step for step in steps if step in chosen]


def cases():
    today = {s for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")) for s in steps_of(page)}
    examples = set(changed_examples())
    for page in sorted(HERE.glob("programs/*.txt")):
        steps = list(steps_of(page))
        marks = [pytest.mark.slow, pytest.mark.exhaustive, *[pytest.mark.peers] * downloads(steps)]
        yield pytest.param(steps, id=f"{page.stem}-all", marks=marks)
        if changed := not_run_elsewhere(steps, today, examples):
            mark = pytest.mark.peers if downloads(changed) else pytest.mark.slow
            yield pytest.param(changed, id=f"{page.stem}-changed", marks=mark)


def downloads(steps):
    return any(step.text.startswith("isoflop import") for step in steps)


def smaller(command):
    command = re.sub(r"STEPS=\S+", "STEPS=2", re.sub(r"FLOPS=\S+", "FLOPS=1e8", command))
    words = shlex.split(command.replace("=1024", "=440"))[1:]
    if "studies/small_scale" in command:
        return words + SMALLER_STUDY + ONE_ARM + SMALLER_SEARCH
    if words[0] == "compare":
        return words + SMALLER_STUDY + ONE_ARM * bool(re.search("one_gpu|laptop", command))
    if "INITIAL_CHECKPOINT_PATH" in command:
        return [*words, "--gin.TRAIN_STEPS=2", "--gin.BATCH_SIZE=4"]
    return words + MODEL * ("--gin_file=runs/pretrain.gin" in words or words[0] == "show")


def run_command(isoflop, command):
    """Of an install, a make target or a benchmark, it checks only that there is one."""
    program, *words = shlex.split(command)
    if program == "make":
        assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
    elif program == "pip":
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert words[1].strip(".[]") in project["optional-dependencies"]
    elif program == "python":
        assert importlib.util.find_spec(words[1])
    else:
        isoflop(*smaller(command))


@pytest.mark.parametrize("steps", list(cases()))
def test_the_programs_run(steps, isoflop, stored, data_dir):
    for name in ("clean", "crawl", "data", "imported", "stores"):  # The docs use these names too.
        shutil.rmtree(name)
    (stored / "words.model").unlink()
    shutil.copytree(data_dir, "data")
    shutil.copytree("data/glue/SST-2", "reviews")
    (stored / "docs").symlink_to(ROOT / "docs")
    (stored / "prompts.txt").write_text("translate English to German: Good morning.\n")
    crawls.write_crawl(stored)
    for kind, text in steps:
        if kind == "file":
            (stored / text.split()[1]).write_text(text)
        elif kind == "python":
            exec(text, {})
        else:
            run_command(isoflop, text)


def test_a_changed_step_runs_with_the_steps_that_it_needs():
    training = pretrain, tune, score, _ = list(steps_of(HERE / "programs/training.txt"))
    assert not_run_elsewhere(training, set(training), []) == []
    assert not_run_elsewhere(training, set(training) - {score}, []) == [pretrain, tune, score]

    page = *_, module, config, train, example = list(steps_of(HERE / "programs/objectives.txt"))
    assert not_run_elsewhere(page, set(page) - {module}, []) == [module, config, train]
    assert not_run_elsewhere(page, set(page), ["examples/new_objective"]) == [example]
