import concurrent.futures
import os
import threading

import pytest
from etils import epath

from isoflop import storage
from isoflop.errors import UserError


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


@pytest.mark.parametrize("name", ["/s3/data", "/gs", "/hf/hub/model"])
def test_a_local_folder_named_like_a_scheme_stays_local(name):
    path = storage.path_of(name)
    assert not storage.is_remote(path)
    assert os.path.realpath(path / "file") == f"{name}/file"


@pytest.mark.parametrize(
    ("product", "asks"), [("Google Compute Engine\n", True), ("PowerEdge\n", False), (None, False)]
)
def test_only_googles_machines_ask_for_their_own_credentials(product, asks, monkeypatch, tmp_path):
    if product:
        (tmp_path / "product_name").write_text(product)
    monkeypatch.setattr(storage.buckets, "_PRODUCT_NAME", tmp_path / "product_name")
    monkeypatch.setattr(os, "environ", {})
    storage.avoid_metadata_server()
    assert os.environ == ({} if asks else {"NO_GCE_CHECK": "true"})
