"""Objectives that learn a labelled task, by a head or by writing the answer."""
