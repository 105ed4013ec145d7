"""Checkpoints as something that corrects sentences, by tagging or by rewriting."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from isoflop import BeamSearch, Greedy, UserError
from isoflop.contrib.gec.corrector import Corrector, taggers_of
from isoflop.contrib.gec.datasets import PREFIX
from isoflop.contrib.gec.lines import Correct
from isoflop.contrib.gec.maxmatch import Words
from isoflop.contrib.gec.respelling import respelt
from isoflop.extend.inference import Catalog, Checkpoint, Inference, TextToText, answerer_for
from isoflop.extend.kinds import Prompt

logger = logging.getLogger(__name__)


def correct_with(
    paths: Sequence[str], batch_size: int, tweaks: Mapping[str, Any], beams: int | None = None
) -> Correct:
    """`tweaks` take the place of the first checkpoint's own."""
    checkpoints = list(map(Checkpoint.find, paths))
    if isinstance(objective := checkpoints[0].learner().objective, TextToText):
        if tweaks:
            raise UserError(f"{paths[0]} rewrites, and --{min(tweaks)} is for a model that tags.")
        return _rewriter(paths, objective, batch_size, beams)
    taggers = taggers_of(checkpoints)
    if beams is not None:
        raise UserError(f"{paths[0]} tags, and --beams is for a model that rewrites.")
    chosen = dataclasses.replace(taggers[0].head.tweaks, **tweaks)
    return lambda sentences: Corrector(taggers, batch_size).correct(sentences, chosen)


def _rewriter(
    paths: Sequence[str], objective: TextToText, batch_size: int, beams: int | None
) -> Correct:
    job = Inference(
        catalog=Catalog(),
        checkpoints=tuple(paths),
        decoding=Greedy() if beams is None else BeamSearch(beams),
        feature_lengths={"inputs": objective.input_length},
        batch_size=batch_size,
    )
    writer = answerer_for(job, None, score=False, special=False)

    def correct(sentences: Sequence[Words]) -> list[Words]:
        asked = list(filter(None, dict.fromkeys(sentences)))
        prompts = [Prompt({}, " ".join([PREFIX, *words]), None, "") for words in asked]
        written = {
            words: tuple(respelt(result["prediction"], words, writer.vocabulary))
            for words, result in zip(asked, writer.answer(prompts, 0), strict=True)
            if not result.keys() & {"tokens_cut", "cut_off"}
        }
        if left := len(asked) - len(written):
            logger.warning("%d sentences were too long to rewrite, and are left as they are.", left)
        return [written.get(words) or words for words in sentences]

    return correct
