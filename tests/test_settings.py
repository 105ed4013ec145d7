import dataclasses

import pytest

from isoflop import settings
from isoflop.errors import UserError
from isoflop.objectives import SpanCorruption, Spans
from isoflop.training.duration import Duration
from isoflop.training.optimizers import AdamW
from isoflop.training.run import Training
from isoflop.training.schedules import Constant

TRAINING = Training(
    batch_size=8, duration=Duration(steps=1000), optimizer=AdamW(), schedule=Constant(1)
)


def test_spelling_and_logging_are_no_part_of_a_fingerprint():
    respelt = dataclasses.replace(
        TRAINING, duration=Duration(steps=1e3), schedule=Constant(1.0), log_period=7
    )
    reseeded = dataclasses.replace(TRAINING, seed=1)
    assert (
        settings.fingerprint(respelt)
        == settings.fingerprint(TRAINING)
        != settings.fingerprint(reseeded)
    )


def test_a_setting_added_later_leaves_fingerprints_alone():
    before = dataclasses.make_dataclass("Example", [("rate", float)])
    after = dataclasses.make_dataclass("Example", [("rate", float), ("added", bool, False)])
    assert settings.fingerprint(before(0.1)) == settings.fingerprint(after(0.1))
    assert settings.fingerprint(before(0.1)) != settings.fingerprint(after(0.1, added=True))


def test_settings_are_rebuilt_from_their_description():
    for original in (TRAINING, SpanCorruption(0.3, Spans(anywhere=True))):
        assert settings.rebuild(settings.describe(original)) == original
    with pytest.raises(UserError, match=r"os\.system is not defined"):
        settings.rebuild({"type": "os.system"})


@pytest.mark.parametrize("wrong", ["8", 8.5, True, None, float("inf")])
def test_a_wrong_type_names_the_setting(wrong):
    with pytest.raises(UserError, match=r"Training\.batch_size must be a whole number"):
        dataclasses.replace(TRAINING, batch_size=wrong)
