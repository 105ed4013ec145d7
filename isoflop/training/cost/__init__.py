"""What a run takes: FLOPs, memory and hours."""
