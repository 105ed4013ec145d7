"""A checkpoint and a task in, scores out."""
