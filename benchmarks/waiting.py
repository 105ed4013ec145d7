"""The time in which nothing trains: before the first step, and for data."""

import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from unittest import mock

from etils import epath

from benchmarks.configs import job_from
from benchmarks.options import Options
from isoflop.cli import terminal
from isoflop.data.batching import prefetch
from isoflop.training import trainer
from isoflop.workflows.jobs import Pretraining


def seconds_to_first_step(recipe: str, lines: tuple[str, ...], compiled: str) -> float:
    """From the command to the first line of its log. `compiled` is JAX's cache."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable, "-m", "isoflop", "train", f"--gin_file=recipes/{recipe}.gin",
            f"--gin.MODEL_DIR={folder}", "--gin.LOG_PERIOD=1", "--gin.TRAIN_STEPS=2",
            *(f"--gin_bindings={line}" for line in lines),
        ]  # fmt: skip
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": compiled}
        log, started = pathlib.Path(folder, "metrics.jsonl"), time.perf_counter()
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            while not (log.exists() and log.stat().st_size):
                if process.poll():
                    raise SystemExit(process.returncode)
                time.sleep(0.05)
            return time.perf_counter() - started


def share_waiting_for_data(job: Pretraining) -> float:
    """In the trainer's own loop, from the third step on."""
    asked, served = [], []

    def timed(items: Iterator[object]) -> Iterator[object]:
        batches = prefetch(items)
        try:
            while True:
                asked.append(time.perf_counter())
                batch = next(batches)
                served.append(time.perf_counter())
                yield batch
        finally:
            batches.close()

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(trainer, "prefetch", timed):
        trainer.train(job.plan(*job.open_corpus()), epath.Path(folder), save_last=False)
    return (sum(served[2:]) - sum(asked[2:])) / (served[-1] - asked[2])


def report(options: Options) -> None:
    recipe, corpus = options.recipes_or_usual()[0], f"CORPUS = {options.corpus or 'imdb_reviews'!r}"
    tiny = ("runs/pretrain.gin", "models/tiny.gin", "objectives/mlm.gin")
    shape = ("BATCH_SIZE = 16", "TASK_FEATURE_LENGTHS = {'inputs': 32}")
    jobs = {
        recipe: options.job(recipe, corpus, "TRAIN_STEPS = 8"),
        "tiny": job_from(*tiny, lines=(corpus, "TRAIN_STEPS = 500", *shape)),
    }
    table = [
        (f"{name}, waiting for data", f"{share_waiting_for_data(job):.2%}")
        for name, job in jobs.items()
    ]
    with tempfile.TemporaryDirectory() as compiled:
        for state in ("cold", "cached"):
            seconds = seconds_to_first_step(recipe, options.lines(corpus), compiled)
            table.append((f"{recipe}, to the first step, {state}", f"{seconds:.1f} s"))
    terminal.print_table("Waiting", ("", ""), table)
