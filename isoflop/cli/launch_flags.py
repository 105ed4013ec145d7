"""The flags of `isoflop launch`. Like the rest of the command line, this imports nothing heavy."""

import argparse
from collections.abc import Callable

from isoflop.extend import positive


def add_backends(
    launch: argparse.ArgumentParser, add_gin: Callable[[argparse.ArgumentParser], None]
) -> None:
    backends = launch.add_subparsers(dest="backend", required=True, metavar="WHERE")

    def add(name: str, summary: str) -> Callable[..., object]:
        backend = backends.add_parser(name, help=summary, description=summary)
        add_gin(backend)
        backend.add_argument("--dry_run", action="store_true", help="print what would be run")
        backend.add_argument("--doctor", action="store_true", help="run `isoflop doctor` there")
        return backend.add_argument

    flag = add("local", "This machine's free GPUs, or its CPU.")
    flag("--gpus", type=positive, help="for each process; by default 1 in a study, else all")
    flag("--cpu", action="store_true", help="use no accelerator")
    flag(
        "--jobs", type=positive, help="how many of a study's at once; by default as the GPUs allow"
    )
    flag("--hosts", type=positive, default=1, help="processes that train together, as hosts do")

    flag = add("slurm", "A Slurm cluster: one job for a run, job arrays for a study.")
    flag("--partition")
    flag("--hosts", type=positive, default=1, help="nodes for each job (default: 1)")
    flag("--gpus", type=positive, help="on each node")
    flag("--cpus", type=positive, help="on each node")
    flag("--minutes", type=positive, default=240, help="each job's time limit (default: 240)")
    flag("--notice", type=positive, default=120, help="seconds to save in (default: 120)")
    flag("--requeues", type=count, default=20, help="most restarts at the limit (default: 20)")
    flag("--sbatch", action="append", default=[], metavar="NAME=VALUE", help="as in mem=64G")
    flag("--wait", action="store_true", help="wait for the end, and print the last log")

    flag = add("tpu", "Every host of a Cloud TPU VM or pod slice.")
    flag("--name", required=True, help="the TPU's")
    flag("--zone", required=True)
    flag("--project", help="by default gcloud's")
    flag("--create", metavar="TYPE", help="create it unless it exists, as in v5litepod-16")
    flag("--runtime", help="the software version to create it with")
    flag("--spot", action="store_true", help="create it as a Spot VM")
    flag("--restarts", type=count, default=10, help="most after preemption (default: 10)")
    flag("--setup", metavar="SCRIPT", help="a bash script for each host to run first, as to mount")
    flag("--pip", action="append", default=[], metavar="REQUIREMENT", help="install this too")
    flag("--detach", action="store_true", help="return once it has started")


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r}")
    return int(text)
