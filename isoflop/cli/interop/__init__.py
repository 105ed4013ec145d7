"""The commands that import and export models."""
