"""For extensions: running checkpoints in a way of their own, and writing out the results."""

from isoflop.data.line_output import as_line, destination_of, opened
from isoflop.objectives.downstream.text_to_text import TextToText
from isoflop.objectives.learner import Learner, Params, example_keys
from isoflop.tasks.catalog import Catalog
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.training.distributed import stopping
from isoflop.training.distributed.sharding import Placement
from isoflop.workflows.jobs.inference import Inference, answerer_for

__all__ = [
    "Catalog", "Checkpoint", "Inference", "Learner", "Params", "Placement", "TextToText",
    "answerer_for", "as_line", "destination_of", "example_keys", "opened", "stopping",
]  # fmt: skip
