"""Makes and measures corpora: C4 cleaning, statistics and selection."""
