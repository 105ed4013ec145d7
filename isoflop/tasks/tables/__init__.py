"""Users' tables: their columns, their labels, and what a checkpoint remembers of both."""
