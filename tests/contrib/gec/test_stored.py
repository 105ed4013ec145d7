"""What 0.1.0 stored of error correction, when it was part of the core."""

import subprocess
import sys

import pytest

from isoflop import AdamW, Constant, UserError, settings
from isoflop.contrib.gec import Corrections, Tweaks
from isoflop.tasks.catalog import Catalog
from isoflop.training.duration import Duration
from isoflop.training.run import Training
from isoflop.workflows.jobs import FineTuning


@pytest.mark.parametrize(
    ("corrections", "tweaks", "released"),
    [
        (None, None, "5eee1bf89f706fba"),
        (Corrections(), Tweaks(), "5eee1bf89f706fba"),
        (Corrections(only_errorful=True), Tweaks(keep_bias=0.2), "769ba9f73c97f12b"),
    ],
)
def test_settings_hash_as_they_did(corrections, tweaks, released):
    training = Training(
        batch_size=8, duration=Duration(steps=1), optimizer=AdamW(), schedule=Constant(0.1)
    )
    job = FineTuning(
        catalog=Catalog(corrections=corrections), training=training, feature_lengths={"inputs": 16},
        tweaks=tweaks,
    )  # fmt: skip
    assert settings.fingerprint(settings.as_released(job)) == released


def test_settings_of_another_class_are_refused():
    with pytest.raises(UserError, match="corrections must be a Corrections"):
        Catalog(corrections=Tweaks(keep_bias=0.2)).task("gec_jfleg")


@pytest.mark.slow
def test_a_taggers_objective_is_read_back_before_anything_imports_it():
    tweaks = {"type": "Tweaks", "iterations": 5, "keep_bias": 0.2, "min_error_probability": 0.0}
    stored = {
        "type": "EditTagging", "input_length": 16, "method": "finetune",
        "labels": ["$KEEP", "$UNKNOWN"], "tweaks": tweaks,
    }  # fmt: skip
    program = f"from isoflop import settings; print(settings.rebuild({stored}).tweaks.keep_bias)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0.2\n"
