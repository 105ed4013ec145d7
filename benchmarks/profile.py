"""Where a step's time goes on a CPU, by XLA's own trace."""

import collections
import os
import pathlib
import re
import tempfile

import jax

from benchmarks import timing
from benchmarks.options import Options
from benchmarks.pretraining import Steps
from isoflop.cli import runtime, terminal

_INSTRUCTION = re.compile(r"(?m)^\s*(?:ROOT )?%(\S+) = (?:\(.*?\)|\S+) (\S+?)\((.*)")
KINDS = PROJECTIONS, ATTENTION, SUMS, COPIES, REST = (
    "products with weights", "attention's products", "reductions", "copies", "element-wise",
)  # fmt: skip


def kind_of(name: str, opcode: str, details: str) -> str:
    if opcode == "dot" or (name.startswith("ynn") and "dot_general" in details):
        return (
            ATTENTION if re.search(r"attention/(dot_general|transpose)", details) else PROJECTIONS
        )
    if name.startswith("ynn") or "reduce" in name:
        return SUMS
    return COPIES if re.search("copy|slice|concatenate|wrapped_broadcast", name) else REST


def seconds_by_kind(steps: Steps) -> collections.Counter[str]:
    """On one core: on several, operations overlap and each is charged the others' time too."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    runtime.set_up()
    program, work = steps.compile()
    kinds = {
        name: kind_of(name, opcode, details)
        for name, opcode, details in _INSTRUCTION.findall(program.as_text())
        if opcode not in ("while", "call", "conditional")
    }
    work(1)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            work(1)
        (file,) = pathlib.Path(folder).rglob("*.xplane.pb")
        trace = jax.profiler.ProfileData.from_file(str(file))
    seconds: collections.Counter[str] = collections.Counter()
    for event in (e for plane in trace.planes for line in plane.lines for e in line.events):
        if event.name in kinds:
            seconds[kinds[event.name]] += event.duration_ns / 1e9
    return seconds


def report(options: Options) -> None:
    table = []
    for recipe in options.recipes_or_usual():
        steps = Steps(options.job(recipe), options.corpus)
        with timing.own_process() as process:
            seconds = process.submit(seconds_by_kind, steps).result()
        shares = (f"{seconds[kind] / seconds.total():.0%}" for kind in KINDS)
        rate = steps.flops / (seconds[PROJECTIONS] + seconds[ATTENTION])
        table.append((recipe, *shares, f"{rate:.3g}"))
    terminal.print_table("A step on one core", ("", *KINDS, "FLOP/s in products"), table)
