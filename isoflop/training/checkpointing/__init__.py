"""Writes, keeps, finds and restores checkpoints, through Orbax."""
