"""Corrects sentences by tagging them again and again, with one model or several."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from isoflop import UserError
from isoflop.contrib.gec.edits.tags import KEEP, apply_tags
from isoflop.contrib.gec.head import EditTagging, Tweaks
from isoflop.contrib.gec.maxmatch import Words
from isoflop.contrib.gec.metrics import METRICS, Target
from isoflop.contrib.gec.rows import start_place
from isoflop.extend.inference import Checkpoint, Learner, Params, Placement, example_keys, stopping
from isoflop.extend.kinds import Framing, TunedModel, framing_of, padded
from isoflop.objectives import Batch

# Each width costs a compilation, so widths double.
_NARROWEST = 16
_SEARCHED = [step / 10 for step in range(10)]


class Tagger(TunedModel):
    """A model whose head is `EditTagging`."""

    @property
    def head(self) -> EditTagging:
        assert isinstance(self.learner.objective, EditTagging)
        return self.learner.objective

    @functools.cached_property
    def framing(self) -> Framing:
        return framing_of(self.learner.model, self.learner.ids)

    @functools.cached_property
    def room(self) -> int:
        return self.framing.room(self.head.input_length)


def taggers_of(checkpoints: Sequence[Checkpoint]) -> list[Tagger]:
    taggers: list[Tagger] = []
    for checkpoint in checkpoints:
        if not isinstance(head := (learner := checkpoint.learner()).objective, EditTagging):
            raise UserError(
                f"{checkpoint.folder} does not tag errors. runs/finetune_gec_1.gin trains that."
            )
        if taggers and head.labels != taggers[0].head.labels:
            raise UserError(
                f"{checkpoint.folder} and {checkpoints[0].folder} have different tags, so they "
                "cannot vote together. Choose both models' tags from the same data."
            )
        params = checkpoint.restore_params(checkpoint.shapes)
        taggers.append(Tagger(learner, params, checkpoint.vocabulary))
    return taggers


class _Prediction(NamedTuple):
    """For a sentence's start and each word: the best tag but KEEP, and how far it leads KEEP."""

    tag: Int[np.ndarray, " words"]
    lead: Float[np.ndarray, " words"]
    wrong: Float[np.ndarray, " words"]


class Corrector:
    """Taggers with the same tags, whose probabilities are averaged. Their vocabularies may differ.

    It remembers what they made of each sentence, so trying other tweaks costs little.
    """

    def __init__(self, taggers: Sequence[Tagger], batch_size: int) -> None:
        self._placement = Placement.of_params(taggers[0].params)
        self._taggers, self._batch_size = taggers, self._placement.round_up_batch(batch_size)
        self._predictions: dict[Words, _Prediction] = {}
        self._pieces: list[dict[str, list[int]]] = [{} for _ in taggers]

    def correct(self, sentences: Sequence[Words], tweaks: Tweaks) -> list[Words]:
        *_, last = self.passes(sentences, tweaks)
        return last

    def passes(self, sentences: Sequence[Words], tweaks: Tweaks) -> Iterator[list[Words]]:
        """The sentences after each iteration. None goes back to what it has been."""
        history = [[words] for words in sentences]
        changing = [versions for versions in history if versions[0]]
        for _ in range(tweaks.iterations):
            self._predict_new([versions[-1] for versions in changing])
            edited = [(versions, self._edited(versions[-1], tweaks)) for versions in changing]
            changing = []
            for versions, words in edited:
                if words and words not in versions:
                    versions.append(words)
                    changing.append(versions)
            yield [versions[-1] for versions in history]

    def best_tweaks(self, targets: Sequence[Target], iterations: int) -> tuple[Tweaks, float]:
        """Those with the best F0.5 on a grid, and that score. A tie goes to the mildest."""
        sources = [tuple(target["source"].split()) for target in targets]
        tried = [Tweaks(iterations, *pair) for pair in itertools.product(_SEARCHED, _SEARCHED)]
        scores = [
            METRICS["f05"](targets, list(map(" ".join, self.correct(sources, tweaks))))
            for tweaks in tried
        ]
        return tried[int(np.argmax(scores))], max(scores)

    def _edited(self, words: Words, tweaks: Tweaks) -> Words:
        predicted, names = self._predictions[words], self._taggers[0].head.labels
        changed = predicted.lead > tweaks.keep_bias
        if predicted.wrong.max() < tweaks.min_error_probability or not changed.any():
            return words
        tags = [
            names[n] if change else KEEP for n, change in zip(predicted.tag, changed, strict=True)
        ]
        return tuple(apply_tags(words, tags))

    def _predict_new(self, sentences: Sequence[Words]) -> None:
        new = [words for words in dict.fromkeys(sentences) if words not in self._predictions]
        for tagger, pieces in zip(self._taggers, self._pieces, strict=True):
            unseen = list({word for words in new for word in words} - pieces.keys())
            pieces.update(zip(unseen, tagger.vocabulary.encode_words(unseen), strict=True))
        windows = [list(self._windows(words)) for words in new]
        found = self._tagged(list(dict.fromkeys(itertools.chain(*windows))))
        for words, parts in zip(new, windows, strict=True):
            # Only the first window starts the sentence.
            columns = [found[part][:, bool(n) :] for n, part in enumerate(parts)]
            tag, lead, wrong = np.concatenate(columns, axis=1)
            lead[1:][list(map(self._is_unreadable, words))] = -1
            # Beside a cut, a word would pass for a sentence's last or first.
            for cut in itertools.accumulate(map(len, parts[:-1])):
                lead[cut : cut + 2] = -1
            self._predictions[words] = _Prediction(tag.astype(int), lead, wrong)

    def _is_unreadable(self, word: str) -> bool:
        """A word that a model cannot see whole is not for it to change."""
        return any(
            tagger.vocabulary.ids.unk in pieces[word] or len(pieces[word]) > tagger.room
            for tagger, pieces in zip(self._taggers, self._pieces, strict=True)
        )

    def _windows(self, words: Words) -> Iterator[Words]:
        """Runs of words that every model has room for."""
        start = 0
        while start < len(words):
            fitting = []
            for tagger, pieces in zip(self._taggers, self._pieces, strict=True):
                ends = np.cumsum([len(pieces[word]) for word in words[start : start + tagger.room]])
                fitting.append(np.count_nonzero(ends <= tagger.room))
            stop = start + max(int(min(fitting)), 1)
            yield words[start:stop]
            start = stop

    def _tagged(self, windows: list[Words]) -> dict[Words, Float[np.ndarray, "3 words"]]:
        learners = tuple(tagger.learner.with_model(dropout_rate=0) for tagger in self._taggers)
        function = _compiled(learners, self._placement)
        params, first = [tagger.params for tagger in self._taggers], self._pieces[0]
        windows.sort(key=lambda words: sum(len(first[word]) for word in words))
        found: dict[Words, np.ndarray] = {}
        for start in range(0, len(windows), self._batch_size):
            chosen = windows[start : start + self._batch_size]
            rows = [*chosen, *[()] * (self._batch_size - len(chosen))]
            stopping.check()
            batches = list(map(self._placement.put, self._batches(rows)))
            columns = jax.device_get(function(params, batches))
            found |= {words: columns[n, :, : len(words) + 1] for n, words in enumerate(chosen)}
        return found

    def _batches(self, rows: Sequence[Words]) -> list[Mapping[str, np.ndarray]]:
        """One for each model. `places` are the tokens of the start and of each word."""
        encoded = [
            [_row(tagger, [pieces[word] for word in words]) for words in rows]
            for tagger, pieces in zip(self._taggers, self._pieces, strict=True)
        ]
        longest = max(len(tokens) for own in encoded for tokens, _ in own)
        width = max(_NARROWEST, 1 << (longest - 1).bit_length())
        most_words = min(width, *(tagger.room + 1 for tagger in self._taggers))
        return [
            {
                "tokens": padded(
                    [t for t, _ in own], tagger.framing.pad, min(width, tagger.head.input_length)
                ),
                "length": np.array([len(tokens) for tokens, _ in own], np.int32),
                "places": padded([places for _, places in own], 0, most_words),
            }
            for tagger, own in zip(self._taggers, encoded, strict=True)
        ]


def _row(tagger: Tagger, words: Sequence[list[int]]) -> tuple[list[int], list[int]]:
    pieces = np.array(list(itertools.chain(*words))[: tagger.room], int)
    tokens = tagger.framing.join(pieces).tokens
    starts = list(itertools.accumulate(map(len, words), initial=len(tagger.framing.opening)))
    return tokens, [start_place(tagger.framing, len(tokens)), *starts[:-1]]


@functools.lru_cache(maxsize=8)
def _compiled(
    learners: tuple[Learner, ...], placement: Placement
) -> Callable[..., Float[Array, "batch 3 words"]]:
    def probabilities(learner: Learner, params: Params, batch: Batch) -> Any:
        assert isinstance(learner.objective, EditTagging)
        keys = example_keys(jax.random.key(0), np.arange(len(batch["length"])))
        params = placement.with_tables_gathered(params)
        return learner.call(learner.objective.probabilities, params, batch, keys)

    @placement.activations()
    def predict(params: Sequence[Params], batches: Sequence[Batch]) -> Array:
        each = map(probabilities, learners, params, batches)
        wrong, tags = (jnp.mean(jnp.stack(column), axis=0) for column in zip(*each, strict=True))
        keep, others = tags[..., 0], tags[..., 1:]
        return jnp.stack([others.argmax(-1) + 1, others.max(-1) - keep, wrong], axis=1)

    return jax.jit(predict, out_shardings=placement.replicated)
