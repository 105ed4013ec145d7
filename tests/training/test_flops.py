import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from isoflop.errors import UserError
from isoflop.objectives import MaskedLanguageModel, ReplacedTokenDetection, SpanCorruption
from isoflop.tasks.kinds.classification import Classification
from isoflop.training import step
from isoflop.training.cost.flops import step_cost, traced_flops
from isoflop.training.duration import Duration
from isoflop.training.optimizers import AdamW
from tests import tiny

# The tiny models: 2 layers, width 16, feed-forward 24, 150 ids; BERT's embeddings have width 12.
# Each product costs 2·m·n·k forward and twice that backward, for 3 examples.
TRAINING = 3 * 3


def shapes(width, **more):
    parts = {"tokens": (3, width), "length": (3,), **more}
    return {name: jax.ShapeDtypeStruct(shape, np.int32) for name, shape in parts.items()}


def test_mlm_by_hand():
    # 20 tokens and [CLS] and [SEP] are 22 positions, of which 3 are predicted.
    layer = 22 * (4 * 2 * 16 * 16 + 2 * 2 * 16 * 24) + 2 * 2 * 22 * 22 * 16
    cost = step_cost(tiny.learner(MaskedLanguageModel(), tiny.BERT), AdamW(), shapes(20))
    assert cost.flops == {
        "encoder": TRAINING * (22 * 2 * 12 * 16 + 2 * layer),
        "mlm_head": TRAINING * 3 * (2 * 16 * 12 + 2 * 12 * 150),
    }


def test_rtd_by_hand():
    # The generator has width 4 and a feed-forward layer of 6.
    layer = 22 * (4 * 2 * 16 * 16 + 2 * 2 * 16 * 24) + 2 * 2 * 22 * 22 * 16
    generator_layer = 22 * (4 * 2 * 4 * 4 + 2 * 2 * 4 * 6) + 2 * 2 * 22 * 22 * 4
    cost = step_cost(tiny.learner(ReplacedTokenDetection(), tiny.BERT), AdamW(), shapes(20))
    assert cost.flops == {
        "generator": TRAINING * (22 * 2 * 12 * 4 + 2 * generator_layer),
        "generator_head": TRAINING * 3 * (2 * 4 * 12 + 2 * 12 * 150),
        "encoder": TRAINING * (22 * 2 * 12 * 16 + 2 * layer),
        "discriminator_head": TRAINING * 22 * (2 * 16 * 16 + 2 * 16),
    }


def test_span_corruption_by_hand():
    # 40 tokens lose 6 in 2 spans: 37 inputs and 9 targets.
    encoder_layer = 37 * (4 * 2 * 16 * 16 + 2 * 2 * 16 * 24) + 2 * 2 * 37 * 37 * 16
    decoder_layer = 9 * (4 * 2 * 16 * 16 + 2 * 2 * 16 * 24) + 2 * 2 * 9 * 9 * 16
    cross_attention = (9 + 37) * 2 * 2 * 16 * 16 + 2 * 2 * 9 * 37 * 16
    assert step_cost(tiny.learner(SpanCorruption()), AdamW(), shapes(40)).flops == {
        "encoder": TRAINING * 2 * encoder_layer,
        "decoder": TRAINING * 2 * (decoder_layer + cross_attention),
        "embeddings": TRAINING * 9 * 2 * 16 * 150,
    }


def test_a_frozen_backbone_costs_only_its_forward_pass():
    layer = 10 * (4 * 2 * 16 * 16 + 2 * 2 * 16 * 24) + 2 * 2 * 10 * 10 * 16
    cost = step_cost(
        tiny.learner(Classification(labels=("a", "b"), input_length=10, method="probe")),
        AdamW(),
        shapes(10, labels=(3,)),
    )
    assert cost.flops["encoder"] == 3 * 2 * layer


def test_no_speed_switch_moves_the_count():
    canonical, batch = tiny.learner(ReplacedTokenDetection()), shapes(20)
    switched = tiny.learner(
        ReplacedTokenDetection(), scan_layers=False, dtype="bfloat16", dropout_rate=0.1
    )
    initialise, train_step = step.compiled(switched, AdamW())
    as_run = traced_flops(train_step, jax.eval_shape(initialise, 0, batch), batch, 0, 0, 0.1)
    assert as_run.total() == step_cost(canonical, AdamW(), batch).total_flops


def test_the_count_agrees_with_xlas_own_for_a_step_that_is_mostly_products():
    wide = dataclasses.replace(
        tiny.T5, hidden_size=512, mlp_size=2048, num_layers=1, scan_layers=False
    )
    learner, batch = tiny.learner(MaskedLanguageModel(), wide), shapes(126)
    initialise, train_step = step.compiled(learner, AdamW())
    lowered = train_step.lower(jax.eval_shape(initialise, 0, batch), batch, 0, 0, 0.1)
    ours = step_cost(learner, AdamW(), batch).total_flops
    assert ours <= lowered.cost_analysis()["flops"] < 1.03 * ours


X = jnp.ones((4, 4))


def test_loops_multiply_convolutions_count_and_dead_work_does_not():
    def twice_thrice(x):
        def thrice(x, _):
            return jax.lax.scan(lambda x, _: (x @ x, None), x, length=3)

        return jax.lax.scan(thrice, x, length=2)

    assert traced_flops(twice_thrice, X).total() == 6 * 128
    assert traced_flops(lambda x: (x @ x, x)[1], X).total() == 0
    convolved = traced_flops(lambda x: jnp.convolve(x, x[:3], "valid"), jnp.ones(10))
    assert convolved.total() == 8 * 3 * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.lax.while_loop(lambda x: x.sum() < 99, lambda x: x @ x, x),
        lambda x: jax.lax.cond(x.sum() > 0, lambda x: x @ x, lambda x: x, x),
        jnp.linalg.inv,
        lambda x: jax.pure_callback(np.square, x, x),
    ],
)
def test_what_cannot_be_counted_is_an_error(function):
    with pytest.raises(UserError, match="cannot be counted"):
        traced_flops(function, X)


def flops(isoflop, recipe, *flags):
    return json.loads(isoflop("flops", f"--gin_file=recipes/{recipe}.gin", "--json", *flags).out)


@pytest.mark.parametrize(
    ("recipe", "published"),
    [
        ("electra_small", 1.2937e18),
        ("bert_small", 1.4187e18),
        pytest.param("electra_base", 6.4245e19, marks=pytest.mark.slow),
        pytest.param("bert_base", 6.4283e19, marks=pytest.mark.slow),
        pytest.param("electra_large", 7.1176e20, marks=pytest.mark.slow),
    ],
)
def test_electras_formula_gives_the_authors_figures(isoflop, recipe, published):
    counted = flops(isoflop, recipe, "--convention=electra")
    assert counted["train_flops"] == pytest.approx(published, rel=1e-4)
    assert sum(counted["breakdown"].values()) == counted["step_flops"]


@pytest.mark.parametrize(
    ("recipe", "weights"), [("t5_small", 60_506_624), ("t5_base", 222_903_552)]
)
def test_t5s_recipes_have_the_released_sizes(isoflop, recipe, weights):
    counted = flops(isoflop, recipe, "--convention=6nd")
    assert counted["parameters"] == weights
    assert counted["train_flops"] == 6 * weights * 2**19 * 128 * 568


def test_train_flops_replaces_a_recipes_steps(isoflop):
    counted = flops(isoflop, "electra_small", "--gin.TRAIN_FLOPS=1e15")
    assert counted["steps"] == round(1e15 / counted["step_flops"])


def test_electras_formula_refuses_t5(isoflop):
    ran = isoflop("flops", "--gin_file=recipes/t5_small.gin", "--convention=electra", status=2)
    assert "covers MLM, and RTD" in ran.err


def test_every_unit_becomes_steps():
    lengths = [Duration(steps=7), Duration(flops=1040), Duration(tokens=56), Duration(epochs=2)]
    assert [length.in_steps(100, 10, 4.4) for length in lengths] == [7, 10, 6, 9]


def test_memory_and_hours_by_hand(isoflop):
    hardware = ["--accelerator=tpu-v5e", "--devices=16", "--utilisation=0.5", "--gin.FSDP_SHARDS=4"]
    plan = flops(isoflop, "bert_small", *hardware)
    assert plan["mesh"] == {"data": 4, "fsdp": 4, "tensor": 1}
    assert plan["hours"] == pytest.approx(plan["train_flops"] / (16 * 197e12 * 0.5) / 3600)
    memory = plan["memory"]
    assert memory["weights"] == pytest.approx(plan["parameters"] * 4 / 4, rel=0.05)
    assert memory["optimizer"] == pytest.approx(2 * memory["gradients"], rel=1e-3)
    # Eight rows of 128 in twelve layers, at the very least with their feed-forward units.
    assert memory["activations"] > 8 * 128 * 12 * 1024 * 2
    parts = flops(isoflop, "bert_small", *hardware, "--gin.MICROBATCH_SIZE=2")
    assert (parts["microbatches"], parts["train_flops"]) == (4, plan["train_flops"])
    assert 4 * parts["memory"]["activations"] == memory["activations"]
    mistake = isoflop("flops", "--gin_file=recipes/bert_small.gin", "--accelerator=h10", status=2)
    assert "Did you mean h100?" in mistake.err
