"""A kind, a task, a metric and a command from outside the package, and the API's boundary."""

import ast
import importlib
import json
import pathlib
import shutil

import pytest

import isoflop as package
from isoflop import extend, objectives, registry
from isoflop.metrics import Metric
from isoflop.tasks.kinds import kind_named
from tests import tiny

SOURCE = pathlib.Path(package.__file__).parent
PUBLIC = (
    "isoflop", "isoflop.models", "isoflop.objectives", "isoflop.extend", "isoflop.extend.data",
    "isoflop.extend.inference", "isoflop.extend.kinds",
)  # fmt: skip


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """Forgets what a test registers."""
    importlib.import_module("isoflop.tasks.built_in")
    registry.import_classes()
    for table in (registry.TASKS, registry.KINDS, registry.SETTINGS, registry.COMMANDS):
        monkeypatch.setattr(table, "_entries", dict(table._entries))
    monkeypatch.setattr(registry, "_METRICS", {k: [*v] for k, v in registry._METRICS.items()})


@pytest.mark.slow
def test_a_kind_from_outside_is_tuned_scored_and_run(own_modules, corpus, tmp_path, isoflop):
    shutil.copy(SOURCE / "examples/new_kind/multi_label.py", tmp_path)
    start = package.pretrain(
        objectives.MaskedLanguageModel(), output=tmp_path / "mlm", steps=2, **tiny.keywords(corpus)
    )
    data = {"modules": ["multi_label"]}
    tuned = package.finetune(
        start, "colours", output=tmp_path / "tuned", steps=200, learning_rate=0.005, dropout_rate=0,
        optimizer=package.AdamW(), group_size=None, **data,
    )  # fmt: skip
    scores = package.evaluate(tuned, "colours", **data)["colours"]
    assert (scores["examples"], scores["exact"]) == (200, 100)
    # An edit to the head must not pass for the same run.
    assert list(tuned.checkpoint.about["provenance"]["code"]) == ["multi_label"]

    (tmp_path / "in.txt").write_text("it is pink red\nit is\n")
    lines = isoflop("infer", tmp_path / "in.txt", f"--checkpoint={tuned.path}").out.splitlines()
    assert [json.loads(line)["prediction"] for line in lines] == [["red", "pink"], []]


def test_an_installed_package_adds_a_command(own_modules, tmp_path, isoflop):
    (tmp_path / "doubling.py").write_text(
        "from isoflop import extend\n"
        "extend.register_command('double', extend.Command(\n"
        "    'Double a number.',\n"
        "    lambda parser: parser.add_argument('number', type=extend.positive),\n"
        "    lambda number: extend.OutputTable('Twice', ['value'], [[str(2 * number)]]),\n"
        "))\n"
    )
    (info := tmp_path / "doubling-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: doubling\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[isoflop.extensions]\ndoubling = doubling\n")
    registry._load_extensions.cache_clear()
    assert isoflop("double", 21).out.split()[-1] == "42"


def test_an_extension_adds_metrics_and_replaces_nothing():
    zero = Metric(lambda targets, predictions: [0])
    extend.register_metrics("classification", {"zero": zero, "accuracy": zero})
    metrics = kind_named("classification").metrics_named(["accuracy", "zero"], ["a", "b"])
    assert [metric(["a"], ["a"]) for metric in metrics.values()] == [100, 0]
    with pytest.raises(package.UserError, match="a task named glue_sst2 already"):
        extend.register_task("glue_sst2", "mine:Sst2")


def private_imports(source, own_package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("isoflop"))
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            if module.startswith(("isoflop", ".")) and not module.startswith(own_package):
                public = importlib.import_module(module).__all__ if module in PUBLIC else ()
                for alias in node.names:
                    if alias.name not in public and f"{module}.{alias.name}" not in PUBLIC:
                        yield f"{module}.{alias.name}"


def test_contrib_imports_only_public_names():
    probe = "from isoflop import storage, UserError\nfrom isoflop.errors import UserError"
    assert len(list(private_imports(probe, "isoflop.contrib.gec"))) == 2
    for folder in ("contrib/gec", "contrib/star", "examples/new_kind"):
        files, own = list((SOURCE / folder).rglob("*.py")), "isoflop." + folder.replace("/", ".")
        assert files
        assert [(f.name, name) for f in files for name in private_imports(f.read_text(), own)] == []
