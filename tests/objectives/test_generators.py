"""ELECTRA's variants: what learns from what."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from flax import traverse_util
from scipy import special

from isoflop.errors import UserError
from isoflop.models import KeyStream, TokenHead, VocabularyHead
from isoflop.objectives import (
    AllTokensMlm,
    Generator,
    MaskedLanguageModel,
    ObjectiveSchedule,
    ReplacedTokenDetection,
    ReplaceMlm,
    UnigramGenerator,
)
from isoflop.objectives.electra.generators import Proposal
from isoflop.objectives.electra.rtd import _reinforce
from isoflop.training.cost.flops import step_cost
from isoflop.training.optimizers import AdamW
from isoflop.training.step import State, train_step
from tests import tiny

BATCH = tiny.text_batch([20, 20, 13, 6], 20)
SHAPES = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in BATCH.items()}
OWN_LAYERS = {"backbone/encoder", "discriminator_head"}
ADAM = AdamW(weight_decay=0.1)


def learner_of(objective):
    return tiny.learner(objective, tiny.BERT, num_layers=1, stacks="encoder", scan_layers=False)


def weights_of(learner):
    return tiny.any_weights(learner.shapes(BATCH))


def part_of(path):
    depth = 3 if "embeddings" in path else 2 if path[0] == "backbone" else 1
    return "/".join(path[:depth])


def reached(objective):
    """For each term of the loss, the parts of the network that its gradient reaches."""
    learner = learner_of(objective)

    @tiny.quickly_compiled
    def gradients(params):
        def terms(params):
            losses = learner.outcome(params, BATCH, tiny.keys(4)).losses
            return {name: term.value for name, term in losses.items()}

        return jax.jacrev(terms)(params)

    return {
        name: {part_of(path) for path, g in traverse_util.flatten_dict(tree).items() if g.any()}
        for name, tree in jax.device_get(gradients(weights_of(learner))).items()
    }


def tables(network, *names):
    return {
        f"{network}/embeddings/{n}" for n in names or ("tokens", "positions", "segments", "norm")
    }


@pytest.mark.parametrize(
    ("tying", "by_discriminator", "by_generator"),
    [
        ("none", tables("backbone"), {"generator", *tables("generator")}),
        ("all", tables("backbone"), {"backbone/encoder", *tables("backbone")}),
        (
            "disentangled",
            {"embedding_deltas", *tables("backbone", "segments", "norm")},
            {"generator", *tables("generator")},
        ),
    ],
)
def test_each_loss_reaches_only_what_is_tied_to_it(tying, by_discriminator, by_generator):
    assert reached(ReplacedTokenDetection(generator=Generator(1, tying=tying))) == {
        "discriminator_loss": OWN_LAYERS | by_discriminator,
        "generator_loss": {"generator_head"} | by_generator,
    }


@pytest.mark.slow
def test_an_adversarial_generator_learns_only_from_its_reward():
    generator = Generator(tying="none")
    assert reached(ReplacedTokenDetection(generator=generator, adversarial=True)) == {
        "discriminator_loss": OWN_LAYERS | tables("backbone"),
        "policy_loss": {"generator", "generator_head", *tables("generator")},
        "baseline_loss": {"baseline_head"},
    }


@pytest.mark.slow
@pytest.mark.parametrize("objective", [ReplaceMlm(), AllTokensMlm()], ids=["replace", "all"])
def test_restoring_tokens_does_not_train_the_generator(objective):
    parts = reached(objective)
    assert {"generator", "generator_head"} < parts.pop("generator_loss")
    (own,) = parts.values()
    assert own - {"copy_head"} == {"backbone/encoder", "mlm_head", *tables("backbone")}


def test_reinforce_estimates_the_gradient_of_the_expected_reward():
    logits, rewards = np.array([0.5, -1, 0.2]), np.array([0.1, 2.0, 0.7])
    chances = special.softmax(logits)
    tokens = np.repeat(np.arange(3), np.round(chances * 10_000).astype(int))[None]

    def policy_loss(model, batch, random):
        every = jax.numpy.broadcast_to(batch["logits"], (*tokens.shape, 3))
        proposal = Proposal(tokens, {}, {}, np.ones((*tokens.shape, 1)), every)
        return _reinforce(proposal, rewards[tokens], tokens >= 0)["policy_loss"].value

    head = {"baseline_head": {"logits": {"kernel": np.ones((1, 1)), "bias": np.ones(1)}}}
    call = learner_of(ReplacedTokenDetection()).call
    gradient = jax.grad(lambda x: call(policy_loss, head, {"logits": x}, tiny.keys(1)))(logits)
    np.testing.assert_allclose(-gradient, chances * (rewards - chances @ rewards), atol=1e-3)


def test_the_copy_mechanism_is_the_papers_mixture():
    objective = AllTokensMlm()
    learner = learner_of(objective)

    def heads(model, batch, random):
        replaced = objective.replace(model, batch, random)
        logits = VocabularyHead(model.config, name="mlm_head")(replaced.states, model.embeddings)
        return replaced, logits, TokenHead(model.config, name="copy_head")(replaced.states)

    @tiny.quickly_compiled
    def both(params):
        loss = learner.outcome(params, BATCH, tiny.keys(4)).losses["all_tokens_loss"].value
        return loss, learner.call(heads, params, BATCH, tiny.keys(4))

    loss, (replaced, logits, copy) = jax.device_get(both(weights_of(learner)))
    copies, original = special.expit(copy)[..., None], replaced.masked.original
    mixture = copies * np.eye(150)[replaced.inputs] + (1 - copies) * special.softmax(logits, -1)
    likelihood = np.take_along_axis(mixture, original.tokens[..., None], -1)[original.real]
    assert replaced.changed.any()
    assert loss == pytest.approx(-np.log(likelihood).mean(), rel=1e-5)


def after_turns(objective, components):
    """The weights at the start, and after each step."""
    learner = learner_of(objective)
    fresh = {name: part for name, part in learner.shapes(BATCH).items() if "deltas" not in name}
    params = jax.tree.map(np.asarray, learner.begin(tiny.any_weights(fresh)))
    states = [State(params, tiny.quickly_compiled(ADAM.build().init)(params))]
    steps = [
        tiny.quickly_compiled(functools.partial(train_step, learner, ADAM, component=component))
        for component in range(2)
    ]
    for number, component in enumerate(components):
        states.append(steps[component](states[-1], BATCH, 0, number, 0.01)[0])
    return jax.device_get([state.params for state in states])


def same(one, other):
    return jax.tree.all(jax.tree.map(np.array_equal, one, other))


@pytest.mark.slow
def test_the_second_stage_starts_from_its_generator_and_leaves_it_frozen():
    second = ReplacedTokenDetection(generator=Generator(1, tying="frozen_copy"))
    start, handed, end = after_turns(ObjectiveSchedule((MaskedLanguageModel(), second)), [0, 1])
    assert not same(start["backbone"], handed["backbone"])
    assert same(handed["generator"], handed["backbone"])
    assert same([end["generator"], end["mlm_head"]], [handed["generator"], handed["mlm_head"]])
    assert not same(end["backbone"], handed["backbone"])


@pytest.mark.slow
def test_disentangled_tables_are_saved_whole_and_keep_what_another_turn_taught():
    second = ReplacedTokenDetection(generator=Generator(1, tying="disentangled"))
    weights = after_turns(ObjectiveSchedule((MaskedLanguageModel(), second)), [0, 1, 1])
    own, shared, deltas = (
        [network["tokens"]["embedding"] for network in networks]
        for networks in (
            [params["backbone"]["embeddings"] for params in weights],
            [params["generator"]["embeddings"] for params in weights],
            [params["embedding_deltas"] for params in weights],
        )
    )
    np.testing.assert_allclose(own, np.add(shared, deltas), atol=1e-7)
    assert [delta.any() for delta in deltas] == [False, False, True, True]
    assert not same(own[0], own[1])


def test_every_generator_is_charged():
    def flops(generator, **settings):
        objective = ReplacedTokenDetection(generator=generator, **settings)
        learner = tiny.learner(objective, tiny.BERT, embedding_size=None)
        return step_cost(learner, ADAM, SHAPES | {"drawn_tokens": SHAPES["tokens"]}).flops

    free = flops(UnigramGenerator())
    layers = free["encoder"]
    assert free.keys() == {"encoder", "discriminator_head"}
    assert flops(Generator(1, depth=0.5))["generator"] == layers / 2
    assert flops(Generator(1, tying="all"))["encoder"] == 2 * layers
    assert flops(Generator(1, tying="frozen_copy"))["generator"] == layers / 3  # No backward pass.
    judged = flops(UnigramGenerator(), only_masked=True)["discriminator_head"]
    assert judged == free["discriminator_head"] * 3 / 22


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Generator(tying="all"), "width must be 1 where tying is 'all'"),
        (
            lambda: ReplacedTokenDetection(generator=UnigramGenerator(), adversarial=True),
            "layers of its own that learn",
        ),
        (lambda: ReplaceMlm(generator=Generator(1, tying="frozen_copy")), "no frozen copy"),
        (lambda: tiny.learner(AllTokensMlm(), stacks="decoder"), "reads both sides of each token"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(build, reason):
    with pytest.raises(UserError, match=reason):
        build()


def test_masked_tokens_never_reach_the_model():
    objective = dataclasses.replace(MaskedLanguageModel(), random_share=0, kept_share=0)
    batch = BATCH | {"tokens": np.tile(np.arange(10, 30), (4, 1))}
    original, inputs, chosen, _ = jax.device_get(
        tiny.quickly_compiled(lambda: objective.corrupt(batch, tiny.IDS, KeyStream(tiny.keys(4))))()
    )
    for text, seen, hidden in zip(original.tokens, inputs, chosen, strict=True):
        assert hidden.any()
        assert not set(text[hidden]) & set(seen)
