"""What pyproject.toml declares, held against the source and constraints.txt."""

import ast
import importlib.metadata
import shlex
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from isoflop import errors
from tests import tiny

PROJECT = tomllib.loads((tiny.ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def imported_packages():
    for file in (tiny.ROOT / "isoflop").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_package_that_the_source_imports_is_declared():
    lines = [*PROJECT["dependencies"], *(line for name in errors.EXTRAS for line in EXTRAS[name])]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    providers = importlib.metadata.packages_distributions()
    outside = set(imported_packages()) - {"isoflop", *sys.stdlib_module_names}
    assert "jax" in outside
    assert not {
        package
        for package in outside
        if not declared & set(map(canonicalize_name, providers.get(package, [package])))
    }


def test_the_pinned_versions_lie_in_the_declared_ranges():
    pins = list(map(Requirement, (tiny.ROOT / "constraints.txt").read_text().splitlines()))
    lines = [*PROJECT["dependencies"], *(line for extra in EXTRAS.values() for line in extra)]
    for wanted in (Requirement(line) for line in lines if not line.startswith("isoflop")):
        name = canonicalize_name(wanted.name)
        versions = [spec.version for pin in pins if pin.name == name for spec in pin.specifier]
        assert versions, name
        assert all(version in wanted.specifier for version in versions), name


@pytest.mark.parametrize("extra", errors.EXTRAS)
def test_a_missing_extra_names_its_packages_and_this_python(extra):
    with pytest.raises(errors.UserError) as raised:
        errors.require_extra("no_such_module", extra)
    command = shlex.split(str(raised.value).partition("To install it: ")[2])
    assert command == [sys.executable, "-m", "pip", "install", *EXTRAS[extra]]
