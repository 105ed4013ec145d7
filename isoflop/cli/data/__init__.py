"""The commands that prepare and inspect data."""
