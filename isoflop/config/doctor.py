"""Resolves the pretraining that `isoflop doctor` measures."""

import jax

from isoflop.config import gin_config, gin_sources
from isoflop.config.gin_flags import GinFlags
from isoflop.errors import UserError
from isoflop.workflows import jobs


def resolve_doctor(flags: GinFlags) -> jobs.Pretraining:
    """Returns the user's pretraining or, if they name no model, one that suits the devices."""
    sources = gin_sources.collect(flags)
    if {source.name for source in sources} & {"runs/study.gin", "runs/finetune.gin"}:
        raise UserError("Give `isoflop doctor` only MODEL_DIR, or the flags of a pretraining run.")
    named = {m for source in sources if source.rank > gin_sources.Rank.RUN for m in source.macros}
    base, defaults = ["runs/pretrain.gin"], {}
    if "OBJECTIVE" not in named:
        base.append("objectives/span_corruption.gin")
    if not named & {"MODEL", "INITIAL_CHECKPOINT_PATH"}:
        on_cpu = jax.default_backend() == "cpu"
        base.append("models/tiny.gin" if on_cpu else "models/t5_small.gin")
        defaults = {
            "BATCH_SIZE": 32 * jax.device_count(),
            "TASK_FEATURE_LENGTHS": {"inputs": 128 if on_cpu else 512},
        }
    flags = flags.binding(**{name: its for name, its in defaults.items() if name not in named})
    resolved = gin_config.resolve(gin_sources.collect(flags, base), "PRETRAINING")
    gin_config.check_all_used([resolved])
    return resolved.value
