"""Held-out loss under the papers' recipes, and under recipes/modern.gin with half the FLOPs.

python -m benchmarks.recipe CORPUS OUTPUT [--flops FLOPS] [--only OBJECTIVE] [--gin.NAME=VALUE ...]

Every arm gets one search: rates a factor of 2 apart, until the best has a worse one on each side.
Each is scored on the same rows under the paper's corruption, whatever it was trained with.
"""

import argparse
import dataclasses
import json
import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from etils import epath

from benchmarks.configs import job_from
from isoflop.cli import runtime, terminal
from isoflop.config.gin_flags import split_off_bindings
from isoflop.errors import DivergedError
from isoflop.evaluation import scoring
from isoflop.tasks.sources import open_store
from isoflop.training import trainer
from isoflop.workflows import jobs

ROWS_SCORED, MOST_RATES, SEARCH_SEED, FRESH_SEEDS = 2048, 6, 0, (1, 2)
TIE = 0.002  # On a plateau, the search goes on.
SHAPE = (
    "VOCABULARY_SIZE = 1024",
    "BATCH_SIZE = 32",
    "TASK_FEATURE_LENGTHS = {'inputs': 64}",
    "TransformerConfig.scan_layers = False",
    # The papers' 10,000 steps would outlast the run.
    "LinearDecay.warmup_steps = 100",
    "InverseSqrt.plateau_steps = 100",
)


class Paper(NamedTuple):
    files: tuple[str, ...]
    lines: tuple[str, ...]
    positions: str
    first_rate: float


PAPERS = {
    "mlm": Paper(("models/styles/bert.gin", "recipes/electra_training.gin"), (), "learned", 2.5e-3),
    "span_corruption": Paper(
        ("models/styles/t5_1_0.gin",),
        ("DROPOUT_RATE = 0.1", "OPTIMIZER = @Adafactor()", "SCHEDULE = @InverseSqrt()"),
        "relative",
        0.08,
    ),
}


class Arm(NamedTuple):
    """`share` is of the paper's FLOPs."""

    name: str
    files: tuple[str, ...]
    lines: tuple[str, ...]
    share: float
    first_rate: float
    seeds: Sequence[int] = ()


def arms_for(paper: Paper) -> list[Arm]:
    """The paper's recipe, ours, and then all the candidates for ours with one changed at a time."""
    modern = Arm("modern", (*paper.files, "recipes/modern.gin"), (), 0.5, 0.01)
    gate = "TransformerConfig.gated_mlp = True"
    changes = {
        "AdamW for Muon": "OPTIMIZER = @AdamW()",
        "the paper's positions": f"TransformerConfig.positions = {paper.positions!r}",
        "dropout 0.1": "DROPOUT_RATE = 0.1",
        "linear decay": "SCHEDULE = @LinearDecay()",
        "30% corrupted": "NOISE_DENSITY = 0.3",
    }
    return [
        Arm("paper", paper.files, paper.lines, 1, paper.first_rate, FRESH_SEEDS),
        modern._replace(seeds=FRESH_SEEDS),
        modern._replace(name="gated", lines=(gate,), seeds=FRESH_SEEDS),
        *(modern._replace(name=f"gated, {n}", lines=(gate, line)) for n, line in changes.items()),
    ]


def job_of(objective: str, arm: Arm, lines: Sequence[str]) -> jobs.Pretraining:
    files = ("runs/pretrain.gin", "models/tiny.gin", f"objectives/{objective}.gin", *arm.files)
    t5s_rule = ["Spans.anywhere = False"] * (objective == "span_corruption")
    return job_from(*files, lines=(*SHAPE, *t5s_rule, *arm.lines, *lines))


def held_out_loss(job: jobs.Pretraining, measure: jobs.Pretraining, output: epath.Path) -> float:
    """Trains by `job`, and corrupts the held-out text as `measure` does."""
    corpora, vocabulary = job.open_corpus()
    run = job.plan(corpora, vocabulary)
    if not (file := output / run.key / "held_out.json").exists():
        ((source, _),) = job.catalog.mixture(None, job.corpus)
        held_out = [(open_store(source, "validation", vocabulary, labelled=False), 1.0)]
        rows = measure.plan(held_out, vocabulary).rows
        learner = dataclasses.replace(run.learner, objective=measure.objective)
        try:
            params = trainer.train(run, file.parent, save_last=False)
            figures = scoring.held_out_figures(
                learner, params, rows, 64, min(len(rows), ROWS_SCORED)
            )
        except DivergedError:
            figures = {"loss": math.inf}
        file.write_text(json.dumps(figures))
    return json.loads(file.read_text())["loss"]


def searched(loss_at: Callable[[float], float], first: float) -> dict[float, float]:
    losses = {first: loss_at(first)}
    while len(losses) < MOST_RATES:
        good = [rate for rate, loss in losses.items() if loss <= min(losses.values()) + TIE]
        if not (untried := [rate for rate in (min(good) / 2, max(good) * 2) if rate not in losses]):
            break
        losses[untried[0]] = loss_at(untried[0])
    return dict(sorted(losses.items()))


def row_of(
    objective: str, arm: Arm, flops: float, lines: Sequence[str], output: epath.Path
) -> tuple[str, ...]:
    lines = (*lines, f"TRAIN_FLOPS = {arm.share * flops}")
    measure = job_of(objective, arms_for(PAPERS[objective])[0], lines)

    def loss(rate: float, seed: int = SEARCH_SEED) -> float:
        own = (*lines, f"LEARNING_RATE = {rate}", f"RANDOM_SEED = {seed}")
        value = held_out_loss(job_of(objective, arm, own), measure, output)
        terminal.say(f"{objective}, {arm.name}, rate {rate:g}, seed {seed}: {value:.3f}")
        return value

    losses = searched(loss, arm.first_rate)
    rate = min(losses, key=losses.__getitem__)
    fresh = ", ".join(f"{loss(rate, seed):.3f}" for seed in arm.seeds)
    return arm.name, f"{arm.share * flops:.2g}", f"{rate:g}", f"{losses[rate]:.3f}", fresh


def main() -> None:
    bindings, rest = split_off_bindings(sys.argv[1:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("output", type=epath.Path, help="finished runs here are kept")
    parser.add_argument("--flops", type=float, default=2e12, help="for the papers' recipes")
    parser.add_argument("--only", choices=PAPERS)
    arguments = parser.parse_args(rest)
    runtime.set_up()
    lines = (*bindings, f"CORPUS = {arguments.corpus!r}")
    for objective in [arguments.only] if arguments.only else PAPERS:
        terminal.print_table(
            objective,
            ("recipe", "FLOPs", "best rate", "held-out loss", "with fresh seeds"),
            [
                row_of(objective, arm, arguments.flops, lines, arguments.output)
                for arm in arms_for(PAPERS[objective])
            ],
        )


if __name__ == "__main__":
    main()
