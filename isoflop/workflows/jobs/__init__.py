"""The frozen settings that gin and Python both build, and how each becomes a run."""

from isoflop.workflows.jobs.base import TrainingJob, params_of, vocabulary_of, windows_as_trained
from isoflop.workflows.jobs.evaluation import Evaluation
from isoflop.workflows.jobs.finetuning import FineTuning
from isoflop.workflows.jobs.inference import Inference
from isoflop.workflows.jobs.pretraining import Corpora, Pretraining

__all__ = [
    "Corpora", "Evaluation", "FineTuning", "Inference", "Pretraining", "TrainingJob", "params_of",
    "vocabulary_of", "windows_as_trained",
]  # fmt: skip
