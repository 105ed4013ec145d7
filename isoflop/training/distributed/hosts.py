"""Multi-host runs: joining, barriers and broadcasts. All hosts make the same calls, in order."""

import contextlib
import functools
import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, UInt32

from isoflop import storage
from isoflop.errors import FailedError, UserError

T = TypeVar("T")

COUNT, INDEX, COORDINATOR = "ISOFLOP_HOSTS", "ISOFLOP_HOST", "ISOFLOP_COORDINATOR"
DETECTED = "auto"

_LOOPBACK = ("localhost:", "127.", "[::1]:")
_SHUTDOWN_SECONDS = 30
_HEARTBEAT_SECONDS = 5


def environment(index: int, count: int, coordinator: str) -> dict[str, str]:
    """The environment variables that make a process host `index` of `count`."""
    return {INDEX: str(index), COUNT: str(count), COORDINATOR: coordinator} if count > 1 else {}


def join() -> None:
    """Initialises jax.distributed, if the environment names several hosts."""
    if os.environ.get(COUNT, "1") in ("", "1") or jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    options = {} if os.environ[COUNT] == DETECTED else _cluster_options()
    jax.distributed.initialize(shutdown_timeout_seconds=_SHUTDOWN_SECONDS, **options)
    barrier()  # The first collective has a short time limit, so it comes before any slow work.


def _cluster_options() -> dict[str, Any]:
    index, count, address = (os.environ.get(name, "") for name in (INDEX, COUNT, COORDINATOR))
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count) and ":" in address):
        raise UserError(
            f"{COUNT} must be {DETECTED} or a number, with {INDEX} from 0 to below that and "
            f"{COORDINATOR} as HOST:PORT. They are {count!r}, {index!r} and {address!r}."
        )
    os.environ.setdefault("no_grpc_proxy", address.rpartition(":")[0])  # Not by way of a web proxy.
    return {
        "coordinator_address": address,
        "coordinator_bind_address": address if address.startswith(_LOOPBACK) else None,
        "num_processes": int(count),
        "process_id": int(index),
        "cluster_detection_method": "deactivate",
    }


def several() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


def is_first() -> bool:
    return not several() or jax.process_index() == 0


def total(numbers: Sequence[int] | np.ndarray) -> UInt32[Array, " n"] | UInt32[np.ndarray, " n"]:
    """Each number summed over the hosts, modulo 2³². It blocks only when the result is read.

    The training loop calls this at every step. multihost_utils.process_allgather would block there
    until the step has finished, and leave the devices idle while the next is dispatched.
    """
    own = np.asarray(numbers, np.uint32)
    if not several():
        return own
    by_device, add = _adder()
    rows = np.zeros((jax.local_device_count(), len(own)), np.uint32)
    rows[0] = own
    return add(jax.make_array_from_process_local_data(by_device, rows))


def barrier() -> None:
    """Returns once every host has called it."""
    if several():
        multihost_utils.sync_global_devices("isoflop")


def any_host(holds: bool) -> bool:
    """Whether any host passed True."""
    return bool(multihost_utils.process_allgather(np.bool_(holds)).any() if several() else holds)


def share_of(items: Sequence[T]) -> Sequence[T]:
    """This host's part of work that all hosts list alike."""
    return items[jax.process_index() :: jax.process_count()] if several() else items


@contextlib.contextmanager
def at_own_pace() -> Iterator[None]:
    """A block that ends in a barrier with no time limit, for work that may take hours.

    A collective times out, so a thread repeats a short one until every host is done.
    """
    if not several():
        yield
        return
    done = threading.Event()

    def heartbeat() -> None:
        while any_host(not done.wait(_HEARTBEAT_SECONDS)):
            pass

    thread = threading.Thread(target=heartbeat, daemon=True)
    thread.start()
    try:
        yield
    except Exception:  # But a signal to stop waits for no one.
        done.set()
        thread.join()
        raise
    done.set()
    thread.join()


@functools.cache
def _adder() -> tuple[NamedSharding, Callable[[Array], Array]]:
    mesh = Mesh(np.array(jax.devices()), ("devices",))
    add = jax.jit(lambda rows: rows.sum(axis=0), out_shardings=NamedSharding(mesh, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec("devices")), add


def on_first(action: Callable[[], T]) -> T:
    """Runs `action` on the first host. Every host gets its result, as JSON, or raises its error."""
    if not several():
        return action()
    try:
        result = action() if is_first() else None
    except Exception as error:
        _broadcast({"error": str(error), "is_user_error": isinstance(error, UserError)})
        raise
    outcome = _broadcast({"result": result})
    if "error" in outcome:
        raise (UserError if outcome["is_user_error"] else FailedError)(outcome["error"])
    return outcome["result"]


def _broadcast(value: Any) -> Any:
    """Returns the first host's JSON value."""
    message = json.dumps(value).encode()
    length = int(multihost_utils.broadcast_one_to_all(np.uint32(len(message))))
    size = max(4096, 1 << length.bit_length())  # Each size costs a compilation.
    padded = np.frombuffer(message.ljust(size), np.uint8)
    return json.loads(multihost_utils.broadcast_one_to_all(padded).tobytes())


@contextlib.contextmanager
def sole_writer(folder: epath.Path) -> Iterator[None]:
    """Locks the folder, on the first host and on behalf of all."""
    with contextlib.ExitStack() as held:
        on_first(lambda: held.enter_context(storage.sole_writer(folder)))
        yield
