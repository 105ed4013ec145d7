"""Kills training, preparing and studies at random moments, and watches a long run's memory.

python -m tests.stress kills [COUNT] [--seed N]
python -m tests.stress memory [STEPS]
"""

import argparse
import contextlib
import dataclasses
import multiprocessing
import os
import pathlib
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable

import psutil

from isoflop import storage
from isoflop.cli import main as cli
from tests import made_up, tiny

_MOST_KILLS_A_TRIAL = 3

# Starting from a process that has done the imports saves most of each attempt's time.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["tests.tiny", "isoflop.cli.train", "isoflop.cli.data.prepare", "isoflop.cli.compare"]
)


@dataclasses.dataclass(frozen=True)
class Scenario:
    """`flags` and `result` take the folder to work in. Preparing starts with an empty cache."""

    name: str
    flags: Callable[[pathlib.Path], list[str]]
    result: Callable[[pathlib.Path], object]
    own_cache: bool = False

    def start(self, folder):
        cache = folder / "cache" if self.own_cache else storage.cache_dir()
        process = _PROCESSES.Process(target=_run, args=(self.flags(folder), cache, f"{folder}.log"))
        process.start()
        return process


def _run(flags, cache, log):
    os.setsid()
    os.environ["ISOFLOP_CACHE_DIR"] = str(cache)
    with open(log, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.exit(cli.run(flags))


def scenarios(corpus, data_dir):
    def weights(run):
        return {name: array.tobytes() for name, array in tiny.saved_weights(run).items()}

    def of_run(folder):
        return tiny.logged(folder), weights(folder), sorted(os.listdir(folder / "checkpoints"))

    def of_study(folder):
        names = ("results.csv", "summary.json", "*/*/metrics.jsonl", "*/*/predictions.jsonl")
        files = {f.relative_to(folder): f.read_bytes() for n in names for f in folder.glob(n)}
        return files, {run.name: weights(run) for run in folder.glob("pretrain/*")}

    often = ["--gin.LOG_PERIOD=3", "--gin.CHECKPOINT_PERIOD=10"]
    study = ["--gin.ARMS={'mlm': ['objectives/mlm.gin']}", "--gin.SEEDS=[0]", *often]
    prepare = ["prepare", str(corpus), f"--gin.VOCABULARY_SIZE={made_up.VOCABULARY_SIZE}"]
    return [
        Scenario(
            "training", lambda f: [*tiny.pretrain_flags(corpus, f, steps=150), *often], of_run
        ),
        Scenario(
            "preparing",
            lambda folder: [*prepare, f"--output={folder}/stores"],
            lambda folder: tiny.contents(folder / "stores"),
            own_cache=True,
        ),
        Scenario("a study", lambda f: [*tiny.study_flags(corpus, data_dir, f), *study], of_study),
    ]


def _until_it_writes(scenario, folder):
    """Starts the command, and returns its process once that has changed the folder."""

    def stamps():
        places = [folder, *folder.glob("*"), *folder.glob("cache/*")]
        with contextlib.suppress(FileNotFoundError):
            return [place.stat().st_mtime_ns for place in places]

    before, process = stamps(), scenario.start(folder)
    while stamps() == before and process.is_alive():
        time.sleep(0.005)
    return process


def _finish(process, folder):
    process.join()
    assert process.exitcode == 0, pathlib.Path(f"{folder}.log").read_text()


def kill_at_random(scenario, kills, root, chance):
    """Returns the number of trials. Each is killed up to three times, then run to its end."""
    root.mkdir()
    for name in ("to fill the caches", "unbroken"):
        process = _until_it_writes(scenario, root / name)
        began = time.monotonic()
        _finish(process, root / name)
    seconds, expected = time.monotonic() - began, scenario.result(root / "unbroken")
    assert expected

    trial = 0
    while kills:
        trial += 1
        folder, wanted = root / str(trial), min(kills, chance.randint(1, _MOST_KILLS_A_TRIAL))
        for already in range(wanted):
            process = _until_it_writes(scenario, folder)
            process.join(chance.uniform(0, seconds / (already + 1)))
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
            if process.exitcode != -signal.SIGKILL:
                break  # It ended first, so this is no kill.
            kills -= 1
        else:
            process = scenario.start(folder)
        _finish(process, folder)
        assert scenario.result(folder) == expected, f"{folder} differs from the unbroken result"
    return trial


def resident_memory(corpus, folder, steps):
    """The megabytes in use at each twentieth of a run that saves 100 times and logs 1,000."""
    periods = [f"--gin.LOG_PERIOD={steps // 1000}", f"--gin.CHECKPOINT_PERIOD={steps // 100}"]
    flags = [*tiny.pretrain_flags(corpus, folder, steps=steps), *periods]
    process, found = Scenario("", lambda _: flags, tiny.logged).start(folder), []
    for lines in range(50, 1000, 50):
        log = folder / "metrics.jsonl"
        while process.is_alive() and (not log.exists() or log.read_text().count("\n") < lines):
            time.sleep(0.1)
        found.append(psutil.Process(process.pid).memory_info().rss / 1e6)
    _finish(process, folder)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("kills", "memory"))
    parser.add_argument("count", type=int, nargs="?", help="by default 50 kills, or 100,000 steps")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        root = pathlib.Path(name)
        corpus = made_up.write_corpus(root / "corpus")
        if arguments.what == "memory":
            sizes = resident_memory(corpus, root / "run", arguments.count or 100_000)
            print("MB at each twentieth of the run:", *(f"{size:.0f}" for size in sizes))
            sys.exit(max(sizes[9:]) > 1.02 * max(sizes[:9]))
        chance, count = random.Random(arguments.seed), arguments.count or 50
        for n, scenario in enumerate(scenarios(corpus, made_up.write_benchmarks(root / "data"))):
            if kills := len(range(n, count, 3)):
                trials = kill_at_random(scenario, kills, root / scenario.name, chance)
                print(f"{scenario.name}: {kills} kills in {trials} trials, all equal", flush=True)


if __name__ == "__main__":
    main()
