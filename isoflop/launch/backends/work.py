"""What is launched: the command that a config calls for and, of a study, its jobs."""

import dataclasses
import sys

import jax
from etils import epath

from isoflop import storage
from isoflop.errors import UserError
from isoflop.launch import gin_config, gin_sources, jobs
from isoflop.launch.commands import compare
from isoflop.launch.gin_flags import GinFlags
from isoflop.launch.study_plan import plan_study
from isoflop.launch.study_runner import StudyRunner

PROGRAM = (sys.executable, "-m", "isoflop")


@dataclasses.dataclass(frozen=True)
class Work:
    """`folder` is where the command writes, and `gin_files` are the user's own."""

    command: str
    flags: GinFlags
    folder: epath.Path
    gin_files: tuple[str, ...]

    @classmethod
    def of(cls, flags: GinFlags) -> "Work":
        """Mistakes in gin are found here, before anything waits in a queue."""
        jax.config.update("jax_platforms", "cpu")  # The accelerators are for what is launched.
        sources = gin_sources.collect(flags)
        macros = {macro for source in sources for macro in source.macros}
        files = tuple(source.name for source in sources if source.folder)
        if "ARMS" in macros:
            sources = gin_sources.collect(flags, ["runs/study.gin"])
            study = gin_config.resolve(sources, unneeded=["OBJECTIVE"]).value
            return cls("compare", flags, storage.path_of(study.model_dir), files)
        base = ["runs/eval.gin"] if "EVAL_OUTPUT_DIR" in macros else []
        resolved = gin_config.resolve(gin_sources.collect(flags, base))
        gin_config.check_all_used([resolved])
        if isinstance(job := resolved.value, jobs.TrainingJob):
            return cls("train", flags, storage.path_of(job.model_dir), files)
        if isinstance(job, jobs.Evaluation):
            return cls("eval", flags, storage.path_of(job.output_dir), files)
        raise UserError("Only training, evaluation and studies can be launched.")

    @property
    def is_study(self) -> bool:
        return self.command == "compare"

    def arguments(self, *more: str) -> list[str]:
        return [self.command, *self.flags.arguments(), *more]

    def study(self) -> StudyRunner:
        """Prints the plan, with the data prepared."""
        return compare.planned(plan_study(self.flags))
