"""The held-out loss by which a study ranks an arm's sizes.

Every size reads the same rows of the corpus's validation split, corrupted in the same way.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from isoflop import settings
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError
from isoflop.objectives import PretrainingObjective
from isoflop.objectives.electra.generators import UnigramGenerator
from isoflop.objectives.electra.replace_mlm import AllTokensMlm, ReplaceMlm
from isoflop.objectives.electra.replacing import Replacing
from isoflop.objectives.electra.rtd import ReplacedTokenDetection
from isoflop.objectives.learner import Params
from isoflop.objectives.mixtures import CompositeObjective
from isoflop.tasks.sources import open_store
from isoflop.tasks.training_data import TaskData
from isoflop.training.duration import Duration
from isoflop.workflows.jobs import Corpora, Pretraining

_ROWS, _SPLIT = 2048, "validation"


@dataclasses.dataclass(frozen=True)
class HeldOutLoss:
    """Measures the weights of one arm at one size. Two losses compare if their `key`s are equal."""

    of: Callable[[Params], float]
    key: str


def held_out_loss(
    job: Pretraining, data: Corpora | TaskData, vocabulary: Vocabulary
) -> HeldOutLoss | None:
    """Returns None if there is no held-out text, or no way to corrupt it alike for all sizes."""
    if not (objective := with_fixed_corruption(job.objective)):
        return None
    sources = [source for source, _ in job.catalog.mixture(job.task, job.corpus)]
    try:
        stores = [
            open_store(source, _SPLIT, vocabulary)
            for source in sources
            if _SPLIT in getattr(source, "splits", [_SPLIT])
        ]
    except UserError:  # The split is empty, or was not prepared.
        stores = []
    if not stores:
        return None
    size = min(_ROWS, 2 ** (job.training.batch_size.bit_length() - 1))  # It divides the rows.
    changes: dict[str, Any] = {"batch_size": size, "eval_period": 1, "eval_steps": _ROWS // size}
    training = dataclasses.replace(job.training, duration=Duration(steps=1), **changes)
    run = dataclasses.replace(job, objective=objective, training=training).plan(data, vocabulary)
    assert run.validation_loss
    text = [store.fingerprint for store in stores], vocabulary.fingerprint, run.provenance["data"]
    return HeldOutLoss(run.validation_loss, settings.fingerprint([run.learner.objective, text]))


def with_fixed_corruption(objective: PretrainingObjective) -> PretrainingObjective | None:
    """Returns the objective with tokens drawn by their frequency in place of a generator's.

    A model whose generator has learned less has an easier task, and so a lower loss. None stands
    for a user's objective that may need more of its generator than tokens.
    """
    match objective:
        case CompositeObjective():
            parts = tuple(filter(None, map(with_fixed_corruption, objective.objectives)))
            whole = len(parts) == len(objective.objectives)
            return dataclasses.replace(objective, objectives=parts) if whole else None
        case ReplacedTokenDetection():
            return dataclasses.replace(objective, generator=UnigramGenerator(), adversarial=False)
        case ReplaceMlm() | AllTokensMlm():
            return dataclasses.replace(objective, generator=UnigramGenerator())
        case Replacing():
            return None
    return objective
