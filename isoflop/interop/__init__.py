"""Transformers and T5X checkpoints, in and out."""
