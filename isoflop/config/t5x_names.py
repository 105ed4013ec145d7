"""T5X's gin names and flags that isoflop does not take, each with what to do instead.

The names that mean the same here, such as Z_LOSS, are ordinary macros in gin/runs/.
"""

import re

_SHARDS = "Set TENSOR_SHARDS, and perhaps FSDP_SHARDS."
_NO_MODEL = (
    "A checkpoint carries its model. To pretrain, name files such as models/t5_1_1_base.gin and "
    "objectives/span_corruption.gin."
)
_HOSTS = "Hosts are joined by `isoflop launch`, or by ISOFLOP_HOSTS: see docs/t5x.md."
_EVALUATOR = "`isoflop eval` scores a checkpoint, and writes every prediction."
_SCHEDULE = "Set LEARNING_RATE, and SCHEDULE to @Constant() or @InverseSqrt()."
_DECODING = "Set DECODING to @Greedy(), @BeamSearch() or @Sampling()."
_NETWORK_FIELDS = {
    "emb_dim": "hidden_size",
    "num_heads": "num_heads",
    "num_encoder_layers": "num_layers",
    "num_decoder_layers": "num_decoder_layers",
    "head_dim": "head_size",
    "mlp_dim": "mlp_size",
    "mlp_activations": "activation and gated_mlp",
    "logits_via_embedding": "tie_output",
    "dtype": "dtype",
}

# Keys are patterns for whole names, and the first that matches counts. A binding's name is
# without its scope, and has its module only where isoflop has a class of the same name.
_ADVICE = {
    # Macros
    "LOSS_NORMALIZING_FACTOR": (
        "Remove it. The loss is always divided by the number of real target tokens, and "
        "fine-tuning starts the optimiser afresh, so it need not match pretraining's."
    ),
    "USE_HARDWARE_RNG": "Remove it. Random numbers always follow from RANDOM_SEED alone.",
    "SHUFFLE_TRAIN_EXAMPLES": "Remove it. Training examples are always shuffled.",
    "MIXTURE_OR_TASK_SPLIT": "Set SPLIT.",
    "EVALUATOR_NUM_EXAMPLES": "Set MAX_EXAMPLES for `isoflop eval`.",
    "EVALUATOR_USE_MEMORY_CACHE|JSON_WRITE_N_RESULTS": f"Remove it. {_EVALUATOR}",
    "TRAIN_STEPS_RELATIVE": "Set TRAIN_STEPS, which here counts from the start of this run.",
    # Scripts
    r"train\.(total|relative)_steps": "Set TRAIN_STEPS, which counts from the start of this run.",
    r"train\.eval_period": "Set EVAL_PERIOD.",
    r"train\.eval_steps": "Set EVAL_STEPS.",
    r"train\.stats_period": "Set LOG_PERIOD.",
    r"train\.random_seed|DatasetConfig\.seed": "Set RANDOM_SEED.",
    r"train\.model_dir": "Set MODEL_DIR.",
    r"train\.(infer_eval_dataset_cfg|inference_evaluator_cls)": f"Remove it. {_EVALUATOR}",
    r"evaluate\.output_dir": "Set EVAL_OUTPUT_DIR.",
    r"infer\.output_dir": "Set INFER_OUTPUT_DIR.",
    r"infer\.mode": "`isoflop infer` predicts, and with --score it scores.",
    r"(train|evaluate|infer)\.\w+": "Remove it. docs/t5x.md lists what can be set.",
    # Data
    r"DatasetConfig\.mixture_or_task_name": "Set MIXTURE_OR_TASK_NAME.",
    r"DatasetConfig\.module": "Set MIXTURE_OR_TASK_MODULE.",
    r"DatasetConfig\.task_feature_lengths": "Set TASK_FEATURE_LENGTHS.",
    r"DatasetConfig\.batch_size": "Set BATCH_SIZE.",
    r"DatasetConfig\.use_cached": "Set USE_CACHED_TASKS.",
    r"DatasetConfig\.pack": "Set PACKING.",
    r"DatasetConfig\.split": "Set SPLIT to score or infer. Training reads 'train'.",
    r"DatasetConfig\.\w+": "Remove it. MIXTURE_OR_TASK_NAME names the data.",
    r"SentencePieceVocabulary\.\w+": "Set VOCABULARY to the path of the model's file.",
    r"Evaluator\.num_examples": "Set MAX_EXAMPLES for `isoflop eval`.",
    r"(Evaluator|JSONLogger)\.\w+": f"Remove it. {_EVALUATOR}",
    # Checkpoints
    r"SaveCheckpointConfig\.period": "Set CHECKPOINT_PERIOD.",
    r"SaveCheckpointConfig\.keep": "Set CHECKPOINTS_KEPT.",
    r"RestoreCheckpointConfig\.path": "Set INITIAL_CHECKPOINT_PATH or CHECKPOINT_PATH.",
    r"RestoreCheckpointConfig\.dtype": "Set DTYPE.",
    r"SaveBestCheckpointer\.\w+": "Set FineTuning.candidates.",
    r"(Save|Restore)?CheckpointConfig\.\w+": (
        "Remove it. A run saves all that it needs to resume, and the same command resumes it."
    ),
    # Training
    r"\w*PjitPartitioner\.\w+|standard_logical_axis_rules\.\w+": _SHARDS,
    r"Trainer\.num_microbatches": "Set MICROBATCH_SIZE, the most examples on a device at once.",
    r"Trainer\.learning_rate_fn|create_learning_rate_scheduler\.\w+": _SCHEDULE,
    r"Trainer\.\w+": "Remove it. docs/t5x.md lists what can be set.",
    r"(adafactor\.)?Adafactor\.decay_rate": "Set Adafactor.decay_exponent.",
    r"(adafactor\.)?Adafactor\.beta1": "Set Adafactor.momentum.",
    r"(adafactor\.)?Adafactor\.min_dim_size_to_factor": "Set Adafactor.min_size_to_factor.",
    r"(adafactor\.)?Adafactor\.(step_offset|logical_factor_rules)": (
        "Remove it. Adafactor starts afresh, and factors each layer's matrices."
    ),
    r"adafactor\.Adafactor\.\w+": "Set OPTIMIZER = @Adafactor().",
    r"OptaxWrapper\.\w+": "Set OPTIMIZER to @AdamW(), @Adafactor(), @Lamb() or @Muon().",
    # Models
    r"(EncoderDecoder|DecoderOnly)Model\.z_loss": "Set Z_LOSS.",
    r"(EncoderDecoder|DecoderOnly)Model\.label_smoothing": "Set LABEL_SMOOTHING.",
    r"predict_batch_with_aux\.\w+|\w+Model\.decode_fn": _DECODING,
    r"(beam_search|temperature_sample)\.\w+": _DECODING,
    r"T5Config\.vocab_size": "Remove it. The size follows from the vocabulary.",
    r"T5Config\.dropout_rate": "Set DROPOUT_RATE.",
    **{rf"T5Config\.{t}": f"Set TransformerConfig.{ours}." for t, ours in _NETWORK_FIELDS.items()},
    r"(T5Config|EncoderDecoderModel|DecoderOnlyModel|network\.Transformer)\.\w+": _NO_MODEL,
    # Imports
    r"import (t5x(\..+)?|__main__)": "Remove it, since isoflop does not use T5X's code.",
    # Flags
    "--(multiprocess_gpu|coordinator_address|process_count|process_index)": _HOSTS,
    "--shard_id": "Remove it. `isoflop infer` writes all predictions to one file.",
    "--(also)?logtostderr": "Remove it. Logs always go to standard error.",
    "--run_mode": "The command is `isoflop train`, `isoflop eval` or `isoflop infer`.",
}

# Values of those macros that ask for what isoflop does anyway.
_ALREADY_SO = {
    "LOSS_NORMALIZING_FACTOR": "NUM_REAL_TARGET_TOKENS",
    "USE_HARDWARE_RNG": False,
    "SHUFFLE_TRAIN_EXAMPLES": True,
    "EVALUATOR_NUM_EXAMPLES": None,
    "JSON_WRITE_N_RESULTS": None,
}

# Macros that isoflop has too, but not with T5X's value None.
_NOT_NONE = {
    "RANDOM_SEED": (
        "a new seed for each start. Here every run can be repeated: set a number, or remove it "
        "for 0."
    ),
    "TASK_FEATURE_LENGTHS": (
        "the longest example's lengths. Here, give the lengths, or remove it for those that the "
        "checkpoint was tuned with."
    ),
}

_RUN_FILES = {
    "pretrain": "recipes/t5_base.gin, or runs/pretrain.gin with a model and an objective",
    "finetune": "runs/finetune_t5.gin, where TRAIN_STEPS leaves out the steps of pretraining",
    "eval": "runs/eval.gin",
    "infer": "runs/infer.gin",
}


def advice(name: str) -> str | None:
    """The message for a flag, a macro or "import module", if it is T5X's."""
    return _first_match(name, [name])


def binding_advice(configurable: str, parameter: str | None = None) -> str | None:
    """The message for a binding, or with no `parameter` for a reference, if it is T5X's."""
    parts = [*configurable.split("."), parameter or "_"]
    endings = [".".join(parts[start:]) for start in range(len(parts) - 1)]
    return _first_match(endings[0] if parameter else configurable, endings)


def macro_advice(name: str, value: object) -> str | None:
    """The message for a macro, unless isoflop does what its value asks."""
    if value is None and name in _NOT_NONE:
        return f"{name} = None asks T5X for {_NOT_NONE[name]}"
    return None if is_already_so(name, value) else advice(name)


def is_already_so(name: str, value: object) -> bool:
    return name in _ALREADY_SO and value == _ALREADY_SO[name]


def file_advice(path: str) -> str | None:
    """The message for one of T5X's own gin files."""
    if found := re.search(r"(?:^|/)t5x/configs/runs/(pretrain|finetune|eval|infer)\.gin$", path):
        return f"{path} is T5X's. Use {_RUN_FILES[found[1]]}."
    sizes = "small|base|large|xl|xxl|3B|11B"
    if found := re.search(rf"(?:^|/)t5x/examples/\w*t5/t5_1_([01])/({sizes})\.gin$", path):
        ours = f"models/t5_{'1_1_' * int(found[1])}{found[2].lower()}.gin"
        return f"{path} is T5X's. To pretrain, use {ours}. A checkpoint needs no model file."
    return None


def _first_match(name: str, spellings: list[str]) -> str | None:
    for pattern, instead in _ADVICE.items():
        if any(re.fullmatch(pattern, spelling) for spelling in spellings):
            return f"{name} is T5X's. {instead}"
    return None
