"""Several processes that run one program. Every host must make these calls in the same order."""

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
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, UInt32

from isoflop import storage
from isoflop.errors import FailedError, UserError

T = TypeVar("T")

COUNT, INDEX, COORDINATOR = "ISOFLOP_HOSTS", "ISOFLOP_HOST", "ISOFLOP_COORDINATOR"
DETECTED = "auto"

_LOOPBACK = ("localhost:", "127.", "[::1]:")
_SECONDS_TO_PART = 30
_SECONDS_BETWEEN_EXCHANGES = 5


def environment(index: int, count: int, coordinator: str) -> dict[str, str]:
    """The variables that tell one process of several who it is."""
    return {INDEX: str(index), COUNT: str(count), COORDINATOR: coordinator} if count > 1 else {}


def join() -> None:
    """Meets the other hosts, if the environment names any."""
    if os.environ.get(COUNT, "1") in ("", "1") or jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    place = {} if os.environ[COUNT] == DETECTED else _place()
    jax.distributed.initialize(shutdown_timeout_seconds=_SECONDS_TO_PART, **place)
    meet()  # The first exchange has a short time limit, so it comes before any slow work.


def _place() -> dict[str, Any]:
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
    """Each number summed over the hosts, modulo 2³². Only reading it waits for them."""
    own = np.asarray(numbers, np.uint32)
    if not several():
        return own
    by_device, add = _adder()
    rows = np.zeros((jax.local_device_count(), len(own)), np.uint32)
    rows[0] = own
    return add(jax.make_array_from_process_local_data(by_device, rows))


def meet() -> None:
    np.asarray(total([0]))


def any_host(holds: bool) -> bool:
    """Whether it holds on at least one host."""
    return bool(np.asarray(total([holds])).any())


def share_of(items: Sequence[T]) -> Sequence[T]:
    """This host's part of work that all hosts list alike."""
    return items[jax.process_index() :: jax.process_count()] if several() else items


@contextlib.contextmanager
def at_own_pace() -> Iterator[None]:
    """For work without exchanges that may take hours. Hosts leave the block together.

    An exchange has a time limit, so a thread keeps up short ones until every host is done.
    """
    if not several():
        yield
        return
    done = threading.Event()

    def keep_in_touch() -> None:
        while any_host(not done.wait(_SECONDS_BETWEEN_EXCHANGES)):
            pass

    thread = threading.Thread(target=keep_in_touch, daemon=True)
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
    """The first host acts, and all get the result, which must be JSON, or its error."""
    if not several():
        return action()
    if not is_first():
        news = json.loads(_from_first(b""))
        if "error" in news:
            raise (UserError if news["users"] else FailedError)(news["error"])
        return news["result"]
    try:
        result = action()
    except Exception as error:
        news = {"error": str(error), "users": isinstance(error, UserError)}
        _from_first(json.dumps(news).encode())
        raise
    return json.loads(_from_first(json.dumps({"result": result}).encode()))["result"]


def _from_first(message: bytes) -> bytes:
    length = int(np.asarray(total([len(message)]))[0])
    size = max(4096, 1 << length.bit_length())  # Each size costs a compilation.
    words = np.frombuffer(message.ljust(size, b"\0"), np.uint32)
    return np.asarray(total(words)).tobytes()[:length]


@contextlib.contextmanager
def sole_writer(folder: epath.Path) -> Iterator[None]:
    """The first host holds the folder for all of them."""
    with contextlib.ExitStack() as held:
        on_first(lambda: held.enter_context(storage.sole_writer(folder)))
        yield
