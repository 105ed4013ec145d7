"""One command on all hosts of a TPU that is ready. Each step is a verb of tpu_host.py."""

import logging
import os
import shlex
import time
import uuid
from collections.abc import Callable
from typing import Any

from isoflop import storage
from isoflop.errors import FailedError, Stopped, UserError
from isoflop.launch.tpu import gcloud
from isoflop.launch.tpu.bundle import Bundle
from isoflop.launch.tpu.gcloud import Node, Tpu
from isoflop.launch.tpu.tpu_host import HOME
from isoflop.launch.workload import Workload

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_TRIES = 15
_TRIES = 6  # Together they outlast the minute for which NFS may show a folder's old listing.
_SECONDS_TO_FOLLOW_A_FAILURE = 30
_SECONDS_OF_A_SOUND_CONNECTION = 3600  # Longer than gcloud's own ten tries take to fail.


class EndedError(FailedError):
    """The command on the TPU ended with `status`, which is not 0."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Slice:
    """Starts the workload on the hosts, or finds it running there, and follows it to its end."""

    def __init__(
        self, tpu: Tpu, workload: Workload, bundle: Bundle, say: Callable[[str], None]
    ) -> None:
        self._say = say
        self.tpu, self._workload, self._bundle = tpu, workload, bundle
        self.writes_to_own_disk = False
        self._file = storage.cache_dir() / "launches" / f"isoflop-{bundle.label}.tar.gz"
        self._attempt, self._hosts = "ATTEMPT", 0

    def commands(self) -> list[list[str]]:
        """What `start` and `follow` run when nothing is running yet and all goes well."""
        marks = () if storage.is_remote(self._workload.folder) else ("mark", "check", "unmark")
        return [
            self._copy(),
            self._on_hosts("state"),
            *([self._on_hosts("set_up")] if self._bundle.sets_up else []),
            self._on_hosts("find_data"),
            *(self._on_hosts(verb, self._attempt) for verb in marks),
            self._on_hosts("install"),
            self._on_hosts("start", self._attempt),
            self._on_hosts("follow", self._attempt, 0),
        ]

    def start(self, node: Node) -> None:
        self._hosts = node.hosts
        storage.write_atomically(self._file, self._bundle.archive)
        gcloud.run(self._copy())
        if running := [state["about"] for state in self._ask("state") if state["running"]]:
            self._attach(running)
        else:
            self._attempt = time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + uuid.uuid4().hex[:6]
            if self._bundle.sets_up:
                self._ask("set_up")
            self._require_data()
            if not storage.is_remote(self._workload.folder):
                self._require_folder(node)
            logger.info("Installing on the hosts of %s.", self.tpu.name)
            self._ask("install")
            try:
                self._ask("start", self._attempt)
            except FailedError:
                self._ask("stop", self._attempt, 0)  # Those that did start would wait in vain.
                raise
        self._say("It runs on without this launcher, and the same command follows it again.")
        self._say(f"To save and stop: {self._how_to_stop()}")

    def follow(self) -> None:
        """Shows the log of JAX's process 0 until the command has ended on every host."""
        shown, tries, stopped = 0, 0, False
        ends: dict[str, dict[str, Any]] = {}  # By host, in the order in which they came.
        while len(ends) < self._hosts:
            began = time.monotonic()
            try:
                for report in gcloud.reports(self._on_hosts("follow", self._attempt, shown)):
                    if "status" in report:
                        ends.setdefault(report["host"], report)
                        if report["status"] not in (0, Stopped.STATUS) and not stopped:
                            # A host that lacks a peer may hang, and be paid for.
                            self._ask("stop", self._attempt, _SECONDS_TO_FOLLOW_A_FAILURE)
                            stopped = True
                    elif report["position"] > shown:  # gcloud starts over when it reconnects.
                        self._say(report["line"])
                        shown = report["position"]
                if len(ends) < self._hosts:
                    raise FailedError(f"Only {len(ends)} of {self._hosts} hosts gave a status.")
            except FailedError as error:
                tries = (
                    1 if time.monotonic() - began > _SECONDS_OF_A_SOUND_CONNECTION else tries + 1
                )
                if tries == _TRIES:
                    raise FailedError(
                        f"{error}\nThe run may go on. The same command follows or resumes it."
                    ) from None
                time.sleep(_SECONDS_BETWEEN_TRIES)
        if failed := [end for end in ends.values() if end["status"]]:
            end = next((end for end in failed if end["status"] != Stopped.STATUS), failed[0])
            raise EndedError(
                f"The run ended with status {end['status']} on {end['host']}, whose log is "
                f"{HOME}/latest/log. The same command resumes.\n{end['last_lines']}".strip(),
                end["status"],
            )

    def _attach(self, running: list[dict[str, Any] | None]) -> None:
        about = running[0]
        if not about or about["arguments"] != self._workload.arguments():
            raise UserError(
                f"Another isoflop command is running on {self.tpu.name}. Wait for it, or have it "
                f"save and stop: {self._how_to_stop()}"
            )
        self._attempt = about["attempt"]
        logger.info("This command is already running on %s.", self.tpu.name)
        if about["bundle"] != self._bundle.label:
            logger.warning("It runs your files as they were when it started. They have changed.")

    def _require_data(self) -> None:
        for report in self._ask("find_data"):
            if report["missing"]:
                raise UserError(
                    f"{report['host']} has nothing at {report['missing'][0]}. Name a gs:// path, "
                    "or mount it with --setup."
                )

    def _require_folder(self, node: Node) -> None:
        """The folder must be the same on all hosts, and outlast a preemption."""
        advice = "Name a gs:// path, or mount a shared file system there with --setup."
        try:
            for report in self._ask("mark", self._attempt):
                if report["error"]:
                    raise UserError(f"{report['error']}. {advice}")
            for _ in range(_TRIES):
                checks = self._ask("check", self._attempt)
                if shared := all(check["marks"] == self._hosts for check in checks):
                    break
                time.sleep(_SECONDS_BETWEEN_TRIES)
        finally:
            self._ask("unmark", self._attempt)
        if not shared:
            raise UserError(f"The hosts do not share {self._workload.output}. {advice}")
        own_disk = any(check["own_disk"] for check in checks)
        if own_disk and node.preemptible:
            raise UserError(
                f"{self._workload.output} is on the VM's own disk, which a preemption erases. "
                + advice
            )
        self.writes_to_own_disk = own_disk

    def _ask(self, verb: str, *arguments: object) -> list[dict[str, Any]]:
        """Each host's report."""
        answers = {r["host"]: r for r in gcloud.reports(self._on_hosts(verb, *arguments))}
        if len(answers) != self._hosts:
            raise FailedError(f"{len(answers)} of {self._hosts} hosts answered `{verb}`.")
        return list(answers.values())

    def _how_to_stop(self) -> str:
        kill = f"--command=kill $(cat {HOME}/pid)"
        return shlex.join(self.tpu.command("ssh", self.tpu.login, "--worker=all", kill))

    def _copy(self) -> list[str]:
        return self.tpu.copy(os.path.abspath(self._file), self._file.name)

    def _on_hosts(self, verb: str, *arguments: object) -> list[str]:
        """The user's words are in the bundle, so none of them passes through a shell."""
        folder = f"{HOME}/{self._bundle.label}"
        script = shlex.join(["python3", f"{folder}/tpu_host.py", verb, *map(str, arguments)])
        if verb == "state":  # The first step. A folder that exists may be in use, so it is left.
            script = (
                f"test -d {folder} || {{ mkdir -p {folder}.$$ && tar -xzmf {self._file.name} "
                f"-C {folder}.$$ && mv -T {folder}.$$ {folder}; }} && {script}"
            )
        return self.tpu.everywhere(script)
