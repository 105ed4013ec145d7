"""Checks that this hardware trains rightly, and measures how fast."""
