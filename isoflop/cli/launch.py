"""isoflop launch"""

import importlib
from typing import Any

from isoflop.cli import compare, main, terminal
from isoflop.cli.progress import ProgressBars
from isoflop.config.gin_flags import GinFlags
from isoflop.launch.workload import Frontend, Workload
from isoflop.training.distributed import stopping

_LAUNCHERS = {
    "local": "isoflop.launch.local",
    "slurm": "isoflop.launch.slurm",
    "tpu": "isoflop.launch.tpu.launcher",
}


@stopping.on_sigterm()
def run(flags: GinFlags, backend: str, doctor: bool, **options: Any) -> None:
    launcher = importlib.import_module(_LAUNCHERS[backend])
    with ProgressBars() as bars:
        frontend = Frontend(terminal.say, compare.show_plan, bars, main.run)
        outcome = launcher.launch(Workload.of(flags, doctor), frontend, **options)
    if outcome:
        compare.show_outcome(outcome)
