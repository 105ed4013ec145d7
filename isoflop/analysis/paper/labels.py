"""What figures and a paper's tables call arms, tasks and metrics, and the baselines they add."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from isoflop.analysis.statistics.points import MEAN, NORMALISED, Point
from isoflop.analysis.terms import BASELINE, BOUND, HELD_OUT_LOSS
from isoflop.errors import UserError, suggest

# For each task, scores from elsewhere by their names: {"glue_stsb": {"word overlap": 75.6}}.
Baselines = Mapping[str, Mapping[str, float]]

_ARMS = {
    BASELINE: "No pretraining", "mlm": "MLM", "rtd": "RTD", "span_corruption": "Span corruption",
    "causal_lm": "Causal LM", "prefix_lm": "Prefix LM", "permutation_lm": "Permutation LM",
    "gpt_bert": "GPT-BERT", "masked_diffusion": "Masked diffusion", "coco_lm": "COCO-LM",
    "causal_then_mlm": "Causal LM, then MLM", "ul2": "UL2", "spactor": "SpacTor", "bilm": "biLM",
}  # fmt: skip
_TASKS = {
    MEAN: "Mean of tasks", "glue_cola": "CoLA", "glue_sst2": "SST-2", "glue_mrpc": "MRPC",
    "glue_stsb": "STS-B", "glue_qqp": "QQP", "glue_mnli": "MNLI", "glue_qnli": "QNLI",
    "glue_mnli_matched": "MNLI-m", "glue_mnli_mismatched": "MNLI-mm", "glue_rte": "RTE",
    "glue_wnli": "WNLI", "glue_electra_average": "GLUE, as in ELECTRA",
    "glue_t5_average": "GLUE, as in T5", "squad_v1": "SQuAD 1.1", "squad_v2": "SQuAD 2.0",
    "race": "RACE", "ud_pos": "UD POS", "wnut17": "WNUT-17", "uner_en": "UNER English",
    "blimp": "BLiMP", "zorro": "Zorro", "lambada": "LAMBADA", "cloze": "Cloze",
    "rotten_tomatoes": "Rotten Tomatoes", "swapped_words": "Swapped words",
    "swapped_sentences": "Swapped sentences", "missing_words": "Missing words",
    "word_order": "Word order",
}  # fmt: skip
_ASKS = {
    "cloze": "choosing a missing word", "lambada": "guessing a passage's last word",
    **dict.fromkeys(["blimp", "zorro"], "telling grammatical sentences from wrong ones"),
    **dict.fromkeys(["uner_en", "wnut17"], "finding names"), "ud_pos": "tagging parts of speech",
    **dict.fromkeys(["glue_sst2", "rotten_tomatoes"], "telling good reviews from bad"),
    **dict.fromkeys(["glue_mrpc", "glue_qqp"], "spotting paraphrases"),
    **dict.fromkeys(["glue_mnli", "glue_mnli_matched", "glue_mnli_mismatched", "glue_rte",
                     "glue_wnli"], "saying whether one sentence follows from another"),
    **dict.fromkeys(["squad_v1", "squad_v2", "race"], "answering questions on a passage"),
    "glue_qnli": "saying whether a sentence answers a question", "glue_cola": "judging grammar",
    "glue_stsb": "rating how alike two sentences are",
}  # fmt: skip
_STACKS = {"encoder": "encoder", "decoder": "decoder", "encoder-decoder": "enc.-dec."}
_METRICS = {
    "accuracy": "Accuracy", "f1": "F1", "em": "Exact match", "spearman": "Spearman",
    "pearson": "Pearson", "matthews": "Matthews", "bleu": "BLEU", "loss": "Loss", "score": "Score",
    "bits_per_byte": "Bits per byte", BOUND: "Bound on bits per byte",
    NORMALISED: "Normalised score",
}  # fmt: skip


class Labels:
    """Spells built-in names as papers do, and leaves the user's own as they are.

    Args:
        points: all that are to be labelled.
        given: other labels, by the names of arms, tasks, metrics or models.
    """

    def __init__(self, points: Sequence[Point], given: Mapping[str, str] | None = None) -> None:
        self.given = given or {}
        self._names = dict.fromkeys(n for p in points for n in (p.arm, p.task, p.metric, p.model))
        require_known(self.given, self._names, "arm, task, metric or model")
        for first, second in itertools.combinations(dict.fromkeys(p.arm for p in points), 2):
            if (label := self.arm(first)) == self.arm(second):
                raise UserError(f"The arms {first} and {second} both have the label {label!r}.")

    def arm(self, name: str) -> str:
        return self._label(name, _ARMS)

    def untrained(self, point: Point, shown: Sequence[Point]) -> str:
        """Names a baseline, with whatever tells it from the others that are `shown`."""
        others = [other for other in shown if other.arm == BASELINE]
        models = {other.model: self.model(other.model) for other in others}
        stacks = {model: _STACKS.get(label.partition(" ")[0]) for model, label in models.items()}
        is_enough = all(stacks.values()) and len({*stacks.values()}) == len(stacks)
        details = [str((stacks if is_enough else models)[point.model])] * (len(models) > 1)
        details += [point.protocol] * any(p.protocol != point.protocol for p in others)
        return self.arm(BASELINE) + f" ({', '.join(details)})" * bool(details)

    def model(self, name: str) -> str:
        return self._label(name, {})

    def task(self, name: str) -> str:
        if name.partition(" ")[0] == HELD_OUT_LOSS:
            return self._label(name, {name: name.replace(HELD_OUT_LOSS, "Held-out loss", 1)})
        return self._label(name, _TASKS)

    def titles(self, points: Sequence[Point]) -> Iterator[str]:
        """Yields each one's task, and says if only a part of its examples was scored."""
        is_told = any(point.partial and point.task != MEAN for point in points)
        for point in points:
            is_part = point.partial and not (is_told and point.task == MEAN)
            yield self.task(point.task) + " (subset)" * is_part

    def explained(self, task: str) -> str:
        """Adds what a built-in task asks, for a reader who does not know its name."""
        return self.task(task) + (f" ({_ASKS[task]})" if task in _ASKS else "")

    def metric(self, name: str) -> str:
        return self._label(name, _METRICS)

    def _label(self, name: str, usual: Mapping[str, str]) -> str:
        label = usual.get(name, name)
        return self.given.get(name, name if label in self._names else label)


def check_baselines(baselines: Baselines, points: Sequence[Point]) -> None:
    require_known(baselines, dict.fromkeys(point.task for point in points), "task")
    for task, scores in baselines.items():
        numbers = scores.values() if isinstance(scores, Mapping) else [math.nan]
        if not all(map(math.isfinite, numbers)):
            raise UserError(
                f"The baselines of {task} must be names with their scores, as in "
                f"{{'word overlap': 75.6}}, not {scores!r}."
            )


def require_known(names: Iterable[str], known: Iterable[str], what: str) -> None:
    known = list(known)
    for name in (name for name in names if name not in known):
        raise UserError(f"The results have no {what} {name!r}.{suggest(name, known)}")
