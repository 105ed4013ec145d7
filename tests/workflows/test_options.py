"""Python's keywords and defaults, held to gin's."""

import dataclasses
import pathlib

import pytest

import isoflop
from isoflop import models, objectives
from isoflop.config import gin_config, gin_sources
from isoflop.config.gin_flags import GinFlags
from isoflop.models.presets import PRESETS
from isoflop.tasks.catalog import Catalog
from isoflop.training.distributed.layout import Layout
from isoflop.training.duration import Duration
from isoflop.training.run import Training
from isoflop.workflows import jobs, options
from isoflop.workflows.evaluate import EvaluationOptions

MLM, TINY = objectives.MaskedLanguageModel(), models.preset("tiny")


def from_gin(*files, **macros):
    flags = GinFlags(files).binding(**{"MODEL_DIR": "out"} | macros)
    return gin_config.resolve(gin_sources.collect(flags)).value


def test_every_model_file_has_an_equal_preset():
    assert {file.stem for file in (gin_sources.PACKAGED / "models").glob("*.gin")} == set(PRESETS)
    for name in PRESETS:
        theirs = from_gin(f"models/{name}.gin", "objectives/mlm.gin", "runs/pretrain.gin")
        assert options.pretraining_job(MLM, "out", model=models.preset(name)) == theirs, name


@pytest.mark.parametrize(
    ("file", "objective"),
    [
        ("rtd", objectives.ReplacedTokenDetection()),
        ("span_corruption", objectives.SpanCorruption()),
        ("causal_lm", objectives.CausalLanguageModel()),
    ],
)
def test_an_objective_gets_the_stacks_and_settings_of_its_file(file, objective):
    macros = {"CORPUS": "text", "TRAIN_FLOPS": 1e9, "LEARNING_RATE": 0.2, "DROPOUT_RATE": 0.1}
    theirs = from_gin("models/tiny.gin", f"objectives/{file}.gin", "runs/pretrain.gin", **macros)
    assert theirs == options.pretraining_job(
        objective, pathlib.Path("out"), model=TINY, corpus=pathlib.Path("text"), flops=1e9,
        learning_rate=0.2, dropout_rate=0.1,
    )  # fmt: skip


@pytest.mark.parametrize("method", ["finetune", "probe"])
@pytest.mark.parametrize("length", [{}, {"steps": 5}])
def test_fine_tuning_has_the_defaults_of_its_file(method, length):
    macros = {"INITIAL_CHECKPOINT_PATH": "in", "MIXTURE_OR_TASK_NAME": "task"}
    theirs = from_gin(f"runs/{method}.gin", **macros, TRAIN_STEPS=length.get("steps"))
    assert options.finetuning_job("in", "task", "out", method=method, **length) == theirs


@pytest.mark.parametrize(
    ("keywords", "classes", "given_otherwise"),
    [
        (options.PretrainingOptions, [jobs.Pretraining, Training, Duration, Layout], "objective"),
        (
            options.FineTuningOptions,
            [jobs.FineTuning, Training, Duration, Layout],
            "checkpoint task",
        ),
        (EvaluationOptions, [jobs.Evaluation], "checkpoint task output_dir"),
    ],
)
def test_whatever_gin_can_set_is_a_keyword(keywords, classes, given_otherwise):
    fields = {field.name for one in (Catalog, *classes) for field in dataclasses.fields(one)}
    fields -= {"catalog", "training", "duration", "layout", "model_dir", *given_otherwise.split()}
    assert keywords.__annotations__.keys() - {"learning_rate"} == fields


@pytest.mark.parametrize(
    ("objective", "settings", "message"),
    [
        (MLM, {"model": TINY, "batchsize": 3}, "Did you mean batch_size"),
        (MLM, {"model": "tiny"}, 'models.preset\\("tiny"\\)'),
        (MLM, {}, "Give a model"),
        (type(MLM), {"model": TINY}, "is an instance"),
        (MLM, {"model": TINY, "batch_size": 0}, "batch_size must be above 0"),
        (MLM, {"model": models.preset("tiny", stacks="decoder")}, "It needs 'encoder'"),
        (MLM, {"model": TINY, "convention": "6ND"}, "not '6ND'"),
    ],
)
def test_a_mistake_is_an_exception_that_names_it(objective, settings, message):
    with pytest.raises(isoflop.UserError, match=message):
        isoflop.count_flops(objective, **settings)
