"""Sharding on simulated devices. Each prints JSON.

JAX_NUM_CPU_DEVICES=8 python -m benchmarks.sharding losses OBJECTIVE [LAYOUT ...]
JAX_NUM_CPU_DEVICES=64 python -m benchmarks.sharding lower|compile FILE.gin ... [NAME=VALUE ...]
"""

import json
import math
import re
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks.configs import job_from
from isoflop.cli import runtime
from isoflop.data.token_ids import TokenIds
from isoflop.objectives.learner import Learner
from isoflop.training import step
from isoflop.training.cost import memory
from isoflop.training.distributed.layout import Layout
from isoflop.training.distributed.sharding import Placement
from isoflop.training.running_means import RunningMeans
from isoflop.workflows.jobs import Pretraining

LAYOUTS = {
    "data": Layout(),
    "fsdp": Layout(fsdp_shards=8),
    "tensor": Layout(tensor_shards=8),
    "all": Layout(fsdp_shards=2, tensor_shards=2, microbatch_size=2, recompute="everything"),
}
SMALL = (
    "TransformerConfig.hidden_size = 32", "TransformerConfig.num_heads = 8",
    "TransformerConfig.mlp_size = 48", "VOCABULARY_SIZE = 256", "DROPOUT_RATE = 0.1",
    "TASK_FEATURE_LENGTHS = {'inputs': 24}", "BATCH_SIZE = 16",
)  # fmt: skip
# At ReLU's kink, and in unfactored Adafactor's first step, which is each gradient's sign,
# a rounding error can grow ten thousand times.
SMOOTH = ("TransformerConfig.activation = 'gelu'", "Adafactor.min_size_to_factor = 8")


def configured(lines: Sequence[str]) -> tuple[Pretraining, Learner]:
    files, bindings = (tuple(line for line in lines if mark in line) for mark in (".gin", "="))
    job = job_from("runs/pretrain.gin", *files, lines=bindings)
    return job, job.learner(TokenIds.of_size(job.catalog.vocabulary_size))


def losses(objective: str, *layouts: str) -> dict[str, Any]:
    """Four steps with dropout on rows of uneven length, on one device and under each layout."""
    job, learner = configured(["models/tiny.gin", f"objectives/{objective}.gin", *SMALL, *SMOOTH])
    chance, size = np.random.default_rng(0), job.training.batch_size
    batches = [
        {
            "tokens": chance.integers(*learner.ids.ordinary, (size, job.window), np.int32),
            "length": chance.integers(4, job.window + 1, size, np.int32),
        }
        for _ in range(4)
    ]
    one = Mesh(np.array(jax.devices()[:1]).reshape(1, 1, 1), ("data", "fsdp", "tensor"))
    ways = {"one device": (learner, Placement(one))} | {
        name: (LAYOUTS[name].applied_to(learner), Placement.of(LAYOUTS[name], 0, size))
        for name in layouts or LAYOUTS
    }
    found = {}
    for name, (laid_out, placement) in ways.items():
        initialise, train_step = step.compiled(laid_out, job.training.optimizer, 0, placement)
        state, figures = initialise(0, batches[0]), []
        for number, batch in enumerate(batches):
            state, sums = train_step(state, placement.put(batch), 0, number, 0.01)
            (means := RunningMeans()).add(sums)
            figures += [means.figures()["loss"], means.figures()["gradient_norm"]]
        up = state.params["backbone"]["encoder"]["layers"]["mlp"]["up"]["kernel"]
        found[name] = {"figures": figures, "share": up.addressable_shards[0].data.size / up.size}
        error = np.divide(figures, found["one device"]["figures"]) - 1
        found[name]["largest_error"] = np.abs(error).max()
    return found


def lower(*lines: str, compiles: bool = False) -> dict[str, Any]:
    """For each platform, every array that the step takes: its size, and the axes that split it."""
    job, learner = configured(lines)
    layout, size, optimizer = job.training.layout, job.training.batch_size, job.training.optimizer
    learner = layout.applied_to(learner)
    batch = {
        "tokens": jax.ShapeDtypeStruct((size, job.window), np.int32),
        "length": jax.ShapeDtypeStruct((size,), np.int32),
    }
    shapes = jax.eval_shape(lambda batch: step.initial_state(learner, optimizer, 0, batch), batch)
    weights = sum(leaf.size for leaf in jax.tree.leaves(shapes.params))
    placement = Placement.of(layout, weights, size)
    state = jax.tree.map(
        lambda leaf, where: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where),
        shapes,
        placement.shardings(shapes),
    )
    traced = step.compiled(learner, optimizer, 0, placement)[1].trace(state, batch, 0, 0, 0.1)
    found: dict[str, Any] = {"weights": weights, "mesh": dict(placement.mesh.shape)}
    if compiles:
        xla = traced.lower().compile().memory_analysis()
        found["xla"] = {"state": xla.argument_size_in_bytes, "rest": xla.temp_size_in_bytes}
        found["planned"] = memory.per_device(
            learner, optimizer, batch, placement.mesh.shape, placement.microbatches
        )
    for platform in () if compiles else ("tpu", "cuda"):
        found[platform] = _inputs(traced.lower(lowering_platforms=(platform,)).as_text())
    return found | {"allocated": sum(array.nbytes for array in jax.live_arrays())}


def _inputs(program: str) -> list[tuple[int, list[str]]]:
    signature = program.partition("@main(")[2].partition(") -> (")[0]
    return [
        (math.prod(map(int, re.findall(r"(\d+)x", shape))), re.findall(r'"(\w+)"', sharding))
        for shape, sharding in re.findall(r"tensor<(\w+)>([^%]*)", signature)
    ]


if __name__ == "__main__":
    runtime.set_up()
    what, *arguments = sys.argv[1:]
    if what == "losses":
        print(json.dumps(losses(*arguments)))
    else:
        print(json.dumps(lower(*arguments, compiles=what == "compile")))
