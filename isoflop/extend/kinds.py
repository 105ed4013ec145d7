"""For extensions: what a kind of task is made of, beside `isoflop.objectives` and `models`."""

from isoflop.data.batching import HostBatch
from isoflop.data.rows.examples import UNLABELLED, ExampleRows, Fields, HeadRows, padded, width_for
from isoflop.data.rows.framing import Framing
from isoflop.data.rows.truncation import split_between_words
from isoflop.data.store import Field, Record, TokenStore
from isoflop.data.token_ids import TokenIds
from isoflop.models.heads import LabelHead
from isoflop.models.layers import States
from isoflop.models.randomness import dropout
from isoflop.objectives.downstream.base import framing_of
from isoflop.objectives.downstream.head import LABEL_HEAD, Head, PooledHead
from isoflop.tasks.kinds.base import (
    HeadContext,
    Kind,
    Predictor,
    Reference,
    TunedModel,
    label_ids,
    text_fields,
    word_fields,
)
from isoflop.tasks.kinds.tagging import Tagging
from isoflop.tasks.prompts import Prompt

__all__ = [
    "LABEL_HEAD", "UNLABELLED", "ExampleRows", "Field", "Fields", "Framing", "Head", "HeadContext",
    "HeadRows", "HostBatch", "Kind", "LabelHead", "PooledHead", "Predictor", "Prompt", "Record",
    "Reference", "States", "Tagging", "TokenIds", "TokenStore", "TunedModel", "dropout",
    "framing_of", "label_ids", "padded", "split_between_words", "text_fields", "width_for",
    "word_fields",
]  # fmt: skip
