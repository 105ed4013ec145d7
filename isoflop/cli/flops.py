"""isoflop flops"""

import dataclasses
import json
from collections.abc import Mapping

import jax

from isoflop.cli import terminal
from isoflop.config import gin_config, gin_sources
from isoflop.config.gin_flags import GinFlags
from isoflop.errors import UserError
from isoflop.training.cost import conventions, hardware_plan
from isoflop.training.cost.flops import step_cost
from isoflop.training.duration import Duration
from isoflop.workflows import jobs


def run(
    flags: GinFlags,
    convention: str,
    as_json: bool,
    accelerator: str | None,
    devices: int | None,
    utilisation: float,
) -> None:
    sources = gin_sources.collect(flags, ["runs/pretrain.gin"])
    if any(source.name == "runs/study.gin" for source in sources):
        raise UserError("For a study's FLOPs, run `isoflop compare --dry_run`.")
    resolved = gin_config.resolve(sources, "PRETRAINING", unneeded=["MODEL_DIR"])
    gin_config.check_all_used([resolved])
    job: jobs.Pretraining = resolved.value

    learner, training = job.learner(job.token_ids()), job.training
    batch = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in job.blank_batch().items()}
    cost = step_cost(learner, training.optimizer, batch)
    steps, step_tokens = None, round(cost.tokens)
    if training.duration != Duration():
        steps = training.duration.in_steps(cost.total_flops, step_tokens, steps_per_epoch=None)

    parts: dict[str, Mapping[str, float]] = {"executed": cost.flops}
    try:
        parts["electra"] = conventions.electra(
            learner, training.batch_size, job.feature_lengths["inputs"]
        )
    except UserError:
        if convention == "electra":
            raise
    parts["6nd"] = conventions.six_nd(cost.total_parameters, step_tokens)
    totals = {
        name: {"step_flops": (step := sum(part.values())), "train_flops": steps and steps * step}
        for name, part in parts.items()
    }
    hardware = hardware_plan.plan(
        learner, training, batch, steps, accelerator, devices, utilisation
    )

    if as_json:
        report = {
            "convention": convention,
            **totals[convention],
            "parameters": cost.total_parameters,
            "steps": steps,
            "tokens": steps and steps * step_tokens,
            "breakdown": parts[convention],
            "parameter_breakdown": cost.parameters,
            "conventions": totals,
            **dataclasses.asdict(hardware),
        }
        print(json.dumps(report, indent=2))
        return
    length = "no training length set" if steps is None else f"{steps:,} steps"
    terminal.print_table(
        f"{type(job.objective).__name__} on the {learner.model.summary()}: "
        f"{cost.total_parameters:,} weights, {length}",
        ("convention", "FLOPs a step", "FLOPs in all"),
        [
            (name, *("" if n is None else f"{n:.4e}" for n in both.values()))
            for name, both in totals.items()
        ],
    )
    terminal.print_table(
        f"One step ({convention})",
        ("part", "FLOPs", "share"),
        [
            (name, f"{flops:.4e}", f"{flops / sum(parts[convention].values()):.1%}")
            for name, flops in parts[convention].items()
        ],
    )
    hardware.print()
