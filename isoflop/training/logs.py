"""A run's metrics.jsonl and its TensorBoard events. Only the first host writes them."""

import collections
import contextlib
import json
import math
import struct
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from isoflop import storage
from isoflop.errors import UserError
from isoflop.training.distributed import hosts


@contextlib.contextmanager
def _without(module: str) -> Iterator[None]:
    hidden = sys.modules.setdefault(module, None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if hidden:
            del sys.modules[module]


with _without("torch"):  # Where it is installed, tensorboardX spends seconds importing it.
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.record_writer import masked_crc32c

METRICS_NAME = "metrics.jsonl"
EVENTS_NAME = "tensorboard"

_SECONDS_BETWEEN_UPLOADS = 30  # A bucket cannot append, so each upload is of the whole file.


class Logs:
    """Writes a run's metrics. Opening it at `step` drops what a killed run logged after that.

    Speeds go to TensorBoard only, so that metrics.jsonl is the same on every rerun.
    """

    def __init__(self, folder: epath.Path, step: int, peak_flops: float | None) -> None:
        self._file, self._peak_flops = folder / METRICS_NAME, peak_flops
        self._events = folder / EVENTS_NAME / f"events.out.tfevents.{time.time():.6f}"
        self._previous: tuple[float, Mapping[str, float]] | None = None
        self._buffered: dict[epath.Path, bytes] = collections.defaultdict(bytes)
        self._delay = _SECONDS_BETWEEN_UPLOADS if storage.is_remote(folder) else 0
        self._flushed = -math.inf
        hosts.on_first(lambda: self._truncate_to(step))

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        if not hosts.is_first():
            return
        self._buffered[self._file] += (json.dumps({"step": step, **figures}) + "\n").encode()
        scalars = {**figures, **self._speeds(figures)}
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        self._record(step=step, summary=Summary(value=values))
        if time.monotonic() - self._flushed >= self._delay:
            self.flush()

    def flush(self) -> None:
        """Writes what is buffered. Call it before a save, so that no checkpoint is ahead of it."""
        if self._buffered:
            storage.require_sole_writer()
        for file in list(self._buffered):
            storage.append(file, self._buffered.pop(file))
        self._flushed = time.monotonic()

    def _truncate_to(self, step: int) -> None:
        # A kill can leave the last line without its end.
        lines = self._file.read_text().split("\n")[:-1] if self._file.exists() else []
        kept = [line for line in lines if line.strip() and self._step_of(line) <= step]
        storage.write_atomically(self._file, "".join(f"{line}\n" for line in kept))
        self._events.parent.mkdir(exist_ok=True)
        self._record(file_version="brain.Event:2")
        self._record(step=step + 1, session_log=SessionLog(status=SessionLog.START))
        self.flush()

    def _step_of(self, line: str) -> int:
        try:
            return int(json.loads(line)["step"])
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"{self._file} has a line that is no step's figures: {line[:80]!r}. Delete that "
                "line to resume."
            ) from None

    def _speeds(self, figures: Mapping[str, float]) -> dict[str, float]:
        now = time.perf_counter()
        previous, self._previous = self._previous, (now, figures)
        if not previous:
            return {}
        then, before = previous
        tokens, flops = ((figures[n] - before[n]) / (now - then) for n in ("tokens", "flops"))
        speeds = {"speed/tokens_per_second": tokens, "speed/flops_per_second": flops}
        return speeds | (
            {"speed/utilisation": flops / self._peak_flops} if self._peak_flops else {}
        )

    def _record(self, **fields: Any) -> None:
        """Queues one event, framed as a TFRecord.

        tensorboardX 2.6's SummaryWriter hangs on a full disk: its thread dies and its queue fills.
        Its RecordWriter takes only a path, and opens a bucket with a client of its own.
        """
        event = Event(wall_time=time.time(), **fields).SerializeToString()
        parts = struct.pack("<Q", len(event)), event
        for part in parts:
            self._buffered[self._events] += part + struct.pack("<I", masked_crc32c(part))
