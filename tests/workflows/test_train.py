"""The Python API's calls, beside the commands that do the same."""

import json
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import isoflop as package
from isoflop import objectives
from tests import made_up, tiny


def test_python_and_gin_train_the_same_run(isoflop, corpus, tmp_path, capsys):
    updates, settings = [], tiny.keywords(corpus) | {"steps": 6}
    model = package.pretrain(
        objectives.MaskedLanguageModel(), output=tmp_path / "a", progress=updates.append, **settings
    )
    assert capsys.readouterr().out == ""
    isoflop(*tiny.pretrain_flags(corpus, tmp_path / "b"))
    tiny.assert_same_run(tmp_path / "a", tmp_path / "b")
    assert (tmp_path / "a/run.json").read_text() == (tmp_path / "b/run.json").read_text()

    last = tiny.logged(tmp_path / "a")[-1]
    assert (updates[0].share, updates[0].finished, updates[-1].finished) == (0, False, True)
    assert (updates[-1].step, updates[-1].loss, model.step) == (6, last["loss"], 6)
    count = package.count_flops(objectives.MaskedLanguageModel(), **settings)
    assert (float(count), count.parameters) == (last["flops"], model.parameters)
    with pytest.raises(package.UserError, match="another config"):
        package.pretrain(objectives.MaskedLanguageModel(0.3), output=model, **settings)


def test_evaluate_returns_what_the_command_writes(isoflop, mlm, corpus, data_dir, tmp_path):
    tuned = package.finetune(
        mlm, "glue_sst2", data_dir=data_dir, output=tmp_path / "tuned", learning_rate=0.01,
        steps=60, feature_lengths={"inputs": 24},
    )  # fmt: skip
    scores = package.evaluate(tuned, ["glue_sst2"], data_dir=data_dir)
    isoflop(
        "eval", f"--gin.CHECKPOINT_PATH={tuned.path}", "--gin.MIXTURE_OR_TASK_NAME=glue_sst2",
        f"--gin.DATA_DIR={data_dir}", f"--gin.EVAL_OUTPUT_DIR={tmp_path}",
    )  # fmt: skip
    assert scores == json.loads((tmp_path / "metrics.json").read_text())
    assert scores["glue_sst2"]["accuracy"] > 90
    dull, fine = (f"the {words[0]} {made_up.WORDS['NOUN'][0]} ." for words in made_up.ADJECTIVES)
    assert tuned.predict([fine, dull]) == ["positive", "negative"]
    for call in (lambda: tuned.fill("a [MASK]"), lambda: tuned.generate(["a"])):
        with pytest.raises(package.UserError, match="Use predict"):
            call()


@pytest.mark.slow
def test_the_manuals_program_runs_as_a_script_without_gin(isoflop, data_dir, tmp_path, monkeypatch):
    """With no `if __name__` guard, and a corpus large enough for worker processes."""
    (tmp_path / "corpus").mkdir()
    for n in range(2):
        lines = [{"text": text, "url": "x" * 2**13} for text in made_up.documents(600, seed=n)]
        (tmp_path / f"corpus/{n}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    (tmp_path / "data").symlink_to(data_dir)
    page = (tiny.ROOT / "docs/python.md").read_text()
    program = tiny.shrunk("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:2]))
    checks = "import sys; assert not {'gin', 'tensorflow'} & sys.modules.keys()\n"
    (tmp_path / "mine.py").write_text(f"print('started')\n{program}\n{checks}")
    ran = subprocess.run(
        [sys.executable, "mine.py"], cwd=tmp_path, env=os.environ | tiny.FOUND,
        stdout=subprocess.PIPE, text=True, check=True,
    )  # fmt: skip
    assert ran.stdout == "started\n"
    assert (tmp_path / "out/mine/score_vs_flops.png").exists()

    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text("One.\nTwo.\n")
    embed, fill = re.findall(r"^isoflop ((?:embed|fill) .*)", page, re.MULTILINE)
    isoflop(*shlex.split(embed))
    assert np.load("vectors.npy").shape == (2, 32)
    assert "probability" in isoflop(*shlex.split(fill)).out
