"""What runs on each of Slurm's nodes."""

import dataclasses
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

import submitit

from isoflop.errors import Stopped
from isoflop.training.distributed import hosts, stopping

_FIRST_PORT, _PORTS = 20_000, 10_000  # Below those that Linux hands out by itself.


@dataclasses.dataclass
class SlurmTask(submitit.helpers.Checkpointable):
    """An isoflop command. Given notice of the time limit or of preemption, it saves and queues."""

    run_command: Callable[[Sequence[str]], int]
    arguments: Sequence[str]

    def __call__(self) -> None:
        place = submitit.JobEnvironment()
        port = _FIRST_PORT + int(place.raw_job_id) % _PORTS
        coordinator = f"{place.hostnames[0]}:{port}"
        os.environ.update(hosts.environment(place.global_rank, place.num_tasks, coordinator))
        if place.num_tasks > place.num_nodes:
            os.environ.setdefault("JAX_LOCAL_DEVICE_IDS", str(place.local_rank))
        notices = []

        def take_notice(number: int, _: object) -> None:
            notices.append(number)
            stopping.request()

        # submitit's own handler would requeue at once, with nothing saved.
        requeue: Any = signal.signal(signal.Signals[f"SIG{place.USR_SIG}"], take_notice)
        status = self.run_command(self.arguments)
        if status == Stopped.STATUS and place.global_rank > 0:
            return  # To fail would end the first task before it has requeued them all.
        if status == Stopped.STATUS and notices:
            requeue(notices[0])
        if status:
            sys.exit(status)
