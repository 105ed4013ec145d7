"""Real processes that train together over loopback."""

import itertools
import json
import signal
import time

import pytest

from isoflop.training.distributed import hosts
from tests import tiny
from tests.processes import free_address, start


def pair(flags, *seconds_own):
    address = free_address()
    return [start([*flags, *seconds_own * n], **hosts.environment(n, 2, address)) for n in (0, 1)]


def newest(folder):
    return max((int(f.name) for f in folder.glob("checkpoints/*") if f.name.isdigit()), default=0)


def until_saved(folder, beyond, processes):
    while newest(folder) <= beyond:
        assert [process.poll() for process in processes] == [None, None]
        time.sleep(0.01)


@pytest.mark.slow
def test_two_hosts_lose_one_resume_and_go_on_as_one(isoflop, corpus, tmp_path):
    def flags(folder):
        # Rows are of uneven length, so the count of tokens tells one batch from another.
        uneven = ["--gin.JOIN_DOCUMENTS=False", "--gin.LOG_PERIOD=1", "--gin.CHECKPOINT_PERIOD=10"]
        return [*tiny.pretrain_flags(corpus, folder, steps=120), *uneven]

    folder = tmp_path / "shared"
    sharded = [*flags(folder), "--gin.FSDP_SHARDS=2"]
    first, second = both = pair(sharded)
    until_saved(folder, 0, both)
    second.kill()
    assert (second.wait(), first.wait(300) != 0) == (-signal.SIGKILL, True)

    first, second = both = pair(sharded)
    until_saved(folder, newest(folder), both)
    second.terminate()
    assert (first.wait(300), second.wait(300)) == (143, 143)
    assert newest(folder) == tiny.logged(folder)[-1]["step"] < 120

    isoflop(*flags(folder))
    isoflop(*flags(tmp_path / "unbroken"))
    found, expected = tiny.logged(folder), tiny.logged(tmp_path / "unbroken")
    assert [line["tokens"] for line in found] == [line["tokens"] for line in expected]
    assert len({b["tokens"] - a["tokens"] for a, b in itertools.pairwise(found)}) > 10
    assert [x["loss"] for x in found] == pytest.approx([x["loss"] for x in expected], rel=1e-4)

    score = [f"--gin.CHECKPOINT_PATH={folder}", f"--gin.CORPUS={corpus}", "--gin.BATCH_SIZE=7"]
    isoflop("eval", *score, f"--gin.EVAL_OUTPUT_DIR={tmp_path}/one")
    isoflop("launch", "local", "--hosts=2", *score, f"--gin.EVAL_OUTPUT_DIR={tmp_path}/two")
    (one,), (two,) = (
        json.loads((tmp_path / name / "metrics.json").read_text()).values()
        for name in ("one", "two")
    )
    assert two == tiny.approx_figures(one, rel=1e-5)


@pytest.mark.slow
def test_hosts_with_different_runs_train_nothing(corpus, tmp_path):
    both = pair(tiny.pretrain_flags(corpus, tmp_path / "out"), "--gin.RANDOM_SEED=1")
    assert [process.wait(300) for process in both] == [2, 2]
    assert not list((tmp_path / "out").rglob("*"))


def test_a_host_that_does_not_know_its_place_says_so(isoflop, monkeypatch):
    monkeypatch.setenv("ISOFLOP_HOSTS", "2")
    assert "ISOFLOP_COORDINATOR as HOST:PORT" in isoflop("train", status=2).err
