"""What a reader must know of a study's arms, and what another study must share to join it."""

import dataclasses
from collections.abc import Iterator, Sequence

from isoflop import settings
from isoflop.analysis.results import VARIES
from isoflop.study.arms import Arm, differences, readout_settings
from isoflop.study.cells import Cell
from isoflop.study.design import Study
from isoflop.tasks.catalog import Catalog
from isoflop.training.run import Run

_FOLLOWS_FROM_OBJECTIVE = ("objective.", "code.", "training.duration.", "data.window")


def about(study: Study, samples: Sequence[tuple[Arm, Run]], cells: Sequence[Cell]) -> Iterator[str]:
    """`samples` has a run of each arm."""
    configs = [
        (arm.name, settings.flatten(settings.describe(run.identity))
         | settings.flatten(readout_settings(arm.readout), "readout")
         | {"weights": f"{run.cost.total_parameters:,}"})
        for arm, run in samples
    ]  # fmt: skip
    for difference in differences(configs):
        if not difference.startswith(_FOLLOWS_FROM_OBJECTIVE):
            yield f"The arms also differ in {difference}."
    for arm, run in samples:
        if run.start:
            yield f"{arm.name} goes on from {run.start.folder}, whose own FLOPs are not counted."
    for name in study.fixed_points or {}:
        yield (
            f"{name} is a fixed point, with a corpus and a vocabulary of its own. Its FLOPs are as "
            "published, and its interval leaves out the variation of pretraining."
        )
    could_share = [c for c in cells if c.run and c.run.training.schedule.trunk(c.run.steps)]
    for name in dict.fromkeys(cell.arm for cell in could_share if not cell.stem):
        yield f"{name} shares no trunk: its objective has stages, or its data is streamed."
    if len(study.sizes) > 1 and study.readout.candidates == 1:
        yield "Every read-out holds out some training examples, on which the best size is chosen."


def keys(study: Study, arm: Arm, run: Run) -> dict[str, str]:
    """For each variable. Any arm will do, since all are alike in those that do not vary."""
    job, read = arm.pretraining, run.provenance["data"]
    protocol = [
        *(job.training, job.feature_lengths, job.packing),
        *(dataclasses.replace(arm.readout, catalog=Catalog()), study.split, len(study.sizes) > 1),
        *(sorted(study.learning_rates), sorted(study.finetune_learning_rates), study.search_budget),
    ]
    shared = {
        "corpus": settings.fingerprint(
            [read.get(name) for name in ("tokens", "shares", "corpus_tokens", "first_examples")]
            + [job.join_documents]
        ),
        "vocabulary": run.vocabulary.fingerprint,
        "protocol": settings.fingerprint(protocol),
    }
    return {name: VARIES if name in study.variables else key for name, key in shared.items()}
