"""The fingerprint of an objective that is defined in a notebook's cell."""

import sys
import types

import pytest

from isoflop.training import user_code

CELL = """
import argparse, dataclasses, pathlib
import flax.linen as nn
import jax
import numpy as np
from isoflop import objectives

SCALE, TABLE, UNUSED = 2.0, np.arange(3), "a"
ARGS = argparse.Namespace(rate=0.25, file=pathlib.Path("one"), squash=np.tanh, mark=object())

@jax.jit
def helper(x, shift=1):
    return [SCALE * y + shift + TABLE for y in x]

class Head(nn.Module):
    width: int = 3

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.width)(x)

@dataclasses.dataclass(frozen=True)
class Mine(objectives.MaskedLanguageModel):
    weight: float = 0.5

    def loss(self, model, batch, random):
        return Head()(helper(batch)) + 7 + ARGS.rate
"""


def fingerprint(cell, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
    exec(cell, vars(main))
    return user_code.fingerprints(main.Mine())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ 7", "+ 8"), ("= 0.5", "= 0.6"), ("2.0", "3.0"), ("arange(3)", "arange(4)"),
        ("shift=1", "shift=2"), ("y + shift", "y - shift"), ("int = 3", "int = 4"),
        ("nn.Dense", "nn.DenseGeneral"), ("0.25", "0.75"), ('"one"', '"two"'), ("tanh", "sin"),
    ],
)  # fmt: skip
def test_an_edit_that_could_change_a_result_changes_it(old, new, monkeypatch):
    assert fingerprint(CELL, monkeypatch) != fingerprint(CELL.replace(old, new), monkeypatch)


def test_running_the_cell_again_or_editing_the_rest_does_not(monkeypatch):
    edited = "\n\n# A comment.\n" + CELL.replace('"a"', '"b"') + "\nBUDGETS = [1e12]\n"
    assert fingerprint(CELL, monkeypatch) == fingerprint(edited, monkeypatch) != {}
