"""Scoring, statistics, the figure and the report."""
