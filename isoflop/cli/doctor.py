"""isoflop doctor"""

from isoflop.cli import terminal
from isoflop.config.doctor import resolve_doctor
from isoflop.config.gin_flags import GinFlags
from isoflop.errors import FailedError
from isoflop.training.distributed import stopping
from isoflop.training.doctor import checkup


@stopping.on_sigterm()
def run(flags: GinFlags) -> None:
    job = resolve_doctor(flags)
    learner = job.learner(job.token_ids())
    findings = checkup.examine(learner, job.training, job.blank_batch(), job.model_dir, _print)
    if failed := [finding.subject for finding in findings if finding.failed]:
        raise FailedError(f"These checks failed: {'; '.join(failed)}.")
    terminal.say("All checks passed.")


def _print(finding: checkup.Finding) -> None:
    verdict, style = ("FAILED: ", "bold red") if finding.failed else ("", None)
    terminal.say(f"{finding.subject}: {verdict}{finding.text.rstrip('.')}.", style)
