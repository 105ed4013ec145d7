"""The trainer, with its optimisers, sharding, checkpoints, logs and FLOP counting."""
