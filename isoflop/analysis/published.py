"""Published scores, to draw beside a study's own where the two are comparable."""

from collections.abc import Sequence

from isoflop.analysis.statistics.points import Point

ELECTRA_SOURCE = "Clark et al. (2020), Table 1"
# Training FLOPs by the paper's formula, and the mean of eight GLUE tasks on their dev sets.
ELECTRA_TABLE_1 = {
    "ELMo": [(3.3e18, 71.2)],
    "GPT": [(4.0e19, 78.8)],
    "BERT-Small": [(1.4e18, 75.1)],
    "BERT-Base": [(6.4e19, 82.2)],
    "ELECTRA-Small": [
        (8.9e16, 74.1), (1.8e17, 76.0), (3.6e17, 77.7), (7.1e17, 79.0), (1.4e18, 79.9),
    ],
    "ELECTRA-Base": [(6.4e19, 85.1)],
}  # fmt: skip


def matches_electras(points: Sequence[Point], convention: str) -> bool:
    """Whether the points are comparable with ELECTRA's Table 1.

    They must be whole-split GLUE averages after fine-tuning, with FLOPs by that paper's formula.
    """
    return convention == "electra" and all(
        point.task == "glue_electra_average"
        and not point.partial
        and point.protocol.partition(" ")[0] in ("finetune", "")
        for point in points
    )
