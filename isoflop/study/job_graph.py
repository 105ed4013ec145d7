"""Keyed jobs that need one another. What became of each is on disk, for any process to read."""

import concurrent.futures
import dataclasses
import logging
import traceback
from collections.abc import Callable, Iterable

from etils import epath

from isoflop import storage
from isoflop.errors import FailedError, UserError, disk_is_full
from isoflop.training.distributed import hosts, stopping

logger = logging.getLogger(__name__)

FOLDER_NAME = "jobs"
FAILURE_NAME = "failure.txt"


@dataclasses.dataclass(frozen=True)
class Job:
    """Work that may run in another process, which lays out the same jobs and finds this by key.

    Attributes:
        key: is known before any job has run. Jobs with one key are one job.
        run: does the work, reading what earlier jobs left on disk. It returns how it went.
        finished: whether the disk shows that nothing is left to do.
        needs: the keys of earlier jobs that must be finished first.
    """

    key: str
    title: str
    run: Callable[[], str]
    finished: Callable[[], bool]
    needs: tuple[str, ...] = ()
    flops: float = 0


class JobGraph:
    """Of the jobs that could start, the one given first does."""

    def __init__(self, folder: epath.Path, jobs: Iterable[Job]) -> None:
        self._folder = folder
        self._jobs: dict[str, Job] = {}
        for job in jobs:
            if not self._jobs.keys() >= set(job.needs):
                raise ValueError(f"{job.title} is listed before a job that it needs.")
            self._jobs.setdefault(job.key, job)

    def __getitem__(self, key: str) -> Job:
        if key not in self._jobs:
            raise UserError(
                f"The study has no job {key}. Its config, data or code may have changed since it "
                "was launched. Launch it again."
            )
        return self._jobs[key]

    def unfinished(self) -> list[Job]:
        keys = hosts.on_first(lambda: [k for k, job in self._jobs.items() if not job.finished()])
        return [self._jobs[key] for key in keys]

    def attempt(self, job: Job) -> str:
        """Runs the job here if it can run, and records a failure. Returns how it went."""
        with stopping.deferred():
            stopping.check()
            if excuse := hosts.on_first(lambda: self.excuse(job)):
                return excuse
            with hosts.sole_writer(self._record(job).parent):
                hosts.on_first(lambda: self.forget_failure(job))
                try:
                    return job.run()
                except Exception as error:
                    if hosts.several() and not _met_by_every_host(error):
                        raise
                    reason = _reason(error)
                    return hosts.on_first(lambda: self.record_failure(job, reason))

    def excuse(self, job: Job) -> str | None:
        """Why the job is not to be run now, if it is not."""
        if job.finished():
            return "nothing is left to do"
        waiting = [self[key].title for key in job.needs if not self[key].finished()]
        return f"not run, for want of {'; '.join(waiting)}" if waiting else None

    def record_failure(self, job: Job, reason: str) -> str:
        """The first line of `reason` is its summary."""
        storage.write_atomically(self._record(job), reason + "\n")
        return f"failed. {reason.splitlines()[0]}"

    def forget_failure(self, job: Job) -> None:
        self._record(job).unlink(missing_ok=True)

    def run(
        self,
        attempt: Callable[[Job], str],
        at_once: int,
        after_each: Callable[[], None],
        halt: Callable[[], None] = stopping.request,
    ) -> None:
        """Attempts each unfinished job after those it needs. `halt` ends attempts early."""
        waiting = {job.key: job for job in self.unfinished()}
        open_, total = set(waiting), len(waiting)
        running: dict[concurrent.futures.Future[str], Job] = {}
        with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
            try:
                while open_:
                    ready = [job for job in waiting.values() if open_.isdisjoint(job.needs)]
                    for job in ready[: at_once - len(running)]:
                        running[pool.submit(attempt, job)] = waiting.pop(job.key)
                    done = next(concurrent.futures.as_completed(running))
                    job, line = running.pop(done), done.result()
                    open_.remove(job.key)
                    logger.info("[%d/%d] %s: %s", total - len(open_), total, job.title, line)
                    hosts.on_first(after_each)
            except BaseException:
                halt()
                raise

    def require_finished(self) -> None:
        if left := self.unfinished():
            lines = hosts.on_first(lambda: [f"  {job.title}: {self._fate(job)}" for job in left])
            raise FailedError(
                f"{len(left)} of the study's {len(self._jobs)} jobs did not finish. The same "
                "command tries them again.\n" + "\n".join(lines)
            )

    def _fate(self, job: Job) -> str:
        if (record := self._record(job)).exists():
            summary, *details = record.read_text().splitlines()
            return summary + (f" (see {record})" if details else "")
        return self.excuse(job) or "it was stopped, killed or never started"

    def _record(self, job: Job) -> epath.Path:
        return self._folder / FOLDER_NAME / job.key / FAILURE_NAME


def _met_by_every_host(error: Exception) -> bool:
    """After an error of one host's own, the others wait for it in the middle of the job."""
    return isinstance(error, UserError) or str(error).startswith("RESOURCE_EXHAUSTED: Out of")


def _reason(error: Exception) -> str:
    if isinstance(error, UserError | FailedError):
        return str(error)
    summary = "The disk is full." if disk_is_full(error) else f"{type(error).__name__}: {error}"
    return f"{summary.splitlines()[0]}\n\n{''.join(traceback.format_exception(error))}"
