"""Cloud TPU VMs: checks a launch, provides the TPU, and provides it again after a preemption."""

import dataclasses
import logging
import re
import shlex
import time
from collections.abc import Sequence

from isoflop import storage
from isoflop.data.readers import hub
from isoflop.errors import FailedError, UserError, suggest
from isoflop.launch.tpu import gcloud
from isoflop.launch.tpu.bundle import Bundle
from isoflop.launch.tpu.gcloud import Node, Tpu
from isoflop.launch.tpu.tpu_slice import Slice
from isoflop.launch.workload import Frontend, Workload

logger = logging.getLogger(__name__)

_NAME = re.compile(r"([\w.][\w.-]*@)?[a-z][a-z0-9-]*")
# The number in a type's name counts cores. On v4 and v5p, two cores are one device.
_COUNTED_FOR_A_DEVICE = {"v2": 1, "v3": 1, "v4": 2, "v5p": 2, "v5litepod": 1, "v6e": 1}
_MOST_COUNTED_ON_ONE_HOST = 8
_PASSING_STATES = (
    "CREATING", "STARTING", "RESTARTING", "REIMAGING", "REPAIRING", "STOPPING", "DELETING",
    "HIDING", "UNHIDING",
)  # fmt: skip
_SECONDS_BETWEEN_LOOKS = 15
_LOOKS_TO_SETTLE = 120
_LOOKS_FOR_PREEMPTION = 8  # The hosts go down before the TPU's state says why.
_SECONDS_FOR_CAPACITY = 300


@dataclasses.dataclass(frozen=True)
class _Order:
    """How to create the TPU."""

    kind: str
    runtime: str
    spot: bool


def launch(
    workload: Workload,
    frontend: Frontend,
    dry_run: bool,
    name: str,
    zone: str,
    project: str | None,
    create: str | None,
    runtime: str | None,
    spot: bool,
    restarts: int,
    setup: str | None,
    pip: Sequence[str],
    detach: bool,
) -> None:
    if not _NAME.fullmatch(name):
        raise UserError(f"{name!r} is no name of a TPU. Use lower-case letters, digits and -.")
    if bool(create) != bool(runtime) or (spot and not create):
        raise UserError("--create and --runtime go together, and --spot needs them.")
    order = _Order(create, runtime, spot) if create and runtime else None
    mounted = _mounted_paths(workload)
    on_s3 = [path for path in (workload.output, *workload.paths_read()) if path.startswith("s3:")]
    if on_s3 and not setup:
        raise UserError(
            f"A TPU has no credentials for {on_s3[0]}, and none are sent. Name a gs:// path, or "
            "pass a --setup script that writes ~/.aws/credentials."
        )
    if order:
        _require_fit(workload, order.kind)
    bundle, tpu = Bundle.of(workload, setup, pip), Tpu(name, zone, project)
    if order and mounted and not setup:
        logger.warning(
            "A TPU that is newly created has no %s, unless --setup mounts it.", mounted[0]
        )
    frontend.say(f"# The hosts get isoflop{''.join(f', {n!r}' for n in bundle.users_files)}.")
    if dry_run:
        made = [tpu.create(order.kind, order.runtime, spot)] if order else []
        commands = Slice(tpu, workload, bundle, frontend.say).commands()
        frontend.say("\n".join(map(shlex.join, [*made, *commands])))
        return

    tpu = gcloud.logged_in(tpu)
    node = _settled(tpu)
    _check_before_billing(workload, tpu, node, order)
    hosts = Slice(tpu, workload, bundle, frontend.say)
    try:
        _run(hosts, node, order, restarts, detach)
    finally:
        delete = shlex.join(tpu.command("delete", tpu.name))
        frontend.say(f"A TPU is paid for until it is deleted: {delete}")
        if hosts.writes_to_own_disk:
            frontend.say(f"That deletes {workload.output} too, so copy it first.")


def _mounted_paths(workload: Workload) -> list[str]:
    """The paths that are not in a bucket. Refuses relative ones, which the hosts would not find."""
    folder, *read = paths = [workload.output, *workload.paths_read()]
    if "://" not in folder and not folder.startswith(("/", "~/")):
        raise UserError(
            f"{folder} would be another folder on each host, and lost with the TPU. Name a "
            "gs:// path, or the absolute path of a file system that the hosts share."
        )
    if path := next((p for p in read if "://" not in p and not p.startswith("/")), None):
        raise UserError(
            f"Data is not copied to a TPU, and {path!r} is no built-in task. Name a gs:// path, or "
            "an absolute one that the hosts share."
        )
    return [path for path in paths if path.startswith("/")]


def _require_fit(workload: Workload, kind: str) -> None:
    family, _, counted = kind.rpartition("-")
    if family in _COUNTED_FOR_A_DEVICE and counted.isdecimal():
        workload.require_fit(max(1, int(counted) // _COUNTED_FOR_A_DEVICE[family]))


def _check_before_billing(
    workload: Workload, tpu: Tpu, node: Node | None, order: _Order | None
) -> None:
    _require_usable(tpu, node, order)
    if node and node.state == "READY":
        if order and order.kind != node.kind:
            raise UserError(f"{tpu.name} exists as a {node.kind}, and --create says {order.kind}.")
        _require_fit(workload, node.kind)
        several = node.hosts > 1
    else:
        assert order
        for wanted, group, field in (
            (order.kind, "accelerator-types", "type"),
            (order.runtime, "versions", "version"),
        ):
            if wanted not in (offered := tpu.offered(group, field)):
                raise UserError(
                    f"{tpu.zone} offers no {wanted}.{suggest(wanted, offered)} To see what it "
                    f"does: {shlex.join(tpu.command(group, 'list'))}"
                )
        counted = order.kind.rpartition("-")[2]
        several = not counted.isdecimal() or int(counted) > _MOST_COUNTED_ON_ONE_HOST
    if several:
        gcloud.require_agent()

    if name := workload.needs_data_dir():  # This machine's default folders are not the hosts'.
        raise UserError(f"Data is not copied to a TPU. Say where {name} is with DATA_DIR.")
    paths = list(workload.paths_read())
    in_buckets = [path for path in paths if "://" in path and not hub.is_name(path)]
    if all("://" in path for path in paths):
        workload.require_data()
    elif path := next((p for p in in_buckets if not storage.matching(p)), None):
        raise UserError(f"There is nothing at {path}.")
    storage.require_writable(workload.folder)


def _require_usable(tpu: Tpu, node: Node | None, order: _Order | None) -> None:
    """The TPU must be ready, or such that `order` can provide it."""
    if node is None:
        if not order:
            raise UserError(
                f"There is no TPU {tpu.name} in {tpu.zone}. Pass --create and --runtime."
            )
    elif node.state == "PREEMPTED":
        if not (order and order.spot):
            raise UserError(
                f"{tpu.name} was preempted. With --create, --runtime and --spot, it is deleted and "
                "created again."
            )
    elif node.state != "READY":
        remedy = shlex.join(
            tpu.command("start" if node.state == "STOPPED" else "describe", tpu.name)
        )
        raise UserError(f"{tpu.name} is {node.state}, and was left as it is. Run: {remedy}")


def _run(
    hosts: Slice, node: Node | None, order: _Order | None, restarts: int, detach: bool
) -> None:
    """Each preemption costs a restart, and so does each failure to create the TPU again."""
    tpu = hosts.tpu
    for restart in range(restarts + 1):
        try:
            node = _provided(tpu, node, order)
        except FailedError as error:
            if restart in (0, restarts):
                raise
            logger.warning("%s\nThe zone may have no room yet. It will be asked again.", error)
            time.sleep(_SECONDS_FOR_CAPACITY)
            node = _settled(tpu)
            continue
        try:
            hosts.start(node)
            if not detach:
                hosts.follow()
            return
        except FailedError as error:
            if error.status == 2 or not (node.preemptible and (node := _preempted(tpu))):
                raise
        _require_usable(tpu, node, order)
        logger.warning("%s was preempted. Restarts left: %d.", tpu.name, restarts - restart)
    raise FailedError(f"{tpu.name} was preempted, with no restart left. The same command resumes.")


def _provided(tpu: Tpu, node: Node | None, order: _Order | None) -> Node:
    """A TPU that is ready. This is the only place where one is deleted."""
    if node and node.state == "PREEMPTED":
        node = _settled(tpu)  # Another launcher may have replaced it by now.
    _require_usable(tpu, node, order)
    if node and node.state == "READY":
        return node
    assert order
    if node:
        gcloud.run(tpu.command("delete", tpu.name, "--quiet"))
    gcloud.run(tpu.create(order.kind, order.runtime, order.spot))
    if (node := _settled(tpu)) is None or node.state != "READY":
        raise FailedError(f"{tpu.name} was created, but is {node.state if node else 'gone'}.")
    return node


def _settled(tpu: Tpu) -> Node | None:
    """The TPU, once it is in a state that lasts or half an hour has passed."""
    for look in range(_LOOKS_TO_SETTLE):
        if (node := tpu.node()) is None or node.state not in _PASSING_STATES:
            break
        if not look:
            logger.info("%s is %s. Waiting for it.", tpu.name, node.state)
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return node


def _preempted(tpu: Tpu) -> Node | None:
    """The TPU, if a preemption is why its command ended."""
    logger.info("Waiting to see whether %s was preempted.", tpu.name)
    for _ in range(_LOOKS_FOR_PREEMPTION):
        if (node := _settled(tpu)) is None or node.state != "READY":
            break
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return node if node and node.state == "PREEMPTED" else None
