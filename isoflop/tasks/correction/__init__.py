"""Sentences with their corrections: from annotators, or from errors made on purpose."""
