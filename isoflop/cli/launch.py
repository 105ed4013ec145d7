"""isoflop launch"""

import importlib
from typing import Any

from isoflop.config.gin_flags import GinFlags
from isoflop.launch.workload import Workload
from isoflop.training.distributed import stopping

_LAUNCHERS = {
    "local": "isoflop.launch.local",
    "slurm": "isoflop.launch.slurm",
    "tpu": "isoflop.launch.tpu.launcher",
}


@stopping.on_sigterm()
def run(flags: GinFlags, backend: str, doctor: bool, **options: Any) -> None:
    module = importlib.import_module(_LAUNCHERS[backend])
    module.launch(Workload.of(flags, doctor), **options)
