"""Whole systems from papers, each written against the public API as a user's would be."""
