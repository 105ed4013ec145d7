"""isoflop installed outside its checkout. Its dependencies are this environment's."""

import os
import shutil
import subprocess
import sys

import pytest

from tests import tiny


def run(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_runs_a_study(route, corpus, data_dir, tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(
        tiny.ROOT / "isoflop", source / "isoflop", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "setup.py", "README.md", ".gitignore"):
        shutil.copy(tiny.ROOT / name, source)
    if route == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", source)  # By way of an sdist.
        (requirement,) = (source / "dist").glob("*.whl")
    else:
        for step in (
            "init -q",
            "add .",
            "-c user.name=test -c user.email=test@example.invalid commit -qm all",
        ):
            run("git", *step.split(), cwd=source)
        requirement = f"git+{source.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", target, requirement)
    shutil.rmtree(source)

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
    assert run(
        sys.executable, "-c", "import isoflop; print(isoflop.__file__)", **elsewhere
    ).startswith(str(target))
    flags = [
        *tiny.study_flags(corpus, data_dir, "out"),
        "--gin.SEEDS=[0]",
        "--gin.ARMS={'mlm': ['objectives/mlm.gin']}",
    ]
    assert "gain over no pretraining" in run(target / "bin/isoflop", *flags, **elsewhere)
    assert (tmp_path / "out/score_vs_flops.png").exists()
    packaged = {file.relative_to(tiny.ROOT) for file in (tiny.ROOT / "isoflop").rglob("*.gin")}
    assert {file.relative_to(target) for file in target.rglob("*.gin")} == packaged
