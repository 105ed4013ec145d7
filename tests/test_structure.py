"""Rules for the package as a whole that the linters do not check."""

import ast
import collections
import graphlib

import grimp

from tests import tiny


def test_no_class_name_is_defined_twice():
    files = collections.defaultdict(list)
    for file in (tiny.ROOT / "isoflop").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(str(file.relative_to(tiny.ROOT)))
    assert files["Transformer"]
    assert not {name: places for name, places in files.items() if len(places) > 1}


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions count too."""
    graph = grimp.build_graph("isoflop", cache_dir=None)
    imports = {
        name: graph.find_modules_directly_imported_by(name) - {name} for name in graph.modules
    }
    order = list(graphlib.TopologicalSorter(imports).static_order())  # A CycleError names it.
    assert order.index("isoflop.settings") < order.index("isoflop.models.config")
