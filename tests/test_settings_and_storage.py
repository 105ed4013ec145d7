import concurrent.futures
import dataclasses
import threading

import pytest
from etils import epath

from isoflop import settings, storage
from isoflop.errors import UserError
from isoflop.objectives import SpanCorruption, Spans
from isoflop.training.duration import Duration
from isoflop.training.optimizers import AdamW
from isoflop.training.run import Training
from isoflop.training.schedules import Constant

TRAINING = Training(
    batch_size=8, duration=Duration(steps=1000), optimizer=AdamW(), schedule=Constant(1)
)


def test_spelling_and_logging_are_no_part_of_a_fingerprint():
    respelt = dataclasses.replace(
        TRAINING, duration=Duration(steps=1e3), schedule=Constant(1.0), log_period=7
    )
    reseeded = dataclasses.replace(TRAINING, seed=1)
    assert (
        settings.fingerprint(respelt)
        == settings.fingerprint(TRAINING)
        != settings.fingerprint(reseeded)
    )


def test_a_setting_added_later_leaves_fingerprints_alone():
    before = dataclasses.make_dataclass("Example", [("rate", float)])
    after = dataclasses.make_dataclass("Example", [("rate", float), ("added", bool, False)])
    assert settings.fingerprint(before(0.1)) == settings.fingerprint(after(0.1))
    assert settings.fingerprint(before(0.1)) != settings.fingerprint(after(0.1, added=True))


def test_settings_are_rebuilt_from_their_description():
    for original in (TRAINING, SpanCorruption(0.3, Spans(anywhere=True))):
        assert settings.rebuild(settings.describe(original)) == original
    with pytest.raises(UserError, match=r"os\.system is not defined"):
        settings.rebuild({"type": "os.system"})


@pytest.mark.parametrize("wrong", ["8", 8.5, True, None, float("inf")])
def test_a_wrong_type_names_the_setting(wrong):
    with pytest.raises(UserError, match=r"Training\.batch_size must be a whole number"):
        dataclasses.replace(TRAINING, batch_size=wrong)


def test_of_two_builders_one_builds_and_the_other_waits(tmp_path):
    folder, builds = epath.Path(tmp_path / "store"), []
    building, may_finish = threading.Event(), threading.Event()

    def build(partial):
        builds.append(partial)
        building.set()
        may_finish.wait()
        (partial / "data").write_text("whole")

    with concurrent.futures.ThreadPoolExecutor() as pool:
        first = pool.submit(storage.build_once, folder, build)
        building.wait()
        second = pool.submit(storage.build_once, folder, build)
        done, _ = concurrent.futures.wait([second], timeout=0.3)
        appeared_early = folder.exists()
        may_finish.set()
        assert first.result() == second.result() == folder
    assert (len(builds), done, appeared_early) == (1, set(), False)


def test_what_a_killed_builder_left_is_never_used(tmp_path):
    (tmp_path / ".store.partial").mkdir()
    (tmp_path / ".store.partial/half").write_text("…")
    folder = storage.build_once(epath.Path(tmp_path / "store"), lambda f: (f / "whole").touch())
    assert [file.name for file in folder.iterdir()] == ["whole"]


def test_a_folder_has_one_writer(tmp_path):
    folder = epath.Path(tmp_path)
    with storage.sole_writer(folder), pytest.raises(UserError, match="Another process"):
        storage.sole_writer(folder).__enter__()
