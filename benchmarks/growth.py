"""How a step's time and memory grow with the batch and with the length."""

import functools
import statistics

from benchmarks import timing
from benchmarks.options import Options
from benchmarks.pretraining import Steps, ours
from isoflop.cli import runtime, terminal


def working_memory(steps: Steps) -> int:
    runtime.set_up()
    return steps.compile()[0].memory_analysis().temp_size_in_bytes


def report(options: Options) -> None:
    recipe = options.recipes_or_usual()[0]
    usual = options.job(recipe)
    rows, length = usual.training.batch_size, usual.feature_lengths["inputs"]
    more, longer = f"BATCH_SIZE = {10 * rows}", f"TASK_FEATURE_LENGTHS = {{'inputs': {4 * length}}}"
    shapes = {
        f"{rows}×{length}": (),
        f"{10 * rows}×{length}": (more,),
        f"{10 * rows}×{length}, {rows} rows at a time": (more, f"MICROBATCH_SIZE = {rows}"),
        f"{rows}×{4 * length}": (longer,),
    }
    steps = {name: Steps(options.job(recipe, *its), options.corpus) for name, its in shapes.items()}
    seconds = timing.in_turns(
        {name: functools.partial(ours, its) for name, its in steps.items()}, min(options.rounds, 3)
    )
    table, first = [], next(iter(steps))
    for name, its in steps.items():
        with timing.own_process() as process:
            memory = process.submit(working_memory, its).result()
        flops = f"{its.flops / steps[first].flops:.1f}×"
        times = timing.speed_up(seconds[first], seconds[name])
        step = f"{1000 * statistics.median(seconds[name]):,.0f}"
        table.append((name, flops, times, step, f"{memory / 2**30:.2f}"))
    terminal.print_table(recipe, ("batch", "FLOPs", "time", "ms a step", "working GiB"), table)
