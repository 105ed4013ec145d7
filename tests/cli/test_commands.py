import collections
import itertools
import json
import shutil

import numpy as np
import pytest
from rich.console import Console
from scipy import stats
from tensorboardX.proto.event_pb2 import Event

from isoflop.cli import main as cli
from isoflop.cli import terminal
from tests import made_up, tiny


@pytest.fixture(scope="module")
def pretrained(corpus, tmp_path_factory):
    folders = {}

    def folder_of(objective):
        if objective not in folders:
            folders[objective] = tmp_path_factory.mktemp(objective)
            flags = tiny.pretrain_flags(corpus, folders[objective], objective, steps=300)
            assert cli.run([*flags, "--gin.LEARNING_RATE=0.03", "--gin.LOG_PERIOD=40"]) == 0
        return folders[objective]

    return folder_of


@pytest.fixture
def evaluate(isoflop, tmp_path):
    def scores(checkpoint, *flags):
        output = tmp_path / "scores"
        isoflop(
            "eval", f"--gin.CHECKPOINT_PATH={checkpoint}", f"--gin.EVAL_OUTPUT_DIR={output}", *flags
        )
        return json.loads((output / "metrics.json").read_text())

    return scores


def tuning_flags(checkpoint, task, data_dir, folder, run="finetune"):
    return [
        "train", f"--gin_file=runs/{run}.gin", f"--gin.INITIAL_CHECKPOINT_PATH={checkpoint}",
        f"--gin.MIXTURE_OR_TASK_NAME={task}", f"--gin.DATA_DIR={data_dir}",
        f"--gin.MODEL_DIR={folder}",
    ]  # fmt: skip


@pytest.mark.parametrize("objective", ["span_corruption", "mlm", "rtd"])
def test_pretraining_learns_and_keeps_its_books(pretrained, vocabulary, objective):
    folder = pretrained(objective)
    lines, record = tiny.logged(folder), json.loads((folder / "run.json").read_text())
    assert [line["step"] for line in lines] == [*range(40, 300, 40), 300]
    counts = collections.Counter(itertools.chain(*vocabulary.encode(made_up.documents(1500))))
    token_loss = {"span_corruption": "span_loss", "mlm": "mlm_loss", "rtd": "generator_loss"}
    assert lines[-1][token_loss[objective]] < stats.entropy(list(counts.values()))
    if objective == "rtd":
        share = lines[-1]["replaced_share"]
        assert lines[-1]["discriminator_loss"] < stats.entropy([share, 1 - share])
    assert [line["flops"] for line in lines] == [
        line["step"] * record["step_flops"] for line in lines
    ]
    window = record["config"]["data"]["window"]
    assert 300 * 8 * window - 2 * window < lines[-1]["tokens"] <= 300 * 8 * window
    assert (objective == "rtd") == ({"precision", "recall", "replaced_share"} <= set(lines[0]))
    assert "LEARNING_RATE = 0.03" in (folder / "config.gin").read_text()


def test_tensorboard_gets_the_logged_losses(pretrained):
    (file,) = (pretrained("mlm") / "tensorboard").iterdir()
    data, losses = file.read_bytes(), []
    while data:
        size = int.from_bytes(data[:8], "little")
        losses += [
            v.simple_value
            for v in Event.FromString(data[12 : 12 + size]).summary.value
            if v.tag == "loss"
        ]
        data = data[16 + size :]
    assert losses == pytest.approx([line["loss"] for line in tiny.logged(pretrained("mlm"))])


@pytest.mark.parametrize(
    ("objective", "run", "task", "expected"),
    [
        ("mlm", "finetune", "glue_sst2", "Classification"),
        pytest.param(
            "span_corruption", "finetune_t5", "glue_sst2", "TextToText", marks=pytest.mark.slow
        ),
        pytest.param("rtd", "finetune", "ud_pos", "Tagging", marks=pytest.mark.slow),
        ("span_corruption", "probe", "ud_pos", "Tagging"),
    ],
)
@pytest.mark.slow
def test_tasks_are_learned_and_scored(
    isoflop, evaluate, pretrained, data_dir, tmp_path, objective, run, task, expected
):
    tuned = tmp_path / "tuned"
    flags = tuning_flags(pretrained(objective), task, data_dir, tuned, run)
    rate = f"--gin.LEARNING_RATE={0.005 if run == 'finetune' else 0.02}"
    isoflop(*flags, rate, "--gin.TRAIN_STEPS=300", "--gin.DROPOUT_RATE=0")
    assert json.loads((tuned / "run.json").read_text())["config"]["objective"]["type"] == expected

    data = [f"--gin.MIXTURE_OR_TASK_NAME={task}", f"--gin.DATA_DIR={data_dir}"]
    scores = evaluate(tuned, *data)[task]
    lines = [json.loads(line) for line in (tmp_path / f"scores/{task}.predictions.jsonl").open()]
    right = np.hstack([np.equal(line["target"], line["prediction"]) for line in lines])
    assert scores["examples"] == len(lines) == 51
    assert scores["accuracy"] == pytest.approx(100 * right.mean())
    assert scores["accuracy"] > 90
    assert evaluate(tuned, *data, "--gin.BATCH_SIZE=7")[task] == tiny.approx_figures(
        scores, rel=1e-4, abs=1e-6
    )
    assert evaluate(tuned, *data, "--gin.MAX_EXAMPLES=10")[task]["examples"] == 10

    before, after = tiny.saved_weights(pretrained(objective)), tiny.saved_weights(tuned)
    kept = {
        np.array_equal(after[name], before[name]) for name in after if name.startswith("backbone")
    }
    assert kept == {run == "probe"}


@pytest.mark.slow
def test_a_lone_decoder_pretrains_and_is_probed(isoflop, evaluate, corpus, data_dir, tmp_path):
    flags = tiny.pretrain_flags(corpus, tmp_path / "out", "span_corruption")
    isoflop(*flags, "--gin.TransformerConfig.stacks=decoder", "--gin.JOIN_DOCUMENTS=False")
    isoflop(*tuning_flags(tmp_path / "out", "ud_pos", data_dir, tmp_path / "probe", "probe"))
    scores = evaluate(
        tmp_path / "probe", "--gin.MIXTURE_OR_TASK_NAME=ud_pos", f"--gin.DATA_DIR={data_dir}"
    )
    assert scores["ud_pos"]["accuracy"] > 50


def test_pretraining_goes_on_from_a_checkpoint_with_the_heads_it_has(
    isoflop, pretrained, corpus, tmp_path
):
    def go_on(objective):
        flags = tiny.pretrain_flags(corpus, tmp_path / objective, objective, steps=1)
        start = f"--gin.INITIAL_CHECKPOINT_PATH={pretrained('mlm')}"
        out = isoflop(*flags, start, "--gin.LEARNING_RATE=1e-12").out
        before, after = (tiny.saved_weights(f) for f in (pretrained("mlm"), tmp_path / objective))
        shared = before.keys() & after.keys()
        assert all(np.allclose(before[name], after[name], atol=1e-8) for name in shared)
        return out, {name.split("/")[0] for name in shared}

    assert go_on("mlm")[1] == {"backbone", "mlm_head"}
    assert "with discriminator_head, generator, generator_head untrained" in go_on("rtd")[0]


def test_held_out_loss_does_not_depend_on_the_batch_size(evaluate, pretrained, corpus):
    figures = [
        evaluate(pretrained("rtd"), f"--gin.CORPUS={corpus}", f"--gin.BATCH_SIZE={n}")["corpus"]
        for n in (64, 5)
    ]
    assert figures[0] == pytest.approx(figures[1], rel=1e-4)
    assert figures[0]["loss"] == pytest.approx(
        figures[0]["generator_loss"] + 50 * figures[0]["discriminator_loss"]
    )


def test_a_run_folder_refuses_another_config_and_shows_the_difference(
    isoflop, pretrained, corpus, tmp_path
):
    folder = pretrained("mlm")
    before = tiny.contents(folder)
    flags = [*tiny.pretrain_flags(corpus, folder, steps=300), "--gin.LEARNING_RATE=0.03"]
    refusal = isoflop(*flags, "--gin.NOISE_DENSITY=0.2", "--gin.RANDOM_SEED=1", status=2).err
    assert "objective.noise_density: 0.15 → 0.2" in refusal
    assert "training.seed: 0 → 1" in refusal
    other = made_up.write_corpus(tmp_path / "other", seed=5)
    assert "data.tokens:" in isoflop(*flags, f"--gin.CORPUS={other}", status=2).err
    assert tiny.contents(folder) == before

    moved, copy = (
        shutil.copytree(corpus, tmp_path / "moved"),
        shutil.copytree(folder, tmp_path / "copy"),
    )
    isoflop(*flags, f"--gin.CORPUS={moved}", f"--gin.MODEL_DIR={copy}", "--gin.LOG_PERIOD=1")
    assert tiny.logged(copy) == tiny.logged(folder)


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(isoflop, corpus, tmp_path):
    flags = tiny.pretrain_flags(corpus, tmp_path, steps=50)
    ran = isoflop(
        *flags,
        "--gin.LEARNING_RATE=1e6",
        "--gin.CHECKPOINT_PERIOD=1",
        "--gin.LOG_PERIOD=1",
        status=1,
    )
    assert f"The last good checkpoint is {tmp_path}/checkpoints/" in ran.err
    assert all(np.isfinite(weights).all() for weights in tiny.saved_weights(tmp_path).values())
    assert {np.isfinite(line["loss"]) for line in tiny.logged(tmp_path)} == {True}


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--gin.CORPUS={}/gone/*.txt", "no file or folder matches"),
        ("--gin.CORPUS={}/empty.txt", "train split of corpus is empty"),
        ("--gin.CORPUS={}/nothing", "holds no data"),
        ("--gin.CORPUS=", "No data is named"),
        ("--gin.CORPUS=glue_sst2", "DATA_DIR"),
        ("--gin.VOCABULARY_SIZE=8000", "too small for a vocabulary of 8000"),
        ("--gin.VOCABULARY={}/gone.model", "There is no vocabulary at"),
        ("--gin.MODEL_DIR={}/empty.txt", "is a file"),
        ("--gin.TRAIN_STEPS=None", "Set one of TRAIN_STEPS"),
    ],
)
def test_bad_pretraining_input_is_refused_before_anything_is_written(
    isoflop, corpus, tmp_path, flag, message
):
    (tmp_path / "empty.txt").write_text("\n \n")
    (tmp_path / "nothing").mkdir()
    ran = isoflop(*tiny.pretrain_flags(corpus, tmp_path / "out"), flag.format(tmp_path), status=2)
    assert message in ran.err
    assert not (tmp_path / "out").exists()


def test_bad_fine_tuning_input_is_refused_before_anything_is_written(
    isoflop, pretrained, corpus, data_dir, tmp_path
):
    isoflop("vocab", corpus, "--size=430", f"--output={tmp_path}/other.model")
    flags = tuning_flags(pretrained("mlm"), "glue_sst2", data_dir, tmp_path / "tuned")
    for flag, message in {
        f"--gin.VOCABULARY={tmp_path}/other.model": "430 ids) is not the vocabulary that",
        "--gin.MIXTURE_OR_TASK_NAME=glue_sst": "no task named 'glue_sst'. Did you mean glue_sst2?",
        "--gin.MIXTURE_OR_TASK_MODULE=gone": "No module named 'gone'",
        f"--gin.INITIAL_CHECKPOINT_PATH={tmp_path}": "There is no checkpoint in",
        "--gin.TransformerConfig.hidden_size=8": "never builds it",
    }.items():
        assert message in isoflop(*flags, flag, status=2).err
    assert not (tmp_path / "tuned").exists()
    scoring = [
        "eval",
        f"--gin.CHECKPOINT_PATH={pretrained('mlm')}",
        *flags[3:5],
        "--gin.EVAL_OUTPUT_DIR=x",
    ]
    assert "is only pretrained" in isoflop(*scoring, status=2).err


def test_prepared_stores_stand_in_for_their_source(isoflop, corpus, tmp_path):
    source = shutil.copytree(corpus, tmp_path / "source")
    ran = isoflop("prepare", source, "--gin.VOCABULARY_SIZE=440", f"--output={tmp_path}/stores")
    assert "validation: " in ran.out
    isoflop(*tiny.pretrain_flags(source, tmp_path / "from_text"))
    shutil.rmtree(source)
    isoflop(*tiny.pretrain_flags(tmp_path / "stores", tmp_path / "from_stores"))
    assert tiny.logged(tmp_path / "from_stores") == tiny.logged(tmp_path / "from_text")
    again = isoflop(
        "prepare", corpus, "--gin.VOCABULARY_SIZE=430", f"--output={tmp_path}/stores", status=2
    )
    assert "holds other data" in again.err


@pytest.mark.slow
def test_show_colours_what_each_objective_corrupts(isoflop, corpus, pretrained, monkeypatch):
    monkeypatch.setattr(
        terminal,
        "out",
        Console(
            markup=False, force_terminal=True, color_system="standard", no_color=False, width=400
        ),
    )
    out = isoflop("show", tiny.MODEL_GIN, f"--gin.CORPUS={corpus}").out
    for expected in (
        "SpanCorruption",
        "MaskedLanguageModel",
        "ReplacedTokenDetection",
        "\x1b[1;31m <extra_id_0>",
        "\x1b[1;31m [MASK]",
    ):
        assert expected in out
    assert "generator is untrained" in out
    mlm = isoflop("show", tiny.MODEL_GIN, "--gin_file=objectives/mlm.gin", f"--gin.CORPUS={corpus}")
    assert "generator" not in mlm.out
    trained = isoflop(
        "show", f"--checkpoint={pretrained('rtd')}", f"--gin.CORPUS={corpus}", "--examples=2"
    ).out
    assert trained.count("replaced") == 2


def test_tasks_says_which_files_are_there(isoflop, data_dir):
    def line(*flags):
        return next(line for line in isoflop("tasks", *flags).out.splitlines() if "ud_pos" in line)

    assert "not found" in line()
    assert "not found" not in line(f"--gin.DATA_DIR={data_dir}")
