"""The learning-rate search: its trials, how it extends its grids, and how it chooses."""
