"""Scores with their errors, and the compute multipliers that follow from them."""
