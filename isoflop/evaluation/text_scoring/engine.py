"""Scores texts, each given its context, by any objective that has a scorer."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Int

from isoflop.data.rows.boundaries import boundaries_of
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import DivergedError, UserError
from isoflop.evaluation.text_scoring import batches
from isoflop.evaluation.text_scoring.copies import Copies, Ids
from isoflop.evaluation.text_scoring.results import TextScores
from isoflop.objectives.base import Objective, PretrainingObjective
from isoflop.objectives.learner import Learner, Params
from isoflop.objectives.mixtures import input_length_for
from isoflop.objectives.scorers import Scorer
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.training.distributed import stopping

_RIVALS = 15


@dataclasses.dataclass(frozen=True, eq=False)
class ScoringEngine:
    """Scores texts with one model's weights. Engines of one shape share their compiled programs.

        engine = ScoringEngine.of(checkpoint, params)
        engine.score([("", "The cook left."), ("The cook salted the", " soup")]).scores

    Attributes:
        max_length: the longest input that the model is given, special tokens included.
        scorer_name: one of the objective's `scorers`. By default, the first that it can use.
        seed: for scorers that draw at random.
        batch_size: rows in a batch. By default it follows from their length.
        stops: a request to stop raises Stopped. If False, that is left to the caller.
        alike: about how many engines share its compiled programs, which then repay more shapes.
    """

    learner: Learner
    params: Params
    vocabulary: Vocabulary
    max_length: int
    scorer_name: str | None = None
    seed: int = 0
    batch_size: int | None = None
    stops: bool = True
    alike: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**31:
            raise UserError(f"A seed is from 0 to 2³¹ − 1, not {self.seed}.")

    @classmethod
    def of(cls, checkpoint: Checkpoint, params: Params | None = None) -> "ScoringEngine":
        """Returns an engine for rows as long as the checkpoint was trained on.

        Raises UserError if it cannot score text. `dataclasses.replace` sets the other fields.
        """
        scorer_of((learner := checkpoint.learner()).objective)
        params = params or checkpoint.restore_params(checkpoint.shapes)
        return cls(learner, params, checkpoint.vocabulary, trained_length(checkpoint))

    @functools.cached_property
    def scorer(self) -> Scorer:
        has_words = self.vocabulary.pieces.marks_word_starts
        return scorer_of(self.learner.objective, self.scorer_name, self.params.keys(), has_words)

    @functools.cached_property
    def room(self) -> int:
        """How many tokens of context and text fit in a row."""
        model, length = self.learner.model, self.max_length
        if model.positions == "learned":
            shared = self.scorer.rewrites and model.stacks != "encoder_decoder"
            length = min(length, model.max_positions // (1 + shared))
        if (room := length - self.scorer.added) < 2:
            raise UserError(f"A max_length of {length} leaves no room for text.")
        return room

    def score(
        self, requests: Sequence[tuple[str, str]], *, bos: bool = True, greedy: bool = False
    ) -> TextScores:
        """Scores each text after its context, which may be empty. No space is put between them.

        Args:
            requests: pairs of a context and a text. Names such as "[MASK]" are plain text.
            bos: a causal model reads a start token first. If False, it does so only where there is
                no context, as in lm-evaluation-harness.
            greedy: also find whether every token of a text is the likeliest in its place.
        """
        return self.score_ids(encode_requests(self.vocabulary, requests), bos=bos, greedy=greedy)

    def score_ids(
        self, requests: Sequence[tuple[Ids, Ids]], *, bos: bool = True, greedy: bool = False
    ) -> TextScores:
        """Like `score`, for contexts and texts that are tokenised already."""
        tokens = np.array([len(text) for _, text in requests], np.int64)
        cut = np.array([len(t) and len(c) + len(t) > self.room for c, t in requests], bool)
        scores, is_top, flops = np.zeros(len(requests)), np.ones(len(requests), bool), 0
        has_argmax = True
        in_passing = greedy and self.scorer.hides not in ("token", "random")
        for copies, (rows, targets, found, cost) in self._run(requests, bos, in_passing):
            counted = np.arange(targets.shape[1]) < copies.count[rows, None]
            sums = np.where(counted, found.values, 0).sum(axis=1, dtype=np.float64)
            np.add.at(scores, copies.request[rows], sums * copies.weight[rows])
            flops += cost
            has_argmax = found.candidates is not None and found.candidates.shape[-1] == 1
            if found.candidates is not None:
                missed = (counted & (found.candidates[..., 0] != targets)).any(axis=1)
                is_top[copies.request[rows[missed]]] = False
        if np.isnan(scores).any():
            raise DivergedError("The model's score of a text is nan, so it has no score.")
        result = TextScores(scores, tokens, cut, self.scorer, flops, is_top if greedy else None)
        return self._with_greedy(result, requests, bos) if greedy and not has_argmax else result

    def _run(
        self,
        requests: Sequence[tuple[Ids, Ids]],
        bos: bool,
        with_candidates: bool,
        scorer: Scorer | None = None,
    ) -> Iterator[tuple[Copies, batches.Scored]]:
        """`scorer` says which rows are made, if those are not the engine's own scorer's."""
        if not any(len(text) for _, text in requests):
            return
        copies = Copies.of(requests, scorer or self.scorer, self.room, bos, self.seed, self._starts)
        for batch in batches.run(
            self.learner, self.params, self.scorer, copies, self.room, self.seed, with_candidates,
            self.batch_size, self.alike,
        ):  # fmt: skip
            if self.stops:
                stopping.check()
            yield copies, batch

    def _starts(self, tokens: Int[np.ndarray, "rows length"]) -> Bool[np.ndarray, "rows length"]:
        return boundaries_of(self.vocabulary).word_starts(tokens)

    def _with_greedy(
        self, result: TextScores, requests: Sequence[tuple[Ids, Ids]], bos: bool
    ) -> TextScores:
        """Finds `greedy` a token at a time, for a scorer whose own rows do not give the argmax.

        No later token is in sight, since the end of a word would give its start away.
        """
        is_top, flops, stand_in = np.ones(len(requests), bool), result.flops, ""
        rows = dataclasses.replace(self.scorer, hides="token", draws=1)
        for place in range(result.tokens.max()):
            live = np.flatnonzero(is_top & (result.tokens > place)).tolist()
            steps = [([*c, *t[:place]], [t[place]]) for c, t in (requests[n] for n in live)]
            offered: list[list[int]] = [[] for _ in steps]
            for copies, (numbers, _, found, cost) in self._run(steps, bos, True, rows):
                flops += cost
                for row, step in enumerate(copies.request[numbers].tolist()):
                    if found.candidates is None:
                        offered[step] = self._rivals(*steps[step])
                        stand_in = _AMONG_RIVALS
                    else:
                        offered[step] = found.candidates[row, 0].tolist()
                        count = len(offered[step])
                        stand_in = _AMONG_CANDIDATES.format(count) if count > 1 else ""
            is_top[live] = [text[0] in own for (_, text), own in zip(steps, offered, strict=True)]
            contests = [n for n, own in enumerate(offered) if is_top[live[n]] and len(own) > 1]
            tried = self.score_ids(
                [(steps[n][0], [token]) for n in contests for token in offered[n]], bos=bos
            )
            flops += tried.flops
            by_contest = np.split(tried.scores, len(contests)) if contests else []
            for n, scores in zip(contests, by_contest, strict=True):
                own = offered[n].index(steps[n][1][0])
                is_top[live[n]] = scores[own] > np.delete(scores, own).max()
        return dataclasses.replace(result, greedy=is_top, flops=flops, stand_in=stand_in)

    def _rivals(self, context: Ids, text: Ids) -> list[int]:
        """Returns the token, then the nearest others of its context, then random ones."""
        low, high = self.vocabulary.ids.ordinary
        random = np.random.default_rng([self.seed, len(context)])
        anything = low + random.choice(high - low, min(_RIVALS + 1, high - low), replace=False)
        return list(dict.fromkeys([*text, *context[::-1], *anything.tolist()]))[: len(anything)]


_AMONG_CANDIDATES = (
    "The scorer has no argmax, so a token counts as predicted if it scores highest among the {} "
    "that the objective proposes."
)
_AMONG_RIVALS = (
    f"The scorer has no argmax, so a token counts as predicted if it scores higher than {_RIVALS} "
    "others from its context. That is far easier than to be the likeliest of the vocabulary."
)


def trained_length(checkpoint: Checkpoint) -> int:
    """Returns the length of a pretrained model's inputs or, if it was imported, its limit."""
    objective, provenance = checkpoint.learner().objective, checkpoint.about["provenance"]
    assert isinstance(objective, PretrainingObjective)
    if "imported_from" in provenance or "window" not in provenance.get("data", {}):
        return checkpoint.model.max_positions
    return input_length_for(objective, provenance["data"]["window"])


def scorer_of(
    objective: Objective,
    name: str | None = None,
    weights: Collection[str] | None = None,
    has_words: bool = True,
) -> Scorer:
    """Returns the scorer of that name, or else the default. Raises UserError if there is none.

    Args:
        weights: the top-level names of the model's weights, if it may lack some.
        has_words: whether its tokens show where words start.
    """
    if not isinstance(objective, PretrainingObjective):
        raise UserError(
            "A fine-tuned model cannot score text. Use the checkpoint that it started from."
        )
    usable = [
        scorer
        for scorer in objective.scorers
        if (weights is None or set(scorer.needs) <= set(weights))
        and (has_words or scorer.hides != "word")
    ]
    if not usable:
        raise UserError(
            f"A model trained by {type(objective).__name__} cannot score text: that takes "
            "`scorers` and a method `score_tokens`, as in docs/new_objective.md."
        )
    if found := next((scorer for scorer in usable if name in (None, scorer.name)), None):
        return found
    names = ", ".join(dict.fromkeys(scorer.name for scorer in usable))
    raise UserError(f"This model has no scorer {name!r}. It has {names}.")


def encode_requests(
    vocabulary: Vocabulary, requests: Sequence[tuple[str, str]]
) -> list[tuple[Ids, Ids]]:
    """Tokenises each context with its text, and cuts where the context's own tokens end.

    Spaces that end a context go to the text, and so does a token that spans the two.
    """
    wholes = vocabulary.encode([context + text for context, text in requests])
    contexts = vocabulary.encode([context.rstrip() for context, _ in requests])
    cuts = [
        _shared(context, whole) if text else len(whole)
        for context, whole, (_, text) in zip(contexts, wholes, requests, strict=True)
    ]
    return [(whole[:cut], whole[cut:]) for whole, cut in zip(wholes, cuts, strict=True)]


def _shared(first: Ids, second: Ids) -> int:
    """Returns the length of their common prefix."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))
