"""What would be NaN is an error."""

import dataclasses

import jax
import numpy as np
import pytest

from isoflop.errors import UserError
from isoflop.evaluation.generation import Ensemble
from isoflop.interop import portable
from isoflop.objectives import CausalLanguageModel
from isoflop.objectives.learner import BACKBONE
from tests import tiny


def test_an_id_outside_the_table_and_a_score_that_is_no_number_are_errors():
    model = dataclasses.replace(tiny.T5, stacks="decoder")
    shapes = portable.shapes_under(CausalLanguageModel(), model, tiny.IDS)[BACKBONE]
    sound = Ensemble((model,), [jax.device_put(tiny.any_weights(shapes))], tiny.IDS, 8)
    assert sound.score([[7, 8]], [[tiny.IDS.size - 1]])[0] < 0
    with pytest.raises(UserError, match="The id 150 is outside"):
        sound.score([[7, 8]], [[tiny.IDS.size]])
    damaged = jax.tree.map(lambda weights: weights * np.nan, sound.backbones)
    with pytest.raises(UserError, match="not a number"):
        dataclasses.replace(sound, backbones=damaged).score([[7, 8]], [[9]])
