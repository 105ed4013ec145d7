import pathlib
import sys
import tarfile

import pytest


def forget_tasks():
    """seqio refuses a name twice, and other tests import today's example."""
    for name in ("reversals", "questions"):  # Each is added by the module of its name.
        sys.modules.pop(name, None)
        if seqio := sys.modules.get("seqio"):
            seqio.TaskRegistry.remove(name)


@pytest.fixture
def stored(tmp_path, monkeypatch, own_modules):
    """Works in a folder of its own with all that the release stored."""
    with tarfile.open(pathlib.Path(__file__).with_name("stored.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    forget_tasks()
    yield tmp_path
    forget_tasks()
