"""A whole pretraining step, with corruption and optimiser, beside Transformers on PyTorch.

python -m benchmarks.training [RECIPE ...] [--corpus STORES] [--alone] [--gin.NAME=VALUE ...]
"""

import argparse
import concurrent.futures
import os
import statistics
import sys
from collections.abc import Iterator, Sequence

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too.

import jax
import numpy as np

from benchmarks import timing
from benchmarks.timing import Work
from isoflop import storage
from isoflop.data.batching import HostBatch, training_batches
from isoflop.data.store import TokenStore
from isoflop.data.token_ids import TokenIds
from isoflop.data.windows import Windows
from isoflop.launch import gin_config, gin_sources, runtime, terminal
from isoflop.launch.gin_flags import GinFlags, split_off_bindings
from isoflop.launch.jobs import Pretraining
from isoflop.objectives import SpanCorruption
from isoflop.training import flops, step
from isoflop.training.sharding import Placement

ON_CPU = jax.default_backend() == "cpu"
RECIPES = ["electra_small", "bert_small", "t5_small"] if ON_CPU else ["electra_base", "t5_base"]
SHAPE = (
    ["BATCH_SIZE = 16", "TASK_FEATURE_LENGTHS = {'inputs': 128}"] if ON_CPU else ["BATCH_SIZE = 32"]
)
ROUNDS, STEPS = (5, 1) if ON_CPU else (5, 10)


def job_of(recipe: str, bindings: Sequence[str]) -> Pretraining:
    flags = GinFlags((f"recipes/{recipe}.gin",), bindings=(*SHAPE, *bindings))
    return gin_config.resolve(gin_sources.collect(flags), unneeded=["MODEL_DIR"]).value


def batch_for(job: Pretraining, corpus: str | None) -> HostBatch:
    """From a prepared corpus, or with Zipf's law for ids."""
    size = job.training.batch_size
    if corpus:
        rows = Windows(TokenStore(storage.path_of(corpus) / "train")["tokens"], job.window)
        batch = next(training_batches(rows, size, seed=0, start=0))
    else:
        ids = np.random.default_rng(0).zipf(1.2, (size, job.window)) % 2**30
        batch = {"tokens": ids.astype(np.int32), "length": np.full(size, job.window, np.int32)}
    return batch | {"tokens": batch["tokens"] % job.catalog.vocabulary_size}


def our_steps(job: Pretraining, batch: HostBatch) -> Work:
    learner = job.learner(TokenIds.of_size(job.catalog.vocabulary_size))
    initialise, train_step = step.compiled(learner, job.training.optimizer)
    state, placed = initialise(0, batch), Placement.of().put(batch)

    def steps(count: int) -> object:
        nonlocal state
        for number in range(count):
            state, sums = train_step(state, placed, 0, number, 1e-4)
        return jax.block_until_ready(state), np.asarray(sums.values)

    return steps


def matrix_products() -> tuple[Work, float]:
    """What XLA reaches on one large product, and that product's FLOPs."""
    side, dtype = (2048, "float32") if ON_CPU else (8192, "bfloat16")
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
    product = jax.jit(lambda a, b: a @ b)
    return lambda count: [product(matrix, matrix) for _ in range(count)][-1].block_until_ready(), (
        2 * side**3
    )


def measure(job: Pretraining, corpus: str | None, alone: bool) -> Iterator[tuple[str, ...]]:
    batch = batch_for(job, corpus)
    learner = job.learner(TokenIds.of_size(job.catalog.vocabulary_size))
    shapes = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in batch.items()}
    cost = flops.step_cost(learner, job.training.optimizer, shapes).total_flops
    products, product_flops = matrix_products()
    contenders = {"isoflop": our_steps(job, batch)}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiling = pool.submit(contenders["isoflop"], 1)
        if not alone:
            from benchmarks import transformers_steps

            masks = not isinstance(job.objective, SpanCorruption)
            variants = {"Transformers": False} if ON_CPU or not masks else {}
            variants |= {"Transformers, logits only at masks": True} if masks else {}
            for name, sparse in variants.items():
                contenders[name] = transformers_steps.training(learner, batch["tokens"], sparse)
                contenders[name](1)
        compiling.result()

    seconds = timing.in_turns(contenders | {"product": products}, ROUNDS, STEPS)
    ceiling = product_flops / statistics.median(seconds.pop("product"))
    for name, times in seconds.items():
        median = statistics.median(times)
        rate = f"{cost / median:.3g}, {cost / median / ceiling:.0%} of {ceiling:.3g}"
        ours = name == "isoflop"
        lead = "" if ours else timing.speed_up(seconds["isoflop"], times)
        yield name, f"{1000 * median:,.1f}", rate if ours else "", lead


def main() -> None:
    bindings, rest = split_off_bindings(sys.argv[1:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES)
    parser.add_argument("--corpus", help="a folder from `isoflop prepare`")
    parser.add_argument("--alone", action="store_true", help="leave Transformers out")
    arguments = parser.parse_args(rest)
    runtime.set_up()
    for recipe in arguments.recipes:
        job = job_of(recipe, bindings)
        terminal.print_table(
            f"{recipe}, {job.training.batch_size}×{job.feature_lengths['inputs']}, dropout "
            f"{job.architecture.dropout_rate}, on {jax.devices()[0].device_kind}",
            ("", "ms a step", "FLOP/s, of a large product's", "isoflop's speed"),
            list(measure(job, arguments.corpus, arguments.alone)),
        )


if __name__ == "__main__":
    main()
