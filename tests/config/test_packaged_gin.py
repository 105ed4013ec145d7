"""Every packaged gin file is parsed, and its training step traced at full size, on shapes alone."""

import itertools
import json
import re

import jax
import pytest

from isoflop.config import gin_config, gin_sources
from isoflop.config.gin_flags import GinFlags
from isoflop.config.study import resolve_study
from isoflop.data.token_ids import TokenIds
from isoflop.training.cost.flops import step_cost
from tests import tiny
from tests.marks import further

FILES = {
    file.relative_to(gin_sources.PACKAGED).as_posix(): file.read_text()
    for file in sorted(gin_sources.PACKAGED.rglob("*.gin"))
}
STUDIES = [name for name, text in FILES.items() if re.search(r"(?m)^ARMS = \{", text)]
STUDIES.append("studies/small_scale_gpu.gin")
PARTIAL_RECIPES = [f"recipes/{n}.gin" for n in ("albert_training", "electra_training", "modern")]
FOR_MULTITASK = "studies/t5/laptop_multitask.gin"
PAPERS = [name for name in STUDIES if name.count("/") == 2]


def within(folder):
    return [name for name in FILES if name.rpartition("/")[0] == folder]


def but_the_largest(names):
    """They differ from the smaller sizes in numbers alone, and are slow to trace."""
    return [further(n) if re.search(r"(large|xl|\db|360m)\.gin", n) else n for n in names]


def pretraining(*files):
    sources = gin_sources.collect(GinFlags(files), ["runs/pretrain.gin"])
    return gin_config.resolve(sources, "PRETRAINING", ["MODEL_DIR"]).value


def arms_of(*files):
    return resolve_study(GinFlags(files, bindings=("MODEL_DIR = 'unused'",))).design.arms


def all_differ(arms):
    pairs = itertools.combinations([(arm.pretraining, arm.readout) for arm in arms], 2)
    return len(arms) > 1 and all(one != other for one, other in pairs)


def cost_of(job):
    learner = job.learner(TokenIds.of_size(job.catalog.vocabulary_size))
    before = sum(array.nbytes for array in jax.live_arrays())
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in job.blank_batch().items()}
    cost = step_cost(learner, job.training.optimizer, shapes)
    assert sum(array.nbytes for array in jax.live_arrays()) - before < 2**20
    assert cost.total_flops > 0
    return cost


def test_no_file_is_left_out_here():
    tried = {*STUDIES, "studies/laptop.gin", FOR_MULTITASK, *within("cleaning"), *within("runs")}
    tried |= {"studies/gpu_size.gin"}
    tried |= {*within("objectives"), *within("models"), *within("models/variants")}
    tried |= {*within("recipes"), *within("models/networks")}
    assert all(any(f"'{n}'" in text for text in FILES.values()) for n in FILES.keys() - tried)


@pytest.mark.slow
@pytest.mark.parametrize("name", within("objectives"))
def test_every_objective_traces_and_costs_what_the_docs_say(name):
    ours, mlm = (
        cost_of(pretraining("recipes/t5_base.gin", n)) for n in (name, "objectives/mlm.gin")
    )
    ratio = (ours.total_flops / ours.tokens) / (mlm.total_flops / mlm.tokens)
    page = (tiny.ROOT / "docs/objectives.md").read_text()
    row = re.search(rf"(?m)^\| `{name.split('/')[1].removesuffix('.gin')}` \|.*", page)
    assert row[0].endswith(f"| {ratio:.2f} |")


@pytest.mark.slow
@pytest.mark.parametrize("name", but_the_largest(within("models") + within("models/variants")))
def test_every_model_traces_and_differs_from_t5_base(name):
    job = pretraining("models/t5_base.gin", name, "objectives/span_corruption.gin")
    base = pretraining("models/t5_base.gin", "objectives/span_corruption.gin")
    assert (job == base) == (name == "models/t5_base.gin")
    cost_of(job)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", but_the_largest(n for n in within("recipes") if n not in PARTIAL_RECIPES)
)
def test_every_recipe_traces(name):
    job = pretraining(name)
    assert job.training.duration.steps
    cost_of(job)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rtd", "span_corruption", "causal_lm"])
def test_the_modern_recipe_fits_any_stacks_and_is_charged_for_muon(name):
    job = pretraining("models/bert_small.gin", f"objectives/{name}.gin", "recipes/modern.gin")
    model = job.model
    assert (model.positions, model.hidden_size) == ("rotary", 256)
    if name == "causal_lm":  # Five iterations of XXᵀ, its square, and their product with X.
        each_layer = sum(5 * (4 * 256**2 * n + 2 * 256**3) for n in [256] * 4 + [1024] * 2)
        assert cost_of(job).flops["optimizer"] == 12 * each_layer
    else:
        assert cost_of(job).flops["optimizer"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
def test_every_studys_arms_differ_and_fit_their_model(name):
    arms = arms_of(name)
    assert all_differ(arms)
    for job in (arm.pretraining for arm in arms):
        job.learner(TokenIds.of_size(job.catalog.vocabulary_size))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", STUDIES)
def test_every_studys_arms_trace_and_fit_their_budgets(name):
    for arm in arms_of(name):
        step = cost_of(arm.pretraining).total_flops
        assert all(budget > 100 * step for budget in arm.budgets)  # A ladder chooses its own.


@pytest.mark.slow
@pytest.mark.parametrize("name", PAPERS)
def test_one_more_file_shrinks_a_study(name):
    arms = arms_of(name, FOR_MULTITASK if "MULTITASK" in FILES[name] else "studies/laptop.gin")
    assert all_differ(arms)
    mixed = {task for arm in arms for task in arm.pretraining.task or ()}
    as_text = {"imdb_reviews", "swapped_sentences", "rotten_tomatoes"}  # No mixture takes tags.
    assert mixed == (as_text if name.endswith(("t5/table_11.gin", "t5/table_12.gin")) else set())
    assert all(arm.pretraining.model.hidden_size < 100 and max(arm.budgets) <= 1e12 for arm in arms)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*within("studies/both_ways"), "studies/flagship.gin"])
def test_one_more_file_sizes_a_study_for_a_gpu(name):
    arms = arms_of(name, "studies/gpu_size.gin")
    assert all_differ(arms)
    for job in (arm.pretraining for arm in arms):
        assert job.learner(job.token_ids()).model.summary().endswith("12×256")
        assert job.corpus_tokens == (16_000_000 if "repeated" in name else None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "millions"),
    [
        further("table_3", [87, 89, 93, 108, 10, 12, 16, 31]),
        ("table_4", [31, 83, 57, 108, 12, 64, 38, 89]),
    ],
)
def test_alberts_arms_have_the_papers_sizes(name, millions):
    sizes = [
        cost_of(arm.pretraining).total_parameters / 1e6
        for arm in arms_of(f"studies/albert/{name}.gin")
    ]
    assert sizes == pytest.approx(millions, rel=0.045)


def test_a_variant_applies_whatever_the_order():
    files = "models/variants/language_model.gin", "objectives/prefix_lm.gin", "models/tiny.gin"
    assert pretraining(*files) == pretraining(*files[::-1])
    assert pretraining(*files).model.stacks == "decoder"


def test_a_size_keeps_the_variants_of_the_study_and_of_each_arm():
    lines = (
        "MODEL_DIR = 'unused'", "SIZES = ['models/bert_small.gin']",
        "ARMS = {'a': ['models/variants/shared_layers.gin', 'objectives/mlm.gin']}",
    )  # fmt: skip
    flags = GinFlags(("studies/quickstart.gin", "models/variants/rotary.gin"), bindings=lines)
    (model,) = (arm.pretraining.model for arm in resolve_study(flags).design.arms)
    assert (model.hidden_size, model.layer_sets, model.positions) == (256, 1, "rotary")


def test_a_size_keeps_the_modern_blocks_and_a_later_variant_wins():
    files = "studies/quickstart.gin", "recipes/modern.gin", "models/variants/gated_mlp.gin"
    lines = "MODEL_DIR = 'unused'", "SIZES = ['models/bert_small.gin']"
    model = resolve_study(GinFlags(files, bindings=lines)).design.arms[0].pretraining.model
    assert (model.hidden_size, model.norm, model.gated_mlp) == (256, "rms", True)


def test_an_objective_added_to_a_recipe_is_that_objective():
    mlm = pretraining("models/tiny.gin", "objectives/mlm.gin").objective
    assert pretraining("recipes/albert_base.gin", "objectives/mlm.gin").objective == mlm
    assert pretraining("recipes/electra_base.gin").objective.generator.width == 0.33333
    added = pretraining("recipes/electra_base.gin", "objectives/rtd_disentangled.gin")
    assert added.objective.generator.width == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "variant"),
    [
        further("ul2", "shared_stacks"),
        ("mlm_next_sentence", "shared_attention"),
        ("rtd_two_stage", "rotary"),
        further("rtd_unigram", "parallel_blocks"),
    ],
)
def test_it_trains_resumes_scores_and_fine_tunes(
    isoflop, corpus, data_dir, tmp_path, objective, variant
):
    run = tmp_path / "run"
    flags = tiny.pretrain_flags(corpus, run, objective)
    flags += [f"--gin_file=models/variants/{variant}.gin", "--gin.CHECKPOINT_PERIOD=2"]
    flags += ["--gin.LOG_PERIOD=3"] * (objective == "rtd_two_stage")  # A line for each stage.
    flags += ["--gin_file=recipes/modern.gin"] * (variant == "shared_attention")
    isoflop(*flags)
    unbroken, logged = tiny.saved_weights(run), tiny.logged(run)
    tiny.remove(run / "checkpoints/6")
    isoflop(*flags)
    assert tiny.logged(run) == logged
    assert all((unbroken[name] == x).all() for name, x in tiny.saved_weights(run).items())

    isoflop(
        "eval", f"--gin.CHECKPOINT_PATH={run}", f"--gin.CORPUS={corpus}", "--gin.SPLIT=train",
        f"--gin.EVAL_OUTPUT_DIR={tmp_path}", "--gin.MAX_EXAMPLES=8",
    )  # fmt: skip
    (figures,) = json.loads((tmp_path / "metrics.json").read_text()).values()
    # Six steps leave it near the loss that it last logged.
    assert figures["loss"] == pytest.approx(logged[-1]["loss"], rel=0.3)
    isoflop(
        "train", "--gin_file=runs/finetune.gin", f"--gin.INITIAL_CHECKPOINT_PATH={run}",
        "--gin.MIXTURE_OR_TASK_NAME=glue_sst2", f"--gin.DATA_DIR={data_dir}",
        f"--gin.MODEL_DIR={tmp_path}/tuned", "--gin.TRAIN_STEPS=1", "--gin.LEARNING_RATE=1e-9",
    )  # fmt: skip
    table = "backbone/embeddings/tokens/embedding"
    assert tiny.saved_weights(tmp_path / "tuned")[table] == pytest.approx(unbroken[table], abs=1e-6)
