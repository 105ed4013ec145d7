"""No command changes a file of the user's, under whatever name it finds one."""

import json
import pathlib
import shutil

import pytest

import isoflop as package
from isoflop.cli import main as cli
from isoflop.study.jobs.executor import JobExecutor
from tests import tiny
from tests.made_up import crawls

pytestmark = pytest.mark.slow

MINE = b'{"format_version": 1, "mine": true}\n'  # As like isoflop's own as a stranger's could be.
STUDY = ["--gin.BUDGETS=[1e8]", "--gin.SEEDS=[0]", "--gin.ARMS={'mlm': ['objectives/mlm.gin']}"]


@pytest.fixture(scope="module")
def given(corpus, data_dir, tmp_path_factory):
    """What the commands read: a study, a fine-tuned model, texts and a crawl."""
    folder = tmp_path_factory.mktemp("given")

    def run(*flags):
        assert cli.run(list(map(str, flags))) == 0

    run(*tiny.study_flags(corpus, data_dir, folder / "study"), *STUDY)
    tiny.trained(run, corpus, data_dir, folder, "bert", "mlm", "glue_sst2")
    run("export", folder / "tuned", "--format=transformers", f"--output={folder}/exported")
    (folder / "texts.txt").write_text("the warm river often follows a cook .\n")
    crawls.write_crawl(folder / "crawl")
    return folder


def sst2(data_dir, checkpoint, output):
    return [
        "eval", f"--gin.CHECKPOINT_PATH={checkpoint}", "--gin.MIXTURE_OR_TASK_NAME=glue_sst2",
        f"--gin.DATA_DIR={data_dir}", f"--gin.EVAL_OUTPUT_DIR={output}",
    ]  # fmt: skip


def commands(given, corpus, data_dir, out):
    texts, tuned, size = given / "texts.txt", given / "tuned", "--gin.VOCABULARY_SIZE=440"
    return {
        "train": tiny.pretrain_flags(corpus, out),
        "compare": [*tiny.study_flags(corpus, data_dir, out), *STUDY],
        "report": ["report", given / "study", f"--output={out}"],
        "eval": sst2(data_dir, tuned, out),
        "infer": ["infer", texts, f"--checkpoint={tuned}", f"--output={out}/answers.jsonl"],
        "submission": [
            "infer", f"--checkpoint={tuned}", "--gin.MIXTURE_OR_TASK_NAME=glue_sst2",
            f"--gin.DATA_DIR={data_dir}", "--gin.SPLIT=validation", f"--submission={out}",
        ],
        "embed": ["embed", texts, f"--checkpoint={tuned}", f"--output={out}/vectors.npy"],
        "export": ["export", tuned, "--format=transformers", f"--output={out}"],
        "import": ["import", given / "exported", f"--output={out}"],
        "vocab": ["vocab", corpus, "--size=440", f"--output={out}/words.model"],
        "prepare": ["prepare", corpus, size, f"--output={out}"],
        "stats": ["stats", corpus, size, "--select=easiest", "--tokens=500", f"--output={out}"],
        "clean": ["clean", given / "crawl", f"--output={out}", "--workers=1"],
        "examples": ["examples", f"--output={out}"],
    }  # fmt: skip


@pytest.mark.parametrize("command", commands(*[pathlib.Path()] * 4))
def test_a_file_of_the_users_under_any_name_that_a_command_writes_is_refused(
    command, given, corpus, data_dir, tmp_path, capsys
):
    def run(out):
        capsys.readouterr()
        status = cli.run(list(map(str, commands(given, corpus, data_dir, out)[command])))
        return status, "".join(capsys.readouterr().err.split())

    assert run(tmp_path / "empty")[0] == 0
    written = {path.name for path in (tmp_path / "empty").iterdir()} - {".isoflop"}
    assert written
    for number, name in enumerate(sorted(written)):
        (out := tmp_path / str(number)).mkdir()
        (out / name).write_bytes(MINE)
        status, message = run(out)
        assert (out / name).read_bytes() == MINE, name
        assert (status, str(out) in message) == (2, True), (name, message)
        assert name.endswith(".lock") or tiny.contents(out).keys() == {name}, name


def test_isoflops_own_report_is_replaced_until_the_user_edits_it(isoflop, given, tmp_path):
    flags = ["report", given / "study", f"--output={tmp_path}"]
    (tmp_path / "profiles.pdf").write_bytes(MINE)  # A report with sizes would have this name.
    isoflop(*flags)
    before = tiny.contents(tmp_path)
    isoflop(*flags, "--watts=100")
    assert tiny.contents(tmp_path)["tables.md"] != before["tables.md"]
    assert (tmp_path / "profiles.pdf").read_bytes() == MINE

    with (tmp_path / "tables.tex").open("a") as tables:
        tables.write("% For the camera-ready copy.\n")
    before = tiny.contents(tmp_path)
    assert "tables.tex" in "".join(isoflop(*flags, status=2).err.split())
    assert tiny.contents(tmp_path) == before


def test_a_run_that_resumes_leaves_a_config_that_the_user_edited(isoflop, corpus, tmp_path):
    flags, config = tiny.pretrain_flags(corpus, tmp_path), tmp_path / "config.gin"
    isoflop(*flags)
    isoflop(*flags, "--gin.LOG_PERIOD=7")
    assert "LOG_PERIOD = 7" in config.read_text()
    config.write_text(mine := f"# For table 2.\n{config.read_text()}")
    isoflop("train", f"--gin_file={config}")
    assert config.read_text() == mine


def test_infer_replaces_its_own_output_and_no_other(isoflop, given, data_dir):
    flags = ["infer", given / "texts.txt", f"--checkpoint={given}/tuned"]
    for _ in range(2):
        isoflop(*flags, f"--output={given}/answers.jsonl")
    for file in (given / "tuned/vocabulary.model", data_dir / "glue/SST-2/dev.tsv"):
        before = file.read_bytes()
        isoflop(*flags, f"--output={file}", status=2)
        assert file.read_bytes() == before


def test_scores_of_another_model_or_split_are_neither_replaced_nor_mixed(
    isoflop, given, corpus, data_dir, tmp_path
):
    flags = sst2(data_dir, given / "tuned", tmp_path)
    isoflop(*flags)
    isoflop(*flags)
    before = tiny.contents(tmp_path)
    on_text = ["eval", f"--gin.CORPUS={corpus}", f"--gin.EVAL_OUTPUT_DIR={tmp_path}"]
    another = given / "study" / package.load_results(given / "study")["pretrain_run"].iloc[0]
    for refused in ([*flags, "--gin.SPLIT=train"], [*on_text, f"--gin.CHECKPOINT_PATH={another}"]):
        assert "another EVAL_OUTPUT_DIR" in " ".join(isoflop(*refused, status=2).err.split())
        assert tiny.contents(tmp_path) == before
    isoflop(*on_text, f"--gin.CHECKPOINT_PATH={given}/pretrained")  # What it was tuned from.
    assert json.loads((tmp_path / "metrics.json").read_text()).keys() == {"glue_sst2", "corpus"}


def test_a_studys_results_stand_until_those_of_a_changed_config_are_whole(
    isoflop, given, corpus, data_dir, tmp_path, monkeypatch
):
    out = shutil.copytree(given / "study", tmp_path / "out")
    flags = [*tiny.study_flags(corpus, data_dir, out), *STUDY, "--gin.MAX_EXAMPLES=20"]

    def published():
        return {file.name: file.read_bytes() for file in out.glob("[!.]*") if file.is_file()}

    before, old, read_out = published(), package.load_results(out), JobExecutor._read_out
    with monkeypatch.context() as patch:
        patch.setattr(
            JobExecutor,
            "_read_out",
            lambda self, job: read_out(self, job) if "no_" in job.title else 1 / 0,
        )
        isoflop(*flags, status=1)
    assert published() == before
    assert list(package.load_results(out / "in_progress")["arm"]) == ["no_pretraining"]

    isoflop(*flags)
    assert set(package.load_results(out)["examples"]) == {20}
    assert published()["report.html"] != before["report.html"]
    assert not (out / "in_progress").exists()
    (earlier,) = (out / "earlier").iterdir()
    assert list(package.load_results(earlier)["value"]) == list(old["value"])
