"""Correction as a kind of task: an example is a tokenised sentence, and its label the mended one.

A reference's "target" has the source and all annotators' corrections.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from isoflop import UserError
from isoflop.contrib.gec.corrector import Corrector, Tagger, taggers_of
from isoflop.contrib.gec.datasets import CorrectionFolder
from isoflop.contrib.gec.edits import plain_text
from isoflop.contrib.gec.edits.alignment import changes_between
from isoflop.contrib.gec.edits.tag_vocabulary import commonest_tags, coverage
from isoflop.contrib.gec.head import NO_TWEAKS, EditTagging, Tweaks
from isoflop.contrib.gec.lines import corrected_lines
from isoflop.contrib.gec.metrics import METRICS
from isoflop.contrib.gec.respelling import respelt
from isoflop.contrib.gec.rows import as_record, tag_counts
from isoflop.extend import stored_name
from isoflop.extend.data import Declaration, Example, Metric, Vocabulary
from isoflop.extend.inference import Checkpoint
from isoflop.extend.kinds import (
    Head,
    HeadContext,
    Kind,
    Predictor,
    Prompt,
    Record,
    Reference,
    TokenStore,
    TunedModel,
    word_fields,
)

logger = logging.getLogger(__name__)

_USUAL_TAGS = 5000


class CorrectionKind(Kind):
    """It reads these settings of the jobs:

    num_tags: how many tags a new head gets, by default 5,000. A later stage keeps the first's.
    tags_from: tasks whose training sets also count in choosing the tags.
    tweaks: how tags become corrections. A checkpoint keeps those that it was tuned with.
    """

    name = "correction"
    longest_answer = 256
    folder = CorrectionFolder

    def record(self, task: Declaration, example: Example, vocabulary: Vocabulary) -> Record:
        words = example.texts[0].split()
        changes = changes_between(words, (example.labels[0] or "").split())
        return word_fields(words, vocabulary) | {"changes": as_record(changes)}

    def head(self, context: HeadContext) -> Head:
        job = context.job
        job.require("num_tags", job.num_tags is None or job.num_tags > 2, "3 or more")
        stores = [context.store, *map(context.open_task, job.tags_from or ())]
        start = Checkpoint.find(job.checkpoint) if job.checkpoint else None
        tags = _tags_for(stores, job.num_tags, start)
        return EditTagging(labels=tags, tweaks=_tweaks(job, NO_TWEAKS), **context.common)

    def read_text(
        self, text: str, reference: Reference, labels: Sequence[str], vocabulary: Vocabulary
    ) -> Any:
        return " ".join(respelt(text, reference["target"]["source"].split(), vocabulary))

    def example_of(self, prompt: Prompt, head: Head) -> Example:
        if not (prompt.example or isinstance(prompt.texts, str)):
            raise prompt.refuse("this model takes one string, not a list.")
        return Example(("".join(prompt.texts),), (None,))

    def head_for(self, job: Any, saved: Head) -> Head:
        assert isinstance(saved, EditTagging)
        return dataclasses.replace(saved, tweaks=_tweaks(job, saved.tweaks))

    def refine(
        self, model: TunedModel, targets: list[Any], predictions: list[Any], batch_size: int
    ) -> list[Any]:
        """A sentence is tagged again and again, so the one pass of tags is not its answer."""
        tagger = Tagger(model.learner, model.params, model.vocabulary)
        sources = [tuple(target["source"].split()) for target in targets]
        corrected = Corrector([tagger], batch_size).correct(sources, tagger.head.tweaks)
        return list(map(" ".join, corrected))

    def predictor(self, job: Any, checkpoints: Sequence[Checkpoint]) -> Predictor:
        taggers = taggers_of(checkpoints)
        tweaks = _tweaks(job, taggers[0].head.tweaks)

        def predict(prompts: Sequence[Prompt]) -> list[Any]:
            """A task's sentences are tokenised. Other text may be plain."""
            correct = functools.partial(Corrector(taggers, job.batch_size).correct, tweaks=tweaks)
            lines = ["".join(prompt.texts) for prompt in prompts]
            tokenised = bool(prompts[0].example) or plain_text.is_tokenised(lines)
            return corrected_lines(lines, correct, tokenised)

        return predict

    def metrics(self, labels: Sequence[str]) -> Mapping[str, Metric]:
        return METRICS

    def trivial_score(
        self, references: Sequence[Reference], score: Callable[[list[Any]], float]
    ) -> float:
        return score([reference["target"]["source"] for reference in references])


def _tweaks(job: Any, otherwise: Tweaks) -> Tweaks:
    job.require("tweaks", isinstance(job.tweaks, Tweaks | None), "a Tweaks")
    return job.tweaks or otherwise


def _tags_for(
    stores: Sequence[TokenStore], size: int | None, start: Checkpoint | None
) -> tuple[str, ...]:
    """Those that `start` has, or else the commonest in `stores`, of which the first is learned."""
    for store in stores:
        if store.about["kind"] != CorrectionKind.name:
            raise UserError(f"FineTuning.tags_from: {store.about['name']} has no corrections.")
    counts = [tag_counts(store["changes"]) for store in stores]
    if start and start.about["objective"]["type"] == stored_name(EditTagging):
        tags = tuple(start.about["objective"]["labels"])
        if size is not None and size < len(tags):
            raise UserError(
                f"{start.folder} has {len(tags):,} tags, and keeps them. Unset FineTuning.num_tags."
            )
    else:
        tags = commonest_tags(counts, size or _USUAL_TAGS)
    if (covered := coverage(tags, counts[0])) < 100:
        logger.warning(
            "%s: the %s tags make %.1f%% of the changes in its training set.",
            stores[0].about["name"], f"{len(tags):,}", covered, extra={"once": True},
        )  # fmt: skip
    return tags
