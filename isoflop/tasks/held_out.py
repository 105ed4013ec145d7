"""Which training examples are held out, to choose a checkpoint or a learning rate on."""

import hashlib
from collections.abc import Mapping
from typing import Literal

import numpy as np
from jaxtyping import Bool

from isoflop.data.shuffle import shuffled
from isoflop.data.store import TokenStore

Unit = Literal["groups", "rows"]

_SHARE, _MOST = 0.1, 2000


def choose(store: TokenStore, unit: Unit) -> Bool[np.ndarray, " examples"]:
    """Marks about a tenth of a training set, and at most about 2,000 examples."""
    return _rows(len(store))


def identity(held: Mapping[str, Bool[np.ndarray, " examples"]]) -> dict[str, str]:
    """Returns what a run's key says of each task's held-out examples: nothing, if split by row."""
    if all(np.array_equal(marks, _rows(len(marks))) for marks in held.values()):
        return {}
    content = b"".join(marks.tobytes() for marks in held.values())
    return {"held_out": hashlib.sha256(content).hexdigest()[:16]}


def _wanted(examples: int) -> int:
    return min(max(1, round(_SHARE * examples)), _MOST)


def _rows(examples: int) -> Bool[np.ndarray, " examples"]:
    held = np.zeros(examples, bool)
    held[shuffled(np.arange(_wanted(examples)), examples, seed=0)] = True
    return held
