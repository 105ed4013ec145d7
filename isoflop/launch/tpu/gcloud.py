"""Every call of gcloud: about the account, about one Cloud TPU, and through ssh to its hosts."""

import collections
import dataclasses
import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from typing import Any

from isoflop.errors import FailedError, UserError
from isoflop.launch.tpu.tpu_host import REPORT

_KEY = "~/.ssh/google_compute_engine"  # gcloud's default.
# Without these, ssh would wait for ever on a host that was preempted.
_KEEP_ALIVE = ("-oServerAliveInterval=30", "-oServerAliveCountMax=4")


@dataclasses.dataclass(frozen=True)
class Node:
    """A TPU that exists. `kind` is its accelerator type, as in v5litepod-16."""

    state: str
    kind: str
    hosts: int
    preemptible: bool


@dataclasses.dataclass(frozen=True)
class Tpu:
    """Names a TPU, which need not exist. `login` is NAME or USER@NAME."""

    login: str
    zone: str
    project: str | None

    @property
    def name(self) -> str:
        return self.login.rpartition("@")[2]

    def command(self, *words: str) -> list[str]:
        place = [f"--zone={self.zone}", *([f"--project={self.project}"] if self.project else [])]
        return ["gcloud", "compute", "tpus", "tpu-vm", *words, *place]

    def create(self, kind: str, runtime: str, spot: bool) -> list[str]:
        made_as = [f"--accelerator-type={kind}", f"--version={runtime}", *["--spot"] * spot]
        return self.command("create", self.name, *made_as)

    def copy(self, file: str, target: str) -> list[str]:
        flags = (f"--scp-flag={flag}" for flag in _KEEP_ALIVE)
        return self.command("scp", file, f"{self.login}:{target}", "--worker=all", *flags)

    def everywhere(self, script: str) -> list[str]:
        flags = (f"--ssh-flag={flag}" for flag in _KEEP_ALIVE)
        return self.command("ssh", self.login, "--worker=all", f"--command={script}", *flags)

    def node(self) -> Node | None:
        """By `list`, since `describe` fails alike for a missing TPU and a missing permission."""
        for found in _ask(self.command("list")):
            if found["name"].rpartition("/")[2] == self.name:
                terms = found.get("schedulingConfig", {})
                networks = len(found.get("networkConfigs", ())) or 1  # A host has an end in each.
                return Node(
                    state=found.get("state", "STATE_UNSPECIFIED"),
                    kind=found.get("acceleratorType", "").rpartition("/")[2],
                    hosts=len(found.get("networkEndpoints", ())) // networks,
                    preemptible=bool(terms.get("spot") or terms.get("preemptible")),
                )
        return None

    def offered(self, group: str, field: str) -> list[str]:
        """The zone's "accelerator-types" by "type", or its "versions" by "version"."""
        return [item[field] for item in _ask(self.command(group, "list"))]


def logged_in(tpu: Tpu) -> Tpu:
    """The TPU with its project named, so that a later `gcloud config set` changes nothing."""
    if not shutil.which("gcloud"):
        raise UserError("There is no gcloud here. Install the Google Cloud CLI, and log in.")
    config = _ask(["gcloud", "config", "list"])
    core = config.get("core", {})
    if not (core.get("account") or config.get("auth")):  # A token can stand in for an account.
        raise UserError("gcloud has no account. Run: gcloud auth login")
    if not (project := tpu.project or core.get("project")):
        raise UserError("gcloud has no project. Pass --project, or run: gcloud config set project")
    return dataclasses.replace(tpu, project=project)


def require_agent() -> None:
    """gcloud reaches several hosts at once only with its key in an ssh-agent."""
    key = os.path.expanduser(_KEY)
    if not (shutil.which("ssh-add") and shutil.which("ssh-keygen")):
        raise UserError("There is no ssh-add here. Install OpenSSH's client.")
    made = subprocess.run(["ssh-keygen", "-lf", key], capture_output=True, text=True, check=False)
    if made.returncode:
        raise UserError(f"gcloud has no ssh key. Run: ssh-keygen -f {_KEY} && ssh-add {_KEY}")
    held = subprocess.run(["ssh-add", "-l"], capture_output=True, text=True, check=False)
    if held.returncode == 2:
        raise UserError(f'A pod needs an ssh-agent. Run: eval "$(ssh-agent)" && ssh-add {_KEY}')
    if made.stdout.split()[1] not in held.stdout.split():
        raise UserError(f"A pod needs gcloud's key in the ssh-agent. Run: ssh-add {_KEY}")


def run(command: list[str]) -> None:
    """Leaves the terminal to gcloud, for its progress and its questions."""
    if status := subprocess.run(command, check=False).returncode:
        raise FailedError(f"This ended with status {status}: {shlex.join(command)}")


def reports(command: list[str]) -> Iterator[dict[str, Any]]:
    """What tpu_host.py reports on each host, as it comes. Other output is shown only on failure."""
    other: collections.deque[str] = collections.deque(maxlen=30)
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        text=True, errors="replace",
    ) as process:  # fmt: skip
        assert process.stdout
        try:
            for line in process.stdout:
                try:
                    report = json.loads(line.partition(REPORT)[2])
                except ValueError:
                    other.append(line)
                else:
                    yield report
        except BaseException:
            process.terminate()
            raise
    if process.returncode:
        raise FailedError(f"gcloud's ssh ended with status {process.returncode}:\n{''.join(other)}")


def _ask(command: list[str]) -> Any:
    asked = [*command, "--format=json", "--quiet"]
    answer = subprocess.run(asked, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise UserError(f"`{shlex.join(command)}` failed: {' '.join(answer.stderr.split())}")
    return json.loads(answer.stdout)
