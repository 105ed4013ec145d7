"""The examples, from a folder that is not the checkout."""

from isoflop.config import gin_sources
from isoflop.config.gin_flags import GinFlags
from tests import tiny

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


def test_an_example_reaches_a_tpu_inside_the_package(isoflop, tmp_path, monkeypatch, own_modules):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(tiny.ROOT / "examples")  # As in a clone.
    ran = isoflop(
        "launch", "tpu", "--name=pod", "--zone=us-east5-a", "--dry_run", f"--gin_file={STUDY}",
        f"--gin.MODEL_DIR={tmp_path}/out",
    )  # fmt: skip
    assert f"--gin_file={STUDY}" in ran.out
