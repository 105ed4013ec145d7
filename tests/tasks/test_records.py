import json

import numpy as np
import pytest

from isoflop.data.dataset import Declaration, Example
from isoflop.tasks import records
from tests import made_up

TEXTS = made_up.documents(7)


@pytest.mark.parametrize("prefix", ["", "rate:"])
@pytest.mark.parametrize("pair", [False, True])
@pytest.mark.parametrize("kind", ["classification", "regression"])
@pytest.mark.parametrize("about", [{}, {"id": 3}])
def test_a_batch_gives_each_example_its_own_record(
    vocabulary, monkeypatch, prefix, pair, kind, about
):
    monkeypatch.setattr(records, "_EXAMPLES_AT_ONCE", 3)
    task = Declaration("t", kind, ("1", "2"), prefix, ("a", "b") if pair else ())
    labels = ["2", "1", "1", None, "2", "2", "1"]
    examples = [
        Example((text, text[::-1]) if pair else (text,), (label,), about=about)
        for text, label in zip(TEXTS, labels, strict=True)
    ]

    def tokens(text):
        return vocabulary.encode([text])[0]

    found = records.records_of(task, examples, vocabulary)
    for record, text, label in zip(found, TEXTS, labels, strict=True):
        if kind == "classification":
            number, target = {"1": 0, "2": 1, None: -1}[label], label
        else:
            number, target = np.float32(label or 0).view(np.int32), label and float(label)
        inputs = f"{prefix} a: {text} b: {text[::-1]}" if pair else f"{prefix} {text}"
        # The order of the fields is part of a store's fingerprint.
        assert list(record.items()) == [
            ("first", tokens(text)),
            *[("second", tokens(text[::-1]))] * pair,
            ("labels", [number]),
            ("inputs", tokens(inputs.strip())),
            ("targets", tokens(label or "")),
            ("not_a_target", []),
            ("reference", list(json.dumps({"target": target, **about}).encode())),
        ]
