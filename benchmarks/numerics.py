"""Checks an accelerator's fast paths against float32 with plain attention.

python -m benchmarks.numerics
"""

import concurrent.futures
import dataclasses
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.configs import job_from
from isoflop.cli import terminal
from isoflop.data.token_ids import TokenIds
from isoflop.objectives.learner import Learner, Params, example_keys

CASES = {
    "MLM, BERT's blocks": ("bert_small", "mlm"),
    "span corruption, T5's blocks": ("t5_small", "span_corruption"),
    "causal LM, T5's blocks": ("t5_small", "causal_lm"),
    "span corruption, prefix LM": ("t5_small", "span_corruption", "decoder"),
}
# The fused kernel rounds differently, and may be this many times as far from float32.
TOLERANCE = 1.5


def learner_of(model: str, objective: str, stacks: str | None = None) -> Learner:
    job = job_from("runs/pretrain.gin", f"models/{model}.gin", f"objectives/{objective}.gin")
    changes = {"stacks": stacks, "prefix_attention": True} if stacks else {}
    config = dataclasses.replace(job.model, num_layers=2, **changes)
    return Learner(config, TokenIds.of_size(4096), job.objective)


def check(case: str) -> tuple[bool, list[str]]:
    learner = LEARNERS[case]
    window = learner.objective.window(512)
    batch = {
        "tokens": np.random.default_rng(0).integers(*learner.ids.ordinary, (8, window), np.int32),
        "length": np.array([window, window, window - 1, 300, 129, 64, 5, 0], np.int32),
    }
    params = jax.jit(learner.initialise)(jax.random.key(0), batch)

    def gradient(**changes: Any) -> tuple[Params, bool]:
        variant = dataclasses.replace(learner, model=dataclasses.replace(learner.model, **changes))

        def loss(params: Params) -> jax.Array:
            losses = variant.outcome(
                params, batch, example_keys(jax.random.key(1), np.arange(8))
            ).losses
            return jnp.stack([term.value for term in losses.values()]).sum()

        lowered = jax.jit(jax.grad(loss)).lower(params)
        return lowered.compile()(params), "cudnn$fmha" in lowered.as_text()

    with jax.default_matmul_precision("highest"):
        exact, _ = gradient(dtype="float32")
    plain, _ = gradient(dtype="bfloat16", fused_attention=False)
    fused, used = gradient(dtype="bfloat16")

    def error(found: Params, only: str = "") -> float:
        pairs = zip(jax.tree.leaves_with_path(exact), jax.tree.leaves(found), strict=True)
        chosen = [(a, b - a) for (path, a), b in pairs if only in jax.tree_util.keystr(path)]
        sizes, differences = zip(*chosen, strict=True)
        return float(optax.tree.norm(differences) / optax.tree.norm(sizes))

    parts = ["", "query", *["relative_bias"] * (learner.model.positions == "relative")]
    errors = [(error(plain, part), error(fused, part)) for part in parts]
    cells = [f"{before:.2%} / {after:.2%}" for before, after in errors]
    good = used and all(after < TOLERANCE * before < 0.1 for before, after in errors)
    return good, [case, "yes" if used else "no", *cells]


LEARNERS = {case: learner_of(*files) for case, files in CASES.items()}

if __name__ == "__main__":
    with concurrent.futures.ThreadPoolExecutor() as pool:  # Compiling is all of the work.
        verdicts, rows = zip(*pool.map(check, CASES), strict=True)
    terminal.print_table(
        f"{jax.devices()[0].device_kind}: the gradient's error in bfloat16, plain / fused",
        ("case", "fused", "all weights", "queries", "relative bias"),
        rows,
    )
    sys.exit(0 if all(verdicts) else "Fused attention was not used, or is too far from float32.")
