"""Installs, starts, follows and stops a command on one host of a TPU.

The launcher runs `python3 tpu_host.py VERB ARGUMENT ...` through ssh, with the image's own Python
and before anything is installed. So this uses only the standard library of Python 3.8. gcloud
repeats a command whose connection drops, so every verb is safe to repeat.

    ~/isoflop-launches/
      LABEL/              an unpacked bundle, with this file
      venv-3.N/, tools/   the environment, and uv
      lock, pid           held by the command while it lives; its process id
      attempts/NAME/      about.json, log, `first` on JAX's process 0, and at the end `status`
      latest              a link to the last attempt
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
import pathlib
import signal
import socket
import subprocess
import sys
import time
from typing import Any

HOME = "isoflop-launches"
REPORT = "isoflop-host "  # Starts each line that is meant for the launcher.
FIRST_FILE = "ISOFLOP_FIRST_FILE"  # A variable: the file that process 0 creates.
LOST = 1  # The status of a command that left none, as when its host restarted.

_BUNDLE = pathlib.Path(__file__).absolute().parent
_HOME = _BUNDLE.parent
_HOST = os.environ.get("HOSTNAME") or socket.gethostname()
_SECONDS_BETWEEN_LOOKS = 0.2
_LAST_LINES = 20


def state() -> None:
    """Reports whether a command runs here and, if an attempt started it, what it is."""
    latest, running = _HOME / "latest", _running()
    ours = running and latest.exists() and not (latest / "status").exists()
    _report(running=running, about=_read(latest / "about.json") if ours else None)


def set_up() -> None:
    """Runs the user's script, in their home folder."""
    subprocess.run(["bash", "-e", str(_BUNDLE / "setup.sh")], check=True)
    _report()


def mark(attempt: str) -> None:
    """Leaves a file near the folder to write to, for `check` to count on every host."""
    try:
        (_nearest() / f".isoflop-{attempt}-{_HOST}").touch()
    except OSError as error:
        _report(error=f"{_HOST} cannot write to {_nearest()}: {error.strerror}")
    else:
        _report(error=None)


def check(attempt: str) -> None:
    """Reports how many hosts' marks are seen here, and whether they are on the VM's own disk."""
    nearest = _nearest()
    own = {os.stat(path).st_dev for path in ("/", _HOME, "/dev/shm") if os.path.exists(path)}
    marks = list(nearest.glob(f".isoflop-{attempt}-*"))
    _report(marks=len(marks), own_disk=nearest.stat().st_dev in own)


def unmark(attempt: str) -> None:
    with contextlib.suppress(OSError):  # As in `mark`.
        (_nearest() / f".isoflop-{attempt}-{_HOST}").unlink()
    _report()


def _nearest() -> pathlib.Path:
    """The folder to write to or, before it is made, the folder that it will be made in."""
    folder = pathlib.Path(_read(_BUNDLE / "plan.json")["writes"]).expanduser()
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))


def find_data() -> None:
    """Reports the paths and globs that name nothing here."""
    reads = _read(_BUNDLE / "plan.json")["reads"]
    _report(missing=[p for p in reads if not (os.path.exists(p) or glob.glob(p, recursive=True))])


def install() -> None:
    """The image's Python is too old for JAX, so uv brings the version that the launcher has."""
    python, uv = _read(_BUNDLE / "plan.json")["python"], "tools/bin/uv"
    for command in (
        ["python3", "-m", "pip", "install", "--quiet", "--upgrade", "--target", "tools", "uv"],
        [uv, "venv", "--quiet", "--allow-existing", "--python", python, f"venv-{python}"],
        [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", f"venv-{python}",
         "-r", str(_BUNDLE / "requirements.txt")],
    ):  # fmt: skip
        subprocess.run(command, check=True, cwd=_HOME)
    _report()


def start(attempt: str) -> None:
    """Starts the command in a session of its own, so that it outlives the connection."""
    folder = _HOME / "attempts" / attempt
    if not (folder / "log").exists():
        with open(_HOME / "lock", "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                sys.exit(f"isoflop is already running on {_HOST}.")
            folder.mkdir(parents=True, exist_ok=True)
            arguments = _read(_BUNDLE / "plan.json")["arguments"]
            about = {"attempt": attempt, "bundle": _BUNDLE.name, "arguments": arguments}
            (folder / "about.json").write_text(json.dumps(about))
            (_HOME / "latest").unlink(missing_ok=True)
            (_HOME / "latest").symlink_to(folder.relative_to(_HOME))
            with open(folder / "log", "ab") as log:
                subprocess.Popen(
                    [sys.executable, __file__, "supervise", attempt, str(lock.fileno())],
                    stdin=subprocess.DEVNULL, stdout=log, stderr=log,
                    pass_fds=[lock.fileno()], start_new_session=True,
                )  # fmt: skip
    _report()


def supervise(attempt: str, lock: str) -> None:
    """Runs the command and writes its exit status. Both hold the lock that `start` took."""
    folder, plan = _HOME / "attempts" / attempt, _read(_BUNDLE / "plan.json")
    variables = {**plan["variables"], "PYTHONPATH": str(_BUNDLE), FIRST_FILE: str(folder / "first")}
    python = _HOME / f"venv-{plan['python']}/bin/python"
    command = subprocess.Popen(
        [str(python), "-u", "-m", "isoflop.cli.tpu_task", *plan["arguments"]],
        cwd=_BUNDLE / "work", env={**os.environ, **variables}, pass_fds=[int(lock)],
    )  # fmt: skip
    (_HOME / "pid").write_text(f"{command.pid}\n")
    status = command.wait()
    (_HOME / "pid").unlink()
    (folder / "status.partial").write_text(str(status if status >= 0 else 128 - status))
    (folder / "status.partial").rename(folder / "status")


def follow(attempt: str, shown: str) -> None:
    """Reports process 0's log after `shown` bytes, line by line, and then the exit status."""
    folder, position = _HOME / "attempts" / attempt, int(shown)
    if not (folder / "log").exists():
        _report(status=LOST, last_lines="The command was never started here.")
        return
    with open(folder / "log", "rb") as log:
        ended = False
        while not ended:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            ended = not _alive(attempt)
            log.seek(position)
            for line in log if (folder / "first").exists() else ():
                if line.endswith(b"\n") or ended:
                    position += len(line)
                    _report(line=line.decode(errors="replace").rstrip(), position=position)
        log.seek(max(0, os.path.getsize(log.name) - 2000))
        unseen = [] if (folder / "first").exists() else log.read().splitlines()[-_LAST_LINES:]
    last_lines = b"\n".join(unseen).decode(errors="replace")
    if (folder / "status").exists():
        _report(status=_read(folder / "status"), last_lines=last_lines)
    else:
        _report(status=LOST, last_lines=f"{last_lines}\nThe command is gone, and left no status.")


def stop(attempt: str, seconds: str) -> None:
    """Gives the command a while to end by itself, as long after SIGTERM, and then kills it."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        deadline = time.monotonic() + float(seconds)
        while _alive(attempt) and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        if _alive(attempt):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
                os.kill(_read(_HOME / "pid"), number)
    _report()


def _alive(attempt: str) -> bool:
    latest = _HOME / "latest"
    return latest.resolve().name == attempt and not (latest / "status").exists() and _running()


def _running() -> bool:
    with open(_HOME / "lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _read(file: pathlib.Path) -> Any:
    return json.loads(file.read_text())


def _report(**news: object) -> None:
    """In one write, as all hosts' lines reach the launcher through one pipe."""
    sys.stdout.write(f"{REPORT}{json.dumps({'host': _HOST, **news})}\n")
    sys.stdout.flush()


if __name__ == "__main__":
    try:
        globals()[sys.argv[1]](*sys.argv[2:])
    except subprocess.CalledProcessError as failure:
        sys.exit(f"{_HOST}: {failure}")
