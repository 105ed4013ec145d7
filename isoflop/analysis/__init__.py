"""A study's results in; intervals, compute multipliers, figures and a report out. No JAX."""
