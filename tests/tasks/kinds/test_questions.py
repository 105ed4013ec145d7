"""The kinds that answer questions: by pointing at a span, or by choosing."""

import numpy as np
import pytest

from isoflop.data.dataset import Declaration, Example
from isoflop.data.rows.examples import reference_of
from isoflop.metrics.official import squad_words
from isoflop.tasks import preparation, records
from isoflop.tasks.built_in import BUILT_IN
from isoflop.tasks.kinds.multiple_choice import MultipleChoice
from isoflop.tasks.kinds.span import SpanExtraction
from isoflop.tasks.sources import open_store
from isoflop.tasks.text_corpus import Corpus
from tests import tiny


def rows_by_example(rows):
    batch, grouped = rows.take(np.arange(len(rows))), {}
    for place, example in enumerate(rows.example_ids.tolist()):
        grouped.setdefault(example, []).append({name: c[place] for name, c in batch.items()})
    return grouped


@pytest.mark.slow
def test_every_squad_span_decodes_to_its_answer_or_is_counted_as_lost(real):
    corpus = Corpus([str(real / "data/text/c4_en_sample.jsonl.gz")])
    vocabulary = preparation.vocabulary_of([(corpus, 1)], preparation.VocabularyRecipe(4096))
    store = open_store(BUILT_IN["squad_v1"](str(real / "data")), "train", vocabulary)
    head = SpanExtraction(input_length=192)
    rows = head.rows(store, tiny.BERT, vocabulary.ids)
    assert len(rows) > 1.5 * len(store)
    for example, windows in rows_by_example(rows).items():
        reference = reference_of(store, example)
        pointing = [window for window in windows if window["labels"][1]]
        assert bool(pointing) != rows.unlearnable[example]
        for window in pointing:
            first, last = window["labels"]
            pointed = window | {"start": first, "end": last, "score": np.ones(())}
            answer = head.read([pointed], reference, vocabulary)
            assert squad_words(answer) == squad_words(reference["target"][0])
            whole = store["second"][example][slice(*(store["labels"][example] + np.array([0, 1])))]
            assert window["tokens"][first : last + 1].tolist() == whole.tolist()
    assert rows.unlearnable.mean() < 0.01


def test_a_right_choice_in_every_row_does_not_win_a_tie(vocabulary):
    names = [f"choice {n}" for n in range(12)]
    example = Example(("a text", *names), (names[9],), about={"choices": names})
    fields = records.as_fields(
        list(records.records_of(Declaration("t", "multiple_choice"), [example], vocabulary))
    )
    head = MultipleChoice(input_length=24)
    (rows,) = rows_by_example(head.rows(fields, tiny.BERT, vocabulary.ids)).values()
    assert [row["labels"].sum() for row in rows] == [1, 1]
    for best, expected in ((None, 0), (11, 11)):
        answered = [row | {"logits": (row["choices"] == best) * 1.0} for row in rows]
        assert head.read(answered, reference_of(fields, 0), vocabulary) == names[expected]
