"""The isoflop command as a TPU's hosts run it: JAX's process 0 also says that it is the first."""

import os
import pathlib

from isoflop.cli import main as cli
from isoflop.cli import runtime
from isoflop.launch.tpu import tpu_host
from isoflop.training.distributed import hosts

if __name__ == "__main__":
    runtime.set_up()
    runtime.join_hosts()
    if hosts.is_first():  # The slice's wiring decides which host that is, not gcloud's numbering.
        pathlib.Path(os.environ[tpu_host.FIRST_FILE]).touch()
    cli.main()
