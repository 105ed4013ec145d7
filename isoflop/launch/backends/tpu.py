"""Cloud TPU VMs, through gcloud. Every host of the slice gets the same code and command."""

import gzip
import hashlib
import importlib.metadata
import io
import os
import pathlib
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator, Mapping

from packaging.requirements import Requirement

import isoflop
from isoflop import storage
from isoflop.errors import FailedError, UserError
from isoflop.launch import terminal
from isoflop.launch.backends.work import Work
from isoflop.training import hosts

_HOME = "isoflop-launches"  # In the home folder of each host.
_NAME = re.compile(r"([\w.][\w.-]*@)?[a-z][a-z0-9-]*")
_SHARED = ("gs://", "/")
# The number in a type's name counts cores. On v4 and v5p, two cores are one device.
_COUNTED_FOR_A_DEVICE = {"v2": 1, "v3": 1, "v4": 2, "v5p": 2, "v5litepod": 1, "v6e": 1}
_KIND = re.compile(rf"({'|'.join(_COUNTED_FOR_A_DEVICE)})-([1-9]\d+|[248])")
_FOLDERS_LEFT_OUT = ("__pycache__", "build", "node_modules")


def launch(
    work: Work,
    dry_run: bool,
    name: str,
    zone: str,
    project: str | None,
    create: str | None,
    runtime: str | None,
    spot: bool,
) -> None:
    if not _NAME.fullmatch(name):
        raise UserError(f"{name!r} is no name of a TPU. Use lower-case letters, digits and -.")
    if bool(create) != bool(runtime) or (spot and not create):
        raise UserError("--create and --runtime go together, and --spot needs them.")
    if not str(work.folder).startswith(_SHARED):
        raise UserError(
            f"{work.folder} would be another folder on each host, and lost with the TPU. Name a "
            "gs:// path, or the absolute path of a file system that the hosts share."
        )
    if path := next((p for p in work.paths_read() if not p.startswith(_SHARED)), None):
        raise UserError(
            f"Data is not copied to a TPU, and {path!r} is no built-in task. Name a gs:// path, or "
            "an absolute one that the hosts share."
        )
    if kind := _KIND.fullmatch(create or ""):
        work.require_fit(int(kind[2]) // _COUNTED_FOR_A_DEVICE[kind[1]])
    files = _files(work)
    archive = _packed(files)
    label = hashlib.sha256(archive).hexdigest()[:16]
    local = storage.cache_dir() / "launches" / f"isoflop-{label}.tar.gz"

    def gcloud(verb: str, *arguments: str) -> list[str]:
        place = [f"--zone={zone}", *([f"--project={project}"] if project else [])]
        return ["gcloud", "compute", "tpus", "tpu-vm", verb, *arguments, *place]

    def everywhere(script: str) -> list[str]:
        return gcloud("ssh", name, "--worker=all", f"--command={script}")

    node = name.rpartition("@")[2]
    made_as = [f"--accelerator-type={create}", f"--version={runtime}", *["--spot"] * spot]
    commands = [
        *([gcloud("create", node, *made_as)] if create else []),
        gcloud("scp", os.path.abspath(local), f"{name}:{local.name}", "--worker=all"),
        everywhere(_install_script(label, local.name)),
        everywhere(_start_script(label, work)),
    ]
    if dry_run:
        terminal.say(f"# {local.name} holds isoflop and {', '.join(_besides_isoflop(files))}.")
        terminal.say("\n".join(map(shlex.join, commands)))
        return
    if not shutil.which("gcloud"):
        raise UserError("There is no gcloud here. Install the Google Cloud CLI, and log in.")
    storage.write_atomically(local, archive)
    delete = shlex.join(gcloud("delete", node))
    for command in commands:
        if status := subprocess.run(command, check=False).returncode:
            raise FailedError(
                f"This ended with status {status}: {shlex.join(command)}\nA TPU is paid for "
                f"until: {delete}"
            )
    follow = gcloud("ssh", name, "--worker=0", f"--command=tail -f {_HOME}/log")
    stop = everywhere(f"kill $(cat {_HOME}/pid)")
    terminal.say(f"Sent. See that it runs: {shlex.join(follow)}")
    terminal.say(f"To save and stop: {shlex.join(stop)}\nThe TPU is paid for until: {delete}")


def _install_script(label: str, archive: str) -> str:
    """The images' own Python may be too old, so uv brings the one that is used here."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return " && ".join([
        f"mkdir -p {_HOME}/{label}",
        f"cd {_HOME}",
        "{ flock -n lock true || { echo 'isoflop is still running on this TPU.'; false; }; }",
        f"tar -xzf ../{archive} -C {label}",
        "python3 -m pip install --quiet --upgrade --target tools uv",
        f"tools/bin/uv venv --quiet --allow-existing --python {python} venv",
        f"tools/bin/uv pip install --quiet --python venv -r {label}/requirements.txt",
    ])  # fmt: skip


def _start_script(label: str, work: Work) -> str:
    """The process outlives the connection, and holds the lock for as long as it lives."""
    command = shlex.join(["../../venv/bin/python", "-m", "isoflop", *work.arguments()])
    return (
        f"cd {_HOME} && exec 9>lock && flock -n 9 && cd {label}/work && "
        f"{{ {hosts.COUNT}={hosts.DETECTED} PYTHONPATH=.. nohup {command} "
        ">>../../log 2>&1 </dev/null & echo $! >../../pid; }"
    )


def _files(work: Work) -> dict[str, bytes]:
    """This isoflop, what it requires, and the gin and Python files under the current folder."""
    package, here = pathlib.Path(isoflop.__file__).parent, pathlib.Path.cwd()
    files = {f"isoflop/{f.relative_to(package)}": f.read_bytes() for f in _walk(package)}
    for file in _walk(here):
        if file.suffix in (".gin", ".py") and not file.is_relative_to(package):
            files[f"work/{file.relative_to(here)}"] = file.read_bytes()
    for name in work.gin_files:
        if "://" not in name and f"work/{os.path.normpath(name)}" not in files:
            raise UserError(
                f"{name} would not reach the TPU. Keep gin files under the current folder, with "
                "the suffix .gin, and name them by relative paths."
            )
    return files | {"requirements.txt": "".join(_requirements()).encode(), "work/.keep": b""}


def _walk(top: pathlib.Path) -> Iterator[pathlib.Path]:
    for parent, folders, names in os.walk(top):
        folders[:] = [
            name
            for name in folders
            if not (name.startswith(".") or name in _FOLDERS_LEFT_OUT)
            and not any(
                pathlib.Path(parent, name, m).exists() for m in ("pyvenv.cfg", "conda-meta")
            )
        ]
        yield from filter(pathlib.Path.is_file, (pathlib.Path(parent, name) for name in names))


def _requirements() -> Iterator[str]:
    """At the versions installed here, so that the TPU runs what was tried."""
    for requirement in map(Requirement, importlib.metadata.requires("isoflop") or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": "quickstart"}):
            extras = "tpu" if requirement.name == "jax" else ",".join(sorted(requirement.extras))
            name = f"{requirement.name}[{extras}]" if extras else requirement.name
            try:
                yield f"{name}=={importlib.metadata.version(requirement.name)}\n"
            except importlib.metadata.PackageNotFoundError:
                yield f"{name}{requirement.specifier}\n"


def _besides_isoflop(files: Mapping[str, bytes]) -> list[str]:
    names = (name.removeprefix("work/") for name in files if not name.startswith("isoflop/"))
    return sorted(repr(name) for name in names if name != ".keep")


def _packed(files: Mapping[str, bytes]) -> bytes:
    """The same files give the same bytes."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in sorted(files.items()):
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return gzip.compress(buffer.getvalue(), mtime=0)
