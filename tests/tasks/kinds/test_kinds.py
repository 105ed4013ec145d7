"""What holds for every kind of task."""

import ast
import pathlib

import numpy as np
import pytest

import isoflop
from isoflop import registry
from isoflop.objectives.downstream.text_to_text import TextToText
from isoflop.tasks.catalog import Catalog
from isoflop.tasks.kinds.base import HeadContext, kind_named
from isoflop.tasks.sources import open_store
from isoflop.workflows.options import finetuning_job
from tests import tiny

SOURCE = pathlib.Path(isoflop.__file__).parent


def branches_on_a_kind(source):
    """The lines that compare with a kind's name, match it, or have it as a key of a table."""
    names = set(registry.KINDS)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.MatchValue | ast.Dict):
            parts = filter(None, node.keys) if isinstance(node, ast.Dict) else [node]
            found = (inner for part in parts for inner in ast.walk(part))
            if any(isinstance(one, ast.Constant) and one.value in names for one in found):
                yield node.lineno


def test_nothing_outside_a_kind_branches_on_its_name():
    probe = 'kind == "span"\nkind in ("correction", "x")\n{"tagging": 1}\nTask("a", "span")'
    assert list(branches_on_a_kind(probe)) == [1, 2, 3]
    files = [file for file in SOURCE.rglob("*.py") if file.parent != SOURCE / "tasks/kinds"]
    found = [f"{file}:{line}" for file in files for line in branches_on_a_kind(file.read_text())]
    assert found == []


@pytest.mark.parametrize(
    "task", ["glue_mrpc", "glue_stsb", "race", "squad_v1", "ud_pos", "gec_conll14", "wmt_ende"]
)
def test_rows_know_their_lengths_without_being_built(benchmarks, data_dir, vocabulary, task):
    folder = data_dir if task in ("ud_pos", "gec_conll14") else benchmarks
    store = open_store(Catalog(data_dir=str(folder)).task(task), "train", vocabulary)
    kind, objective = kind_named(store.about["kind"]), TextToText(input_length=12, target_length=8)
    if kind.has_head:
        objective = kind.head(HeadContext(store, {"input_length": 12}, finetuning_job(), None))
    rows = objective.rows(store, tiny.BERT, vocabulary.ids).only(np.arange(len(store)) % 3 > 0)
    assert len(rows) > 0
    np.testing.assert_array_equal(rows.lengths(), rows.take(np.arange(len(rows)))["length"])
