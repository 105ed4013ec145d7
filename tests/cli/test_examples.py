"""The examples, from a folder that is not the checkout."""

import io
import json
import tarfile

from isoflop.config import gin_sources
from isoflop.config.gin_flags import GinFlags
from isoflop.launch.tpu.bundle import Bundle
from isoflop.launch.workload import Workload

STUDY = "examples/new_objective/study.gin"


def test_a_copy_takes_the_packaged_ones_place_and_is_not_overwritten(
    isoflop, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert "shuffled_tokens.gin" in gin_sources.collect(GinFlags((STUDY,)))[-1].text
    isoflop("examples", "--output=examples")
    (tmp_path / STUDY).write_text("SEEDS = [7]")
    assert "was left as it is" in isoflop("examples", "--output=examples", status=2).err
    assert gin_sources.collect(GinFlags((STUDY,)))[-1].text == "SEEDS = [7]"


def test_an_example_reaches_a_tpu_inside_the_package(tmp_path, monkeypatch, own_modules):
    monkeypatch.chdir(tmp_path)
    work = Workload.of(
        GinFlags((STUDY,), bindings=(f"MODEL_DIR = '{tmp_path}/out'",)), as_doctor=False
    )
    with tarfile.open(fileobj=io.BytesIO(Bundle.of(work, None, ()).archive)) as archive:
        assert f"isoflop/{STUDY}" in archive.getnames()
        assert f"--gin_file={STUDY}" in json.load(archive.extractfile("plan.json"))["arguments"]
