"""isoflop launch"""

import importlib
from typing import Any

from isoflop.launch.backends.work import Work
from isoflop.launch.gin_flags import GinFlags
from isoflop.training import stopping


@stopping.on_sigterm()
def run(flags: GinFlags, backend: str, doctor: bool, **options: Any) -> None:
    module = importlib.import_module(f"isoflop.launch.backends.{backend}")
    module.launch(Work.of(flags, doctor), **options)
