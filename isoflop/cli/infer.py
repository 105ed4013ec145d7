"""isoflop infer"""

import dataclasses
import sys
from typing import Any

from isoflop import storage
from isoflop.config import gin_config
from isoflop.config.gin_flags import GinFlags
from isoflop.errors import UserError
from isoflop.workflows import infer, jobs


def run(
    flags: GinFlags, checkpoint: list[str] | None, submission: str | None, **options: Any
) -> None:
    if submission:  # As a default: a SPLIT on the command line comes after it.
        flags = dataclasses.replace(flags, bindings=("SPLIT = 'test'", *flags.bindings))
    job = gin_config.resolve_job(
        flags.binding(CHECKPOINT_PATH=checkpoint), jobs.Inference, "runs/infer.gin",
        "This config does not infer. Use --gin_file=runs/infer.gin alone.",
    ).value  # fmt: skip
    if not submission:
        infer.infer(job, sys.stdin, sys.stdout, **options)
    elif options["file"]:
        raise UserError("Name a file or MIXTURE_OR_TASK_NAME, not both.")
    else:
        infer.write_submission(job, storage.path_of(submission), options["special_tokens"])
