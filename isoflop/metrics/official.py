"""The published scorers of the benchmarks whose answers are text. They are made for English."""

import re
import string

from isoflop.metrics import text
from isoflop.metrics.metric import Metric

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:an?|the)\b")


def squad_words(answer: str) -> list[str]:
    """SQuAD's normal form: lower case, without ASCII punctuation, symbols or articles."""
    return _ARTICLE.sub(" ", answer.lower().translate(_NO_PUNCTUATION)).split()


_SQUAD = {"em": text.exact_match(squad_words), "f1": text.token_f1(squad_words)}
_BLEU = {"bleu": text.bleu(str, effective_order=False)}
_ROUGE = {name: text.rouge(name, None) for name in text.ROUGE_NAMES}

# For each benchmark, the metrics that replace those of the same name in `TEXT_METRICS`.
OFFICIAL: dict[str, dict[str, Metric]] = {
    **dict.fromkeys(("squad_v1", "squad_v2", "super_glue_record"), _SQUAD),
    **dict.fromkeys(("wmt_ende", "wmt_enfr", "wmt_enro"), _BLEU),
    "cnn_dailymail": _ROUGE,
}
# Any task may ask for SQuAD's by these names.
SQUAD_METRICS = {f"squad_{name}": metric for name, metric in _SQUAD.items()}
