"""isoflop flops"""

import dataclasses
import json

from isoflop.cli import terminal
from isoflop.config import gin_config, gin_sources
from isoflop.config.gin_flags import GinFlags
from isoflop.errors import UserError
from isoflop.training.cost.accelerators import GIB
from isoflop.training.cost.hardware_plan import HardwarePlan
from isoflop.workflows import jobs
from isoflop.workflows.count_flops import Convention, count_job


def run(
    flags: GinFlags,
    convention: Convention,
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

    count = count_job(job, convention, accelerator, devices, utilisation)
    if as_json:
        figures = dataclasses.asdict(count)
        print(json.dumps(figures | figures.pop("hardware"), indent=2))
        return
    length = "no training length set" if count.steps is None else f"{count.steps:,} steps"
    terminal.print_table(
        f"{type(job.objective).__name__} on the {job.architecture.summary()}: "
        f"{count.parameters:,} weights, {length}",
        ("convention", "FLOPs a step", "FLOPs in all"),
        [
            (name, *("" if n is None else f"{n:.4e}" for n in both.values()))
            for name, both in count.conventions.items()
        ],
    )
    terminal.print_table(
        f"One step ({convention})",
        ("part", "FLOPs", "share"),
        [
            (name, f"{flops:.4e}", f"{flops / count.step_flops:.1%}")
            for name, flops in count.breakdown.items()
        ],
    )
    _print_hardware(count.hardware)


def _print_hardware(plan: HardwarePlan) -> None:
    mesh = " × ".join(f"{size} {name}" for name, size in plan.mesh.items())
    terminal.print_table(
        f"Memory on each device ({mesh}; microbatches: {plan.microbatches})",
        ("use", "GiB"),
        [(use, f"{size / GIB:,.2f}") for use, size in plan.memory.items()],
    )
    if plan.fits is False:
        terminal.say(
            f"\nThat is likely too much for one {plan.accelerator}. Set MICROBATCH_SIZE or "
            "RECOMPUTE, or shard over more devices."
        )
    if plan.hours is not None:
        terminal.say(
            f"\nOn {plan.devices} × {plan.accelerator} at {plan.utilisation:.0%} of the peak: "
            f"{plan.hours:,.2f} hours, or {plan.hours * plan.devices:,.1f} device hours."
        )
