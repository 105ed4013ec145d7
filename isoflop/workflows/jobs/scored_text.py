"""Which text of a corpus `eval` scores, given what the checkpoint was trained on."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

from isoflop.data.store import TokenStore
from isoflop.errors import EmptySplitError
from isoflop.tasks.catalog import Catalog
from isoflop.tasks.sources import Source, open_store
from isoflop.tasks.text_corpus import Corpus
from isoflop.training.checkpointing.checkpoints import Checkpoint

logger = logging.getLogger(__name__)


def corpus_record(catalog: Catalog, stores: Iterable[TokenStore]) -> dict[str, Any]:
    """What a checkpoint keeps of how its corpus was read. No key has it."""
    return {
        "columns": catalog.corpus_column,
        "text_documents": catalog.text_documents,
        "files": {k: v for store in stores for k, v in store.about.get("files", {}).items()},
    }


def text_to_score(
    checkpoint: Checkpoint, catalog: Catalog, names: tuple[str, ...] | None, split: str
) -> Source:
    """Reads the corpus as training did. Files that are named singly are scored whole, unless
    training held a part of them out: then only that part is.
    """
    record = checkpoint.about.get("corpus", {"text_documents": "paragraphs"})  # As in 0.1.0.
    if record.get("columns") and not catalog.corpus_column:
        catalog = dataclasses.replace(catalog, corpus_column=(*record["columns"], "text"))
    if catalog.text_documents == "auto":
        catalog = dataclasses.replace(catalog, text_documents=record.get("text_documents", "auto"))
    corpus = catalog.named_or_corpus(None, names)
    if not (isinstance(corpus, Corpus) and corpus.may_be_test_data) or split == "train":
        return corpus
    if split in corpus.splits and not (split == "validation" and corpus.holds_out()):
        return corpus
    trained = record.get("files", {})
    was_shared = [trained[digest] for digest in corpus.digests("train") if digest in trained]
    if split == "validation" and (any(was_shared) or _has_tokens_of(checkpoint, corpus)):
        logger.info("The checkpoint was trained on CORPUS, so only its held-out part is scored.")
        return corpus
    if was_shared:
        logger.warning("The checkpoint was trained on CORPUS, which flatters it.")
    logger.info("All of CORPUS is scored.")
    return corpus.all_as(split)


def _has_tokens_of(checkpoint: Checkpoint, corpus: Corpus) -> bool:
    """This knows a file that was moved or saved again, and needs no record of the files."""
    tokens = checkpoint.about["provenance"].get("data", {}).get("tokens", "")
    with contextlib.suppress(EmptySplitError):
        return open_store(corpus, "train", checkpoint.vocabulary).fingerprint in tokens.split("+")
    return False
