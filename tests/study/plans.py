"""Plans the tiny study from its command-line flags."""

import re

from isoflop.config.gin_flags import GinFlags, split_off_bindings
from isoflop.config.study import resolve_study
from isoflop.study.plan import plan_study
from tests import tiny


def planned(*flags):
    bindings, _ = split_off_bindings(flags)
    study = resolve_study(GinFlags((tiny.STUDY_GIN.partition("=")[2],), (), tuple(bindings)))
    return plan_study(study.design, study.model_dir)


def to_run(output):
    """How many pretraining jobs and read-outs a plan says are left."""
    return tuple(map(int, re.search(r"To run: (\d+) of .*? and (\d+) of", output).groups()))
