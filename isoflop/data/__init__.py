"""Vocabularies, the token store and batching."""
