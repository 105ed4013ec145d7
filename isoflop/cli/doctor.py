"""isoflop doctor"""

import jax

from isoflop.cli import terminal
from isoflop.config import gin_config, gin_sources
from isoflop.config.gin_flags import GinFlags
from isoflop.errors import FailedError, UserError
from isoflop.training.distributed import stopping
from isoflop.training.doctor import checkup
from isoflop.workflows import jobs


@stopping.on_sigterm()
def run(flags: GinFlags) -> None:
    job = job_of(flags)
    learner = job.learner(job.token_ids())
    findings = checkup.examine(learner, job.training, job.blank_batch(), job.model_dir, _print)
    if failed := [finding.subject for finding in findings if finding.failed]:
        raise FailedError(f"These checks failed: {'; '.join(failed)}.")
    terminal.say("All checks passed.")


def job_of(flags: GinFlags) -> jobs.Pretraining:
    """The user's pretraining, or where they name no model one that suits the devices."""
    sources = gin_sources.collect(flags)
    if {source.name for source in sources} & {"runs/study.gin", "runs/finetune.gin"}:
        raise UserError("Give `isoflop doctor` only MODEL_DIR, or the flags of a pretraining run.")
    named = {m for source in sources if source.rank > gin_sources.Rank.RUN for m in source.macros}
    base, defaults = ["runs/pretrain.gin"], {}
    if "OBJECTIVE" not in named:
        base.append("objectives/span_corruption.gin")
    if not named & {"MODEL", "INITIAL_CHECKPOINT_PATH"}:
        on_cpu = jax.default_backend() == "cpu"
        base.append("models/tiny.gin" if on_cpu else "models/t5_small.gin")
        defaults = {
            "BATCH_SIZE": 32 * jax.device_count(),
            "TASK_FEATURE_LENGTHS": {"inputs": 128 if on_cpu else 512},
        }
    flags = flags.binding(**{name: its for name, its in defaults.items() if name not in named})
    resolved = gin_config.resolve(gin_sources.collect(flags, base), "PRETRAINING")
    gin_config.check_all_used([resolved])
    return resolved.value


def _print(finding: checkup.Finding) -> None:
    verdict, style = ("FAILED: ", "bold red") if finding.failed else ("", None)
    terminal.say(f"{finding.subject}: {verdict}{finding.text.rstrip('.')}.", style)
