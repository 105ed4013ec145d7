"""The names that gin files may use. The classes themselves know nothing of gin."""

import functools

import gin

from isoflop.launch.finetuning import FineTuning
from isoflop.launch.inference import Inference
from isoflop.launch.jobs import Evaluation, Pretraining
from isoflop.launch.study import Study
from isoflop.models import TransformerConfig
from isoflop.models.beam_search import BeamSearch
from isoflop.models.decoding import Greedy, Sampling
from isoflop.objectives import (
    CausalLanguageModel,
    MaskedLanguageModel,
    ObjectiveMixture,
    ObjectiveSchedule,
    ReplacedTokenDetection,
    SpanCorruption,
)
from isoflop.tasks.catalog import Catalog
from isoflop.tasks.cleaning.job import Cleaning
from isoflop.tasks.cleaning.rules import Rules
from isoflop.tasks.mixing import Mixing
from isoflop.tasks.table_folder import Columns
from isoflop.training.duration import Duration
from isoflop.training.optimizers import Adafactor, AdamW
from isoflop.training.run import Training
from isoflop.training.schedules import Constant, InverseSqrt, LinearDecay


@functools.cache
def register() -> None:
    for settings in (
        *(Study, Pretraining, FineTuning, Evaluation, Inference, Catalog),
        *(Cleaning, Rules),
        *(Columns, Mixing, Greedy, BeamSearch, Sampling),
        *(TransformerConfig, SpanCorruption, MaskedLanguageModel, ReplacedTokenDetection),
        *(CausalLanguageModel, ObjectiveMixture, ObjectiveSchedule),
        *(Training, Duration, AdamW, Adafactor, Constant, InverseSqrt, LinearDecay),
    ):
        gin.external_configurable(settings, module="isoflop")
