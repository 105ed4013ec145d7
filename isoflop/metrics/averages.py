"""One number for a benchmark, by each paper's rule. WNLI is in none of them."""

from collections.abc import Mapping

Score = tuple[str, str]  # A task and one of its metrics.


def _of(task: str, *metrics: str) -> list[Score]:
    return [(task, metric) for metric in metrics or ["accuracy"]]


# Each inner list is averaged first.
AVERAGES = {
    "glue_t5_average": [
        _of("glue_cola", "matthews"),
        _of("glue_sst2"),
        _of("glue_mrpc", "f1", "accuracy"),
        _of("glue_stsb", "pearson", "spearman"),
        _of("glue_qqp", "f1", "accuracy"),
        _of("glue_mnli_matched") + _of("glue_mnli_mismatched"),
        _of("glue_qnli"),
        _of("glue_rte"),
    ],
    "glue_electra_average": [
        _of("glue_cola", "matthews"),
        _of("glue_stsb", "spearman"),
        *(_of(f"glue_{name}") for name in ("sst2", "mrpc", "qqp", "mnli_matched", "qnli", "rte")),
    ],
    "super_glue_t5_average": [
        _of("super_glue_cb", "f1", "accuracy"),
        _of("super_glue_multirc", "f1", "em"),
        _of("super_glue_record", "f1", "em"),
        *(_of(f"super_glue_{name}") for name in ("boolq", "copa", "rte", "wic", "wsc")),
    ],
}


def complete_averages(scored: set[Score]) -> dict[str, Mapping[Score, float]]:
    """For each average whose scores are all there, the weight of each."""
    spelt = {("glue_mnli_matched", "accuracy"): ("glue_mnli", "accuracy")}
    averages = {
        name: {
            score if score in scored else spelt.get(score, score): 1 / len(group) / len(groups)
            for group in groups
            for score in group
        }
        for name, groups in AVERAGES.items()
    }
    return {name: weights for name, weights in averages.items() if weights.keys() <= scored}
