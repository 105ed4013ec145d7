import dataclasses
import json

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from etils import epath

from isoflop.data.batching import ArrayRows
from isoflop.errors import UserError
from isoflop.objectives import (
    CausalLanguageModel,
    MaskedLanguageModel,
    ObjectiveMixture,
    ObjectiveSchedule,
    ReplacedTokenDetection,
    SpanCorruption,
)
from isoflop.objectives.learner import Learner
from isoflop.training import trainer
from isoflop.training.duration import Duration
from isoflop.training.optimizers import AdamW
from isoflop.training.run import Run, Training
from isoflop.training.schedules import Constant
from tests import tiny

MLM, RTD = MaskedLanguageModel(), ReplacedTokenDetection()


@hypothesis.given(
    st.sampled_from([ObjectiveMixture, ObjectiveSchedule]),
    st.sampled_from(["steps", "flops"]),
    st.lists(st.tuples(st.floats(0.1, 10), st.integers(1, 9)), min_size=2, max_size=4),
    st.integers(1, 60),
)
def test_each_step_has_one_turn_and_each_objective_its_share(kind, unit, parts, steps):
    weights, costs = zip(*parts, strict=True)
    objective = kind((MLM,) * len(parts), weights, unit)
    taken = np.array([objective.steps_taken(step, steps, costs) for step in range(steps + 1)])
    each_step = np.diff(taken, axis=0)
    assert (each_step >= 0).all()
    assert (each_step.sum(axis=1) == 1).all()
    wanted = np.divide(weights, costs if unit == "flops" else 1)
    np.testing.assert_allclose(taken[-1], steps * wanted / wanted.sum(), atol=1.5)
    if kind is ObjectiveSchedule:
        assert (np.diff(each_step.argmax(axis=1)) >= 0).all()


def test_a_mixture_can_be_one_stage_of_a_schedule():
    objective = ObjectiveSchedule((ObjectiveMixture((MLM, RTD)), MLM), weights=(3, 1))
    taken = [objective.steps_taken(step, 8, [2, 4, 3]) for step in range(9)]
    assert np.diff(taken, axis=0).argmax(axis=1).tolist() == [0, 1, 0, 1, 0, 1, 2, 2]


def test_every_objective_must_fit_the_model():
    with pytest.raises(UserError, match="SpanCorruption cannot train"):
        tiny.learner(ObjectiveMixture((MLM, SpanCorruption())))


def test_a_run_is_charged_each_steps_own_flops_and_tokens(tmp_path, vocabulary):
    spans, words = SpanCorruption(noise_density=0.5), CausalLanguageModel()
    model = dataclasses.replace(tiny.T5, stacks="decoder", num_layers=1)

    def run_of(objective, **duration):
        width = objective.window(12)
        training = Training(
            batch_size=2, duration=Duration(**duration), optimizer=AdamW(), schedule=Constant(0.01),
            log_period=1,
        )  # fmt: skip
        return Run(
            learner=Learner(model, vocabulary.ids, objective),
            training=training,
            rows=ArrayRows(tiny.text_batch([width] * 4, width)),
            vocabulary=vocabulary,
            provenance={},
        )

    first, second = (run_of(part, steps=1).total_flops for part in (spans, words))
    run = run_of(ObjectiveSchedule((spans, words), (3, 1), "steps"), flops=3 * first + second)
    trainer.train(run, epath.Path(tmp_path), save_last=False)

    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["flops"] for line in lines] == np.cumsum([first] * 3 + [second]).tolist()
    # 16 tokens leave 8, with 3 sentinels and EOS.
    assert [line["tokens"] for line in lines] == np.cumsum([2 * 16] * 3 + [2 * 13]).tolist()
    assert (lines[2]["loss"], lines[3]["loss"]) == (lines[2]["1/span_loss"], lines[3]["2/lm_loss"])
    assert "1/span_loss" not in lines[3]
