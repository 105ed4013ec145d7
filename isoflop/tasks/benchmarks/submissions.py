"""Predictions in the files that GLUE's and SuperGLUE's leaderboards take."""

import json
from collections.abc import Sequence
from typing import Any

from isoflop.data.dataset import Dataset
from isoflop.errors import UserError
from isoflop.tasks.benchmarks import glue, super_glue

_NAMED_LABELS = (glue.Mnli, glue.Qnli, glue.Rte)


def require_leaderboard(dataset: object) -> None:
    if not isinstance(dataset, glue.Glue | super_glue.SuperGlue):
        raise UserError("--submission needs GLUE or SuperGLUE tasks in MIXTURE_OR_TASK_NAME.")


def submission(
    dataset: Dataset, ids: Sequence[Any], guesses: Sequence[Any]
) -> tuple[str, str, int]:
    """A file's name and content, and how many guesses were no label and became the first one."""
    labels = dataset.declaration.labels
    mended = [guess if not labels or guess in labels else labels[0] for guess in guesses]
    count = sum(guess != other for guess, other in zip(guesses, mended, strict=True))
    pairs = list(zip(ids, mended, strict=True))
    if isinstance(dataset, glue.Glue):
        suffix = {"": "", "_matched": "-m", "_mismatched": "-mm"}[dataset.suffix]
        lines = ["index\tprediction", *(f"{n}\t{_glue_label(dataset, g)}" for n, g in pairs)]
        name = f"{dataset.folder}{suffix}.tsv"
    else:
        assert isinstance(dataset, super_glue.SuperGlue)
        lines, name = list(map(json.dumps, _super_glue(dataset, pairs))), f"{dataset.folder}.jsonl"
    return name, "".join(f"{line}\n" for line in lines), count


def _glue_label(dataset: glue.Glue, guess: Any) -> object:
    if not dataset.declaration.labels:
        return f"{min(max(guess, 0), 5):.3f}"
    return guess if isinstance(dataset, _NAMED_LABELS) else dataset.declaration.labels.index(guess)


def _super_glue(dataset: super_glue.SuperGlue, pairs: list[tuple[Any, str]]) -> list[Any]:
    labels = dataset.declaration.labels
    if isinstance(dataset, super_glue.MultiRc):
        passages: dict[int, dict[int, list[Any]]] = {}
        for (passage, question, answer), guess in pairs:
            answers = passages.setdefault(passage, {}).setdefault(question, [])
            answers.append({"idx": answer, "label": labels.index(guess)})
        return [
            {
                "idx": n,
                "passage": {"questions": [{"idx": q, "answers": a} for q, a in asked.items()]},
            }
            for n, asked in passages.items()
        ]
    if isinstance(dataset, super_glue.Copa):
        return [{"idx": n, "label": labels.index(guess)} for n, guess in pairs]
    lower = isinstance(dataset, super_glue.BoolQ | super_glue.WordInContext)
    return [{"idx": n, "label": guess.lower() if lower else guess} for n, guess in pairs]
