"""The one trainer: optimisers, sharding, checkpoints, logs and FLOP counting."""
