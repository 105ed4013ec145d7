"""The names that the release made public still mean something."""

import importlib.resources
import pathlib
import pkgutil
import re

import gin
import pytest

from tests.released import uses

NAMES = uses.read_json(pathlib.Path(__file__).with_name("names.json"))
# `isoflop tasks` looks at these, and None was never a value for them.
MACRO_VALUES = {
    "STREAM": False, "VOCABULARY_SIZE": 1024, "VOCABULARY_KIND": "unigram", "RANDOM_SEED": 0,
    "TASK_FEATURE_LENGTHS": {"inputs": 128},
}  # fmt: skip


def test_python_names():
    for name in NAMES["python"]:
        pkgutil.resolve_name(name)


def test_configurables_and_their_fields(isoflop):
    isoflop("tasks")  # Any command that reads gin registers the names.
    try:
        for name, fields in NAMES["configurables"].items():
            gin.parse_config([f"ANY = @{name}()", *(f"{name}.{f} = None" for f in fields.split())])
    finally:
        gin.clear_config()


def test_macros(isoflop):
    isoflop("tasks", *(f"--gin.{name}={MACRO_VALUES.get(name)}" for name in NAMES["macros"]))
    isoflop("tasks", "--gin.NO_SUCH_MACRO=None", status=2)  # So the line above can fail.


def test_packaged_gin_files():
    packaged = importlib.resources.files("isoflop") / "gin"
    assert not [name for name in NAMES["gin_files"] if not (packaged / name).is_file()]


def test_tasks(isoflop):
    assert not set(NAMES["tasks"]) - set(isoflop("tasks").out.split())


@pytest.mark.parametrize("command", NAMES["commands"])
def test_commands_and_their_flags(command, isoflop, capsys):
    with pytest.raises(SystemExit, match="0"):
        isoflop(*command.split()[1:], "--help")
    # Only where the help defines a flag, and not where another flag's text mentions it.
    defined = " ".join(re.findall(r"^  (-\S+(?: \S+)*)", capsys.readouterr().out, re.MULTILINE))
    assert not set(NAMES["commands"][command].split()) - set(re.findall(r"-[\w-]+", defined))
