"""A run's metrics.jsonl and its TensorBoard events."""

import json
import time
from collections.abc import Mapping

from etils import epath
from tensorboardX import SummaryWriter

from isoflop import storage

METRICS_NAME = "metrics.jsonl"


class Logs:
    """Opened at `step`, it forgets whatever a killed run logged after that step.

    Speeds go to TensorBoard only, so that metrics.jsonl is the same on every rerun.
    """

    def __init__(self, folder: epath.Path, step: int) -> None:
        self._file = folder / METRICS_NAME
        # A kill can leave the last line without its end.
        lines = self._file.read_text().split("\n")[:-1] if self._file.exists() else []
        kept = [line for line in lines if json.loads(line)["step"] <= step]
        storage.write_atomically(self._file, "".join(f"{line}\n" for line in kept))
        self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)
        self._previous: tuple[float, Mapping[str, float]] | None = None

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        with self._file.open("a") as file:
            file.write(json.dumps({"step": step, **figures}) + "\n")
        now, speeds = time.perf_counter(), {}
        if self._previous:
            then, before = self._previous
            speeds = {
                f"speed/{name}_per_second": (figures[name] - before[name]) / (now - then)
                for name in ("tokens", "flops")
            }
        self._previous = now, figures
        for name, value in {**figures, **speeds}.items():
            self._board.add_scalar(name, value, step)

    def close(self) -> None:
        self._board.close()
