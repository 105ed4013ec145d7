"""Functions of targets and predictions. Scores run from 0 to 100."""

from collections.abc import Sequence

from isoflop.errors import UserError
from isoflop.metrics import corrections, labels, question_types, text
from isoflop.metrics.metric import Metric


def metrics_named(names: Sequence[str], kind: str, label_names: Sequence[str]) -> dict[str, Metric]:
    """What a name means depends on the kind of task: F1 of labels is not F1 of words."""
    if kind == "classification":
        known = {
            "accuracy": labels.accuracy,
            "f1": labels.f1(label_names),
            "matthews": labels.matthews(label_names),
            "em": labels.whole_groups,
        }
    elif kind == "regression":
        known = {"pearson": labels.pearson, "spearman": labels.spearman}
    elif kind == "correction":
        known = corrections.METRICS
    elif kind == "tagging":
        known = {"accuracy": labels.word_accuracy}
    elif kind == "multiple_choice" and "frequent" in names:
        known = question_types.METRICS
    else:
        known = {"accuracy": labels.accuracy, "em": text.exact_match, "f1": text.word_f1}
        known |= {"bleu": text.bleu} | {name: text.rouge(name) for name in text.ROUGE_NAMES}
    if name := next((name for name in names if name not in known), None):
        raise UserError(f"A {kind} task has no metric {name!r}. It has {', '.join(known)}.")
    return {name: known[name] for name in names}


__all__ = ["Metric", "metrics_named"]
