import pathlib
import sys
import tarfile

import pytest


@pytest.fixture
def stored(tmp_path, monkeypatch, own_modules):
    """Works in a folder of its own with all that the release stored."""
    with tarfile.open(pathlib.Path(__file__).with_name("stored.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    for task in ("reversals", "questions"):  # Each is added by the module of its name.
        if task in sys.modules:
            sys.modules["seqio"].TaskRegistry.remove(task)
