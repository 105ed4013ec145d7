"""Jobs: what each holds, the order in which they run, what running one does, and its cost."""
