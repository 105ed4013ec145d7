"""Stops, damage and full disks. The last good state must survive each."""

import errno
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath

from isoflop import storage
from isoflop.cli import main as cli
from isoflop.errors import DivergedError
from isoflop.objectives import MaskedLanguageModel
from isoflop.training import logs
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.training.checkpointing.retention import Retention
from isoflop.training.checkpointing.saving import Saver
from tests import tiny


@pytest.fixture(scope="module")
def flags(corpus):
    periods = ["--gin.LOG_PERIOD=3", "--gin.CHECKPOINT_PERIOD=20"]
    return lambda folder: [*tiny.pretrain_flags(corpus, folder, steps=60), *periods]


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert cli.run([*flags(folder), "--gin.Training.peak_flops=1e12"]) == 0
    return folder


def saved(folder):
    return sorted(os.listdir(folder / "checkpoints"))


def test_sigterm_saves_where_it_is_and_the_run_ends_the_same(
    isoflop, flags, unbroken, tmp_path, monkeypatch
):
    write = logs.Logs.write

    def write_and_signal(self, step, figures):
        write(self, step, figures)
        if step == 21:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(logs.Logs, "write", write_and_signal)
        assert "stopped" in isoflop(*flags(tmp_path), status=143).err
    assert 21 <= Checkpoint.newest(epath.Path(tmp_path)).step < 40
    isoflop(*flags(tmp_path))
    tiny.assert_same_run(tmp_path, unbroken)
    assert saved(tmp_path) == saved(unbroken) == ["40", "60"]


def largest(folder):
    return max((f for f in folder.rglob("*") if f.is_file()), key=lambda f: f.stat().st_size)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "cut": lambda step: os.truncate(largest(step / "params"), 100),
    "flipped": lambda step: flip_a_bit(largest(step / "optimizer")),
    "missing": lambda step: shutil.rmtree(step / "optimizer"),
    "emptied": lambda step: (step / "about/metadata").write_text(""),
    "edited": lambda step: flip_a_bit(step / "about/metadata"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(isoflop, flags, unbroken, tmp_path, kind):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    DAMAGE[kind](folder / "checkpoints/60")
    assert "It is now 60.damaged. Going back to step 40." in isoflop(*flags(folder)).err
    tiny.assert_same_run(folder, unbroken)


def test_with_no_sound_checkpoint_or_a_newer_format_nothing_is_touched(
    isoflop, flags, unbroken, tmp_path
):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    about = folder / "checkpoints/60/about/metadata"
    about.write_text(json.dumps(json.loads(about.read_text()) | {"format_version": 99}))
    assert "format version 99" in isoflop(*flags(folder), status=2).err
    for step in ("40", "60"):
        DAMAGE["emptied"](folder / "checkpoints" / step)
    before = tiny.contents(folder / "checkpoints"), tiny.logged(folder)
    assert "No earlier one is sound" in isoflop(*flags(folder), status=2).err
    assert (tiny.contents(folder / "checkpoints"), tiny.logged(folder)) == before


@pytest.mark.parametrize(
    "fault",
    [
        RuntimeError("RESOURCE_EXHAUSTED: Out of memory"),
        OSError(errno.ESTALE, os.strerror(errno.ESTALE)),
        MemoryError(),
    ],
)
def test_the_machines_fault_is_not_taken_for_damage(
    isoflop, flags, unbroken, tmp_path, monkeypatch, fault
):
    def fail(*_, **__):
        raise fault

    folder = shutil.copytree(unbroken, tmp_path / "run")
    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", fail)
    assert "is left as it is" in isoflop(*flags(folder), status=1).err
    assert saved(folder) == ["40", "60"]


def test_checkpoints_that_were_saved_to_last_outlive_the_setting(isoflop, flags, tmp_path):
    isoflop(*flags(tmp_path), "--gin.KEEP_PERIOD=25")
    isoflop(*flags(tmp_path))
    assert saved(tmp_path) == ["25", "40", "50", "60"]


def test_a_log_that_was_edited_is_read_or_named(isoflop, flags, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    log = folder / "metrics.jsonl"
    log.write_text(log.read_text() + "\n")
    isoflop(*flags(folder))
    tiny.assert_same_run(folder, unbroken)
    log.write_text(log.read_text() + "a note\n")
    assert "metrics.jsonl has a line" in isoflop(*flags(folder), status=2).err


def test_the_layout_is_no_part_of_a_runs_key(isoflop, flags, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    layout = ["--gin.MICROBATCH_SIZE=2", "--gin.RECOMPUTE=everything", "--gin.FSDP_SHARDS=1"]
    isoflop(*flags(folder), *layout)
    assert (folder / "run.json").read_bytes() == (unbroken / "run.json").read_bytes()
    assert "does not divide" in isoflop(*flags(folder), "--gin.TENSOR_SHARDS=3", status=2).err


def test_a_second_process_is_kept_out_of_a_run_folder(isoflop, flags, tmp_path):
    with storage.sole_writer(epath.Path(tmp_path)):
        assert "Another process is writing" in isoflop(*flags(tmp_path), status=2).err


def test_which_checkpoints_are_kept():
    rule = Retention(last_step=95, period=10, max_to_keep=2, keep_period=25)
    assert rule.kept([10, 20, 25, 30, 33, 36, 38]) == {20, 25, 30, 36, 38}
    assert rule.kept([25, 50, 75, 80, 90, 93, 95]) == {25, 50, 75, 90, 95}
    assert [step for step in range(1, 40) if rule.is_due(step)] == [10, 20, 25, 30]


@pytest.fixture
def saver(tmp_path, vocabulary):
    learner = tiny.learner(MaskedLanguageModel())
    with Saver(epath.Path(tmp_path), learner, vocabulary, Retention(last_step=9)) as opened:
        yield opened


def test_a_save_is_written_in_the_background_and_appears_whole(saver, tmp_path, monkeypatch):
    may_finish, finalize = threading.Event(), ocp.CompositeCheckpointHandler.finalize

    def held_up(self, folder):
        assert may_finish.wait(60)
        finalize(self, folder)

    monkeypatch.setattr(ocp.CompositeCheckpointHandler, "finalize", held_up)
    saver.save(1, {"params": {"w": np.ones(3)}}, {})
    assert Checkpoint.newest(epath.Path(tmp_path)) is None
    may_finish.set()
    saver.wait()
    assert saved(tmp_path) == ["1"]


def test_a_disk_that_fills_during_a_save_stops_the_run(isoflop, flags, tmp_path, monkeypatch):
    finalize = ocp.CompositeCheckpointHandler.finalize

    def fail_the_second(self, folder):
        if folder.name.startswith("40"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        finalize(self, folder)

    monkeypatch.setattr(ocp.CompositeCheckpointHandler, "finalize", fail_the_second)
    assert "the disk is full" in isoflop(*flags(tmp_path), "--gin.CHECKPOINTS_KEPT=1", status=1).err
    assert [one.step for one in Checkpoint.all_in(epath.Path(tmp_path))] == [20]


def test_weights_that_are_not_finite_never_replace_good_ones(saver, tmp_path):
    saver.save(1, {"params": {"w": np.ones(3)}}, {})
    with pytest.raises(DivergedError):
        saver.save(2, {"params": {"w": np.array([1, np.inf, 1])}}, {})
    assert saved(tmp_path) == ["1"]


def test_tensorboard_gets_the_loss_and_the_utilisation(unbroken):
    from isoflop.tasks.seqio.tensorflow_imports import tf

    (file,) = (unbroken / "tensorboard").iterdir()
    events = list(tf.compat.v1.train.summary_iterator(str(file)))
    last = {value.tag: value.simple_value for value in events[-1].summary.value}
    assert (events[-1].step, last["loss"]) == (60, pytest.approx(tiny.logged(unbroken)[-1]["loss"]))
    assert last["speed/utilisation"] == pytest.approx(last["speed/flops_per_second"] / 1e12)


@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_spares_its_last_checkpoint(
    isoflop, flags, unbroken, tmp_path
):
    isolated = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("a small disk cannot be mounted here")
    one = sum(
        -(-f.stat().st_size // 4096)
        for f in (unbroken / "checkpoints/60").rglob("*")
        if f.is_file()
    )
    train = shlex.join([sys.executable, "-m", "isoflop", *flags("disk")])
    script = (
        f"mkdir disk; mount -t tmpfs -o size={(one * 3 // 2 + 12) * 4096} none disk; {train}; "
        "status=$?; cp -r disk copy; exit $status"
    )
    ran = subprocess.run(
        [*isolated, "sh", "-c", script],
        cwd=tmp_path, env=os.environ | tiny.FOUND, capture_output=True, text=True, timeout=600,
    )  # fmt: skip
    assert (ran.returncode, "Traceback" in ran.stderr) == (1, False), ran.stderr
    assert "the disk is full" in ran.stderr
    assert saved(tmp_path / "copy") == ["20"]
    isoflop(*flags(tmp_path / "copy"))
    tiny.assert_same_run(tmp_path / "copy", unbroken)
