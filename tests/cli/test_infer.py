import gzip
import io
import json
import sys

import pytest

from isoflop.cli import main as cli
from tests import made_up, tiny

TEXTS = ["a warm film .", "", 'the "dull" cook\tnever finds a horse behind this weak city .', "é"]
SHORT = "--gin.TASK_FEATURE_LENGTHS={'inputs': 32, 'targets': 6}"


@pytest.fixture(scope="module")
def trained(corpus, data_dir, tmp_path_factory):
    folders = {}

    def run(*arguments):
        assert cli.run(list(map(str, arguments))) == 0

    def folder_of(objective, task=None):
        if (objective, task) not in folders:
            folder = tmp_path_factory.mktemp("trained")
            folders[objective, task] = tiny.trained(
                run, corpus, data_dir, folder, "t5_1_0", objective, task, steps=40
            )
        return folders[objective, task]

    return folder_of


@pytest.fixture
def infer(isoflop, tmp_path):
    def answers(checkpoint, content, *flags, name="inputs.txt", status=0):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        ran = isoflop("infer", tmp_path / name, f"--checkpoint={checkpoint}", *flags, status=status)
        return ran.err if status else [json.loads(line) for line in ran.out.splitlines()]

    return answers


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def close(lines):
    return [pytest.approx(line, abs=1e-4) for line in lines]


def test_every_way_in_gives_the_same_lines_in_the_same_order(
    infer, isoflop, trained, tmp_path, monkeypatch
):
    model, text = trained("span_corruption"), "\n".join(TEXTS)
    lines = infer(model, text, SHORT)
    assert [line["inputs"] for line in lines] == TEXTS
    assert len({line["log_probability"] for line in lines}) == 4
    assert infer(model, "\n".join(TEXTS[::-1]), SHORT) == close(lines[::-1])
    for saved in (
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        gzip.compress(text.encode()),
    ):
        assert infer(model, saved, SHORT) == lines

    records = jsonl(*({"id": n, "Text": text} for n, text in enumerate(TEXTS)))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(records.encode())))
    isoflop("infer", f"--gin.CHECKPOINT_PATH={model}", f"--gin.INFER_OUTPUT_DIR={tmp_path}", SHORT)
    written = list(map(json.loads, (tmp_path / "predictions.jsonl").open()))
    assert [(w["id"], w["prediction"]) for w in written] == [
        (n, line["prediction"]) for n, line in enumerate(lines)
    ]


def test_samples_depend_on_the_seed_and_not_on_the_batch_size(infer, trained):
    def samples(*flags):
        lines = infer(
            trained("causal_lm"), "the cook\n" * 4, SHORT, "--gin.DECODING=@Sampling()", *flags
        )
        return [line["prediction"] for line in lines]

    assert len(set(samples())) == 4
    assert samples() == samples("--gin.BATCH_SIZE=3") != samples("--gin.RANDOM_SEED=1")


@pytest.mark.slow
def test_scoring_a_prediction_gives_its_probability_and_a_model_agrees_with_itself(infer, trained):
    model = trained("span_corruption", "glue_sst2")
    inputs = "sst2 sentence: a warm film .\nsst2 sentence: the cruel cook ."
    lines = infer(model, inputs, "--gin.DECODING=@BeamSearch()")
    assert {line["prediction"] for line in lines} <= {"positive", "negative"}
    pairs = jsonl(*({"inputs": x["inputs"], "targets": x["prediction"]} for x in lines))
    scored = infer(model, pairs, "--score", f"--checkpoint={model}")
    assert [x["log_probability"] for x in scored] == pytest.approx(
        [x["log_probability"] for x in lines], abs=1e-4
    )


@pytest.mark.parametrize(
    ("objective", "task"),
    [
        pytest.param("span_corruption", "glue_sst2", marks=pytest.mark.slow),
        ("mlm", "glue_sst2"),
        ("mlm", "ud_pos"),
    ],
)
def test_a_task_gets_the_predictions_that_eval_scores(
    isoflop, trained, data_dir, tmp_path, objective, task
):
    flags = [
        f"--gin.CHECKPOINT_PATH={trained(objective, task)}", f"--gin.DATA_DIR={data_dir}",
        f"--gin.MIXTURE_OR_TASK_NAME={task}",
    ]  # fmt: skip
    isoflop("eval", *flags, f"--gin.EVAL_OUTPUT_DIR={tmp_path}")
    expected = list(map(json.loads, (tmp_path / f"{task}.predictions.jsonl").open()))
    found = map(json.loads, isoflop("infer", *flags).out.splitlines())
    assert [{"target": x["targets"], "prediction": x["prediction"]} for x in found] == expected


def test_a_continuation_is_scored_as_it_is_written(infer, trained):
    pairs = [
        ("the", " cook finds"),
        ("the", " cook"),
        ("the cook", " finds"),
        ("the cook", "finds"),
    ]
    lines = infer(
        trained("causal_lm"), jsonl(*({"text": a, "target": b} for a, b in pairs)), "--score"
    )
    both, first, second, unspaced = (line["log_probability"] for line in lines)
    assert both == pytest.approx(first + second, abs=1e-4)
    assert unspaced < second


def test_heads_take_pairs_words_and_blank_lines(infer, trained):
    tags = infer(trained("mlm", "ud_pos"), "\n".join(TEXTS))
    assert [len(line["prediction"]) for line in tags] == [len(text.split()) for text in TEXTS]
    mixed = jsonl({"inputs": ["a film", "the cook"]}, {"inputs": ""}, {"inputs": "a film " * 200})
    labels = infer(trained("mlm", "glue_sst2"), mixed)
    assert {line["prediction"] for line in labels} <= {"positive", "negative"}
    assert ["tokens_cut" in line for line in labels] == [False, False, True]


def test_a_long_prompt_keeps_its_end_and_says_what_was_cut(infer, trained, vocabulary):
    text = " ".join(made_up.documents(3))
    (tokens,) = vocabulary.encode([text])
    whole, end = infer(trained("causal_lm"), f"{text}\n{vocabulary.decode(tokens[-32:])}", SHORT)
    assert whole["tokens_cut"] == len(tokens) - 32
    assert (whole["prediction"], whole["cut_off"]) == (end["prediction"], True)
    assert whole["prediction"].startswith(" ")


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ('{"inputs": "a"}\n{"inputs": "b', [], "inputs.txt:2 is not a JSON object"),
        ('{"inputs" "a"}', [], "inputs.txt:1 is not a JSON object"),
        ('{"inputs": "a"}\n\n{"sentence": "b"}', [], 'inputs.txt:3 needs "inputs"'),
        ('{"inputs": "a", "prediction": "b"}', [], "it would be lost"),
        ('{"inputs": ["a", "b"]}', [], "inputs.txt:1: this model takes one string"),
        ("a film", ["--score"], "inputs.txt:1: --score needs"),
        ("a film", ["--gin.Sampling.top_k=5"], "never builds it"),
        ("a film", ["--gin.DECODING=@Sampling()", "--gin.Sampling.top_p=0"], "top_p must be"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_output_alone(
    infer, trained, tmp_path, content, flags, message
):
    (output := tmp_path / "out.jsonl").write_text("earlier")
    assert message in infer(trained("causal_lm"), content, f"--output={output}", *flags, status=2)
    assert output.read_text() == "earlier"


def test_models_that_cannot_answer_are_refused(infer, trained, tmp_path):
    assert "no task to answer" in infer(trained("mlm"), "a", status=2)
    other = f"--checkpoint={trained('causal_lm')}"
    assert "cannot vote together" in infer(trained("span_corruption"), "a", other, status=2)
    same = f"--output={tmp_path}/inputs.txt"
    assert "is the input too" in infer(trained("causal_lm"), "a", same, status=2)
