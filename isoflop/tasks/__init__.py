"""Data sets: their declarations, their seqio Tasks, and their way into token stores."""
